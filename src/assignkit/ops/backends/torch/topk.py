"""Each object's candidates of highest score."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from assignkit.ops.backends.torch import tile_pruning
from assignkit.ops.backends.torch.compaction import filter_pairs, find_indices, sort_rows
from assignkit.ops.backends.torch.evaluation import call_function, create_subview, create_view, get_view
from assignkit.ops.backends.torch.expansion import iterate_all_priors, iterate_chunks
from assignkit.ops.backends.torch.sorting import get_kth_score, select_group_topk, select_topk, sort_pairs
from assignkit.ops.boxes import iou
from assignkit.ops.candidates import Candidates, Fallback
from assignkit.ops.gather import gather_rows
from assignkit.ops.pair_view import PairFunction, is_in_window
from assignkit.ops.ranking import WORST_RANK, gather_group_minimum
from assignkit.structures import Pairs

# This many upright IoUs, or an eighth as many oriented ones, cost less than pruning.
UNPRUNED_CHUNK_SIZE = 1 << 17
PRIORS_PER_WINDOW = 4  # With fewer priors per window, regular tiles are fewer to search than windows.


def topk_per_object(
    candidates: Candidates,
    score: PairFunction,
    k: int,
    inputs: Mapping[str, Any],
    threshold: float,
    counts: Tensor | None,
    per_level: bool,
    fallback: Fallback | None,
    upper_bound: PairFunction | None,
) -> tuple[Pairs, Tensor]:
    scene, compute_scores, chunks = candidates.scene, partial(call_function, candidates, score, inputs), []
    for rows, pairs in iterate_chunks(candidates):
        view = None
        if candidates.bound is not None and pairs.slot.dim() == 1:
            pairs = sort_pairs(scene, pairs)
        if per_level:
            level_count, (pairs,) = len(scene.grid.shapes), filter_pairs(pairs, None)
            group = gather_rows(scene.grid.level, pairs.prior).add_(pairs.owner, alpha=level_count)
            groups = slice(rows.start * level_count, rows.stop * level_count)
            best = select_group_topk(pairs.prior, compute_scores(pairs), group, k, groups)
            chunks.append([x.view(-1, level_count * k) for x in best])
            continue
        if upper_bound is not None:  # The lowest score of any k pairs is a lower bound on the k-th best.
            bounds = call_function(candidates, upper_bound, {}, pairs)
            prior, top_bounds = select_topk(pairs, bounds, k, rows)
            owner = torch.arange(rows.start, rows.stop, device=scene.device)[:, None]
            min_score = compute_scores(Pairs.from_indices(scene, owner, prior)).minimum(top_bounds).amin(1)
            is_excluded = bounds < gather_rows(min_score, pairs.owner - rows.start)
            index = find_indices(pairs.fill_padding(~is_excluded, False))
            pairs = pairs.take(index)
            view = create_subview(candidates, pairs, lambda _: index)  # noqa: B023
        chunks.append(list(select_topk(pairs, compute_scores(pairs, view), k, rows)))
    prior, scores = chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))
    mask, rank = scores > threshold, torch.arange(k, device=scene.device)
    if fallback is not None:
        selected_count = mask.sum(1)
        missing_count = (k if counts is None else counts) - selected_count
        if len(index := find_indices(missing_count > 0)):
            outside = _select_fallback(
                candidates, fallback, index, missing_count[index], compute_scores, k, threshold
            )
            column = rank.where(rank < selected_count[index, None], rank + k - selected_count[index, None])
            for values, added in zip((prior, scores), outside, strict=True):
                values[index] = torch.cat([values[index], added], 1).gather(1, column)
            mask[index] = scores[index] > -torch.inf
    if counts is not None:
        mask &= rank < counts[:, None]
    owner = torch.arange(len(prior), device=scene.device)[:, None]
    return Pairs.from_indices(scene, owner, prior, mask), scores.where(mask, 0)


def _select_fallback(
    candidates: Candidates,
    fallback: Fallback,
    rows: Tensor,
    missing_count: Tensor,
    compute_scores: Callable[..., Tensor],
    k: int,
    threshold: float,
) -> tuple[Tensor, Tensor]:
    """As `select_topk` for the objects in `rows`, on the priors outside their windows."""
    scene, all_rows = candidates.scene, slice(0, len(candidates.scene.objects))
    prior_mask = fallback.prior_mask if scene.valid is None else fallback.prior_mask & scene.valid

    def select_outside(pairs: Pairs) -> tuple[Tensor, Tensor]:
        assert candidates.window is not None
        scores = compute_scores(pairs, view := create_view(candidates, pairs))
        is_inside = is_in_window(view, candidates.window) & (scores > threshold)
        return select_topk(pairs, scores.masked_fill(is_inside, -torch.inf), k, all_rows)

    prior, scores = (
        rows.new_zeros(all_rows.stop, k),
        rows.new_full((all_rows.stop, k), -torch.inf, dtype=torch.float32),
    )
    if (
        fallback.max_disjoint_score < torch.inf
    ):  # The overlapping predictions suffice if enough exceed this bound.
        subset = scene.replace(objects=scene.objects.take(rows))
        chunks = tile_pruning.iterate_overlapping_pairs(subset, scores.new_zeros(len(rows)), prior_mask)
        pairs = Pairs.concatenate([chunk for chunk, _ in chunks])
        prior, scores = select_outside(sort_pairs(scene, Pairs(rows[pairs.owner], pairs.prior, pairs.slot)))
    unresolved = rows[(scores[rows] > fallback.max_disjoint_score).sum(1) < missing_count]
    for chunk_rows, pairs in iterate_all_priors(scene, unresolved, prior_mask) if len(unresolved) else ():
        owner = unresolved[chunk_rows]
        prior[owner], scores[owner] = (x[owner] for x in select_outside(filter_pairs(pairs, None)[0]))
    return prior[rows], scores[rows]


def max_score_per_object(candidates: Candidates, score: PairFunction) -> Tensor:
    best = candidates.scene.objects.boxes.new_zeros(len(candidates.scene.objects))
    for rows, pairs in iterate_chunks(candidates):
        scores = pairs.fill_padding(call_function(candidates, score, {}, pairs), 0).nan_to_num(0)
        if scores.dim() == 2 and scores.numel():
            best[rows] = scores.amax(1)
        else:
            best.scatter_reduce_(0, pairs.owner.flatten(), scores.flatten(), "amax")
    return best


def top_ious_per_object(nearby: Candidates, prior_mask: Tensor, k: int) -> Tensor:
    scene, slot = nearby.scene, find_indices(prior_mask)
    bounds = torch.searchsorted(slot, torch.arange(scene.shape[0] + 1, device=scene.device) * scene.shape[1])
    width = max(k, int(bounds.diff().max()))
    if len(slot) and width * len(scene.objects) <= UNPRUNED_CHUNK_SIZE // (1 + 7 * scene.objects.is_oriented):
        index = bounds[:-1, None] + torch.arange(width, device=scene.device)
        boxes = gather_rows(
            scene.predicted.boxes.flatten(0, 1), gather_rows(slot, index.clamp(max=len(slot) - 1))
        )
        boxes = (
            boxes.where((index < bounds[1:, None])[..., None], 0)
            .movedim(2, 0)
            .index_select(1, scene.objects.image)
        )
        ious = iou(boxes.movedim(0, 2), scene.objects.boxes[:, None]).nan_to_num_(0)
        return sort_rows(ious.neg_(), k).neg()
    min_iou = torch.cat(
        [
            get_kth_score(pairs, get_view(nearby, pairs).predicted_iou, k, rows)
            for rows, pairs in iterate_chunks(nearby)
        ]
    )
    pairs, tiles = nearby.cache.get("chunk"), None
    is_sparse = PRIORS_PER_WINDOW * max(scene.objects.counts) * len(scene.grid.shapes) <= scene.shape[1]
    if is_sparse and pairs is not None and pairs.slot.dim() == 2 and nearby.window is not None:
        index = torch.arange(len(pairs), device=scene.device).view_as(pairs.slot)
        is_first = (
            gather_group_minimum(pairs.fill_padding(index, WORST_RANK), pairs.slot, scene.slot_count) == index
        )
        if len(find_indices(is_first)) == len(slot):  # The windows cover the mask, more tightly.
            tiles = tile_pruning.create_window_tiles(scene, pairs, is_first)
    return tile_pruning.search_top_ious(
        scene, tiles or tile_pruning.create_tiles(scene, prior_mask), k, min_iou
    )
