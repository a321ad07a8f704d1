"""Each size of the dense model at equal steps: its validation AP, and the latency of `predict` for one image.

python benchmarks/model_sizes.py DATA OUT [--presets small large] [--set KEY=VALUE]

A finished run in OUT is reused.
"""

import argparse
from pathlib import Path
from statistics import median
from time import perf_counter

from PIL import Image

import assignkit as ak
from assignkit.runs.device import keep_freed_memory
from assignkit.runs.settings import parse_overrides

SETTINGS = {"size": 224, "steps": 200, "eval_every": 0, "network.strides": (8, 16, 32)}
IMAGE_COUNT = 30


def measure_latency_ms(run, images):
    durations = []
    for image in images:
        start = perf_counter()
        ak.predict(run, image, quiet=True)
        durations.append(perf_counter() - start)
    return 1000 * median(durations)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--presets", nargs="+", default=["small", "medium", "large"])
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    keep_freed_memory()  # as the commands do
    dataset, settings = ak.read_dataset(arguments.data), SETTINGS | parse_overrides(arguments.set)
    images = [Image.open(dataset.split("val").get_path(index)).convert("RGB") for index in range(IMAGE_COUNT)]
    print("| Preset | Backbone | Parameters, millions | AP | AP50 | ms |\n|---|---|--:|--:|--:|--:|")
    for preset in arguments.presets:
        directory = arguments.out / preset
        options = {"resume": True} if directory.exists() else {"preset": preset, **settings}
        result = ak.train(dataset, directory, quiet=True, **options)
        run = ak.load(directory)
        parameter_count = sum(parameter.numel() for parameter in run.model.parameters())
        print(
            f"| `{preset}` | `{run.config.network.backbone}` | {parameter_count / 1e6:.1f} | {100 * result.ap:.1f} "
            f"| {100 * result.ap50:.1f} | {measure_latency_ms(run, images):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
