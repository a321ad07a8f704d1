"""The selection of Multiple Anchor Learning (arXiv 1912.02252)."""

from dataclasses import dataclass
from fractions import Fraction
from math import floor

from tests.oracles.base import Oracle
from tests.oracles.formulas import deltas, iou, resolve_conflicts, select_topk, smooth_l1
from tests.oracles.freeanchor import STDS


@dataclass(kw_only=True)
class MAL(Oracle):
    topk: int = 50
    selection: str = "all-to-top-1"
    confidence: str = "iou"
    low: float | None = 0.4
    box_weight: float = 0.75
    beta: float = 0.11

    anchor_scale = 4

    def __call__(self, scene):
        scheduled_count = min(self.topk, floor(self.topk * (1 - Fraction(str(scene.progress)))) + 1)
        self.selected_count = {"all-to-top-1": scheduled_count, "all": self.topk, "top-1": 1}[self.selection]
        return super().__call__(scene)

    def box_loss(self, predicted, boxes, anchors):
        return smooth_l1(deltas(predicted, anchors, STDS) - deltas(boxes, anchors, STDS), self.beta).sum(-1)

    def assign(self, image):
        overlaps = iou(image.boxes, image.anchors)
        bags = select_topk(overlaps, self.topk) & (overlaps > 0)
        if self.confidence == "iou":
            score = image.gather_classes(image.logits.double().sigmoid()).float()
            joint = score + self.box_weight * iou(image.boxes, image.predicted)
        else:
            box_loss = self.box_loss(image.predicted, image.boxes, image.anchors)
            joint = -image.compute_focal_cost()[0].float() - self.box_weight * box_loss
        matched = resolve_conflicts(
            bags & select_topk(joint.masked_fill(~bags, -1e30), self.selected_count), joint
        )
        if self.low is not None:
            matched[(matched < 0) & (overlaps.amax(0) >= self.low)] = -2
        return matched, 1

    def compute_terms(self, targets):
        box_loss = self.box_loss(targets.predicted, targets.boxes, targets.gather_priors("anchors")).sum()
        return {"cls": targets.focal() / targets.count, "bbox": self.box_weight * box_loss / targets.count}
