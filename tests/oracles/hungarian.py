"""The matching of DETR (arXiv 2005.12872) and Deformable DETR (arXiv 2010.04159)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

from tests.oracles.base import Oracle
from tests.oracles.formulas import align, bce, center, giou, size


def compute_l1_distance(a, b, extent):
    """`a` is the prediction and `b` the object."""
    b = align(b, a)
    angle = (a[..., 4:] - b[..., 4:]).abs().sum(-1) / torch.pi
    return (((center(a) - center(b)).abs() + (size(a) - size(b)).abs()) / extent).sum(-1) + angle


@dataclass(kw_only=True)
class Hungarian(Oracle):
    class_weight: float | None = None
    l1_weight: float = 5.0
    giou_weight: float = 2.0
    no_object: float = 0.1
    repeat: int = 1
    groups: int = 1
    class_loss: str = "focal"
    cost: str = "standard"
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0

    def get_class_weight(self, softmax, default=2):
        return (1 if softmax else default) if self.class_weight is None else self.class_weight

    def compute_cost(self, image):
        logits, boxes = image.logits.double(), image.boxes.double()
        if image.softmax:
            classes = -image.gather_classes(logits.softmax(1))
        else:
            p = image.gather_classes(logits.sigmoid())
            if self.cost == "stable" and p.numel():
                overlap = (1 + giou(boxes, image.predicted)) / 2
                p = p * (overlap / overlap.max()).sqrt()
            alpha, gamma = self.focal_alpha, self.focal_gamma
            classes = (1 - alpha) * p**gamma * (1 - p + 1e-8).log() - alpha * (1 - p) ** gamma * (
                p + 1e-8
            ).log()
        return (
            self.get_class_weight(image.softmax) * classes
            + self.l1_weight * compute_l1_distance(image.predicted, boxes, image.extent)
            - self.giou_weight * giou(boxes, image.predicted)
        )

    def assign(self, image):
        cost = self.compute_cost(image).repeat(self.repeat, 1).cpu()
        group = image.index.cpu() // (image.num_priors // self.groups)
        matched = torch.full_like(group, -1)
        for queries in ((group == g).nonzero()[:, 0] for g in range(self.groups)):
            rows, columns = map(torch.from_numpy, linear_sum_assignment(cost[:, queries]))
            matched[queries[columns]] = rows % len(image.rows)
        return matched.to(image.index.device), 1

    def compute_sigmoid_losses(self, targets):
        """Return (B, N, C) the class loss of every entry, and the loss's published weight."""
        logits, p = targets.logits, targets.logits.sigmoid()
        q = torch.zeros_like(logits)
        q[targets.positive] = targets.iou[:, None]
        negative = bce(logits, 0)
        match self.class_loss:
            case "focal":
                positive = self.focal_alpha * (1 - p) ** self.focal_gamma * bce(logits, 1)
                negative, weight = (1 - self.focal_alpha) * p**self.focal_gamma * negative, 2
            case "varifocal":
                positive, negative, weight = q * bce(logits, q), 0.75 * p.detach() ** 2 * negative, 1
            case "matchability":
                positive, negative, weight = bce(logits, q**1.5), p.detach() ** 1.5 * negative, 1
            case "iou-aware":
                target = (p.detach() ** 0.25 * q**0.75).clamp(min=0.01)
                positive, negative, weight = bce(logits, target), p**2 * negative, 1
            case "stable":
                target = (q**2 / (q**2).amax((1, 2), keepdim=True)).nan_to_num(0)
                positive, negative, weight = (
                    0.25 * (target - p) ** 2 * bce(logits, target),
                    0.75 * p**2 * negative,
                    6,
                )
        return torch.where(targets.one_hot > 0, positive, negative), weight

    def compute_terms(self, targets):
        count = max(1, sum(len(image.rows) for image in targets.images) * self.repeat * self.groups)
        softmax = targets.scene.predictions.softmax
        if softmax:
            weight = torch.ones_like(targets.logits[0, 0])
            weight[-1] = self.no_object
            labels = targets.one_hot.argmax(2).masked_fill(~targets.positive, len(weight) - 1)
            classes = F.cross_entropy(targets.logits[targets.loss_mask], labels[targets.loss_mask], weight)
            classes = self.get_class_weight(softmax) * classes
        else:
            losses, weight = self.compute_sigmoid_losses(targets)
            classes = self.get_class_weight(softmax, weight) * losses[targets.loss_mask].sum() / count
        extent = torch.stack([image.extent for image in targets.images])[targets.positive.nonzero()[:, 0]]
        return {
            "cls": classes,
            "l1": self.l1_weight
            * compute_l1_distance(targets.predicted, targets.boxes, extent).sum()
            / count,
            "giou": self.giou_weight * targets.giou_loss.sum() / count,
        }
