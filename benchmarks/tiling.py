"""Recall of small faces with and without tiles, by a model that is trained at the tiles' scale.

python benchmarks/tiling.py WIDER_FACE OUT [--steps 200] [--tile 256]

Training crops the images at about full resolution. A finished run in OUT is reused.
"""

import argparse
from pathlib import Path

import assignkit as ak
from assignkit.evaluation.groups import compute_sizes
from assignkit.evaluation.matching import find_best_threshold, match_detections
from assignkit.evaluation.split_detection import detect_split

IMAGE_WIDTH, SMALL_FACE_SIZE, MAX_DETECTIONS = 1024, 16, 1000


def train_on_crops(dataset, directory, tile_size, step_count):
    scale = IMAGE_WIDTH / tile_size
    settings = {"augment.scale": (0.7 * scale, 1.4 * scale), "augment.mosaic_until": 1}
    settings |= {"network.strides": (4, 8, 16, 32), "size": tile_size, "steps": step_count, "eval_every": 0}
    return ak.load(ak.train(dataset, directory, resume=directory.exists(), **settings).run)


def print_recall(title, run, dataset, tile_size):
    """Print the metrics at IoU 0.5, at the confidence threshold with the best F1."""
    split = dataset.split("val")
    rows = detect_split(run, split, MAX_DETECTIONS, tile=tile_size).rows
    matches, is_face = match_detections(split, rows), ~split.ignore
    threshold = find_best_threshold(matches, rows[:, 5], int(is_face.sum()))
    is_found, is_small = matches.object_scores >= threshold, compute_sizes(split.boxes) < SMALL_FACE_SIZE
    precision = (matches.gt_index >= 0)[(rows[:, 5] >= threshold) & ~matches.is_ignored].mean()
    groups = is_face & is_small, is_face & ~is_small
    recalls = [f"{is_found[group].mean():.1%} of {group.sum()}" for group in groups]
    print(f"| {title} | {' | '.join(recalls)} | {precision:.1%} | {threshold:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tile", type=int, default=256)
    arguments = parser.parse_args()
    dataset, size = ak.read_dataset(arguments.data), arguments.tile
    run = train_on_crops(dataset, arguments.out, size, arguments.steps)
    print(f"| Input | Recall under {SMALL_FACE_SIZE} px | Recall of the others | Precision | Threshold |")
    print("|---|--:|--:|--:|--:|")
    print_recall(f"Resized to {size} px", run, dataset, None)
    print_recall(f"`--tile {size}`", run, dataset, size)


if __name__ == "__main__":
    main()
