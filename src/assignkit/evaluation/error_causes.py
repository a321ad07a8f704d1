"""The cause of each miss and false positive, and the AP50 that fixing some of them would give.

The causes of false positives are TIDE's (Bolya et al., 2020, arXiv 2008.08115), with its "both" counted as
background. hotcoco's `tide_errors` returns only totals over all scores, so it serves as the test oracle.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from hotcoco.metrics import average_precision

from assignkit.data import Split
from assignkit.evaluation.matching import MATCH_IOU, Matches, find_best_threshold, match_detections
from assignkit.evaluation.overlaps import find_best_pairs

CAUSES = (
    "class",
    "localization",
    "duplicate",
    "background",
    "low_score",
    "removed_by_nms",
    "never_predicted",
)
CLASS, LOCALIZATION, DUPLICATE, BACKGROUND, LOW_SCORE, REMOVED_BY_NMS, NEVER_PREDICTED = range(len(CAUSES))
NO_ERROR = -1


@dataclass(frozen=True, kw_only=True)
class Errors:
    """The errors of D detections on the G objects of `split`, at one confidence threshold.

    Attributes:
        detections: `Results.rows`: image id, box, score and label.
        object_causes: (G,) index into `CAUSES`. `NO_ERROR` for detected objects and ignore regions.
        detection_causes: (D,) index into `CAUSES`. `NO_ERROR` except for false positives that reach `threshold`.
        nearest_object: (D,) the object that a class, localization or duplicate error overlaps, or -1.
        explaining_detection: (G,) the index of the false positive that explains a class or localization miss, or -1.
        candidate_scores: (G,) each object's highest score before NMS, or -1.
    """

    split: Split
    detections: np.ndarray
    matches: Matches
    threshold: float
    object_causes: np.ndarray
    detection_causes: np.ndarray
    nearest_object: np.ndarray
    explaining_detection: np.ndarray
    candidate_scores: np.ndarray

    @property
    def is_missed(self) -> np.ndarray:
        """(G,) True for the objects without a true positive that reaches `threshold`."""
        return self.object_causes != NO_ERROR

    @cached_property
    def ranked_detections(self) -> dict[int, np.ndarray]:
        """For each label with objects, the indices of its detections that count for AP, by descending score."""
        order = np.lexsort((self.detections[:, 0], -self.detections[:, -2], self.detections[:, -1]))
        is_ignored = self.matches.is_ignored[order]
        order = order[~is_ignored]
        labels, sorted_labels = np.unique(self.split.labels[~self.split.ignore]), self.detections[order, -1]
        starts, stops = (sorted_labels.searchsorted(labels, side) for side in ("left", "right"))
        return {label: order[a:b] for label, a, b in zip(labels.tolist(), starts, stops, strict=True)}

    def compute_ap50(self, fixed_cause: int | None = None) -> float:
        """Return the mean AP at IoU 0.5, as it would be if the errors of `fixed_cause` were fixed.

        Its false positives are removed. Its misses become true positives, with the score of the explaining
        detection, of the suppressed candidate or else of the threshold. As in TIDE, objects that were never
        predicted are removed instead.
        """
        scores, gt_index, labels = self.detections[:, -2], self.matches.gt_index, self.split.labels
        is_fixed = self.object_causes == fixed_cause
        is_kept = (self.detection_causes != fixed_cause) & ~np.append(is_fixed, False)[gt_index]
        is_removed = is_fixed & (fixed_cause == NEVER_PREDICTED)
        fixed_scores = np.append(scores, self.threshold)[self.explaining_detection]
        if fixed_cause == REMOVED_BY_NMS:
            fixed_scores = self.candidate_scores
        object_counts = np.bincount(labels[~self.split.ignore & ~is_removed], minlength=labels.max() + 1)
        added_rows, values = np.flatnonzero(is_fixed & ~is_removed), []
        for label, ranked in self.ranked_detections.items():
            label_rows = added_rows[labels[added_rows] == label]
            kept, added = ranked[is_kept[ranked]], fixed_scores[label_rows]
            is_true = np.concatenate([np.ones(len(added), bool), gt_index[kept] >= 0])
            count = int(object_counts[label])
            values.append(average_precision(np.append(added, scores[kept]), is_true, count) if count else 1.0)
        return float(np.mean(values))


def classify_errors(
    split: Split,
    detections: np.ndarray,
    candidate_scores: np.ndarray | None = None,
    threshold: float | None = None,
) -> Errors:
    """Give each missed object and each false positive one cause.

    Args:
        split: The images and their objects.
        detections: `Results.rows`: image id, box, score and label.
        candidate_scores: (G,) `CandidateScores.scores`. None: no miss is attributed to NMS.
        threshold: The confidence threshold. None: the one with the best F1.
    """
    matches, scores, object_count = match_detections(split, detections), detections[:, -2], len(split.labels)
    if threshold is None:
        threshold = find_best_threshold(matches, scores, int((~split.ignore).sum()))
    if candidate_scores is None:
        candidate_scores = np.full(object_count, -1.0)

    is_false_positive = (scores >= threshold) & (matches.gt_index < 0) & ~matches.is_ignored
    has_same_class = matches.same_class_index >= 0
    detection_causes = np.select(
        [
            ~is_false_positive,
            has_same_class & (matches.same_class_iou < MATCH_IOU),
            matches.other_class_iou >= MATCH_IOU,
            has_same_class,
        ],
        [NO_ERROR, LOCALIZATION, CLASS, DUPLICATE],
        BACKGROUND,
    )
    nearest_object = np.where(detection_causes == CLASS, matches.other_class_index, matches.same_class_index)
    nearest_object[~is_false_positive] = -1

    # Box voting lowers the score of a candidate that NMS keeps, but never to half.
    is_suppressed = (candidate_scores >= threshold) & (matches.object_scores < candidate_scores / 2)
    is_missed = (matches.object_scores < threshold) & ~split.ignore
    object_causes = np.select(
        [~is_missed, is_suppressed, matches.object_scores >= 0],
        [NO_ERROR, REMOVED_BY_NMS, LOW_SCORE],
        NEVER_PREDICTED,
    )
    explaining = np.flatnonzero(np.isin(detection_causes, (CLASS, LOCALIZATION)))
    is_nearest_missed = is_missed.take(nearest_object[explaining])
    explaining = explaining[is_nearest_missed]
    explaining = explaining[find_best_pairs(nearest_object[explaining], scores[explaining])]
    explaining_detection = np.full(object_count, -1)
    explaining_detection[nearest_object[explaining]] = explaining
    object_causes[nearest_object[explaining]] = detection_causes[explaining]
    return Errors(
        split=split,
        detections=detections,
        matches=matches,
        threshold=float(threshold),
        object_causes=object_causes,
        detection_causes=detection_causes,
        nearest_object=nearest_object,
        explaining_detection=explaining_detection,
        candidate_scores=candidate_scores,
    )
