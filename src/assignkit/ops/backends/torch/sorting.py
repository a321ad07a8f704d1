"""Top-k selection among explicit pairs, by sorting integer keys."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from assignkit.ops.backends.torch.compaction import find_indices, sort_rows
from assignkit.ops.gather import gather_rows
from assignkit.ops.ranking import SCORE_BITS, TIE_BITS, decode_ties, encode_ranks, encode_scores
from assignkit.structures import Pairs, Scene

MIN_PREFILTER_SIZE = 4096  # Fewer scores are faster to sort directly.


def sort_pairs(scene: Scene, pairs: Pairs) -> Pairs:
    """Return flat pairs sorted by object, then by prior."""
    keys = sort_rows(pairs.prior.add(pairs.owner, alpha=1 << TIE_BITS))
    return Pairs.from_indices(scene, keys >> TIE_BITS, decode_ties(keys))


def select_topk(pairs: Pairs, scores: Tensor, k: int, rows: slice) -> tuple[Tensor, Tensor]:
    """Return (R, k) the best priors of the objects `rows`, and their scores, which are -inf at padding.

    `pairs` are (R, K), or flat and sorted by object. Ties go to the earlier pair.
    """
    if pairs.slot.dim() == 1:
        return select_group_topk(pairs.prior, scores, pairs.owner, k, rows)
    scores = pairs.fill_padding(scores, -torch.inf)
    index = decode_ties(
        sort_rows(encode_ranks(scores, torch.arange(scores.shape[1], device=scores.device)), k)
    )
    prior, scores, padding = pairs.prior.gather(1, index), scores.gather(1, index), (0, k - index.shape[1])
    return (pad(prior, padding), pad(scores, padding, value=-torch.inf)) if padding[1] else (prior, scores)


def get_kth_score(pairs: Pairs, scores: Tensor, k: int, rows: slice) -> Tensor:
    """Return (R,) each object's k-th highest nonnegative score, or 0 with fewer than `k` pairs. See `select_topk`."""
    if pairs.slot.dim() == 1 or scores.shape[1] < k:
        return select_topk(pairs, scores, k, rows)[1][:, -1].clamp(min=0)
    scores = pairs.fill_padding(scores, 0)
    return scores.amax(1) if k == 1 else sort_rows(scores)[:, -k].contiguous()


def select_group_topk(
    values: Tensor, scores: Tensor, group: Tensor, k: int, groups: slice
) -> tuple[Tensor, Tensor]:
    """As `select_topk`, for (P,) `values` and `scores` in an ascending `group` within the range `groups`."""
    group_count, device = groups.stop - groups.start, scores.device
    if not len(scores):
        return values.new_zeros(group_count, k), scores.new_full((group_count, k), -torch.inf)
    group, key, index = group - groups.start if groups.start else group, encode_scores(scores), None
    if len(key) > 6 * k * group_count + MIN_PREFILTER_SIZE:
        # Split each group into 2k or more buckets. The k-th highest bucket maximum is a lower bound on the k best.
        bucket_count = 2 << (k - 1).bit_length()
        bucket = (
            torch.arange(len(key), device=device)
            .bitwise_and_(bucket_count - 1)
            .add_(group, alpha=bucket_count)
        )
        maxima = key.new_full((group_count * bucket_count,), -(1 << SCORE_BITS)).scatter_reduce_(
            0, bucket, key, "amax"
        )
        index = find_indices(
            key >= gather_rows(sort_rows(maxima.view(group_count, -1))[:, -k].contiguous(), group)
        )
        key, group = gather_rows(key, index), gather_rows(group, index)
    bounds = torch.searchsorted(group, torch.arange(group_count + 1, device=device))
    start, count, rank = bounds[:-1], bounds.diff(), torch.arange(k, device=device)
    # A group's keys span 2^35 numbers for each member, so one sort orders by group, score and index.
    origin = (start << SCORE_BITS).add_(count, alpha=1 << (SCORE_BITS - 1))
    key = gather_rows(origin - start, group).addcmul_(gather_rows(count, group), key, value=-1)
    key = sort_rows(key.add_(torch.arange(len(key), device=device)))
    best = gather_rows(key, (start[:, None] + rank).clamp_(max=len(key) - 1)).sub_(origin[:, None])
    is_selected = rank < count[:, None]
    best = best.remainder_(count.clamp(min=1)[:, None]).add_(start[:, None]).mul_(is_selected)
    best = best if index is None else gather_rows(index, best)
    return gather_rows(values, best), gather_rows(scores, best).where(is_selected, -torch.inf)
