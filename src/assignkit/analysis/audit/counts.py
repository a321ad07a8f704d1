"""The mean supervision of groups of objects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from assignkit.analysis.supervision import Supervision
from assignkit.evaluation.groups import Grouping


@dataclass(frozen=True, kw_only=True)
class LevelCounts:
    """The mean number and total weight of an object's positives on one pyramid level."""

    positives: float
    weight: float


@dataclass(frozen=True, kw_only=True)
class Counts:
    """The supervision of a group of objects.

    Attributes:
        unassigned: The number of objects without a positive.
        weak: The number of objects whose positives have a low quality or a low total weight.
        positives: The mean number of positives per object.
        weight: The mean sum of an object's soft targets or weights.
        quality: The mean quality of an object's positives, from 0 to 1. An unassigned object counts as 0.
        by_level: By stride. Empty for a model without a grid.
    """

    objects: int
    unassigned: int
    weak: int
    positives: float
    weight: float
    quality: float
    by_level: dict[int, LevelCounts]


class GroupCounter:
    """Computes the `Counts` of groups of the objects of `supervision`, whose levels have these `strides`."""

    def __init__(self, supervision: Supervision, strides: Sequence[int]) -> None:
        self._supervision, self._strides = supervision, strides
        self._is_unassigned, self._is_weak = supervision.positives == 0, supervision.is_weak

    def count_objects(self, rows: np.ndarray | slice = slice(None)) -> Counts:
        """Return the counts of the objects in `rows`, which must not be empty."""
        positives = self._supervision.level_positives[rows].mean(0)
        weights = self._supervision.level_weights[rows].mean(0, dtype=np.float64)
        levels = zip(self._strides, positives.tolist(), weights.tolist(), strict=False)
        return Counts(
            objects=len(self._is_weak[rows]),
            unassigned=int(self._is_unassigned[rows].sum()),
            weak=int(self._is_weak[rows].sum()),
            positives=float(positives.sum()),
            weight=float(weights.sum()),
            quality=float(self._supervision.quality[rows].mean(dtype=np.float64)),
            by_level={stride: LevelCounts(positives=p, weight=w) for stride, p, w in levels},
        )

    def count_groups(self, grouping: Grouping) -> dict[str, Counts]:
        """Return the counts of each group that has objects."""
        return {name: self.count_objects(rows) for name, rows in grouping.iterate_groups()}
