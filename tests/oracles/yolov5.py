"""YOLOv5. Each prior tests the offset of an object's center from its own cell."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.oracles.base import Oracle
from tests.oracles.formulas import bce, center, ciou, gather_matched, resolve_conflicts, size


@dataclass(kw_only=True)
class YOLOv5(Oracle):
    max_ratio: float = 4.0
    box_weight: float = 0.05
    class_weight: float = 0.5
    objectness_weight: float = 1.0
    train_single_class: bool = False

    anchor_scale = 4

    def match_cells(self, image):
        """(5, G, N) whether the prior is in the object's own cell, or its left, upper, right or lower neighbor."""
        grid = image.grid
        cell = (image.points / image.strides - grid.offset).round()
        cell_counts = torch.tensor(grid.shapes, device=cell.device).flip(1)[image.level]
        position = center(image.boxes) / image.strides
        offset = position.double() - cell
        own = (offset >= 0) & (offset < 1)
        before = (offset >= 1) & (offset < 1.5) & (position > 1)
        after = (offset > -0.5) & (offset <= 0) & (cell_counts - position > 1)
        axes = [(own, own), (before, own), (own, before), (after, own), (own, after)]
        anchor_sizes = size(grid.with_default_anchors(self.anchor_scale).cell_boxes)
        anchor_sizes = anchor_sizes[image.level, image.index % grid.priors_per_cell]
        sizes = size(image.boxes)
        is_similar = ((sizes / anchor_sizes < self.max_ratio) & (anchor_sizes / sizes < self.max_ratio)).all(
            2
        )
        return torch.stack([x[..., 0] & y[..., 1] & is_similar for x, y in axes])

    def compute_weights(self, image):
        is_positive = self.match_cells(image).any(0)
        return is_positive, is_positive.double(), None

    def assign(self, image):
        is_positive, weight, _ = self.compute_weights(image)
        matched = resolve_conflicts(is_positive, weight)
        return matched, gather_matched(weight, matched)

    def loss(self, scene):
        grid, class_count = scene.priors, scene.predictions.num_classes
        level_count = len(grid.shapes)
        losses = {name: [[] for _ in range(level_count)] for name in ("cls", "bbox", "objectness")}
        for image in self.split_images(scene):
            matches = self.match_cells(image)
            _, rows, priors = matches.nonzero().unbind(1)
            overlaps = ciou(image.predicted[priors].double(), image.boxes[rows, 0].double())
            target = torch.zeros(len(image.index), dtype=torch.float64)
            for prior, overlap in zip(priors.tolist(), overlaps.tolist(), strict=True):
                target[prior] = max(0, overlap)
            one_hot = F.one_hot(image.labels[rows], class_count).double()
            has_loss = ~image.ignored | matches.any(0).any(0)
            for name, values, levels in [
                ("cls", bce(image.logits[priors].double(), one_hot), image.level[priors]),
                ("bbox", 1 - overlaps, image.level[priors]),
                ("objectness", bce(image.objectness.double(), target)[has_loss], image.level[has_loss]),
            ]:
                for level, parts in enumerate(losses[name]):
                    parts.append(values[levels == level].flatten())

        image_side = max(grid.shapes[0][0] * grid.strides[0][0], grid.shapes[0][1] * grid.strides[0][1])
        balance = [4, 1, 0.4] if level_count == 3 else [4, 1, 1 / 4, 1 / 16, 1 / 64][:level_count]
        has_class_loss = class_count > 1 or self.train_single_class
        weights = {
            "cls": [self.class_weight * class_count / 80 * has_class_loss] * level_count,
            "bbox": [self.box_weight] * level_count,
            "objectness": [self.objectness_weight * (image_side / 640) ** 2 * factor for factor in balance],
        }
        return {
            name: sum(
                weight * values.sum() / max(1, len(values))
                for weight, values in zip(weights[name], map(torch.cat, losses[name]), strict=True)
            )
            * (3 / level_count * scene.objects.batch_size)
            for name in losses
        }
