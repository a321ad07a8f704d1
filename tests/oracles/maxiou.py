"""Faster R-CNN (arXiv 1506.01497) and RetinaNet (arXiv 1708.02002)."""

from dataclasses import dataclass

from tests.oracles.base import Oracle
from tests.oracles.formulas import compute_similarity, deltas, smooth_l1


@dataclass(kw_only=True)
class MaxIoU(Oracle):
    high: float = 0.5
    low: float = 0.4
    low_quality: str | None = "mmdet"
    min_iou: float = 0.0
    beta: float = 0.0
    similarity: str = "iou"
    scale: float = 12.8

    anchor_scale = 4

    def compute_scores(self, image):
        return compute_similarity(self.similarity, image.boxes, image.anchors, self.scale)

    def assign(self, image):
        overlaps = self.compute_scores(image)
        best, best_object = overlaps.max(0)
        matched = best_object.masked_fill(best < self.high, -2).masked_fill(best < self.low, -1)
        for i, row in enumerate(overlaps):
            if self.low_quality and row.max() > 1e-30 and row.max() >= self.min_iou:
                tied = row == row.max()
                matched[tied] = i if self.low_quality == "mmdet" else best_object[tied]
        return matched, 1

    def compute_terms(self, targets):
        anchors, stds = targets.gather_priors("anchors"), (1, 1, 1, 1)
        error = deltas(targets.predicted, anchors, stds) - deltas(targets.boxes, anchors, stds)
        return {
            "cls": targets.focal() / targets.count,
            "bbox": smooth_l1(error, self.beta).sum() / targets.count,
        }
