"""Time and memory beside the peers, in one run, on one thread. docs/benchmarks.md says how to set it up.

    python benchmarks/speed.py [--methods atss autoassign+loss] [--workloads coco extremes] [--memory] [--device cuda]

Both sides get the same tensors and alternate, so that a change in the machine's load affects both.
"""

import argparse
import os
import statistics
import sys
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}  # avoids page faults in the peers
if __name__ == "__main__" and not MALLOC.items() <= os.environ.items():
    os.execve(sys.executable, sys.orig_argv, os.environ | MALLOC)

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("ASSIGNKIT_SHARED", ROOT.parent / "shared"))
sys.path[:0] = [str(ROOT), str(SHARED / "peers")]
sys.dont_write_bytecode = True

import torch  # noqa: E402
from measure import Counter, HostCopies, isolated  # noqa: E402

from benchmarks.batches import EXTREMES, STANDARD  # noqa: E402
from benchmarks.cases import CASES  # noqa: E402


def count_resources(call):
    """Return the peak MB, the operator count and the synchronization count of one call."""
    counter = Counter()
    with HostCopies(counter), counter:
        call()
    return counter.peak / 1e6, counter.ops, counter.syncs


def count_own_resources(case, batches):
    """Return the peak MB on a CPU, NumPy's arrays included, and the counts of the Triton backend."""
    call = case.create_own_call(batches)
    call()  # builds the grid's tables, as the peers' anchors are built beforehand
    tracemalloc.start()
    megabytes, *_ = count_resources(call)
    arrays = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    call = case.create_own_call(batches, "meta")  # the Triton backend, without its kernel launches
    call()
    return megabytes + arrays, *count_resources(call)[1:]


def measure_call(call, device):
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return 1e3 * (time.perf_counter() - start)


def measure_times(case, workload, args, *, with_peer):
    """Return the median milliseconds of our call and of the peer's, and the memory-bandwidth bound."""
    batches = case.create_batches(workload, SHARED, args.seed, args.device)
    own_call, copy = case.create_own_call(batches), case.create_copy_call(batches)
    peer = case.create_peer_call(batches) if with_peer else None
    if peer:
        peer()  # Its first call would pay for the memory that later ones reuse.
    slow = measure_call(own_call, args.device) > 1e3 * args.seconds
    own_times, peer_times, start = [], [], time.perf_counter()
    while not own_times or time.perf_counter() - start < args.seconds:
        if peer:  # A quick call is timed with warm caches, as ours is.
            first = measure_call(peer, args.device)
            peer_times += [measure_call(peer, args.device) for _ in range(7)] if first < 20 else [first]
        own_times += [measure_call(own_call, args.device) for _ in range(1 if slow else 7)]
    bound_times = [measure_call(copy, args.device) for _ in range(3)]
    return {
        "ms": statistics.median(own_times),
        "peer": peer and statistics.median(peer_times),
        "bound": min(bound_times),
    }


def measure_resources(case, workload, args, *, with_peer):
    batches = case.create_batches(workload, SHARED, args.seed, args.device)
    return {
        "ours": count_own_resources(case, batches),
        "peer": with_peer and count_resources(case.create_peer_call(batches)),
    }


def run_isolated(measure, case, workload, args):
    """Run `measure` in a new process, with the peer if that fits in memory."""
    for with_peer in [False] if args.alone or workload in case.too_big else [True, False]:
        job = partial(measure, case, workload, args, with_peer=with_peer)
        row = isolated(job, gigabytes=14, timeout=300) if args.device == "cpu" else job()
        if row.get("error") != "memory":
            break
    return row


def format_speed(row):
    ratio = f"**{_format_number(row['peer'] / row['ms'])}x** " if row["peer"] else ""
    return f"{ratio}{_format_number(row['ms'])} ms"


def format_bound(row):
    return f"{_format_number(row['ms'] / row['bound'])}x"


def format_memory(row):
    megabytes, operators, synchronizations = row["ours"]
    peer = f" ({row['peer'][0]:.0f})" if row["peer"] else ""
    return f"{megabytes:.0f}{peer}, {operators}, {synchronizations}"


def _format_number(value):
    return f"{value:.{0 if value >= 20 else 1 if value >= 1 else 2}f}"


def print_table(title, rows, cell):
    columns = list(dict.fromkeys(workload for cells in rows.values() for workload in cells))
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, cells in rows.items():
        texts = [cells[x].get("error") or cell(cells[x]) if x in cells else "" for x in columns]
        print(f"| `{name}` | {' | '.join(texts)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument(
        "--workloads", nargs="+", default=STANDARD, choices=[*STANDARD, *EXTREMES, "extremes"]
    )
    parser.add_argument(
        "--memory", action="store_true", help="count memory, operators and synchronizations instead"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each cell")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--alone", action="store_true", help="do not run the peers")
    args = parser.parse_args()
    workloads = [x for name in args.workloads for x in (EXTREMES if name == "extremes" else [name])]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import peers  # noqa: F401  (once, before the cells fork)

    count_resources(lambda: torch.ones(1))  # the counter's own imports
    rows = {name: {} for name in args.methods}
    for name, cells in rows.items():
        for workload in filter(CASES[name].supports, workloads):
            cells[workload] = run_isolated(
                measure_resources if args.memory else measure_times, CASES[name], workload, args
            )
            print(name, workload, cells[workload], file=sys.stderr, flush=True)
    if args.memory:
        print_table("MB (the peer's), operators, synchronizations", rows, format_memory)
    else:
        print_table("Speed-up, our time", rows, format_speed)
        print_table("Our time over the bandwidth bound", rows, format_bound)


if __name__ == "__main__":
    main()
