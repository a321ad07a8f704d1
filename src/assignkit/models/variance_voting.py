"""Inference with predicted variances (He et al., 2019, arXiv 1809.08545): Gaussian soft NMS, and voting."""

from torch import Tensor

from assignkit.models.detections import Detections
from assignkit.ops.boxes import iou

_SOFT_NMS_SIGMA = 0.5
_MIN_SCORE = 0.001
_VOTE_SIGMA = 0.01  # sigma_t
_VOTE_MIN_IOU = 0.01


def apply_variance_voting(candidates: Detections, log_variances: Tensor, max_detections: int) -> Detections:
    """Return up to `max_detections` of one image's `candidates`, whose coordinates have (D, 4) `log_variances`.

    Each iteration emits the box with the highest score, and multiplies the scores of its class by exp(-IoU^2 / 0.5).
    Its coordinates become the mean over the remaining boxes, weighted by exp(-(1 - IoU)^2 / 0.01) / variance.
    """
    scores, emitted = candidates.scores, [candidates[:0]]
    inverse_variances = (-log_variances.float().clamp(-30, 30)).exp()
    for _ in range(min(max_detections, len(candidates))):
        best = scores.argmax(0, keepdim=True)
        overlap = iou(candidates.boxes[best], candidates.boxes) * (
            candidates.labels == candidates.labels[best]
        )
        is_voter = (overlap > _VOTE_MIN_IOU) & (scores > 0)
        weight = ((-(1 - overlap).square() / _VOTE_SIGMA).exp() * is_voter)[:, None] * inverse_variances
        box = (weight * candidates.boxes).sum(0, keepdim=True) / weight.sum(0, keepdim=True)
        emitted.append(Detections(box, scores[best], candidates.labels[best]))
        scores = (scores * (-overlap.square() / _SOFT_NMS_SIGMA).exp()).index_fill_(0, best, 0)
        scores = scores * (scores >= _MIN_SCORE)
    kept = Detections.cat(emitted)
    return kept[kept.scores > 0]
