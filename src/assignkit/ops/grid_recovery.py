"""Recovers a `Grid` from a flat list of priors whose feature shapes are unknown."""

import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.ops.boxes import compute_centers
from assignkit.structures import Grid

MAX_LEVEL_COUNT = 16


def recover_grid(priors: Tensor) -> Grid:
    """Return the grid of the (N, 4) `priors`: pixel xyxy anchors, or points as (x, y, stride, stride).

    Raises:
        InputError: If `priors` do not form a grid.
    """
    rows = priors.detach().float().cpu()
    has_points = torch.equal(rows[:, 2], rows[:, 3])
    anchors = (
        torch.cat([rows[:, :2] - rows[:, 2:] / 2, rows[:, :2] + rows[:, 2:] / 2], 1) if has_points else rows
    )
    centers = compute_centers(anchors)
    per_cell = max(1, int(((centers - centers[0]).abs().amax(1) > 0.01).int().argmax()))
    centers, sides = centers[::per_cell], (anchors[:, 2:] - anchors[:, :2])[::per_cell]
    starts = ((sides.diff(dim=0).abs().amax(1) > 0.01).nonzero().flatten() + 1).tolist()
    levels = centers.tensor_split(starts[:MAX_LEVEL_COUNT])
    widths = [int(((level[:, 1] - level[0, 1]).abs() < 0.01).sum()) for level in levels]
    if len(starts) >= MAX_LEVEL_COUNT or widths[0] < 2:  # Any few boxes would pass as levels of one cell.
        raise InputError("The priors do not form a grid.")
    grid = Grid.from_anchors(anchors, [(len(level) // w, w) for level, w in zip(levels, widths, strict=True)])
    if has_points:
        return Grid(grid.shapes, sides[[0, *starts]].flip(1).tolist(), grid.offset, device=priors.device)
    return grid.to(priors.device)
