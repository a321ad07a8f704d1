"""The k cells of each level that are nearest to an object's center."""

from functools import lru_cache

import torch
from torch import Tensor

from assignkit.ops.backends.torch.compaction import sort_rows
from assignkit.ops.backends.torch.sorting import select_group_topk
from assignkit.ops.backends.torch.windows import Windows, expand_windows
from assignkit.ops.gather import gather_rows
from assignkit.ops.ranking import decode_ties, encode_ranks
from assignkit.structures import Grid, Pairs, Scene


@lru_cache(maxsize=16)
def _get_tables(grid: Grid, k: int) -> tuple[Tensor, ...]:
    """Return the tensors that depend only on `grid` and `k`. Row n of the first four is for a range of n cells."""
    length, cells = torch.arange(k + 1, device=grid.device).float().view(-1, 1, 1, 1), grid.levels.cell_counts
    # The i-th nearest column and the j-th nearest row can be among the k nearest cells only if i * j <= k.
    ranks = torch.tensor([(i, j) for i in range(k) for j in range(k // (i + 1))], device=grid.device)
    exists = (length[:-1].flatten() < cells.prod(0)).repeat_interleave(grid.priors_per_cell, 1).flatten()
    penalty = torch.where(length[1:] > cells, torch.inf, 0)
    return length[:-1], length / 2, cells - length, penalty, *ranks.T.contiguous(), exists


def select_nearest_priors(scene: Scene, k: int) -> Pairs:
    grid, device, center = scene.grid, scene.device, scene.objects.centers.T.unsqueeze(1)
    offset, stride, _, first_prior, pitch = grid.levels
    length, half_length, last_start, penalty, column_rank, row_rank, exists = _get_tables(grid, k)

    # On one axis the n nearest cells are a range, and the n-th is the cell that this range adds to the previous one.
    start = ((center / stride).sub_(offset) - half_length).ceil_().minimum(last_start).relu_()
    cell = torch.addcmul(start[1:] + length, length, start.diff(dim=0))  # (k, 2, L, G)
    dx, dy = (cell + offset).mul_(stride).sub_(center).square_().add_(penalty).unbind(1)
    column, row = cell.minimum(last_start[1]).long().unbind(1)

    distance = dx.index_select(0, column_rank).add_(dy.index_select(0, row_rank)).sqrt_()
    prior = torch.addcmul(first_prior, row, pitch).index_select(0, row_rank)
    prior.add_(column.index_select(0, column_rank), alpha=grid.priors_per_cell)
    prior = decode_ties(sort_rows(encode_ranks(distance.neg_(), prior).permute(2, 1, 0), k))  # (G, L, k)
    prior = (
        prior
        if grid.priors_per_cell == 1
        else prior[..., None] + torch.arange(grid.priors_per_cell, device=device)
    )
    mask = exists if min(h * w for h, w in grid.shapes) < k or scene.valid is not None else None
    pairs = Pairs.from_indices(
        scene, torch.arange(len(prior), device=device)[:, None], prior.flatten(1), mask
    )
    return pairs if scene.valid is None else _replace_invalid_priors(scene, pairs, scene.valid)


def _replace_invalid_priors(scene: Scene, pairs: Pairs, valid: Tensor) -> Pairs:
    """Search the whole level wherever `pairs` include an invalid prior."""
    grid, level_count = scene.grid, len(scene.grid.shapes)
    prior, mask = (x.reshape(len(pairs.slot) * level_count, -1).clone() for x in (pairs.prior, pairs.mask))
    has_invalid, pitch = (
        (mask & ~gather_rows(valid.flatten(), pairs.slot).view_as(mask)).any(1),
        grid.levels.pitch.T,
    )
    row_count = has_invalid.view(-1, level_count) * grid.levels.cell_counts[1].T.long()
    for rows, chunk in expand_windows(scene, Windows(grid.levels.first_prior.T, row_count, pitch, pitch)):
        offset = gather_rows(grid.points, chunk.prior) - gather_rows(scene.objects.centers, chunk.owner)
        group = gather_rows(grid.level, chunk.prior).add_(chunk.owner, alpha=level_count)
        groups = slice(rows.start * level_count, rows.stop * level_count)
        nearest, scores = select_group_topk(
            chunk.prior, -offset.square().sum(1).sqrt(), group, mask.shape[1], groups
        )
        prior[groups] = nearest.where(has_invalid[groups, None], prior[groups])
        mask[groups] = (scores > -torch.inf).where(has_invalid[groups, None], mask[groups])
    return Pairs.from_indices(scene, pairs.owner[:, :1], prior.view_as(pairs.slot), mask.view_as(pairs.slot))
