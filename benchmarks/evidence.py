"""The tables of docs/evidence.md: `compare` on three datasets, beside the papers' results on COCO.

    python benchmarks/evidence.py OUT [--tables methods] [--datasets aquarium] [--recipe crops] [--jobs 2] [--test]

Runs that OUT already holds are not repeated. Each table's first entry is its baseline.
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np

import assignkit as ak
from assignkit.analysis.compare.ablations import ABLATIONS
from assignkit.analysis.compare.statistics import compute_differences, compute_estimates
from assignkit.data.augment import AugmentConfig

SHARED = Path(os.environ.get("ASSIGNKIT_SHARED", Path(__file__).resolve().parents[2] / "shared"))
CROP_SIZE = 160
# For each dataset: the long side of an image in the recipes "full" and "crops", and whether it is oriented.
DATASETS = {"aquarium": (320, 256, False), "hit_uav_obb": (640, 640, True), "wider_face": (640, 896, False)}

# For each entry, the published AP with a ResNet-50. docs/evidence.md gives the sources.
TABLES = {
    "methods": {"fcos": 38.7, "atss": 39.4, "simota": None, "tal": None, "autoassign": 40.5},
    "retinanet": {"maxiou": 35.9, "maxiou+swn": 37.2, "mal": 39.2},
    "ablations": {
        ABLATIONS["autoassign"][row]: ap
        for row, ap in {
            "full": 40.5,
            "no weighting": 17.7,
            "confidence only": 21.5,
            "centre only": 37.7,
            "no objectness": 39.4,
        }.items()
    },
}


def create_settings(dataset_name, recipe):
    """Return the default recipe for "full". "crops" is for a CPU: a frozen backbone, trained on small crops."""
    size, eval_size, is_oriented = DATASETS[dataset_name]
    settings = {"oriented": is_oriented, "network.strides": [8, 16, 32]}
    if recipe == "full":
        return settings | {"size": size, "batch_size": 8, "workers": 1}
    return settings | {
        "size": CROP_SIZE,
        "eval_size": eval_size,
        "batch_size": 4,
        "network.freeze_stride": 32,
        "augment.scale": [round(factor * eval_size / CROP_SIZE, 2) for factor in AugmentConfig().scale],
        "augment.mosaic_until": 1.0,
    }


def score_test_split(run_directory, dataset):
    """Return a run's AP and AP50 on the test split, which are computed once and stored in its directory."""
    path = run_directory / "test.json"
    if not path.exists():
        scores = ak.evaluate(run_directory, dataset, "test", protocol="coco", quiet=True)
        path.write_text(json.dumps([scores.ap, scores.ap50]))
    return json.loads(path.read_text())


def format_points(estimate, sign=""):
    mean, low, high = (f"{100 * value:{sign}.1f}" for value in (estimate.mean, *estimate.interval))
    return f"{mean} ({low} to {high})"


def print_table(title, published_aps, scores):
    """Print one row for each entry. `scores` is (entries, seeds, 2): AP and AP50."""
    (baseline, baseline_ap), *_ = published_aps.items()
    estimates, differences = compute_estimates(scores[..., 0]), compute_differences(scores[..., 0])
    print(f"\n| {title} | AP | AP50 | Gain over `{baseline}` | Published gain |\n|---|{'--:|' * 4}")
    for index, (entry, published_ap) in enumerate(published_aps.items()):
        gain = format_points(differences[index, 0], "+") if index else ""
        cells = [
            f"`{entry}`",
            format_points(estimates[index]),
            f"{100 * scores[index, :, 1].mean():.1f}",
            f"**{gain}**" if index and differences[index, 0].detectable else gain,
            f"{published_ap - baseline_ap:+.1f}" if index and published_ap else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def run_table(dataset_name, published_aps, args):
    dataset = ak.read_dataset(SHARED / "data" / dataset_name)
    options = {"seeds": args.seeds, "jobs": args.jobs, "steps": args.steps}
    settings = create_settings(dataset_name, args.recipe)
    comparison = ak.compare(dataset, list(published_aps), args.out / dataset_name, **options, **settings)
    results = [comparison.methods[entry] for entry in published_aps]
    scores = np.array([[result.overall[name].values for name in ("ap", "ap50")] for result in results], float)
    print_table(f"{dataset_name}, val", published_aps, scores.transpose(0, 2, 1))
    if args.test and "test" in dataset.splits:
        scores = np.array([[score_test_split(run, dataset) for run in result.runs] for result in results])
        print_table(f"{dataset_name}, test", published_aps, scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tables", nargs="+", default=["methods"], choices=list(TABLES))
    parser.add_argument("--entries", nargs="+", help="a table of these entries instead")
    parser.add_argument("--datasets", nargs="+", default=list(DATASETS), choices=list(DATASETS))
    parser.add_argument("--recipe", default="full", choices=["crops", "full"])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--test", action="store_true", help="also score the test splits")
    args = parser.parse_args()
    for table in [dict.fromkeys(args.entries)] if args.entries else map(TABLES.get, args.tables):
        for dataset_name in args.datasets:
            run_table(dataset_name, table, args)


if __name__ == "__main__":
    main()
