"""Allocates the results of the solvers' kernels, and launches them."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from torch import Tensor

from assignkit.ops.backends.triton.evaluation import bind_function
from assignkit.ops.backends.triton.launch import BLOCK_SCALE, Generated, launch_kernel
from assignkit.ops.backends.triton.programs import pack_tensors
from assignkit.ops.candidates import Candidates
from assignkit.ops.pair_view import PairFunction
from assignkit.structures import Scene

BLOCK = 256 * BLOCK_SCALE


def evaluate_all_pairs(scene: Scene, function: PairFunction, inputs: Mapping[str, Any]) -> Tensor:
    program, tensors = bind_function(Candidates(scene), function, inputs)
    values, count = scene.objects.boxes.new_empty(len(scene.objects), scene.shape[1]), scene.shape[1]
    arguments = (pack_tensors(tensors), scene.objects.image, values), count, Generated(program.forward_source)
    launch_kernel("all_pairs_kernel", scene.device, (len(values), -(-count // BLOCK)), *arguments, BLOCK)
    return values


def solve_linear_assignment(cost: Tensor, offsets: Tensor) -> Tensor:
    matches, column_count = offsets.new_full(cost.shape[:2], -1), cost.shape[2]
    # Each lane holds at most one match, and 64 bits for columns.
    block = 1 << (max(min(column_count, max(len(cost), 1024)), -(-column_count // 64), 128) - 1).bit_length()
    arguments = (cost.shape[1], len(offsets) - 1), (cost.contiguous(), offsets, matches), column_count, block
    launch_kernel("linear_assignment_kernel", cost.device, *arguments, num_warps=min(32, block // 128))
    return matches


def scale_plan(plan: Tensor, indices: Tensor, supply: Tensor, demand: Tensor, count: int) -> list[Tensor]:
    totals = [x.new_full((count, len(x)), 1e-300) for x in (supply, demand)]
    masses, grid, previous = (supply, demand), (-(-len(plan) // BLOCK),), supply
    for iteration, axis in product(range(count), (0, 1)):
        tensors = plan, indices[axis], indices[1 - axis], masses[axis], previous, totals[1 - axis][iteration]
        launch_kernel("scale_plan_kernel", plan.device, grid, tensors, len(plan), BLOCK)
        previous = tensors[-1]
    return [(mass / total[-1]).log_() for mass, total in zip(masses, totals, strict=True)]


def fit_gaussian_mixture(samples: Tensor, mask: Tensor) -> Tensor:
    result, block = samples.new_empty(2, *samples.shape), 1 << (max(32, samples.shape[1]) - 1).bit_length()
    arguments = (len(samples),), (samples.contiguous(), mask.contiguous(), result), samples.shape[1], block
    launch_kernel("gaussian_mixture_kernel", samples.device, *arguments, num_warps=min(32, -(-block // 256)))
    return result
