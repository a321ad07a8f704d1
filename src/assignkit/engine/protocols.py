"""Average precision by the protocols of Pascal VOC, DOTA and WIDER FACE.

All process detections by descending score. A detection matches only the box with the highest IoU, if that is at least
0.5, or above 0.5 for DOTA. It is a false positive if that box is already matched, and is ignored if that box is an
ignore region.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from assignkit.data import Annotations, Dataset, Kind, Split
from assignkit.data.box_geometry import sort_vertices
from assignkit.errors import InputError
from assignkit.evaluation.matching import get_image_indices
from assignkit.evaluation.overlaps import find_best_pairs, find_overlaps
from assignkit.evaluation.results import Results, check_results
from assignkit.evaluation.scores import ProtocolScore

VOC_11_POINT, VOC_ALL_POINT, DOTA, WIDER = "VOC 11-point", "VOC all-point", "DOTA", "WIDER FACE"
_MIN_IOU = 0.5
_WIDER_THRESHOLD_COUNT = 1000


def voc_metrics(dataset: Dataset, split: Split, detections: Results | np.ndarray) -> dict[str, ProtocolScore]:
    """Score detections by VOC 2007's 11-point AP, and by the all-point AP that VOC has used since 2010.

    Args:
        detections: Rows of image id, box in pixels, score and label, as for `coco_metrics`.

    Returns:
        The mean AP and the AP of each class, from 0 to 1, under "VOC 11-point" and "VOC all-point".
    """
    scores = _compute_voc_aps(dataset, split, split.truth, detections, _MIN_IOU)
    return dict(zip((VOC_11_POINT, VOC_ALL_POINT), scores, strict=True))


def dota_metrics(
    dataset: Dataset, split: Split, detections: Results | np.ndarray
) -> dict[str, ProtocolScore]:
    """Score detections by DOTA's protocol: the 11-point AP at an IoU above 0.5.

    Oriented detections are compared with the annotated quadrilaterals, not with the rectangles around them.

    Args:
        detections: Rows of image id, box in pixels, score and label, as for `coco_metrics`.

    Returns:
        The mean AP and the AP of each class, from 0 to 1, under "DOTA".
    """
    truth = split.truth
    if truth.corners is not None:
        truth = replace(truth, boxes=sort_vertices(truth.corners))
    return {DOTA: _compute_voc_aps(dataset, split, truth, detections, np.nextafter(_MIN_IOU, 1))[0]}


def _compute_voc_aps(
    dataset: Dataset, split: Split, truth: Annotations, detections: Results | np.ndarray, min_iou: float
) -> tuple[ProtocolScore, ProtocolScore]:
    """Return the 11-point AP and the all-point AP."""
    rows = _sort_by_score(dataset, split, detections)
    is_true_positive, is_scored = _match_detections(split, truth, rows, min_iou)
    eleven_point_aps, all_point_aps = dict[str, float | None](), dict[str, float | None]()
    for name, indices, object_count in _group_by_class(dataset, truth, rows, is_scored):
        true_positive_counts = is_true_positive[indices].cumsum()
        precision = _compute_envelope(true_positive_counts / np.arange(1, len(indices) + 1))
        # Compared as integers, so that 3 of 10 is exactly 0.3.
        recall_indices = np.searchsorted(10 * true_positive_counts, np.arange(11) * object_count)
        eleven_point_aps[name] = (
            float(np.append(precision, 0)[recall_indices].mean()) if object_count else None
        )
        all_point_aps[name] = (
            float(precision[is_true_positive[indices]].sum() / object_count) if object_count else None
        )
    return ProtocolScore.of(eleven_point_aps), ProtocolScore.of(all_point_aps)


def wider_metrics(
    dataset: Dataset, split: Split, detections: Results | np.ndarray, levels: Mapping[str, Annotations] = {}
) -> dict[str, ProtocolScore]:
    """Score detections by the WIDER FACE protocol.

    As in the official tool, boxes are one pixel wider and higher, the curve has 1,000 evenly spaced
    thresholds, and detections on an image without any box are ignored.

    Args:
        detections: (D, 7) rows of image id, x1, y1, x2, y2 in pixels, score and label.
        levels: The annotations of each difficulty level, such as "easy".

    Returns:
        The AP over all valid faces under "WIDER FACE", and that of each level under "WIDER FACE easy" and so on.
    """
    if split.is_oriented:
        raise InputError("The wider protocol scores upright boxes, got oriented ones.")
    rows = _sort_by_score(dataset, split, detections)
    rows[:, 3:5] += 1
    scores = rows[:, 5]
    scores = (scores - scores[-1]) / (scores[0] - scores[-1] or 1) if len(scores) else scores
    thresholds = 1 - np.arange(1, _WIDER_THRESHOLD_COUNT + 1) / _WIDER_THRESHOLD_COUNT
    annotations_by_title = {WIDER: split.truth} | {
        f"{WIDER} {level}": truth for level, truth in levels.items()
    }
    protocol_scores = {}
    for title, truth in annotations_by_title.items():
        is_true_positive, is_scored = _match_detections(
            split, replace(truth, boxes=truth.boxes + np.array([0, 0, 1, 1])), rows
        )
        image_ids, annotated_ids = rows[:, 0].astype(np.int64), split.ids[truth.counts > 0]
        is_scored &= np.isin(image_ids, annotated_ids)
        per_class: dict[str, float | None] = {}
        for name, indices, object_count in _group_by_class(dataset, truth, rows, is_scored):
            detection_counts = np.searchsorted(-scores[indices], -thresholds, "right")
            true_positive_counts = np.append(0, is_true_positive[indices].cumsum())[detection_counts]
            area = np.diff(true_positive_counts, prepend=0) @ _compute_envelope(
                true_positive_counts / detection_counts.clip(1)
            )
            per_class[name] = float(area / object_count) if object_count else None
        protocol_scores[title] = ProtocolScore.of(per_class)
    return protocol_scores


def _sort_by_score(dataset: Dataset, split: Split, detections: Results | np.ndarray) -> np.ndarray:
    rows = check_results(detections, dataset, split).rows
    scores = rows[:, -2]
    order = np.argsort(-scores, kind="stable")
    return rows[order]


def _match_detections(
    split: Split, truth: Annotations, rows: np.ndarray, min_iou: float = _MIN_IOU
) -> tuple[np.ndarray, np.ndarray]:
    """Return (is_true_positive, is_scored) for `rows`, which are sorted by descending score.

    A crowd region has an IoU of `min_iou` with a detection that lies half inside it, as in COCO.
    """
    pairs = find_overlaps(
        rows[:, 1:-2], get_image_indices(split, rows), truth.boxes, truth.image_indices, _MIN_IOU
    )
    iou = np.where(
        truth.kinds[pairs.gt_index] == Kind.CROWD, min_iou * (pairs.box_coverage >= _MIN_IOU), pairs.iou
    )
    eligible = np.flatnonzero((iou >= min_iou) & (rows[pairs.box_index, -1] == truth.labels[pairs.gt_index]))
    eligible = eligible[pairs.gt_index[eligible].argsort(kind="stable")]  # Ties go to the first annotation.
    best = eligible[find_best_pairs(pairs.box_index[eligible], iou[eligible])]
    matched = np.full(len(rows), -1)
    matched[pairs.box_index[best]] = pairs.gt_index[best]
    is_true_positive = np.zeros(len(rows), bool)
    is_true_positive[np.unique(matched, return_index=True)[1]] = True
    is_scored = np.append(truth.kinds == Kind.OBJECT, True)[matched]
    return is_true_positive & (matched >= 0), is_scored


def _group_by_class(
    dataset: Dataset, truth: Annotations, rows: np.ndarray, is_scored: np.ndarray
) -> list[tuple[str, np.ndarray, int]]:
    """Return the name, the indices of the scored detections and the object count of each class."""
    scored_indices, class_count = np.flatnonzero(is_scored), len(dataset.classes)
    labels = rows[scored_indices, -1].astype(np.int64)
    groups = np.split(
        scored_indices[labels.argsort(kind="stable")],
        np.bincount(labels, minlength=class_count).cumsum()[:-1],
    )
    object_counts = np.bincount(truth.labels[truth.kinds == Kind.OBJECT], minlength=class_count)
    return list(zip(dataset.classes, groups, object_counts.tolist(), strict=True))


def _compute_envelope(precision: np.ndarray) -> np.ndarray:
    """Return the maximum precision at each recall or any higher one."""
    return np.maximum.accumulate(precision[::-1])[::-1]
