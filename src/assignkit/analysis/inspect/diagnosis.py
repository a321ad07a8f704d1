"""Attributing a model's errors to causes, and deciding whether label assignment is among them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import fisher_exact

from assignkit.analysis.html_report import format_percent, quote_name
from assignkit.analysis.supervision import (
    THIN_BOXES,
    UNMATCHED_OBJECTS,
    Supervision,
    describe_problem,
    group_by_assignment_problem,
)
from assignkit.evaluation import error_causes as causes
from assignkit.evaluation.error_causes import CAUSES, NO_ERROR, Errors, classify_errors
from assignkit.evaluation.groups import group_by_crowding
from assignkit.evaluation.matching import MATCH_IOU
from assignkit.ops.boxes import compute_centers, compute_distances, compute_sizes, iou
from assignkit.structures.oriented import to_oriented

UNDERTRAINED = "undertrained"

_SIGNIFICANCE_LEVEL = 0.05
_MIN_REFERENCE_COUNT = 10  # other objects, for a comparison of recalls
_MIN_MISS_RATE = 0.3  # of a group that has too few other objects to compare with
_MIN_UNDERSUPERVISED_FRACTION = 0.2  # of a group, and twice that of the other objects
_MIN_TRAINED_AP50, _MIN_LOCATED_FRACTION = 0.05, 0.3
_MAX_DETECTIONS_PER_OBJECT = 2
_EXPLAINABLE_CAUSES = {
    THIN_BOXES: (causes.LOCALIZATION, causes.LOW_SCORE, causes.NEVER_PREDICTED),
    UNMATCHED_OBJECTS: (causes.LOW_SCORE, causes.NEVER_PREDICTED),
}
_CONFLICT_CAUSES = (causes.CLASS, causes.LOCALIZATION, causes.LOW_SCORE, causes.NEVER_PREDICTED)
_TITLES = {
    causes.DUPLICATE: "Duplicate detections",
    causes.BACKGROUND: "Detections on background, or on objects without a label",
    causes.LOW_SCORE: "Objects detected with too low a score",
    causes.REMOVED_BY_NMS: "Correct boxes removed by NMS",
    causes.NEVER_PREDICTED: "Objects that the model never predicts",
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause of a model's errors.

    Attributes:
        cause: An assignment problem ("thin_boxes", "nested_objects", "overlapping_objects", "unmatched_objects"),
            the name of an error cause, or "undertrained".
        is_assignment: Whether label assignment is the cause.
        errors: How many errors it explains. A miss and the false positive behind it count as one.
    """

    cause: str
    title: str
    is_assignment: bool
    errors: int
    evidence: str


def diagnose_errors(
    errors: Errors,
    supervision: Supervision,
    input_boxes: np.ndarray,
    finest_stride: float,
    classes: Sequence[str],
) -> list[Finding]:
    """Return the causes of `errors`, by descending number of errors.

    An assignment problem is a cause if its objects are both undersupervised and missed more often than the others.
    It explains the excess of their misses. All remaining errors are counted by their own causes.

    Args:
        errors: The model's errors.
        supervision: The supervision of the objects of `errors.split`, without the ignore regions.
        input_boxes: (G, 4) or (G, 5) the same objects in input pixels.
        finest_stride: In pixels. 0 for a model without a grid.
        classes: The name of each label.
    """
    errors = _limit_false_positives(errors)
    is_object = ~errors.split.ignore
    object_causes = errors.object_causes[is_object]
    crowding = group_by_crowding(errors.split).select(is_object)
    groups = group_by_assignment_problem(supervision, input_boxes, crowding, finest_stride)
    is_reference = ~np.any(list(groups.values()), 0)

    findings, remaining = [], np.ones(len(object_causes))
    for problem, in_group in groups.items():
        is_explainable = np.isin(object_causes, _EXPLAINABLE_CAUSES.get(problem, _CONFLICT_CAUSES))
        excess = _compute_excess_fraction(
            is_explainable, supervision.is_undersupervised, in_group, is_reference
        )
        if excess:
            remaining[in_group] = 1 - excess * is_explainable[in_group]
            evidence = _compare_groups(supervision, object_causes == NO_ERROR, in_group, is_reference)
            title, count = (
                describe_problem(problem, finest_stride),
                round(excess * is_explainable[in_group].sum()),
            )
            findings.append(
                Finding(cause=problem, title=title, is_assignment=True, errors=count, evidence=evidence)
            )

    counts = _count_remaining_errors(errors, remaining)
    is_located = np.isin(object_causes, (NO_ERROR, causes.CLASS, causes.LOCALIZATION))
    if errors.compute_ap50() < _MIN_TRAINED_AP50 and is_located.mean() < _MIN_LOCATED_FRACTION:
        evidence = (
            f"AP50 is {errors.compute_ap50():.3f}, and most objects have no confident detection nearby."
        )
        title, count = (
            "The model has learned almost nothing",
            round(remaining[object_causes != NO_ERROR].sum()),
        )
        findings.append(
            Finding(cause=UNDERTRAINED, title=title, is_assignment=False, errors=count, evidence=evidence)
        )
    else:
        for cause in np.flatnonzero(counts.round()).tolist():
            title, evidence = _describe_cause(cause, errors, classes)
            is_affected = (object_causes == cause) & (remaining == 1)
            if is_affected.any():
                usable = format_percent(float(1 - supervision.is_undersupervised[is_affected].mean()))
                evidence += f" {usable} of the missed objects get usable positives."
            count = round(counts[cause])
            findings.append(
                Finding(
                    cause=CAUSES[cause], title=title, is_assignment=False, errors=count, evidence=evidence
                )
            )
    return sorted((finding for finding in findings if finding.errors), key=lambda finding: -finding.errors)


