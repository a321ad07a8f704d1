"""AutoAssign (arXiv 2007.03496), with its ablations. An object that contains no point adds nothing."""

from dataclasses import dataclass

import torch

from tests.oracles.base import Oracle
from tests.oracles.formulas import bce, center, gather_matched, giou, iou, resolve_conflicts


@dataclass(kw_only=True)
class AutoAssign(Oracle):
    prior: str = "learned"
    confidence: str = "joint"
    objectness: str = "implicit"
    negatives: str = "iou"
    overlap: str = "min"
    temperature: float = 1 / 3
    box_weight: float = 5.0
    pos_weight: float = 0.25
    neg_weight: float = 0.75
    center_weight: float = 0.75
    mean: torch.Tensor | None = None  # (C, 2), or (1, 2) if shared; None is the untrained prior
    sigma: torch.Tensor | None = None

    def compute_log_center(self, image):
        offsets = (image.points - center(image.boxes)).double() / image.strides
        if self.mean is not None:
            rows = image.labels * (self.prior == "learned")
            offsets = (offsets - self.mean[rows, None]) / self.sigma[rows, None]
        return -offsets.square().sum(2) / 2

    def compute_scores(self, image):
        scores = image.logits.double().sigmoid()
        if self.objectness == "none" or image.objectness is None:
            return scores
        return scores * image.objectness.double().sigmoid()[:, None]

    def compute_weights(self, image):
        """(G, N) the candidates, their positive weights w+, and their joint confidence P."""
        inside = image.is_inside(image.boxes)
        classes = image.gather_classes(self.compute_scores(image))
        box = (-self.box_weight * (1 - giou(image.boxes.double(), image.predicted.double()))).exp()
        selected_confidence = {"joint": classes * box, "class": classes, "box": box, "none": 0 * box}[
            self.confidence
        ]
        log_weight = selected_confidence / self.temperature + (
            0 if self.prior == "none" else self.compute_log_center(image)
        )
        return inside, log_weight.masked_fill(~inside, -1e30).softmax(1) * inside, classes * box

    def assign(self, image):
        inside, weight, _ = self.compute_weights(image)
        matched = resolve_conflicts(inside, weight)
        return matched, gather_matched(weight, matched)

    @torch.no_grad()
    def compute_negative_weights(self, image):
        """(N, C) w-."""
        weights = torch.ones_like(image.logits, dtype=torch.float64)
        for label, inside in zip(image.labels, image.is_inside(image.boxes), strict=True):
            if self.negatives == "one" or not inside.any():
                continue
            f = 1 / (1 - iou(image.boxes, image.predicted[inside]).amax(0).double()).clamp(min=1e-12)
            weight = (1 - (f - f.min() + 1e-12) / (f.max() - f.min() + 1e-12)) * (self.negatives == "iou")
            weights[inside, label] = (
                weight if self.overlap == "last" else weight.minimum(weights[inside, label])
            )
        return weights

    def loss(self, scene):
        images = self.split_images(scene)
        positive = negative = center_loss = total_mass = explicit = torch.zeros((), dtype=torch.float64)
        prior_count = 0
        for image in images:
            inside, weight, confidence = self.compute_weights(image)
            positive = positive - (weight * confidence).sum(1)[inside.any(1)].log().sum()
            z = (self.compute_negative_weights(image) * self.compute_scores(image))[~image.ignored]
            negative = negative - (z**2 * (1 - z).log()).sum()
            mass = self.compute_log_center(image).exp()[inside].sum()
            total_mass = total_mass + mass.detach()
            if inside.any():
                center_loss = center_loss + len(image.rows) / mass.clamp(min=1e-12)
            if self.objectness == "explicit":
                target, loss_mask = inside.any(0), inside.any(0) | ~image.ignored
                explicit = explicit + bce(image.objectness.double(), target.double())[loss_mask].sum()
                prior_count += int(loss_mask.sum())
        terms = {
            "pos": self.pos_weight * positive / max(1, sum(len(image.rows) for image in images)),
            "neg": self.neg_weight * negative / total_mass.clamp(min=1),
        }
        if self.prior in ("learned", "shared"):
            terms["center"] = self.center_weight * center_loss / len(images)
        if self.objectness == "explicit":
            terms["objectness"] = explicit / max(1, prior_count)
        return terms
