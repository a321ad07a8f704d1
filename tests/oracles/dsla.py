"""RTMDet's dynamic soft label assignment (arXiv 2212.07784)."""

from dataclasses import dataclass

from tests.oracles.base import Oracle
from tests.oracles.formulas import center, iou, quality_focal
from tests.oracles.simota import select_lowest_cost


@dataclass(kw_only=True)
class DSLA(Oracle):
    topk: int = 13
    radius: float = 3.0
    iou_weight: float = 3.0

    def assign(self, image):
        overlaps, logits = iou(image.boxes, image.predicted).double(), image.logits.double()
        own = image.gather_classes(logits)
        classes = quality_focal(logits, 0).sum(1) + quality_focal(own, overlaps) - quality_focal(own, 0)
        distance = ((image.points - center(image.boxes)) / image.strides).double().norm(dim=2)
        cost = classes - self.iou_weight * (overlaps + 1e-7).log()
        if self.radius is not None:
            cost += 10 ** (distance - self.radius).clamp(max=30)
        return select_lowest_cost(cost, overlaps, image.is_inside(image.boxes).any(0), self.topk)

    def compute_terms(self, targets):
        return targets.compute_soft_target_terms()
