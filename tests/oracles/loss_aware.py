"""Loss-aware MaxIoU and ATSS: the IoU, plus a bonus for an overlapping anchor whose loss is already low."""

from dataclasses import dataclass

from tests.oracles.atss import ATSS
from tests.oracles.formulas import giou, iou
from tests.oracles.maxiou import MaxIoU


@dataclass(kw_only=True)
class LossAware:
    threshold: float = 1.0
    box_weight: float = 1.0

    def compute_scores(self, image):
        overlaps = iou(image.boxes, image.anchors)
        loss = image.compute_focal_cost()[0] + self.box_weight * (1 - giou(image.predicted, image.boxes))
        return overlaps + (self.threshold - loss).clamp(min=0).float() * (overlaps > 0)


@dataclass(kw_only=True)
class LossAwareMaxIoU(LossAware, MaxIoU):
    pass


@dataclass(kw_only=True)
class LossAwareATSS(LossAware, ATSS):
    pass
