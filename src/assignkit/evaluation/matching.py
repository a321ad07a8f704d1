"""Matching detections to objects at one IoU threshold, by COCO's rule."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from assignkit.data import Split
from assignkit.evaluation.overlaps import find_best_pairs, find_overlaps

if TYPE_CHECKING:  # Scoring alone should not load the models.
    from assignkit.models.detections import Detections

MATCH_IOU = 0.5
BACKGROUND_IOU = 0.1
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


@dataclass(frozen=True, kw_only=True)
class Matches:
    """D detections matched to G objects. An index of -1 means none, and comes with an IoU of 0.

    Attributes:
        gt_index: (D,) the object that a true positive detects.
        is_ignored: (D,) True for a detection in an ignore region that is not a true positive.
        same_class_index: (D,) the object of the detection's class with the highest IoU.
        same_class_iou: (D,) that IoU.
        other_class_index: (D,) the object of another class with the highest IoU.
        other_class_iou: (D,) that IoU.
        object_scores: (G,) the score of each object's true positive, or -1.
    """

    gt_index: np.ndarray
    is_ignored: np.ndarray
    same_class_index: np.ndarray
    same_class_iou: np.ndarray
    other_class_index: np.ndarray
    other_class_iou: np.ndarray
    object_scores: np.ndarray


def get_image_indices(split: Split, detections: np.ndarray) -> np.ndarray:
    """Return (D,) the index in `split` of the image of each of the `detections`, which are `Results.rows`."""
    order = split.ids.argsort()
    return order[split.ids.searchsorted(detections[:, 0].astype(np.int64), sorter=order)]


def match_detections(split: Split, detections: np.ndarray, iou_threshold: float = MATCH_IOU) -> Matches:
    """Match detections in order of score, each to the unmatched object of its class with the highest IoU.

    Args:
        split: The images and their objects.
        detections: `Results.rows`: image id, box, score and label.
        iou_threshold: The lowest IoU of a match.
    """
    scores, detection_count = detections[:, -2], len(detections)
    pairs = find_overlaps(
        detections[:, 1:-2],
        get_image_indices(split, detections),
        split.boxes,
        split.objects.image_indices,
        min(BACKGROUND_IOU, iou_threshold),
    )
    is_region = split.ignore[pairs.gt_index]
    is_same_class = detections[pairs.box_index, -1] == split.labels[pairs.gt_index]

    eligible = np.flatnonzero(is_same_class & ~is_region & (pairs.iou >= iou_threshold))
    box_index, gt_index = pairs.box_index[eligible], pairs.gt_index[eligible]
    order = np.lexsort((-gt_index, -pairs.iou[eligible], box_index, -scores[box_index]))
    matched, object_scores = [-1] * detection_count, [-1.0] * len(split.labels)
    box_index, gt_index = box_index[order], gt_index[order]
    pair_scores = scores[box_index]
    columns = box_index.tolist(), gt_index.tolist(), pair_scores.tolist()
    for detection, row, score in zip(*columns, strict=True):
        if matched[detection] < 0 and object_scores[row] < 0:
            matched[detection], object_scores[row] = row, score

    def find_nearest(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        selected = np.flatnonzero(mask & ~is_region & (pairs.iou >= BACKGROUND_IOU))
        best = selected[find_best_pairs(pairs.box_index[selected], pairs.iou[selected])]
        index, iou = np.full(detection_count, -1), np.zeros(detection_count)
        index[pairs.box_index[best]], iou[pairs.box_index[best]] = pairs.gt_index[best], pairs.iou[best]
        return index, iou

    matched_index, is_ignored = np.array(matched, np.int64), np.zeros(detection_count, bool)
    is_ignored[pairs.box_index[is_region & is_same_class & (pairs.box_coverage >= iou_threshold)]] = True
    same_class, other_class = find_nearest(is_same_class), find_nearest(~is_same_class)
    return Matches(
        gt_index=matched_index,
        is_ignored=is_ignored & (matched_index < 0),
        same_class_index=same_class[0],
        same_class_iou=same_class[1],
        other_class_index=other_class[0],
        other_class_iou=other_class[1],
        object_scores=np.array(object_scores),
    )


def find_best_threshold(matches: Matches, scores: np.ndarray, object_count: int) -> float:
    """Return the confidence threshold with the highest F1 over all classes, or 0 without a true positive."""
    is_true_positive = matches.gt_index >= 0
    true_scores = scores[is_true_positive]
    thresholds = -np.sort(-true_scores)
    if not len(thresholds):
        return 0.0
    kept_counts = np.sort(-scores[~matches.is_ignored]).searchsorted(-thresholds, "right")
    return float(thresholds[(np.arange(1, len(thresholds) + 1) / (kept_counts + object_count)).argmax()])


def interpolate_precision(is_true_positive: np.ndarray, object_count: int) -> np.ndarray:
    """Return (101,) COCO's precision at the recalls 0, 0.01, ..., 1, for detections by descending score."""
    detection_counts = np.flatnonzero(is_true_positive) + 1
    true_counts = np.arange(1, len(detection_counts) + 1)
    precision = np.maximum.accumulate((true_counts / detection_counts)[::-1])[::-1]
    return np.append(precision, 0)[(true_counts / object_count).searchsorted(_RECALL_THRESHOLDS)]


class CandidateScores:
    """Collects each object's highest score before NMS.

    A candidate counts for the object of its class with the highest IoU, if that reaches `MATCH_IOU`.

    Args:
        split: The images and their objects.
        label_map: (C,) maps each model label to its label in `split`. None: the identity.

    Attributes:
        scores: (G,) -1 for an object without a candidate.
    """

    def __init__(self, split: Split, label_map: np.ndarray | None = None) -> None:
        self._objects, self._label_map = split.objects, label_map
        self.scores = np.full(len(split.labels), -1.0)

    def add(self, image_index: int, detections: "Detections") -> None:
        """Record the candidates of one image's `detections`, which are on the CPU and in its pixels."""
        rows = slice(*self._objects.offsets[image_index : image_index + 2])
        if (candidates := detections.candidates) is None or rows.start == rows.stop:
            return
        labels = candidates.labels.numpy()
        labels = labels if self._label_map is None else self._label_map[labels]
        boxes, scores = candidates.boxes.numpy(), candidates.scores.numpy().astype(np.float64)
        gt_boxes, gt_labels = self._objects.boxes[rows], self._objects.labels[rows]
        pairs = find_overlaps(boxes, np.zeros_like(labels), gt_boxes, np.zeros_like(gt_labels), MATCH_IOU)
        eligible = np.flatnonzero(
            (labels[pairs.box_index] == gt_labels[pairs.gt_index]) & (pairs.iou >= MATCH_IOU)
        )
        best = eligible[find_best_pairs(pairs.box_index[eligible], pairs.iou[eligible])]
        box_index, gt_index = pairs.box_index[best], pairs.gt_index[best]
        object_scores, best_scores = self.scores[rows], scores[box_index]
        np.maximum.at(object_scores, gt_index, best_scores)
