"""Rectangles of cells, one or more for each object, and their expansion into flat pairs."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from assignkit.ops.backends.torch.compaction import filter_pairs
from assignkit.ops.gather import gather_rows
from assignkit.ops.similarity import MAX_OFFSET, Similarity
from assignkit.structures import Grid, Pairs, Scene

CHUNK_SIZE = 1 << 20  # pairs
ANCHOR_MARGIN = 0.02  # pixels: above the rounding error that `Grid.from_anchors` accepts


class Windows(NamedTuple):
    """W rectangles of priors for each of G objects. The tensors are (G, W) int64, or broadcast to it."""

    first_prior: Tensor  # at the top left
    row_count: Tensor
    row_length: Tensor  # in priors
    pitch: Tensor  # the index difference between rows
    step: int = 1  # the index difference within a row


def compute_cell_range(grid: Grid, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first cell and the number of cells whose points are strictly between `low` and `high`, in pixels.

    Arguments and results are (..., 2, L, G), or broadcast to it, with x before y.
    """
    stride, cells, ends = grid.levels.stride, grid.levels.cell_counts, torch.stack([low, high])
    nearest = (ends / stride).sub_(grid.levels.offset).round_()
    # The sign of each nearest point minus its end decides whether that cell is included. The comparison is in
    # pixels, as in the inside test, so the result is exact.
    low_sign, high_sign = (nearest + grid.levels.offset).mul_(stride).sub_(ends).sign_().unbind()
    first, last = nearest.unbind()
    first = first.sub_(low_sign.relu_()).add_(1).relu_().minimum(cells)
    return first.long(), last.sub_(high_sign.clamp_(max=0)).minimum(cells).sub_(first).relu_().long()


def create_windows(grid: Grid, first_cell: Tensor, cell_counts: Tensor) -> Windows:
    """Return one window for each level from the results of `compute_cell_range`."""
    (left, top), (width, height) = first_cell, cell_counts
    first = torch.addcmul(grid.levels.first_prior, top, grid.levels.pitch).add_(
        left, alpha=grid.priors_per_cell
    )
    return Windows(first.T, height.T, (width * grid.priors_per_cell).T, grid.levels.pitch.T)


def create_anchor_windows(scene: Scene, similarity: Similarity, minimum: Tensor) -> Windows:
    """Return one window for each level and anchor shape, with the anchors whose similarity reaches (G,) `minimum`."""
    grid, corners = scene.grid, scene.objects.corners[:, None, None]
    anchor_size, anchor_center, first_prior, pitch = _get_anchor_shapes(grid)
    offset = similarity.compute_max_offset(anchor_size, corners[2:] - corners[:2], minimum)
    if scene.objects.is_oriented:  # The similarities derive their bounds for upright boxes.
        offset = torch.full_like(offset, MAX_OFFSET)
    offset, center = (
        (offset + ANCHOR_MARGIN).transpose(0, 1),
        scene.objects.centers.T[:, None] - anchor_center,
    )
    cell_range = compute_cell_range(grid, center - offset, center + offset)  # (A, 2, L, G)
    (left, top), (width, height) = (x.transpose(0, 1) for x in cell_range)
    first = torch.addcmul(first_prior, top, grid.levels.pitch).add_(left, alpha=grid.priors_per_cell)
    first, height, width = (x.flatten(0, 1).T for x in (first, height, width))
    return Windows(first, height, width, pitch, step=grid.priors_per_cell)


@lru_cache(maxsize=16)
def _get_anchor_shapes(grid: Grid) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each anchor shape's size, (2, A, L, 1), its center, (A, 2, L, 1), its first prior and its pitch."""
    low, high = grid.cell_boxes.permute(2, 1, 0)[..., None].chunk(2)
    first_prior = (
        grid.levels.first_prior + torch.arange(grid.priors_per_cell, device=grid.device)[:, None, None]
    )
    return (
        high - low,
        ((low + high) / 2).transpose(0, 1),
        first_prior,
        grid.levels.pitch.T.repeat(1, grid.priors_per_cell),
    )


def mark_windows(scene: Scene, windows: Windows) -> Tensor:
    """Return (B, N) True for the priors in any of the windows, of which each object has one for each level."""
    grid, prior_count = scene.grid, scene.shape[1]
    first, row_count, row_length, pitch = torch.broadcast_tensors(*windows[:4])
    # Add +1 and -1 at each window's corners, then integrate along the columns and the rows.
    below = first + row_count * pitch
    corner = torch.stack([first, first + row_length, below, below + row_length])
    sign = torch.stack([row_count, -row_count, -row_count, row_count]).sign_().mul_(row_length.sign())
    # A corner beyond the level's last row or column has no effect.
    sign[2:] *= below < grid.levels.first_prior.T + grid.levels.cell_counts[1].T.long() * pitch
    sign[1::2] *= (first - grid.levels.first_prior.T) % pitch + row_length < pitch
    corner = corner.clamp_(max=prior_count - 1).add_(scene.objects.image[:, None], alpha=prior_count)
    counts = torch.zeros(scene.shape, dtype=torch.float32, device=scene.device)
    counts.view(-1).index_add_(0, corner.flatten(), sign.flatten().float())
    for level, (height, _) in zip(counts.split(grid.sizes, 1), grid.shapes, strict=True):
        level.unflatten(1, (height, -1)).cumsum_(1).cumsum_(2)
    return counts.bool()


def expand_windows(scene: Scene, windows: Windows) -> Iterator[tuple[slice, Pairs]]:
    """Yield one or more ranges of objects, each with the valid flat pairs of their windows, sorted by object.

    The pair counts must be read on the CPU anyway, and there NumPy repeats values several times faster than torch.
    """
    first, row_count, row_length, pitch = np.broadcast_arrays(*(x.cpu().numpy() for x in windows[:4]))
    row_count, first_slot = row_count * (row_length > 0), scene.objects.image.cpu().numpy() * scene.shape[1]
    sizes = (row_count * row_length).sum(1)
    chunk_index = (sizes.cumsum() - sizes) // CHUNK_SIZE
    splits = ((chunk_index[1:] != chunk_index[:-1]).nonzero()[0] + 1).tolist()
    for start, stop in zip([0, *splits], [*splits, len(first)], strict=True):
        corner, height, width, row_step = (
            x[start:stop].ravel() for x in (first, row_count, row_length, pitch)
        )
        window = np.arange(len(height)).repeat(height)
        row_start = _concatenate_ranges(corner, height, row_step)
        width, row_owner = width[window], window // first.shape[1] + start
        prior = _concatenate_ranges(row_start, width, windows.step)
        columns = row_owner.repeat(width), prior, first_slot[row_owner].repeat(width) + prior
        pairs = Pairs(*(torch.from_numpy(column).to(scene.device) for column in columns))
        if scene.valid is not None:
            (pairs,) = filter_pairs(pairs, gather_rows(scene.valid.flatten(), pairs.slot))
        yield slice(start, stop), pairs


def _concatenate_ranges(first: np.ndarray, length: np.ndarray, step: np.ndarray | int) -> np.ndarray:
    """Return the concatenated arithmetic sequences with these first values, lengths and steps."""
    values = (first - (length.cumsum() - length) * step).repeat(length)
    if isinstance(step, int):
        return np.add(values, np.arange(0, len(values) * step, step), out=values)
    return values + np.arange(len(values)) * step.repeat(length)
