"""OTA (arXiv 2103.14259): log-domain Sinkhorn over all objects and priors, in float64."""

from dataclasses import dataclass

import torch

from tests.oracles.base import Oracle
from tests.oracles.formulas import compute_dynamic_k, iou


@dataclass(kw_only=True)
class OTA(Oracle):
    radius: float = 2.5
    topk: int = 20
    k: int | None = None
    iou_weight: float = 1.5
    epsilon: float = 0.1
    rounds: int = 50

    def compute_log_plan(self, image):
        """(G + 1, N) ln of the plan, each row scaled to a peak of 1; the background's is last."""
        is_candidate = image.is_inside(image.boxes, 0.01) & image.is_near_center(self.radius)
        overlaps = iou(image.boxes, image.predicted).double()
        positive, background = image.compute_focal_cost()
        cost = positive - self.iou_weight * overlaps.clamp(min=1.19e-7).log() + 1e6 * ~is_candidate
        kernel = -torch.cat([cost, background[None]]) / self.epsilon

        k = compute_dynamic_k(overlaps * is_candidate, self.topk)
        k = k if self.k is None else torch.full_like(k, self.k)
        log_supply = (torch.cat([k, (len(background) - k.sum()).clamp(min=0).view(1, 1)]) + 1e-8).log()
        f = torch.zeros_like(log_supply)  # both potentials are in units of epsilon
        for _ in range(self.rounds):
            g = 1e-8 - (f + kernel).logsumexp(0, keepdim=True)
            f = log_supply - (g + kernel).logsumexp(1, keepdim=True)
        plan = f + g + kernel
        return plan - plan.amax(1, keepdim=True)

    def assign(self, image):
        best_supplier = self.compute_log_plan(image).argmax(0)
        matched = best_supplier.masked_fill(best_supplier == len(image.rows), -1)
        return matched, iou(image.boxes[matched, 0], image.predicted)

    def compute_terms(self, targets):
        return {
            "cls": targets.focal() / targets.count,
            "bbox": 2 * targets.giou_loss.sum() / targets.count,
            "iou": 0.5 * targets.compute_branch_loss(targets.iou),
        }
