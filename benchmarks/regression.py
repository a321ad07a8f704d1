"""Our CPU time beside that of an older checkout, alternating in one process on one thread.

python benchmarks/regression.py OLD_CHECKOUT/src [--methods atss tal] [--workloads coco crowd]
"""

import argparse
import importlib
import os
import statistics
import sys
import time
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("ASSIGNKIT_SHARED", ROOT.parent / "shared"))
sys.path[:0] = [str(ROOT), str(SHARED / "peers")]
sys.dont_write_bytecode = True

import torch  # noqa: E402

from benchmarks import cases  # noqa: E402


def import_baseline(source_directory):
    """Import a second copy of assignkit. Return its modules by name, and leave the first copy in `sys.modules`."""

    def remove_modules():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("assignkit")}

    cases.ak.list_methods()
    current_modules = remove_modules()
    with patch.object(sys, "path", [source_directory, *sys.path]):
        importlib.import_module("assignkit").list_methods()
    baseline_modules = remove_modules()
    sys.modules.update(current_modules)
    return baseline_modules


def measure_milliseconds(calls, seconds):
    """Return the median thread CPU time of each of `calls`, after a warm-up."""
    times, end = [[] for _ in calls], time.thread_time() + seconds
    while len(times[0]) < 4 or time.thread_time() < end:
        for call, samples in zip(calls, times, strict=True):
            start = time.thread_time()
            call()
            samples.append(1e3 * (time.thread_time() - start))
    return [statistics.median(samples[1:]) for samples in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("baseline_src")
    parser.add_argument("--methods", nargs="+", default=list(cases.CASES), choices=list(cases.CASES))
    parser.add_argument("--workloads", nargs="+", default=["coco", "yolo", "crowd", "detr", "detr-crowd"])
    parser.add_argument("--seconds", type=float, default=0.6, help="for each cell")
    args = parser.parse_args()
    torch.set_num_threads(1)
    baseline_modules = import_baseline(args.baseline_src)
    print("| Method | Our time over the baseline's, and in ms |\n|---|---|")
    for name in args.methods:
        case, cells = cases.CASES[name], []
        for workload in filter(case.supports, args.workloads):
            batches = case.create_batches(workload, SHARED, 0, "cpu")
            baseline = baseline_modules["assignkit"]
            try:
                with patch.dict(sys.modules, baseline_modules), patch.object(cases, "ak", baseline):
                    baseline_call = case.create_own_call(batches)
                    baseline_call()  # Its first call resolves annotations through sys.modules.
            except baseline_modules["assignkit.errors"].InputError:
                cells.append(f"{workload} is not supported by the baseline")
                continue
            before, after = measure_milliseconds([baseline_call, case.create_own_call(batches)], args.seconds)
            cells.append(f"{workload} {after / before:.2f} ({after:.1f})")
        print(f"| `{name}` | {', '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
