"""Groups of objects with both their recall and their supervision."""

from dataclasses import dataclass

import numpy as np

from assignkit.analysis.supervision import Supervision
from assignkit.evaluation.groups import Grouping

_POSITIVE_COUNT_NAMES = ("0", "fallback only", "1", "2-4", "5-9", "10+")
_POSITIVE_COUNT_STARTS = (1, 1, 2, 5, 10)


@dataclass(frozen=True, kw_only=True)
class GroupResult:
    """A model's recall on a group of objects, and their supervision in training. Means are None without objects.

    Attributes:
        missed: The number of objects without a detection of their class at IoU 0.5 and the confidence threshold.
        unassigned: The number of objects without a positive.
        undersupervised: The number of objects that are unassigned or weak, or lose their priors.
        positives: The mean number of positives per object.
        weight: The mean total weight of an object's positives.
        quality: The mean quality of an object's positives.
        positives_found: The mean number of positives of the detected objects.
        positives_missed: The mean number of positives of the missed objects.
    """

    objects: int
    missed: int
    recall: float | None
    unassigned: int
    undersupervised: int
    positives: float | None
    weight: float | None
    quality: float | None
    positives_found: float | None
    positives_missed: float | None


class GroupSummarizer:
    """Joins (G,) `is_missed` with the `supervision` of the same objects."""

    def __init__(self, is_missed: np.ndarray, supervision: Supervision) -> None:
        self._is_missed, self._is_undersupervised = is_missed, supervision.is_undersupervised
        self._positives, self._weight, self._quality = (
            supervision.positives,
            supervision.weight,
            supervision.quality,
        )

    def summarize_objects(self, rows: np.ndarray | slice = slice(None)) -> GroupResult:
        """Return the result of the objects in `rows`."""
        is_missed, positives = self._is_missed[rows], self._positives[rows]
        return GroupResult(
            objects=len(is_missed),
            missed=int(is_missed.sum()),
            recall=_compute_mean(~is_missed),
            unassigned=int((positives == 0).sum()),
            undersupervised=int(self._is_undersupervised[rows].sum()),
            positives=_compute_mean(positives),
            weight=_compute_mean(self._weight[rows]),
            quality=_compute_mean(self._quality[rows]),
            positives_found=_compute_mean(positives[~is_missed]),
            positives_missed=_compute_mean(positives[is_missed]),
        )

    def summarize_groups(self, grouping: Grouping) -> dict[str, GroupResult]:
        """Return the result of each group that has objects."""
        return {name: self.summarize_objects(rows) for name, rows in grouping.iterate_groups()}


def group_by_positive_count(positives: np.ndarray, fallbacks: np.ndarray) -> Grouping:
    """Group objects by their (G,) `positives`, of which `min_positives` added `fallbacks`."""
    indices = np.searchsorted(_POSITIVE_COUNT_STARTS, positives, "right")
    return Grouping(_POSITIVE_COUNT_NAMES, np.where((fallbacks == positives) & (fallbacks > 0), 1, indices))


def _compute_mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
