"""POTO (arXiv 2012.03544): one optimal matching of all objects and points of an image."""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment

from tests.oracles.base import Oracle
from tests.oracles.formulas import iou


@dataclass(kw_only=True)
class POTO(Oracle):
    alpha: float = 0.8
    radius: float = 1.5

    repeat = groups = 1

    def compute_cost(self, image):
        """Return (G, N) -Q."""
        probability = image.gather_classes(image.logits.double().sigmoid())
        quality = probability ** (1 - self.alpha) * iou(image.boxes.double(), image.predicted) ** self.alpha
        return -torch.where(image.is_inside(image.boxes) & image.is_near_center(self.radius), quality, -1)

    def assign(self, image):
        rows, columns = linear_sum_assignment(self.compute_cost(image).cpu())
        matched = torch.full_like(image.index, -1)
        matched[torch.from_numpy(columns)] = torch.from_numpy(rows).to(matched.device)
        return matched, 1

    def compute_terms(self, targets):
        return {"cls": targets.focal() / targets.count, "bbox": 2 * targets.giou_loss.sum() / targets.count}
