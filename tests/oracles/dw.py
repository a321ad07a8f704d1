"""DW (arXiv 2203.09730). An object's best box always has the negative factor 0. Of two factors, the lower counts."""

from dataclasses import dataclass

import torch

from tests.oracles.autoassign import AutoAssign
from tests.oracles.formulas import giou, iou


@dataclass(kw_only=True)
class DW(AutoAssign):
    sigma: float = 1.11

    def compute_positive_weights(self, image):
        """(G, N) the candidates, ln w+, and the GIoU losses."""
        inside = image.is_inside(image.boxes)
        box_loss = 1 - giou(image.boxes.double(), image.predicted.double())
        t = (image.gather_classes(self.compute_scores(image)) * (-self.box_weight * box_loss).exp()).detach()
        log_base = (t.log() + self.compute_log_center(image) / self.sigma**2).masked_fill(~inside, -1e30)
        return inside, log_base + 5 * t - (log_base + 3 * t).logsumexp(1, keepdim=True), box_loss

    def compute_weights(self, image):
        inside, log_weight, _ = self.compute_positive_weights(image)
        return inside, log_weight.softmax(1) * inside, None

    @torch.no_grad()
    def compute_negative_weights(self, image):
        weights = torch.ones_like(image.logits, dtype=torch.float64)
        for box, label, inside in zip(image.boxes, image.labels, image.is_inside(image.boxes), strict=True):
            if inside.any():
                overlap = iou(box, image.predicted[inside]).double()
                raw = (1 - overlap**2) / 0.75
                factor = (raw - raw.min()) / (raw.max().clamp(max=1) - raw.min()).clamp(min=1e-12)
                weights[inside, label] = factor.masked_fill(overlap < 0.5, 1).minimum(weights[inside, label])
        return weights

    def loss(self, scene):
        positive = box = negative = removed_weight = torch.zeros((), dtype=torch.float64)
        count = 0
        for image in self.split_images(scene):
            inside, log_weight, box_loss = self.compute_positive_weights(image)
            weight, scores, factor = (
                log_weight.exp() * inside,
                self.compute_scores(image),
                self.compute_negative_weights(image),
            )
            positive = positive - (weight * image.gather_classes(scores).log()).sum()
            box = box + (weight * self.box_weight * box_loss).sum()
            negative = negative - (factor * scores**2 * (1 - scores).log())[~image.ignored].sum()
            removed_weight, count = removed_weight + (1 - factor).sum(), count + len(image.rows)
        scale = self.pos_weight / max(1, count)
        return {"pos": scale * positive, "bbox": scale * box, "neg": negative / removed_weight.clamp(min=1)}
