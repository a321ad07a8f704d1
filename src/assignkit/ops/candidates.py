"""The set of pairs that a primitive searches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from assignkit.ops.gather import gather_rows
from assignkit.ops.pair_view import PairFunction, WindowFunction
from assignkit.ops.similarity import Similarity
from assignkit.structures import Pairs, Scene


class Bound(NamedTuple):
    """A guarantee that lets a backend skip pairs. It never changes a result, and a backend may ignore it.

    A pair affects the result only if its similarity is above 0, and its nonnegative `score` reaches `threshold` or is
    among its object's `k` highest.

    Attributes:
        similarity: The similarity of the prior's box to the object. None means the IoU of the predicted box.
        invert: Returns the lowest similarity at which a pair can have each of (G,) scores. None: the score itself.
    """

    score: PairFunction
    k: int = 0
    threshold: float = torch.inf
    similarity: Similarity | None = None
    invert: Callable[[Tensor], Tensor] | None = None


@dataclass(eq=False)
class Candidates:
    """Each object paired with the valid priors whose points are strictly inside its window on their level.

    Pass one instance to several primitives: its pairs are then expanded only once.

    Attributes:
        scene: A scene as `Assigner.assign` receives it.
        window: Returns the window of an object on a level. None selects all valid priors of the object's image.
        bound: Describes which pairs can affect the result. It applies only if `window` is None.
        cache: What the backend has computed for these pairs.
    """

    scene: Scene
    window: WindowFunction | None = None
    bound: Bound | None = None
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)


class Fallback(NamedTuple):
    """Priors outside an object's window, which `topk_per_object` ranks after all priors inside the window.

    Attributes:
        prior_mask: (B, N) the priors that may be selected.
        max_disjoint_score: An upper bound on the score of a pair whose predicted box does not overlap the object.
            A backend may use it to skip such pairs.
    """

    prior_mask: Tensor
    max_disjoint_score: float = torch.inf


def select_center_cells(scene: Scene, side: int, rows: Tensor | None = None) -> Pairs:
    """Return (G, L * side^2 * A) the priors of each level's `side` x `side` cells nearest to the object's center.

    The square is shifted inward at the border. `rows` selects the objects.
    """
    levels, center = scene.grid.levels, scene.objects.centers if rows is None else scene.objects.centers[rows]
    first_cell = (center.T[:, None] / levels.stride).sub_(scene.grid.offset + side / 2).ceil_()
    first_cell = first_cell.minimum(levels.cell_counts - side).relu_()
    return expand_squares(scene, first_cell.long(), levels.cell_counts.expand_as(first_cell), side, rows)


def expand_squares(
    scene: Scene, first_cell: Tensor, cell_counts: Tensor, side: int, rows: Tensor | None = None
) -> Pairs:
    """Return (G, L * side^2 * A) the priors of one square of cells on each level, in ascending order.

    Args:
        first_cell: (2, L, G) the top left cell, x before y.
        cell_counts: (2, L, G) the columns and rows beyond which the square is padding.
        rows: The G objects' indices. None means all objects.
    """
    grid, levels = scene.grid, scene.grid.levels
    steps, offsets = _get_square_offsets(side, grid.priors_per_cell, scene.device)
    is_inside = steps < cell_counts.mT[..., None]  # (2, G, L, side)
    mask = (is_inside[1, ..., None] & is_inside[0, ..., None, :]).flatten(1)
    mask = mask if grid.priors_per_cell == 1 else mask.repeat_interleave(grid.priors_per_cell, 1)
    corner = torch.addcmul(levels.first_prior, first_cell[1], levels.pitch).add_(
        first_cell[0], alpha=grid.priors_per_cell
    )
    prior = corner.T.contiguous()[..., None] + torch.addcmul(offsets[0], offsets[1], levels.pitch)
    owner = torch.arange(len(prior), device=scene.device) if rows is None else rows
    pairs = Pairs.from_indices(scene, owner[:, None], prior.clamp_(max=len(grid) - 1).flatten(1), mask)
    return pairs if scene.valid is None else pairs.restrict(gather_rows(scene.valid.flatten(), pairs.slot))


@cache  # never evicted, because a captured CUDA graph reads these tensors
def _get_square_offsets(side: int, per_cell: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `arange(side)`, and (2, side^2 * per_cell) each prior's index within its row and its row index."""
    index, row_length = torch.arange(side * side * per_cell, device=device), side * per_cell
    return index[:side], torch.stack([index % row_length, index // row_length])
