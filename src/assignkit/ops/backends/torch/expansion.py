"""Expands candidates into chunks of pairs, pruned by their window or their bound."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from assignkit.ops.backends.torch import windows
from assignkit.ops.backends.torch.compaction import filter_pairs, find_indices
from assignkit.ops.backends.torch.evaluation import DensePairs, call_function, create_view, create_window_view
from assignkit.ops.backends.torch.sorting import get_kth_score
from assignkit.ops.backends.torch.tile_pruning import BOUND_TOLERANCE, iterate_overlapping_pairs
from assignkit.ops.boxes import is_inside_box
from assignkit.ops.candidates import Bound, Candidates, expand_squares, select_center_cells
from assignkit.ops.gather import gather_rows, get_logit_indices
from assignkit.ops.pair_view import PairFunction, split_window
from assignkit.structures import Grid, Negatives, Pairs, Scene

MAX_SQUARE_SIDE = 5  # Windows of up to this many cells are faster to rank as (G, K) pairs than as flat pairs.


def iterate_chunks(candidates: Candidates) -> Iterator[tuple[slice, Pairs]]:
    """Yield one or more chunks: a slice of objects, and their (R, K) or flat pairs.

    The pairs are sorted, except when `candidates.bound` prunes them.
    """
    all_rows = slice(0, len(candidates.scene.objects))
    if "chunk" in candidates.cache:
        yield all_rows, candidates.cache["chunk"]
        return
    for rows, pairs in _create_chunks(candidates):
        if rows == all_rows:
            candidates.cache.update(chunk=pairs, view=create_view(candidates, pairs))
        yield rows, pairs


def _create_chunks(candidates: Candidates) -> Iterator[tuple[slice, Pairs]]:
    scene, object_count = candidates.scene, len(candidates.scene.objects)
    if candidates.window is not None:
        first_cell, cell_counts, oriented = _get_cell_range(candidates)
        if oriented is not None:
            return _expand_oriented(
                scene, windows.create_windows(scene.grid, first_cell, cell_counts), oriented
            )
        column_counts, row_counts = counts = cell_counts.cpu().numpy()
        side = int(counts.max(initial=0))
        padded_count = side * side * row_counts.size
        is_small = (
            0 < side <= MAX_SQUARE_SIDE and padded_count * scene.grid.priors_per_cell <= windows.CHUNK_SIZE
        )
        if is_small and padded_count <= 2 * (column_counts * row_counts).sum():
            return iter([(slice(0, object_count), expand_squares(scene, first_cell, cell_counts, side))])
        return windows.expand_windows(scene, windows.create_windows(scene.grid, first_cell, cell_counts))
    if candidates.bound is not None and isinstance(scene.priors, Grid) and object_count:
        return _prune_by_bound(candidates, candidates.bound)
    return iterate_all_priors(scene, torch.arange(object_count, device=scene.device), scene.valid)


def _expand_oriented(scene: Scene, bounds: windows.Windows, boxes: Tensor) -> Iterator[tuple[slice, Pairs]]:
    """Yield the chunks of `bounds`, without the pairs outside the oriented `boxes`, (L, G, 5) or (1, G, 5)."""
    table, object_count = boxes.flatten(0, 1), len(scene.objects)
    for rows, pairs in windows.expand_windows(scene, bounds):
        index = pairs.owner
        if len(boxes) > 1:
            index = index.add(gather_rows(scene.grid.level, pairs.prior), alpha=object_count)
        is_inside = is_inside_box(gather_rows(scene.grid.points, pairs.prior), gather_rows(table, index))
        yield rows, filter_pairs(pairs, is_inside)[0]


def _get_cell_range(candidates: Candidates) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `compute_cell_range` of the windows' upright bounds, and their oriented boxes if they have any."""
    if "cell_range" in candidates.cache:
        return candidates.cache["cell_range"]
    assert candidates.window is not None
    scene = candidates.scene
    bounds, oriented = split_window(candidates.window(create_window_view(scene)))
    cell_range = windows.compute_cell_range(scene.grid, *bounds.movedim(2, 0).chunk(2))
    return candidates.cache.setdefault("cell_range", (*cell_range, oriented))


