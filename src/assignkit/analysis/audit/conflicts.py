"""Finds assignment conflicts by assigning each object again alone in its image, which works for any method."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from assignkit.analysis.audit.batching import AssignedBatch
from assignkit.analysis.audit.scenes import compute_batch_capacity, isolate_objects
from assignkit.analysis.supervision import Supervision
from assignkit.structures import Grid

_MAX_CONFLICT_ROWS = 20
_MAX_WORST_CASES = 8


@dataclass(frozen=True, kw_only=True)
class Conflict:
    """How many `priors` the objects of the group `loser` lose to those of the group `winner`."""

    loser: str
    winner: str
    priors: int


@dataclass(frozen=True, kw_only=True)
class Conflicts:
    """The priors that an object gets when it is alone in its image, and that otherwise go to another object.

    Attributes:
        objects: The number of examined objects: all objects, or an evenly spaced sample.
        losers: The number of examined objects that lose a prior to another object.
        starved: The number of `losers` that have no positive.
        by_class: The most frequent pairs of classes.
        by_size: The most frequent pairs of sizes.
    """

    objects: int
    losers: int
    starved: int
    by_class: list[Conflict]
    by_size: list[Conflict]


class WorstCase(NamedTuple):
    """An object's `row`, the (P, 2) points that it keeps and loses, and the row of the object that takes the most."""

    row: int
    kept_points: np.ndarray
    lost_points: np.ndarray
    winner_row: int | None
    finest_points: np.ndarray
    finest_stride: float


class ConflictAccumulator:
    """One configuration's supervision and conflicts, on a split that is small enough to keep every positive.

    Args:
        is_examined: (G,) True for the objects that are assigned again alone.
        level_count: The number of pyramid levels.
    """

    def __init__(self, is_examined: np.ndarray, level_count: int) -> None:
        self.supervision = Supervision.create_empty(len(is_examined), level_count)
        self._is_examined = is_examined
        self._lost = [np.zeros((0, 3), np.int64)]  # loser row, winner row, prior
        self._kept = [np.zeros((0, 2), np.int64)]  # row, prior
        self._grids: dict[int, Grid] = {}

    def add(self, batch: AssignedBatch) -> None:
        config, rows, scene, assignment = batch
        self.supervision.record_assignment(rows, assignment)
        if not isinstance(grid := scene.priors, Grid):
            return
        self._grids |= dict.fromkeys(
            rows.tolist(), grid.with_shapes(grid.shapes)
        )  # a copy without cached tables
        if assignment.soft:  # Its objects share their priors.
            return
        pairs, matched = assignment.pairs, assignment.matched
        self._kept.append(np.column_stack([rows[pairs.owner.cpu().numpy()], pairs.prior.cpu().numpy()]))
        examined = torch.from_numpy(np.flatnonzero(self._is_examined[rows])).to(scene.device)
        if scene.objects.image.bincount().max() == 1 or not len(examined):
            return
        num_classes = 0 if scene.predictions is None else scene.predictions.num_classes
        for gt_index in examined.split(compute_batch_capacity(len(grid), num_classes)):
            isolated = config.assign(isolate_objects(config.scenes, scene, gt_index)).pairs
            loser = gt_index[isolated.owner]
            winner = matched[scene.objects.image[loser], isolated.prior]
            lost = (
                torch.stack([loser, winner, isolated.prior], 1)[(winner >= 0) & (winner != loser)]
                .cpu()
                .numpy()
            )
            lost[:, :2] = rows.take(lost[:, :2])
            np.add.at(self.supervision.lost, lost[:, 0], 1)
            self._lost.append(lost)

    def summarize_conflicts(self, class_names: Sequence[str], size_names: Sequence[str]) -> Conflicts:
        """Count the conflicts. `class_names` and `size_names` have the group of each object."""
        pairs, is_loser = np.concatenate(self._lost)[:, :2].tolist(), self.supervision.lost > 0

        def count_conflicts(names: Sequence[str]) -> list[Conflict]:
            counts = Counter((names[loser], names[winner]) for loser, winner in pairs)
            return [
                Conflict(loser=a, winner=b, priors=n) for (a, b), n in counts.most_common(_MAX_CONFLICT_ROWS)
            ]

        return Conflicts(
            objects=int(self._is_examined.sum()),
            losers=int(is_loser.sum()),
            starved=int((self.supervision.positives[is_loser] == 0).sum()),
            by_class=count_conflicts(class_names),
            by_size=count_conflicts(size_names),
        )

    def find_worst_cases(self, sizes: np.ndarray) -> list[WorstCase]:
        """Return undersupervised objects with and without conflicts, by lowest kept fraction, then by largest size."""
        if not self._grids:
            return []
        supervision, lost, kept = self.supervision, np.concatenate(self._lost), np.concatenate(self._kept)
        kept_fraction = supervision.positives / (supervision.lost + supervision.positives).clip(1)
        order = np.lexsort((-sizes, kept_fraction))
        is_eligible = self._is_examined & supervision.is_undersupervised
        order = order.compress(is_eligible.take(order))
        without_conflict, with_conflict = (
            order[supervision.lost[order] == 0],
            order[supervision.lost[order] > 0],
        )
        max_count = max(_MAX_WORST_CASES - len(with_conflict), _MAX_WORST_CASES // 2)
        cases = []
        for row in [*without_conflict[:max_count].tolist(), *with_conflict.tolist()][:_MAX_WORST_CASES]:
            grid, losses = self._grids[row], lost[lost[:, 0] == row]
            points = grid.with_shapes(grid.shapes).points.cpu().numpy()
            winner_row = int(np.bincount(losses[:, 1]).argmax()) if len(losses) else None
            finest_points = points[: grid.sizes[0] : grid.priors_per_cell].copy()
            is_kept = kept[:, 0] == row
            kept_priors, lost_priors = kept[is_kept, 1], losses[:, 2]
            kept_points, lost_points = points[kept_priors], points[lost_priors]
            cases.append(
                WorstCase(row, kept_points, lost_points, winner_row, finest_points, grid.strides[0][0])
            )
        return cases