def _limit_false_positives(errors: Errors) -> Errors:
    """Return `errors`, reclassified at a higher threshold if there are too many detections per object.

    If nearly all confident detections are wrong, F1 peaks at a low threshold, where noise hides their cause.
    """
    scores, object_count = (
        errors.detections[~errors.matches.is_ignored, -2],
        int((~errors.split.ignore).sum()),
    )
    if (scores >= errors.threshold).sum() <= _MAX_DETECTIONS_PER_OBJECT * object_count:
        return errors
    threshold = float(np.sort(scores)[-object_count])
    return classify_errors(errors.split, errors.detections, errors.candidate_scores, threshold)


def _compute_excess_fraction(
    is_missed: np.ndarray, is_undersupervised: np.ndarray, in_group: np.ndarray, is_reference: np.ndarray
) -> float:
    """Return the fraction of a group's misses that assignment explains, which is 0 if it is not their cause."""
    if not is_missed[in_group].any() or is_undersupervised[in_group].mean() < _MIN_UNDERSUPERVISED_FRACTION:
        return 0.0
    miss_rate = is_missed[in_group].mean()
    if is_reference.sum() < _MIN_REFERENCE_COUNT:
        return float(miss_rate >= _MIN_MISS_RATE and in_group.sum() >= _MIN_REFERENCE_COUNT)
    if is_undersupervised[in_group].mean() < 2 * is_undersupervised[is_reference].mean():
        return 0.0
    table = [[is_missed[mask].sum(), (~is_missed[mask]).sum()] for mask in (in_group, is_reference)]
    if fisher_exact(table, alternative="greater").pvalue > _SIGNIFICANCE_LEVEL:
        return 0.0
    return float(1 - is_missed[is_reference].mean() / miss_rate)


def _compare_groups(
    supervision: Supervision, is_detected: np.ndarray, in_group: np.ndarray, is_reference: np.ndarray
) -> str:
    def describe_group(mask: np.ndarray) -> str:
        return (
            f"{mask.sum():,} objects have a recall of {format_percent(is_detected[mask].mean())}, and "
            f"{format_percent(supervision.is_undersupervised[mask].mean())} of them are undersupervised (mean "
            f"positives {supervision.positives[mask].mean():.1f}, weight {supervision.weight[mask].mean():.2f}, "
            f"quality {supervision.quality[mask].mean():.2f})."
        )

    reference = f" The other {describe_group(is_reference)}" if is_reference.any() else ""
    return f"These {describe_group(in_group)}{reference}"


def _count_remaining_errors(errors: Errors, remaining: np.ndarray) -> np.ndarray:
    """Return the errors of each cause. Each object, and each false positive on it, counts by its `remaining`."""
    weights = np.ones(len(errors.object_causes) + 1)  # The last is for false positives without an object.
    weights[np.flatnonzero(~errors.split.ignore)] = remaining
    is_counted = errors.detection_causes != NO_ERROR
    is_counted[errors.explaining_detection[errors.explaining_detection >= 0]] = False
    all_causes = np.append(errors.object_causes[errors.is_missed], errors.detection_causes[is_counted])
    all_weights = np.append(weights[:-1][errors.is_missed], weights[errors.nearest_object[is_counted]])
    return np.bincount(all_causes, all_weights, len(CAUSES))


def _describe_cause(cause: int, errors: Errors, classes: Sequence[str]) -> tuple[str, str]:
    """Return the title and the evidence of an error cause."""
    is_error = errors.detection_causes == cause
    detections, rows = errors.detections[is_error], errors.nearest_object[is_error]
    evidence = (
        f"At confidence threshold {errors.threshold:.2f}, misses: {(errors.object_causes == cause).sum():,}, "
        f"false positives: {is_error.sum():,}."
    )
    if cause == causes.CLASS:
        pairs = Counter(
            zip(errors.split.labels[rows].tolist(), detections[:, -1].astype(int).tolist(), strict=True)
        )
        (((actual, predicted), count),) = pairs.most_common(1)
        names = quote_name(classes[actual]), quote_name(classes[predicted])
        return (
            f"Swapped labels or confused classes: {names[0]} is detected as {names[1]}",
            f"{evidence} The boxes are right and the classes differ. {names[0]} as {names[1]}: {count:,}, "
            f"the reverse: {pairs[predicted, actual]:,}.",
        )
    if cause != causes.LOCALIZATION:
        return _TITLES[cause], evidence
    boxes, predicted_boxes = (
        torch.from_numpy(errors.split.boxes[rows]),
        to_oriented(torch.from_numpy(detections[:, 1:-2])),
    )
    near, far = compute_distances(predicted_boxes[:, :2], boxes)
    offset = np.median(((near - far).abs() / (2 * compute_sizes(boxes))).amax(1).numpy())
    predicted_boxes[:, :2] = compute_centers(boxes)
    fraction = float((iou(predicted_boxes.float(), boxes) >= MATCH_IOU).double().mean())
    difference = "size or angle" if errors.split.is_oriented else "size"
    return (
        "Displaced boxes: detections and labels are offset from each other"
        if fraction >= 0.5
        else f"Localization: detections and labels differ in {difference}",
        f"{evidence} The median offset of the centers is {offset:.0%} of the box, and {format_percent(fraction)} "
        "of these detections would match without it.",
    )
