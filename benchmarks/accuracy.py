"""Validation AP of methods under the default recipe, through the `train` command, as a table.

python benchmarks/accuracy.py DATA --minutes 5 [--methods autoassign "--model faster-rcnn --weighting swn"] [--size 320]
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time

import assignkit as ak


def build_method_flags(entry):
    """Return the `train` flags for `entry`: a method name, or a string of flags."""
    return shlex.split(entry) if entry.startswith("--") else ["--method", entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--minutes", required=True)
    parser.add_argument("--methods", nargs="+", default=ak.list_methods())
    parser.add_argument("--size", default="320")
    parser.add_argument("--seed", default="0")
    args = parser.parse_args()
    print("| method | AP | AP50 | epochs | seconds, start to exit | data loading |")
    print("|---|--:|--:|--:|--:|--:|")
    for method in args.methods:
        with tempfile.TemporaryDirectory() as out:
            flags = [
                *build_method_flags(method),
                "--minutes",
                args.minutes,
                "--size",
                args.size,
                "--seed",
                args.seed,
            ]
            command = [sys.executable, "-m", "assignkit", "train", args.data, "--out", out, "--json", *flags]
            start = time.monotonic()
            process = subprocess.run(command, capture_output=True, text=True, check=False)
        if process.returncode:
            print(f"| {method} | failed: {process.stderr.strip().splitlines()[-1]} |", flush=True)
            continue
        run, seconds = json.loads(process.stdout), time.monotonic() - start
        cells = f"{run['ap']:.3f} | {run['ap50']:.3f} | {run['epochs']:.1f} | {seconds:.0f} | {run['data_wait']:.1%}"
        print(f"| {method} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
