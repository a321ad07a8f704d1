"""Selection of one object for each prior."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from assignkit.ops.backends.torch.compaction import (
    concatenate_chunks,
    filter_pairs,
    find_indices,
    get_chunk_rows,
)
from assignkit.ops.backends.torch.evaluation import call_function, create_subview
from assignkit.ops.backends.torch.expansion import iterate_chunks
from assignkit.ops.candidates import Candidates
from assignkit.ops.gather import gather_rows
from assignkit.ops.pair_view import PairFunction
from assignkit.ops.ranking import WORST_RANK, decode_ties, encode_ranks, gather_group_minimum
from assignkit.structures import Pairs, Scene


def _keep_best_pairs(scene: Scene, pairs: Pairs, scores: Tensor) -> tuple[Any, ...]:
    """Return each prior's pair of highest score above -inf, flat, and that score."""
    if pairs.slot.dim() == 2:
        pairs, scores = filter_pairs(pairs, scores > -torch.inf, scores)
    rank = encode_ranks(scores, pairs.owner)
    is_best = rank == gather_group_minimum(rank, pairs.slot, scene.slot_count)
    return filter_pairs(pairs, is_best.logical_and_(scores > -torch.inf), scores)


def best_object_per_prior(candidates: Candidates, score: PairFunction, inputs: Mapping[str, Any]) -> Any:
    chunks = [
        _keep_best_pairs(candidates.scene, pairs, call_function(candidates, score, inputs, pairs))
        for _, pairs in iterate_chunks(candidates)
    ]
    return chunks[0] if len(chunks) == 1 else _keep_best_pairs(candidates.scene, *concatenate_chunks(chunks))


def reassign_priors(
    candidates: Candidates,
    pairs: Pairs,
    where: Tensor,
    priority: PairFunction,
    threshold: float,
    inputs: Mapping[str, Any],
) -> Pairs:
    scene, owner = candidates.scene, pairs.owner.clone()
    index = find_indices(pairs.fill_padding(where, False))
    is_bounded = candidates.bound is not None and candidates.bound.score == priority
    if len(index) and (candidates.window is not None or is_bounded):
        # The candidates of a bound include every pair that reaches its threshold.
        threshold = candidates.bound.threshold if candidates.bound and is_bounded else threshold
        slot = gather_rows(pairs.slot, index)
        is_reassigned = where.new_zeros(scene.slot_count).index_fill_(0, slot, True)
        best_rank = index.new_empty(scene.slot_count).index_fill_(0, slot, WORST_RANK)
        for _, chunk in iterate_chunks(candidates):
            chunk_index = find_indices(chunk.fill_padding(gather_rows(is_reassigned, chunk.slot), False))
            competing = chunk.take(chunk_index)
            view = create_subview(candidates, competing, lambda _: chunk_index)  # noqa: B023
            scores = call_function(candidates, priority, inputs, competing, view)
            rank = encode_ranks(scores, competing.owner).where(scores > threshold, WORST_RANK)
            best_rank.scatter_reduce_(0, competing.slot, rank, "amin")
        rank = gather_rows(best_rank, slot)
        owner.index_copy_(0, index, decode_ties(rank))
        index = gather_rows(index, find_indices(rank == WORST_RANK))
    max_count = max(scene.objects.counts)
    for chunk_index in (
        index.split(get_chunk_rows(index, max_count)) if len(index) else ()
    ):  # Test all objects.
        prior, slot = pairs.prior[chunk_index, None], pairs.slot[chunk_index, None]
        image = slot // scene.shape[1]
        image = image[:1] if (image == image[0]).all() else image  # The objects then broadcast.
        first, stop = scene.objects.offsets[image], scene.objects.offsets[image + 1]
        objects = (first + torch.arange(max_count, device=scene.device)).minimum(stop - 1)
        all_pairs = Pairs(objects, prior, slot.expand(-1, max_count))
        scores = call_function(candidates, priority, inputs, all_pairs).nan_to_num(-torch.inf)
        owner[chunk_index] = first[:, 0] + scores.argmax(1)
    return Pairs(owner, pairs.prior, pairs.slot, pairs.mask if pairs.is_padded else None)


def match_greedy(scene: Scene, options: Pairs, cost: Tensor, penalty: Tensor, matches: Tensor) -> None:
    missing_count, option_count = (matches == -1).sum(1), cost.shape[1]
    active = find_indices(gather_rows(missing_count, options.owner[:, 0]) > 0)
    while len(active):
        lowest_cost, column = (cost[active] + gather_rows(penalty, options.slot[active])).min(1)
        requested = options.take(column.add_(active, alpha=option_count))
        matched, _ = _keep_best_pairs(scene, requested, -lowest_cost)
        penalty.index_fill_(0, matched.slot, torch.inf)
        matches[matched.owner, -missing_count[matched.owner]] = matched.slot
        missing_count.index_add_(0, matched.owner, torch.ones_like(matched.owner), alpha=-1)
        active = active[(lowest_cost < torch.inf) & (missing_count[requested.owner] > 0)]
