"""Times `ak.ops.solve_linear_assignment` beside other solvers, on the costs of six decoder layers.

    python benchmarks/linear_assignment.py --device cuda

torch-linear-assignment and its fork torch-hungarian have one import name: the installed one is timed. They get a
padded matrix that is built outside the timed call.
"""

import argparse
import statistics
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

import assignkit as ak


def create_costs(counts, query_count, device, layer_count=6):
    """Return (G, layers, Q) the Hungarian costs of random boxes and logits, and the objects' offsets."""
    torch.manual_seed(0)

    def draw_boxes(*shape):
        corner, size = torch.rand(2, *shape, 2, device=device)
        return torch.cat([corner * 800, corner * 800 + size * 200 + 8], -1)

    image = torch.repeat_interleave(torch.tensor(counts))
    objects, costs = ak.Objects(draw_boxes(len(image)), image % 3, image, len(counts)), []
    for _ in range(layer_count):
        logits = torch.randn(len(counts), query_count, 3, device=device) - 3
        scene = ak.Scene(objects, None, ak.Predictions(logits, draw_boxes(*logits.shape[:2])), (1024, 1024))
        costs.append(ak.create_assigner("hungarian").compute_cost(scene))
    return torch.stack(costs, 1), objects.offsets


def solve_with_scipy(cost, offsets):
    with ak.ops.use_backend("torch"):
        return ak.ops.solve_linear_assignment(cost, offsets)


def create_solvers(cost, offsets, counts):
    """Return for each name a call, and a function that converts its result to (G, layers) columns."""
    solvers = {
        "assignkit": (partial(ak.ops.solve_linear_assignment, cost, offsets), torch.clone),
        "SciPy": (partial(solve_with_scipy, cost, offsets), torch.clone),
    }
    with suppress(ImportError):
        from torch_linear_assignment import batch_linear_assignment

        def remove_padding(columns):
            images = columns.unflatten(0, (len(counts), -1)).mT
            return torch.cat([image[:count] for image, count in zip(images, counts, strict=True)])

        padded = torch.nn.utils.rnn.pad_sequence(cost.split(counts), batch_first=True)
        padded = padded.transpose(1, 2).flatten(0, 1).contiguous()
        solvers["torch_linear_assignment"] = partial(batch_linear_assignment, padded), remove_padding
    return solvers


def measure_milliseconds(call, repeats):
    """Return the median wall time, including a copy of one value that waits for the device."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()[0, 0].item()
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    workloads = {
        "16 images, 1 to 30 objects, 300 queries": ([1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 12, 15, 30], 300),
        "4 images, 500 objects, 900 queries": ([500] * 4, 900),
        "4 images, 150 objects, 100 queries": ([150] * 4, 100),
    }
    print("| Workload | Solver | ms | Total cost |\n|---|---|--:|--:|")
    for workload, (counts, query_count) in workloads.items():
        cost, offsets = create_costs(counts, query_count, args.device)
        for name, (call, convert) in create_solvers(cost, offsets, counts).items():
            columns = convert(call())[..., None]
            total = cost.gather(2, columns.clamp(min=0)).where(columns >= 0, 0).double().sum()
            print(
                f"| {workload} | {name} | {measure_milliseconds(call, args.repeats):.2f} | {total:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
