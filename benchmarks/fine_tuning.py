"""A short training from an earlier run against one from the ImageNet backbone, on paired seeds.

python benchmarks/fine_tuning.py RUN DATA [--steps 100] [--size 160] [--seeds 3]
"""

import argparse
import tempfile
from statistics import mean

import assignkit as ak


def measure_ap(data, **settings):
    """Return the validation AP of the final weights, in percent."""
    with tempfile.TemporaryDirectory() as directory:
        return 100 * ak.train(data, directory, eval_every=0, quiet=True, **settings).ap


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", help="a run on another dataset")
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--size", type=int, default=160)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    strides = ak.load(arguments.run, "cpu").config.network.strides  # so that both sides train the same model
    settings = {"steps": arguments.steps, "size": arguments.size, "network.strides": strides}
    rows = []
    print("| Seed | AP from ImageNet | AP from the run |\n|---|--:|--:|")
    for seed in range(arguments.seeds):
        baseline = measure_ap(arguments.data, seed=seed, **settings)
        fine_tuned = measure_ap(arguments.data, seed=seed, weights=arguments.run, **settings)
        rows.append((baseline, fine_tuned))
        print(f"| {seed} | {baseline:.1f} | {fine_tuned:.1f} |", flush=True)
    print("| Mean | {:.1f} | {:.1f} |".format(*map(mean, zip(*rows, strict=True))))


if __name__ == "__main__":
    main()
