"""Splits a scene into images for an assignment, and gathers the dense targets of a hard assignment for a loss."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

import assignkit as ak
from tests.oracles.formulas import (
    area,
    bce,
    center,
    centerness,
    focal,
    giou,
    iou,
    is_oriented,
    ltrb,
    quality_focal,
)


class Result(NamedTuple):
    matched: torch.Tensor
    quality: torch.Tensor


class Image:
    """One image's G assignable objects and N valid priors. `boxes` is (G, 1, 4), so that it broadcasts."""

    def __init__(self, scene, index, anchor_scale):
        objects, grid, predictions = scene.objects, scene.priors, scene.predictions
        is_in_image = objects.image == index
        is_region = torch.zeros_like(is_in_image) if objects.ignore is None else objects.ignore
        self.rows = (is_in_image & ~is_region & (area(objects.boxes) > 0)).nonzero()[:, 0]
        self.boxes, self.labels = objects.boxes[self.rows, None], objects.labels[self.rows]
        self.valid = valid = slice(None) if scene.valid is None else scene.valid[index]
        if scene.image_size is not None:
            sizes = torch.as_tensor(scene.image_size, device=scene.device).expand(objects.batch_size, 2)
            self.extent = sizes[index].flip(0)
        if predictions is not None:
            self.softmax = predictions.softmax
            self.logits, self.predicted = predictions.logits[index, valid], predictions.boxes[index, valid]
            self.objectness = None if predictions.objectness is None else predictions.objectness[index, valid]
        if isinstance(grid, ak.Grid):
            self.grid, self.level = grid, grid.level[valid]
            self.points, self.strides = grid.points[valid], grid.prior_strides[valid]
            half = self.strides * anchor_scale / 2
            squares = torch.cat([self.points - half, self.points + half], 1)
            self.anchors = squares if grid.anchors is None else grid.boxes[valid]
        else:
            self.anchors = (predictions if grid is None else grid).boxes[index, valid].detach()
            self.points = center(self.anchors)
        self.num_priors = scene.shape[1]
        self.index = torch.arange(self.num_priors, device=scene.device)[valid]
        self.ignored = self.is_inside(objects.boxes[is_in_image & is_region, None]).any(0)

    def is_inside(self, boxes, margin=0.0):
        """(G, N) whether each point is more than `margin` inside each box."""
        if is_oriented(boxes):
            return ltrb(self.points, boxes).amin(-1) > margin
        (x1, y1, x2, y2), (x, y) = boxes.unbind(-1), self.points.unbind(-1)
        return torch.minimum(torch.minimum(x - x1, x2 - x), torch.minimum(y - y1, y2 - y)) > margin

    def is_near_center(self, radius):
        """(G, N) whether each point is closer to each center than `radius` strides on both axes."""
        near = (self.points - center(self.boxes)).abs() < (radius or torch.inf) * self.strides
        return near[..., 0] & near[..., 1]

    def gather_classes(self, values):
        """(G, N) each object's column of (N, C) values."""
        return values[:, self.labels].T

    def compute_focal_cost(self):
        """(G, N) the focal loss over all classes of each prior as a positive, and (N,) as background."""
        logits = self.logits.double()
        background, class_logits = focal(logits, 0).sum(1), self.gather_classes(logits)
        return background + focal(class_logits, 1) - focal(class_logits, 0), background


@dataclass(kw_only=True)
class Oracle:
    """Subclasses implement `assign(image)`, returning (N,) matched and quality, and `compute_terms` or `loss`."""

    anchor_scale = 8

    def split_images(self, scene):
        return [Image(scene, index, self.anchor_scale) for index in range(scene.objects.batch_size)]

    @torch.no_grad()
    def __call__(self, scene):
        matched = torch.full(scene.shape, -2, device=scene.device)
        quality = torch.zeros(scene.shape, device=scene.device)
        for i, image in enumerate(self.split_images(scene)):
            image_matched = torch.full_like(image.index, -1)
            if len(image.rows) and len(image.index):
                image_matched, weight = self.assign(image)
                quality[i, image.valid] = (weight * (image_matched >= 0)).float()
                image_matched = torch.where(
                    image_matched >= 0, image.rows[image_matched.clamp(min=0)], image_matched
                )
            matched[i, image.valid] = image_matched.masked_fill(image.ignored & (image_matched < 0), -2)
        return Result(matched, quality)

    def loss(self, scene, result=None):
        return self.compute_terms(Targets(scene, result or self(scene), self.split_images(scene)))


class Targets:
    """A batch's dense targets, and the predictions and objects at its P positives, in float64."""

    def __init__(self, scene, result, images):
        self.scene, self.images, predictions = scene, images, scene.predictions
        self.positive, self.loss_mask = result.matched >= 0, result.matched != -2
        rows = result.matched[self.positive]
        self.count = max(1, len(rows))
        self.logits = predictions.logits.double()
        self.one_hot = torch.zeros_like(self.logits)
        self.one_hot[self.positive] = F.one_hot(scene.objects.labels[rows], self.logits.shape[2]).double()
        self.soft = self.one_hot * result.quality[..., None]
        self.quality = result.quality[self.positive].double()
        self.predicted, self.boxes = (
            predictions.boxes[self.positive].double(),
            scene.objects.boxes[rows].double(),
        )
        self.giou_loss = 1 - giou(self.predicted, self.boxes)
        self.overlap_loss = 1 - iou(self.predicted, self.boxes) if is_oriented(self.boxes) else self.giou_loss
        self.iou = iou(self.predicted, self.boxes).detach()

    def gather_priors(self, name):
        """(P, ...) an attribute of `Image` at the positives."""
        parts = zip(self.images, self.positive, strict=True)
        return torch.cat([getattr(image, name)[positive[image.valid]] for image, positive in parts]).double()

    def focal(self):
        return focal(self.logits, self.one_hot)[self.loss_mask].sum()

    def weighted_giou(self, weight):
        return (weight * self.overlap_loss).sum() / weight.sum().clamp(min=1e-6)

    def compute_branch_loss(self, target):
        predictions = self.scene.predictions
        logits = predictions.objectness if predictions.quality is None else predictions.quality
        return bce(logits[self.positive].double(), target).sum() / self.count

    def compute_centerness_terms(self, box_weight, use_hulls=False):
        boxes = ak.ops.compute_hulls(self.boxes) if use_hulls else self.boxes
        target = centerness(self.gather_priors("points"), boxes)
        return {
            "cls": self.focal() / self.count,
            "bbox": box_weight * self.weighted_giou(target),
            "centerness": self.compute_branch_loss(target),
        }

    def compute_soft_target_terms(self):
        total = self.quality.sum().clamp(min=1)
        return {
            "cls": quality_focal(self.logits, self.soft)[self.loss_mask].sum() / total,
            "bbox": 2 * (self.quality * self.overlap_loss).sum() / total,
        }
