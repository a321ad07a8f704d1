"""Assigners and losses on CUDA beside their peers, eager and replayed as a graph, in one run.

python benchmarks/gpu_kernels.py [--methods tal autoassign+loss] [--workloads yolo crowd] [--profile]
"""

import argparse
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("ASSIGNKIT_SHARED", ROOT.parent / "shared"))
sys.path[:0] = [str(ROOT), str(SHARED / "peers")]
sys.dont_write_bytecode = True

import torch  # noqa: E402

import assignkit as ak  # noqa: E402
from benchmarks.cases import CASES  # noqa: E402


def measure_milliseconds(call, seconds):
    """Return the median time of a call and a synchronization, after a warm-up call."""
    call()
    torch.cuda.synchronize()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def measure_megabytes(call):
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - allocated) / 1e6


def capture_graph(call):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def print_profile(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    for event in sorted(profile.key_averages(), key=lambda x: -x.device_time_total)[:6]:
        print(f"    {event.device_time_total:7.0f} us  {event.count:3}x  {event.key[:110]}", file=sys.stderr)


def measure_row(case, workload, args):
    batches = case.create_batches(workload, SHARED, 0, "cuda")
    own_call, peer = case.create_own_call(batches), case.create_peer_call(batches)
    peer_time, eager_time = (measure_milliseconds(call, args.seconds) for call in (peer, own_call))
    if ak.ops.get_backend_name("cuda") != "triton":
        raise RuntimeError("The kernels failed their check, and the torch backend ran.")
    replay_time = measure_milliseconds(capture_graph(own_call), args.seconds)
    cells = [f"{peer_time:.1f}", *(f"{x:.2f} ({peer_time / x:.1f}x)" for x in (eager_time, replay_time))]
    if args.profile:
        print_profile(own_call)
    return [*cells, f"{measure_megabytes(own_call):.1f}", f"{measure_megabytes(peer):.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    published_peers = [name for name, case in CASES.items() if not case.peer.startswith("dense.")]
    parser.add_argument("--methods", nargs="+", default=published_peers, choices=list(CASES))
    parser.add_argument("--workloads", nargs="+", default=["yolo", "crowd", "coco", "detr"])
    parser.add_argument("--seconds", type=float, default=0.2, help="for each timing")
    parser.add_argument("--profile", action="store_true", help="also print the slowest kernels")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Method | Peer | Workload | Peer, ms | Eager, ms | Replayed, ms | MB | Peer, MB |")
    print(f"|---|---|---|{'--:|' * 5}")
    for name in args.methods:
        for workload in filter(CASES[name].supports, args.workloads):
            try:
                cells = measure_row(CASES[name], workload, args)
            except (RuntimeError, TypeError) as error:  # mmcv-lite has no CUDA focal loss.
                cells = [f"failed: {str(error).splitlines()[0]}"]
            print(f"| `{name}` | {CASES[name].peer} | {workload} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
