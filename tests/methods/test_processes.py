"""Two processes give the gradient of one that holds both batches."""

import torch

import assignkit as ak
from tests.forks import join_process_group, run_processes
from tests.methods.comparison import assert_same_values, run_method
from tests.scenes import make_scene, select_image

COUNTS = [(0, 7), (1, 20), (0, 0)]
METHODS = [*ak.list_methods(), "autoassign:objectness=explicit", "paa:variant=mmdet"]
CASES = [(name, counts) for name in METHODS for counts in COUNTS]


def run_worker(rank, directory):
    join_process_group(rank, directory)
    results = [
        run_method(name, select_image(make_scene(counts=counts), rank), min_positives=1)[1]
        for name, counts in CASES
    ]
    torch.save(results, directory / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def average_ranks(first, second):
    """Average two processes' terms or gradients as data-parallel training does. Outputs are concatenated."""
    assert first.keys() == second.keys()
    shared = [key for key in first if first[key].dim() == 0 or key.startswith("center_prior")]
    return {k: (first[k] + second[k] if k in shared else torch.cat([first[k], second[k]])) / 2 for k in first}


def test_two_processes_equal_one(tmp_path):
    assert run_processes(run_worker, (0, tmp_path), (1, tmp_path)) == [0, 0]
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    failures = []
    for (name, counts), first, second in zip(CASES, *ranks, strict=True):
        joined = [average_ranks(*parts) for parts in zip(first, second, strict=True)]
        try:
            assert_same_values(joined, run_method(name, make_scene(counts=counts), min_positives=1)[1])
        except AssertionError as error:
            failures.append(f"{name} with {counts} objects: {error}")
    assert not failures, "\n".join(failures)
