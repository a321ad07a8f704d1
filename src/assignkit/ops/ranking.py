"""Exact ranking by integer keys. A higher float32 score is better, NaN is worst, and ties go to the lowest index."""

import torch
from torch import Tensor

from assignkit.ops.gather import gather_rows

SCORE_BITS = 35
TIE_BITS = 27
WORST_RANK = torch.iinfo(torch.int64).max
# An operator takes twice as long on a small tensor if it must first convert a Python number.
_ZERO = torch.tensor(0, dtype=torch.float32, device="cpu")
_SIGN_SHIFT, _MAGNITUDE_MASK = torch.tensor([31, 0x7FFFFFFF], dtype=torch.int32, device="cpu")


def encode_scores(score: Tensor) -> Tensor:
    """Return int64 keys of 32 bits that have the order of `score` in float32. Integers are returned unchanged."""
    if not score.is_floating_point():
        return score
    bits = (
        score.float().nan_to_num(-torch.inf, torch.inf, -torch.inf).add_(_ZERO).view(torch.int32)
    )  # -0 becomes 0
    return bits.bitwise_xor_(bits.bitwise_right_shift(_SIGN_SHIFT).bitwise_and_(_MAGNITUDE_MASK)).long()


def encode_ranks(score: Tensor, tie: Tensor) -> Tensor:
    """Return int64 keys that are lowest for the best `score`, then for the lowest index `tie`."""
    return torch.add(tie, encode_scores(score), alpha=-(1 << TIE_BITS))


def decode_ties(ranks: Tensor) -> Tensor:
    """Return the `tie` argument of `encode_ranks`."""
    return ranks & ((1 << TIE_BITS) - 1)


def segment_rank(score: Tensor, group: Tensor, size: int | None = None) -> Tensor:
    """Return (P,) the rank of each of the (P,) scores within its `group`, 0 for the best.

    `size`, an upper bound on the group indices, saves one of two sorts if it is below 2^27.
    """
    if size is not None and size < 1 << TIE_BITS:
        order = torch.sub(group << SCORE_BITS, encode_scores(score)).argsort(stable=True)
    else:
        order = encode_scores(score).argsort(descending=True, stable=True)
        order = gather_rows(order, gather_rows(group, order).argsort(stable=True))
    sorted_group = gather_rows(group, order)
    rank = torch.arange(len(order), device=order.device).sub_(torch.searchsorted(sorted_group, sorted_group))
    return torch.empty_like(order).scatter_(0, order, rank)


def gather_group_minimum(key: Tensor, group: Tensor, size: int) -> Tensor:
    """Return for each element the minimum `key` of its `group`. The time is independent of the group count `size`."""
    table = key.new_empty(size).scatter_reduce_(0, group.flatten(), key.flatten(), "amin", include_self=False)
    return gather_rows(table, group)
