"""SWN's box weights under label noise: when a fifth of the training boxes are displaced.

python benchmarks/displaced.py DATA [--model faster-rcnn] [--steps 400]
"""

import argparse
import tempfile
from dataclasses import replace

import numpy as np
import torch

import assignkit as ak
from assignkit.data.augment import Sizing
from assignkit.data.collate import stack_images
from assignkit.data.images import read_image

IMAGE_SIZE = 320


def displace_boxes(split, rng):
    """Shift a fifth of the boxes by 15% to 30% of their width and height. Return the split and their mask."""
    objects = split.objects
    is_displaced = rng.random(len(objects.labels)) < 0.2
    shift = (
        rng.uniform(0.15, 0.3, (len(is_displaced), 2))
        * rng.choice([-1, 1], (len(is_displaced), 2))
        * is_displaced[:, None]
    )
    boxes = objects.boxes + np.tile(shift * (objects.boxes[:, 2:] - objects.boxes[:, :2]), 2)
    boxes = boxes.clip(0, np.tile(split.sizes[objects.image_indices, ::-1], 2)).astype(objects.boxes.dtype)
    return replace(split, objects=replace(objects, boxes=boxes)), is_displaced


@torch.no_grad()
def collect_positives(run, split):
    """Return the object index, box weight and box loss of each positive in the unaugmented images."""
    rows = []
    for index in range(len(split)):
        sample = split[index]
        height, width = Sizing(IMAGE_SIZE).compute_size(*sample.size)
        images, sizes = stack_images([read_image(split.get_path(index)).resize((width, height))])
        labels = torch.tensor(sample.labels)
        objects = ak.Objects(torch.tensor(sample.boxes) * (width / sample.size[1]), labels, labels * 0, 1)
        stage, scene = list(run.model(images, sizes, objects, 1.0).items())[-1]
        assignment = run.loss.get_stage(stage).assign(scene)
        columns = (
            assignment.pairs.owner + split.offsets[index],
            assignment.terms["box weight"],
            assignment.terms["box loss"],
        )
        rows.append(torch.column_stack(columns))
    return torch.cat(rows).numpy().T


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="retinanet")
    parser.add_argument("--weighting", default="swn")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    dataset = ak.read_dataset(args.data)
    split, is_displaced = displace_boxes(dataset.split("train"), np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as run_directory:
        settings = {"model": args.model, "weighting": args.weighting, "steps": args.steps, "eval_every": 0}
        settings["optim"] = {"backbone_lr": 0.5}
        result = ak.train(
            replace(dataset, splits=dataset.splits | {"train": split}),
            run_directory,
            size=IMAGE_SIZE,
            **settings,
        )
        object_index, weight, loss = collect_positives(ak.load(run_directory, "cpu"), split)
    print(f"AP50 {result.ap50:.3f}\n")
    print("| boxes | count | positives | mean box loss | mean box weight |\n|---|--:|--:|--:|--:|")
    for name, object_mask in {"clean": ~is_displaced, "displaced": is_displaced}.items():
        positive_mask = object_mask[object_index.astype(int)]
        means = f"{loss[positive_mask].mean():.3f} | {weight[positive_mask].mean():.3f}"
        print(f"| {name} | {object_mask.sum()} | {positive_mask.sum()} | {means} |")


if __name__ == "__main__":
    main()
