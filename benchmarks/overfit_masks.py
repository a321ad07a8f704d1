"""Overfit Mask R-CNN on eight images: an end-to-end check of mask loading, training and evaluation.

python benchmarks/overfit_masks.py DATA [--weighting swn] [--steps 200]
"""

import argparse
import tempfile
from dataclasses import replace

import numpy as np

import assignkit as ak

NO_AUGMENTATION = {"mosaic": 0, "scale": (1, 1), "flip": 0, "color": 0}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--weighting")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    dataset = ak.read_dataset(args.data, masks=True)
    subset = dataset.split("train").take(np.flatnonzero(dataset.split("train").objects.counts)[:8])
    dataset = replace(dataset, splits={"train": subset, "val": subset})
    settings = {"model": "mask-rcnn", "weighting": args.weighting, "steps": args.steps, "size": 320}
    with tempfile.TemporaryDirectory() as directory:
        run = ak.train(dataset, directory, augment=NO_AUGMENTATION, eval_every=0, quiet=True, **settings)
    print(f"{len(subset.labels)} objects, {run.seconds:.0f} s")
    print(f"box AP50 {run.ap50:.3f}, mask AP50 {run.mask_ap50:.3f}")


if __name__ == "__main__":
    main()
