"""Sampling of each image's positives and negatives: uniformly, or by highest loss."""

from functools import reduce

import torch
from torch import Tensor

from assignkit.ops.primitives import filter_pairs, find_indices, read_condition
from assignkit.ops.ranking import WORST_RANK, encode_ranks, gather_group_minimum, segment_rank
from assignkit.ops.segment import segment_sum
from assignkit.structures import Assignment

DRAWS_PER_SAMPLE = 3
MIN_PRIORS_PER_SAMPLE = 8  # From this ratio on, rejection sampling is faster than ranking all priors.


def sample_priors(
    assignment: Assignment, sample_count: int, positive_fraction: float, losses: Tensor | None = None
) -> Assignment:
    """Return `assignment` with at most `sample_count` valid priors per image, drawn without replacement.

    Args:
        positive_fraction: The maximum fraction of `sample_count` that is positive.
        losses: (B, N). If given, select the positives and the negatives of highest loss, then of lowest index.
    """
    scene, pairs, weight = assignment.scene, assignment.padded_pairs, assignment.padded_weight
    (batch_size, prior_count), max_positives = scene.shape, int(sample_count * positive_fraction)
    image, order = pairs.fill_padding(pairs.slot // max(1, prior_count), batch_size), pairs.slot.argsort()
    score = torch.rand_like(weight) if losses is None else losses.take(pairs.slot)
    rank = torch.empty_like(order).scatter_(0, order, segment_rank(score[order], image[order], batch_size))
    is_kept = pairs.fill_padding(rank < max_positives, False)
    index = find_indices(is_kept, batch_size * max_positives)
    kept, index = filter_pairs(pairs.take(index), is_kept[index], index)
    negative_count = sample_count - segment_sum(kept.mask.long(), image[index], batch_size + 1)[:-1, None]

    positive_slot = pairs.fill_padding(pairs.slot, -1)  # Padding writes to the mask's extra element.
    mask = is_kept.new_zeros(scene.slot_count + 1).index_fill_(0, positive_slot, True)
    excluded = [mask[:-1].view(scene.shape), *([] if scene.valid is None else [~scene.valid])]
    excluded += [] if assignment.ignored_mask is None else [assignment.ignored_mask]
    slot, is_usable = _order_negatives(excluded, sample_count, negative_count, losses)
    slot = slot.where(is_usable & (is_usable.cumsum(1) <= negative_count), -1).flatten()
    mask.index_fill_(0, positive_slot, False)  # Reusing it saves a pass over all priors.
    mask.index_fill_(0, torch.cat([slot, kept.fill_padding(kept.slot, -1)]), True)
    return assignment.replace(
        scene=scene.replace(valid=mask[:-1].view(scene.shape)),
        pairs=kept,
        weight=weight[index],
        ignored=None,
        rescued=None if assignment.padded_rescued is None else assignment.padded_rescued[index] & kept.mask,
        terms={name: values[index] for name, values in assignment.padded_terms.items()},
    )


def _order_negatives(masks: list[Tensor], k: int, count: Tensor, losses: Tensor | None) -> tuple[Tensor, ...]:
    """Return (B, K) flat prior indices in sampling order, and a (B, K) mask of the usable indices.

    A usable index is not a repeat, and is False in all `masks`. Each image has at least `count` usable indices, unless
    it has fewer such priors.
    """
    (batch_size, prior_count), device = masks[0].shape, count.device
    first_slot = torch.arange(batch_size, device=device)[:, None] * prior_count
    if losses is None and prior_count >= MIN_PRIORS_PER_SAMPLE * k:
        slot = torch.randint(prior_count, (batch_size, DRAWS_PER_SAMPLE * k), device=device).add_(first_slot)
        draw = torch.arange(slot.numel(), device=device).view_as(slot)
        is_usable = gather_group_minimum(draw, slot, batch_size * prior_count) == draw
        is_usable &= ~reduce(torch.logical_or, [mask.take(slot) for mask in masks])
        if read_condition((is_usable.sum(1, keepdim=True) >= count).all()) is True:
            return slot, is_usable
    score = torch.rand(masks[0].shape, device=device) if losses is None else losses
    rank = encode_ranks(score, torch.arange(prior_count, device=device))
    rank.masked_fill_(reduce(torch.logical_or, masks), WORST_RANK)
    rank, prior = rank.topk(min(k, prior_count), largest=False)
    return prior.add_(first_slot), rank != WORST_RANK
