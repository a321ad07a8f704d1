"""Differentiable reductions of flat values by group, and of pairs by object. An empty group gives 0."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from assignkit.ops.gather import gather_rows
from assignkit.ops.ranking import encode_ranks
from assignkit.structures import Pairs, Scene
from assignkit.structures.assignment import PADDING_SEGMENT_COUNT

MIN_EXPONENT = -87.0  # Below this, exp gives subnormal numbers, which take a CPU 10 to 30 times as long.


def exp_or_zero(values: Tensor) -> Tensor:
    """Return exp(values), with 0 in place of subnormal numbers."""
    return values.clamp(min=MIN_EXPONENT).exp() * (values > MIN_EXPONENT)


def segment_sum(values: Tensor, group: Tensor, size: int) -> Tensor:
    """Return (size,) the sum of the (P,) `values` of each index in the (P,) `group`."""
    if values.is_cuda and values.dtype == torch.float32:
        # The order of atomic additions varies. In float64 it almost never changes the rounded sum or a tie.
        return segment_sum(values.double(), group, size).float()
    return values.new_zeros(size).scatter_add_(0, group, values)


def segment_max(values: Tensor, group: Tensor, size: int) -> Tensor:
    """As `segment_sum`, for the maximum."""
    return values.new_zeros(size).scatter_reduce_(0, group, values, "amax", include_self=False)


def segment_min(values: Tensor, group: Tensor, size: int) -> Tensor:
    """As `segment_sum`, for the minimum."""
    return values.new_zeros(size).scatter_reduce_(0, group, values, "amin", include_self=False)


def segment_logsumexp(values: Tensor, group: Tensor, size: int) -> Tensor:
    """As `segment_sum`, for the logarithm of the sum of exponentials."""
    maximum = segment_max(values.detach(), group, size)
    total = segment_sum((values - gather_rows(maximum, group)).clamp(min=MIN_EXPONENT).exp(), group, size)
    return (total + (total == 0)).log() + maximum


def _reduce_per_object(reduce: Callable[..., Tensor], scene: Scene, pairs: Pairs, values: Tensor) -> Tensor:
    """Return (G,) the reduction of each object's `values`, which have the shape of `pairs`. Padding is skipped."""
    if not pairs.is_padded:
        return reduce(values.flatten(), pairs.owner.flatten(), len(scene.objects))
    return reduce(values.flatten(), pairs.segment, PADDING_SEGMENT_COUNT + len(scene.objects))[
        PADDING_SEGMENT_COUNT:
    ]


sum_per_object = partial(_reduce_per_object, segment_sum)
max_per_object = partial(_reduce_per_object, segment_max)
min_per_object = partial(_reduce_per_object, segment_min)
logsumexp_per_object = partial(_reduce_per_object, segment_logsumexp)


def mark_top_pairs(scene: Scene, pairs: Pairs, score: Tensor, k: int) -> Tensor:
    """Return True for each object's `k` flat pairs of highest `score`, then of lowest prior index, in k passes."""
    rank, is_top = encode_ranks(score, pairs.prior), torch.zeros_like(pairs.mask)
    for _ in range(k):
        is_top |= rank == gather_rows(min_per_object(scene, pairs.restrict(~is_top), rank), pairs.owner)
    return is_top


def compute_masked_mean_std(values: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
    """Return (G, 1) each row's mean and sample standard deviation, for `values` of (G, K) pairs that are 0 at padding.

    A single value has the deviation 0. Equal values have exactly that value as their mean.
    """
    count, maximum = pairs.mask.sum(1, keepdim=True), values.amax(1, keepdim=True)
    mean = pairs.fill_padding(values - maximum, 0).sum(1, keepdim=True).div_(count).add_(maximum)
    squares = pairs.fill_padding(values - mean, 0).square_().sum(1, keepdim=True)
    return mean, torch.sqrt(squares / (count - 1).clamp_(min=1))
