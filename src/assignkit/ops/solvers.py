"""Batched solvers, in float64 where the device supports it. On the Triton backend they never synchronize."""

from typing import Any

import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.ops.backend import get_backend
from assignkit.ops.pair_view import PairFunction
from assignkit.ops.primitives import find_indices
from assignkit.ops.segment import segment_logsumexp
from assignkit.structures import Pairs, Scene


def to_float64(values: Tensor) -> Tensor:
    """Return `values` in float64, or in float32 on MPS, which lacks that type."""
    return values.float() if values.is_mps else values.double()


@torch.no_grad()
def evaluate_all_pairs(scene: Scene, function: PairFunction, **inputs: Any) -> Tensor:
    """Return (G, N) float32 `function` of each object with each prior of its image, without gradient.

    The result is infinite at invalid priors. `inputs` are as in `evaluate_pairs`, without `PerPair`.
    """
    values, valid = get_backend(scene.device).evaluate_all_pairs(scene, function, inputs), scene.valid
    return values if valid is None else values.masked_fill_(~valid[scene.objects.image], torch.inf)


def solve_linear_assignment(cost: Tensor, offsets: Tensor) -> Tensor:
    """Match as many rows as possible to distinct columns, at the lowest total cost.

    The torch backend calls SciPy. The backends may differ in which of several optimal matchings they return.

    Args:
        cost: (R, ..., N). Each index of the middle axes, such as a layer, is an independent problem. An entry that is
            not finite is never matched.
        offsets: (B + 1,) ascending, from 0 to at most R, such as `Objects.offsets`. The rows from `offsets[b]` to
            `offsets[b + 1]` are matched independently of all others.

    Returns:
        (R, ...) int64, each row's column. It is -1 for an unmatched row, and from row `offsets[B]` on.
    """
    if cost.dim() < 2 or offsets.dim() != 1:
        raise InputError(f"cost must be (R, ..., N), offsets (B + 1,), got {cost.shape} and {offsets.shape}.")
    problems = cost.detach().to(torch.promote_types(cost.dtype, torch.float32)).unsqueeze(1).flatten(1, -2)
    offsets = offsets.to(cost.device, torch.int64).clamp(0, len(cost))
    return get_backend(cost.device).solve_linear_assignment(problems, offsets).view(cost.shape[:-1])


def match_pairs(scene: Scene, pairs: Pairs, gain: Tensor) -> Pairs:
    """Match each object to a distinct valid prior, maximizing the total gain.

    The cost matrix has columns only for the priors in `pairs`, plus enough priors for a complete matching.

    Args:
        pairs, gain: Candidates, which may repeat, and their finite, nonnegative gains. Other pairs have the gain 0.

    Returns:
        (G,) pairs, masked for the objects that exceed the number of valid priors.
    """
    image, index = scene.objects.image, torch.arange(scene.shape[1], device=scene.device)
    valid = index.new_ones(scene.shape, dtype=torch.bool) if scene.valid is None else scene.valid
    is_column = valid.cumsum(1) <= scene.objects.offsets.diff()[:, None]  # enough for a complete matching
    is_column = is_column.flatten().index_fill_(0, pairs.slot.flatten(), True).view_as(valid) & valid
    column_end = is_column.cumsum(1)
    index = find_indices(index < column_end[:, -1].max().clamp(min=1))
    cost = gain.new_zeros(len(image), len(index)).masked_fill_(index >= column_end[image, -1:], torch.inf)
    entry = column_end.take(pairs.slot).sub_(1).clamp_(min=0).add_(pairs.owner, alpha=len(index)).flatten()
    cost.view(-1).scatter_reduce_(0, entry, pairs.fill_padding(-gain, torch.inf).flatten(), "amin")
    column = solve_linear_assignment(cost, scene.objects.offsets)
    prior = torch.searchsorted(column_end, (index + 1).repeat(len(valid), 1))[image, column] * (column >= 0)
    return Pairs.from_indices(scene, torch.arange(len(image), device=scene.device), prior, column >= 0)


def solve_sinkhorn(
    log_kernel: Tensor, indices: Tensor, supply: Tensor, demand: Tensor, iterations: int, f: Tensor
) -> tuple[Tensor, Tensor]:
    """Solve sparse entropic optimal transport (Cuturi, 2013). Each iteration scales the columns, then the rows.

    Args:
        log_kernel: (E,) -cost / epsilon of each entry, and -inf for padding.
        indices: (2, E) int64, the row and the column of each entry.
        supply, demand: (R,) and (C,) the totals of the rows, met exactly, and of the columns, met on convergence.
        iterations: At least 1. There is no convergence test.
        f: (R,) the initial row potential. Zeros are the usual choice.

    Returns:
        The potentials f, (R,), and g, (C,). The plan is exp(log_kernel + f[row] + g[column]).
    """
    log_kernel, supply, demand = (to_float64(x.detach()).contiguous() for x in (log_kernel, supply, demand))
    row, column = indices = indices.contiguous()
    g = demand.log() - segment_logsumexp(log_kernel + f[row], column, len(demand)).nan_to_num_(0, 0, 0)
    f = supply.log() - segment_logsumexp(log_kernel + g[column], row, len(supply)).nan_to_num_(0, 0, 0)
    # The totals are now near their targets, so the factors of 10 iterations stay in range without logarithms.
    for done in range(1, iterations, 10):
        plan = (log_kernel + f.index_select(0, row)).add_(g.index_select(0, column)).exp_()
        steps = get_backend(row.device).scale_plan(plan, indices, supply, demand, min(10, iterations - done))
        f, g = f + steps[0], g + steps[1]
    return f, g


def fit_gaussian_mixture(samples: Tensor, mask: Tensor) -> Tensor:
    """Fit two Gaussians to each row of (G, K) `samples`, where `mask` is True, by scikit-learn's EM algorithm.

    The components start at the row's minimum and maximum, with variance 1 and equal weights. A row stops when its
    mean log density changes by less than 0.001, or after 100 iterations.

    Returns:
        (2, G, K) the logarithm of each component's weighted density at each sample. It is undefined at padding.
    """
    return get_backend(samples.device).fit_gaussian_mixture(to_float64(samples.detach()), mask)
