"""The summary of a model's errors that `eval` and `inspect` report."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from assignkit.data import Split
from assignkit.evaluation.error_causes import CAUSES, CLASS, NO_ERROR, Errors, classify_errors
from assignkit.evaluation.groups import Grouping, group_boxes, group_by_crowding
from assignkit.evaluation.matching import get_image_indices, interpolate_precision
from assignkit.inference.layout import Layouts


class OperatingPoint(msgspec.Struct, frozen=True, kw_only=True):
    """The precision and recall over all classes, at IoU 0.5 and a confidence `threshold`."""

    threshold: float
    precision: float
    recall: float


class CauseSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The errors of one cause, and by how much AP50 would rise if they alone were fixed."""

    misses: int
    false_positives: int
    ap50_cost: float


class GroupErrors(msgspec.Struct, frozen=True, kw_only=True):
    """The errors of one group, by cause. `recall` is None for a group that has only false positives."""

    objects: int
    recall: float | None
    misses: dict[str, int]
    false_positives: dict[str, int]


class Confusion(msgspec.Struct, frozen=True, kw_only=True):
    """One non-zero cell of the confusion matrix. `actual` is None for background, and `predicted` for a miss."""

    actual: str | None
    predicted: str | None
    count: int


class ErrorAnalysis(msgspec.Struct, frozen=True, kw_only=True):
    """A model's errors at IoU 0.5 and one confidence threshold.

    Attributes:
        ap50: COCO's AP50, which the costs of the causes refer to.
        causes: By each name in `CAUSES`.
        groups: By "class", "size", "aspect_ratio" and "crowding", then by the group's name.
        confusion: The confusion matrix, by descending count.
        pr_curves: For each class with objects, the precision at the recalls 0, 0.01, ..., 1, over all scores.
    """

    operating_point: OperatingPoint
    ap50: float
    causes: dict[str, CauseSummary]
    groups: dict[str, dict[str, GroupErrors]]
    confusion: list[Confusion]
    pr_curves: dict[str, list[float]]

    @property
    def error_counts(self) -> dict[str, int]:
        """The misses plus the false positives of each cause."""
        return {name: cause.misses + cause.false_positives for name, cause in self.causes.items()}


def analyze_errors(errors: Errors, classes: Sequence[str], layouts: Layouts) -> ErrorAnalysis:
    """Summarize `errors`, whose split must have an object.

    Args:
        errors: From `classify_errors`.
        classes: The name of each label.
        layouts: How the images map to the network's input, where sizes are measured.
    """
    ap50, causes = errors.compute_ap50(), {}
    misses, false_positives = _count_causes(errors.object_causes), _count_causes(errors.detection_causes)
    for cause, name in enumerate(CAUSES):
        has_errors = name in misses or name in false_positives
        causes[name] = CauseSummary(
            misses=misses.get(name, 0),
            false_positives=false_positives.get(name, 0),
            ap50_cost=max(0.0, errors.compute_ap50(cause) - ap50) if has_errors else 0.0,
        )
    return ErrorAnalysis(
        operating_point=_compute_operating_point(errors),
        ap50=ap50,
        causes=causes,
        groups=_summarize_groups(errors, classes, layouts),
        confusion=_compute_confusion(errors, classes),
        pr_curves={classes[label]: _compute_pr_curve(errors, label) for label in errors.ranked_detections},
    )


def compute_best_f1(split: Split, detections: np.ndarray) -> OperatingPoint:
    """Return the operating point with the best F1 of `Results.rows`. With no true positive, its threshold is 0."""
    return _compute_operating_point(classify_errors(split, detections))


def _compute_operating_point(errors: Errors) -> OperatingPoint:
    object_count = int((~errors.split.ignore).sum())
    true_count, false_count = (
        object_count - int(errors.is_missed.sum()),
        (errors.detection_causes != NO_ERROR).sum(),
    )
    return OperatingPoint(
        threshold=errors.threshold,
        precision=true_count / max(1, true_count + int(false_count)),
        recall=true_count / max(1, object_count),
    )


def _count_causes(causes: np.ndarray) -> dict[str, int]:
    counts = np.bincount(causes[causes != NO_ERROR], minlength=len(CAUSES)).tolist()
    return {name: count for name, count in zip(CAUSES, counts, strict=True) if count}


def _summarize_groups(
    errors: Errors, classes: Sequence[str], layouts: Layouts
) -> dict[str, dict[str, GroupErrors]]:
    """Group objects and false positives by their own boxes. A false positive has its nearest object's crowding."""
    split, is_false_positive = errors.split, errors.detection_causes != NO_ERROR
    detections, crowding = errors.detections[is_false_positive], group_by_crowding(split)
    boxes = np.concatenate(
        [
            layouts.transform_objects(split)[~split.ignore],
            layouts.transform_boxes(detections[:, 1:-2], get_image_indices(split, detections)),
        ]
    )
    labels = np.append(split.labels[~split.ignore], detections[:, -1].astype(np.int64))
    nearest_crowding = np.append(crowding.indices, 0)[errors.nearest_object[is_false_positive]]
    crowding = Grouping(crowding.names, np.append(crowding.indices[~split.ignore], nearest_crowding))
    object_causes = errors.object_causes[~split.ignore]
    causes = np.append(object_causes, errors.detection_causes[is_false_positive])

    def summarize_group(rows: np.ndarray) -> GroupErrors:
        objects, false_positives = np.split(causes[rows], [rows.searchsorted(len(object_causes))])
        return GroupErrors(
            objects=len(objects),
            recall=float((objects == NO_ERROR).mean()) if len(objects) else None,
            misses=_count_causes(objects),
            false_positives=_count_causes(false_positives),
        )

    return {
        dimension: {name: summarize_group(rows) for name, rows in grouping.iterate_groups()}
        for dimension, grouping in group_boxes(boxes, labels, classes, crowding).items()
    }


def _compute_confusion(errors: Errors, classes: Sequence[str]) -> list[Confusion]:
    """Count each object and each false positive. A class error counts under the class of the object that it matches."""
    split, counts = errors.split, Counter[tuple[int, int]]()
    is_counted = ~split.ignore & (errors.object_causes != CLASS)  # Class errors are counted per detection.
    labels, is_missed = split.labels[is_counted], errors.is_missed[is_counted]
    counts.update(zip(labels.tolist(), np.where(is_missed, -1, labels).tolist(), strict=True))
    object_labels = split.labels[errors.nearest_object]
    actual = np.where(errors.detection_causes == CLASS, object_labels, -1)
    is_false_positive, predicted = (
        errors.detection_causes != NO_ERROR,
        errors.detections[:, -1].astype(np.int64),
    )
    actual, predicted = actual[is_false_positive], predicted[is_false_positive]
    counts.update(zip(actual.tolist(), predicted.tolist(), strict=True))
    names = [*classes, None]
    return [Confusion(actual=names[a], predicted=names[b], count=n) for (a, b), n in counts.most_common()]


def _compute_pr_curve(errors: Errors, label: int) -> list[float]:
    is_true_positive = errors.matches.gt_index[errors.ranked_detections[label]] >= 0
    object_count = ((errors.split.labels == label) & ~errors.split.ignore).sum()
    return interpolate_precision(is_true_positive, object_count).round(4).tolist()
