"""FreeAnchor (arXiv 1909.02466). Anchors that do not overlap an object are not in its bag."""

from dataclasses import dataclass

import torch

from tests.oracles.base import Oracle
from tests.oracles.formulas import deltas, gather_matched, iou, resolve_conflicts, select_topk

STDS = (0.1, 0.1, 0.2, 0.2)


@dataclass(kw_only=True)
class FreeAnchor(Oracle):
    topk: int = 50
    threshold: float = 0.6
    alpha: float = 0.5
    gamma: float = 2.0
    box_weight: float = 0.75
    beta: float = 0.11

    anchor_scale = 4

    def compute_weights(self, image):
        """(G, N) the bags, each member's weight in the mean-max, and ln of its confidence."""
        overlaps, anchors = iou(image.boxes, image.anchors), image.anchors.double()
        bags = select_topk(overlaps, self.topk) & (overlaps > 0)
        error = (
            deltas(image.predicted.double(), anchors, STDS) - deltas(image.boxes.double(), anchors, STDS)
        ).abs()
        smooth_l1 = torch.where(error < self.beta, error**2 / (2 * self.beta), error - self.beta / 2).sum(2)
        log_confidence = (
            image.gather_classes(image.logits.double().sigmoid()).log() - self.box_weight * smooth_l1
        )
        weight = bags / (1 - log_confidence.exp()).clamp(min=1e-12)
        return bags, weight / weight.sum(1, keepdim=True).clamp(min=1), log_confidence

    def assign(self, image):
        bags, weight, _ = self.compute_weights(image)
        matched = resolve_conflicts(bags, weight)
        return matched, gather_matched(weight, matched)

    @torch.no_grad()
    def compute_match_probability(self, image):
        """(N, C) R."""
        probability = torch.zeros_like(image.logits, dtype=torch.float64)
        for label, overlaps in zip(image.labels, iou(image.boxes, image.predicted).double(), strict=True):
            if len(overlaps) and overlaps.max() > self.threshold:
                ramp = ((overlaps - self.threshold) / (overlaps.max() - self.threshold)).clamp(0, 1)
                probability[:, label] = torch.maximum(probability[:, label], ramp)
        return probability

    def loss(self, scene):
        positive = negative = count = 0
        for image in self.split_images(scene):
            bags, weight, log_confidence = self.compute_weights(image)
            mean_max = (weight * log_confidence.exp()).sum(1)
            positive = positive - mean_max[bags.any(1)].log().sum()
            z = (image.logits.double().sigmoid() * (1 - self.compute_match_probability(image)))[
                ~image.ignored
            ]
            negative = negative - (z**self.gamma * (1 - z).log()).sum()
            count += len(image.rows)
        return {
            "positive_bag": self.alpha * positive / max(1, count),
            "negative_bag": (1 - self.alpha) * negative / max(1, self.topk * count),
        }
