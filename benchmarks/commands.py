"""The wall time of every command, relative to importing PyTorch.

    python benchmarks/commands.py DATA [--only eval predict] [--repeats 3]

The model is the default one at 320 px. It is trained so briefly that the maximum number of boxes enters NMS.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic

import assignkit as ak

BASELINE = 'python -c "import torch"'
STEP_COUNT = 10
MAX_PHOTO_COUNT = 100


def build_command_lines(data, work_directory):
    """Return Python's arguments for each row. The train row writes the run that later rows read."""
    val, run, photos = ak.read_dataset(data).split("val"), work_directory / "run", work_directory / "photos"
    photos.mkdir()
    files = [
        shutil.copy(val.get_path(index), photos / f"{index}{val.get_path(index).suffix}")
        for index in range(min(len(val), MAX_PHOTO_COUNT))
    ]
    size_flags, compare_flags = ["--size", 320, "--set"], ["--methods", "atss,autoassign", "--seeds", 1]
    commands = {
        "--help": ["--help"],
        "check": ["check", data],
        f"train, {STEP_COUNT} steps and validation": [
            "train",
            data,
            "--out",
            run,
            *size_flags,
            f"steps={STEP_COUNT}",
        ],
        f"eval, {len(val)} images": ["eval", run, data],
        "predict, 1 image": ["predict", run, files[0]],
        f"predict, {len(files)} images": ["predict", run, photos],
        "audit, 3 methods": ["audit", data, "--methods", "atss,simota,autoassign", "--size", 320],
        "inspect": ["inspect", run],
        "compare, 2 methods, 2 steps each": ["compare", data, *compare_flags, *size_flags, "steps=2"],
        "export": ["export", run],
    }
    return {BASELINE: ["-c", "import torch"]} | {
        title: ["-m", "assignkit", *map(str, arguments)] for title, arguments in commands.items()
    }


def measure_seconds(arguments, work_directory):
    start = monotonic()
    process = subprocess.run(
        [sys.executable, *arguments], cwd=work_directory, capture_output=True, text=True, check=False
    )
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{process.stderr}")
    return monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="commands besides train, whose run they need")
    parser.add_argument("--repeats", type=int, default=1, help="the median is shown")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        work_directory, baseline_seconds = Path(directory), None
        rows = build_command_lines(args.data.resolve(), work_directory)
        measure_seconds(
            ["-m", "compileall", "-q", *ak.__path__], work_directory
        )  # as an installed package is
        measure_seconds(["-c", "import timm"], work_directory)  # brings the libraries into the disk cache
        print("| command | seconds | relative to the import |\n|---|--:|--:|")
        for title, arguments in rows.items():
            if not title.startswith((BASELINE, "train", *args.only)):
                continue
            samples = []
            for _ in range(args.repeats):
                if title.startswith("train"):
                    shutil.rmtree(work_directory / "run", ignore_errors=True)
                samples.append(measure_seconds(arguments, work_directory))
            seconds = statistics.median(samples)
            baseline_seconds = baseline_seconds or seconds
            print(f"| {title} | {seconds:.1f} | {seconds / baseline_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
