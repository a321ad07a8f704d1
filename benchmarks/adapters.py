"""Time frameworks with and without `ak.attach`, in one process, on one thread. See docs/benchmarks.md for the setup.

python benchmarks/adapters.py [--cases yolo11n Detr] [--workloads yolo] [--device cuda]
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(Path(os.environ.get("ASSIGNKIT_SHARED", ROOT.parent / "shared")) / "peers")]
# The allocator keeps freed memory, which saves the frameworks' dense tensors their page faults.
ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000", "YOLO_OFFLINE": "true"}
if __name__ == "__main__" and not ENVIRONMENT.items() <= os.environ.items():
    os.execve(sys.executable, sys.orig_argv, os.environ | ENVIRONMENT)

import torch  # noqa: E402
from workloads import WORKLOADS  # noqa: E402

from benchmarks.adapter_calls import CASES  # noqa: E402
from benchmarks.batches import EXTREMES  # noqa: E402

WARMUP_COUNT = 4  # enough calls to compile the kernels and capture the graph
# A head decodes each box relative to its own prior, and these workloads give each image at least one object.
ADAPTER_EXTREMES = [name for name in EXTREMES if name not in ("shuffled", "no-objects")]


def measure_milliseconds(call, device):
    """Return the process's CPU time, or on CUDA the wall time between two synchronizations."""
    clock, synchronize = (
        (time.perf_counter, torch.cuda.synchronize) if device == "cuda" else (time.process_time, int)
    )
    synchronize()
    start = clock()
    call()
    synchronize()
    return 1e3 * (clock() - start)


def compute_error(actual, expected):
    """Return the largest difference between two lists of tensors, relative to each tensor's largest element."""
    pairs = zip(*(x.values() if isinstance(x, dict) else x for x in (actual, expected)), strict=True)
    return max(
        float((a.detach() - b.detach()).abs().max() / b.detach().abs().max().clamp(min=1e-30))
        for a, b in pairs
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, *ADAPTER_EXTREMES, "extremes"],
        help="instead of each case's own",
    )
    parser.add_argument("--mode", default="mid", choices=["mid", "init"], help="of the predictions")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, help="default: 3, or 30 on CUDA")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(
        "| Case | Workload | Native, ms | Attached, ms | Speedup | Relative error |\n|---|---|--:|--:|--:|--:|"
    )
    for case in args.cases:
        create_calls, default_workloads = CASES[case]
        names = args.workloads or default_workloads
        for workload in [x for name in names for x in (ADAPTER_EXTREMES if name == "extremes" else [name])]:
            spec, mode = WORKLOADS.get(workload), args.mode
            if extreme := EXTREMES.get(workload):
                spec, mode = extreme.create_spec(queries=default_workloads == ["detr"]), extreme.mode
            calls = create_calls(spec, mode, args.device)
            for _ in range(WARMUP_COUNT if args.device == "cuda" else 1):
                expected, actual = (call() for call in calls)
            error = "" if expected is None else f"{compute_error(actual, expected):.0e}"
            del expected, actual
            rounds = args.rounds or (30 if args.device == "cuda" else 3)
            times = [[measure_milliseconds(call, args.device) for call in calls] for _ in range(rounds)]
            native, attached = map(statistics.median, zip(*times, strict=True))
            row = f"{native:,.1f} | {attached:,.1f} | {native / attached:.2f}x | {error}"
            print(f"| {case} | {workload} | {row} |", flush=True)


if __name__ == "__main__":
    main()