def _prune_by_bound(candidates: Candidates, bound: Bound) -> Iterator[tuple[slice, Pairs]]:
    scene, all_rows = candidates.scene, slice(0, len(candidates.scene.objects))
    if bound.k:  # The k-th best score near the center is a lower bound on the k-th best of all.
        cell_side = math.sqrt(bound.k / scene.grid.priors_per_cell)
        nearby = select_center_cells(scene, math.ceil(cell_side) if bound.similarity else 1 + int(cell_side))
        scores = call_function(candidates, bound.score, {}, nearby)
        min_score = get_kth_score(nearby, scores, bound.k, all_rows).clamp_(max=bound.threshold)
    else:
        min_score = scene.objects.boxes.new_full((all_rows.stop,), bound.threshold)
    min_score *= 1 - BOUND_TOLERANCE
    minimum = min_score if bound.invert is None else bound.invert(min_score).clamp(min=0)
    if bound.similarity is not None:
        return windows.expand_windows(scene, windows.create_anchor_windows(scene, bound.similarity, minimum))
    chunks = []
    for pairs, iou in iterate_overlapping_pairs(scene, minimum, scene.valid):
        if bound.invert is not None:
            view = create_view(candidates, pairs)
            view.predicted_iou = iou
            (pairs,) = filter_pairs(pairs, bound.score(view) > gather_rows(min_score, pairs.owner))
        chunks.append(pairs)
    return iter([(all_rows, Pairs.concatenate(chunks))])


def iterate_all_priors(
    scene: Scene, rows: Tensor, prior_mask: Tensor | None
) -> Iterator[tuple[slice, Pairs]]:
    """Yield ranges within `rows`, with the (R, N) pairs of those objects and all priors of the (B, N) `prior_mask`."""
    prior, row_count = (
        torch.arange(scene.shape[1], device=scene.device),
        windows.CHUNK_SIZE // max(1, scene.shape[1]),
    )
    start = 0
    for owner in rows.split(max(1, row_count)):
        mask = (
            None
            if prior_mask is None
            else prior_mask.index_select(0, gather_rows(scene.objects.image, owner))
        )
        yield (
            slice(start, start := start + len(owner)),
            DensePairs.from_indices(scene, owner[:, None], prior, mask),
        )


def expand_candidates(candidates: Candidates) -> Iterator[tuple[slice, Pairs]]:
    return ((rows, filter_pairs(pairs, None)[0]) for rows, pairs in iterate_chunks(candidates))


def mark_priors(candidates: Candidates) -> Tensor:
    scene, (first_cell, cell_counts, oriented) = candidates.scene, _get_cell_range(candidates)
    if (
        oriented is None and int(cell_counts.prod(0).sum()) > scene.slot_count // 2
    ):  # Expanding would cost more.
        mask = windows.mark_windows(scene, windows.create_windows(scene.grid, first_cell, cell_counts))
        return mask if scene.valid is None else mask.logical_and_(scene.valid)
    mask = torch.zeros(scene.slot_count, dtype=torch.bool, device=scene.device)
    for _, pairs in iterate_chunks(candidates):
        slot = pairs.slot.flatten()
        mask.index_fill_(0, gather_rows(slot, find_indices(pairs.mask)) if pairs.is_padded else slot, True)
    return mask.view(scene.shape)


def collect_negatives(candidates: Candidates, weight: PairFunction, inputs: Mapping[str, Any]) -> Negatives:
    entries, weights = [], []
    for _, pairs in iterate_chunks(candidates):
        values = call_function(candidates, weight, inputs, pairs)
        pairs, values = filter_pairs(pairs, values < 1, values)
        entries.append(get_logit_indices(candidates.scene, pairs))
        weights.append(values)
    return Negatives(torch.cat(entries), torch.cat(weights))
