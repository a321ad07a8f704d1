"""TOOD (arXiv 2108.07755), and Ultralytics' rule. In both, a prior of alignment 0 is never selected."""

from dataclasses import dataclass
from itertools import pairwise

import torch

import assignkit as ak
from tests.oracles.atss import ATSS
from tests.oracles.base import Oracle
from tests.oracles.formulas import (
    align,
    bce,
    center,
    ciou,
    gather_matched,
    iou,
    is_oriented,
    ltrb,
    resolve_conflicts,
    select_topk,
    size,
)


@dataclass(kw_only=True)
class TaskAligned(Oracle):
    topk: int
    alpha: float
    beta: float = 6.0

    def compute_alignment(self, image, overlaps):
        return (
            image.gather_classes(image.logits.double().sigmoid()) ** self.alpha
            * overlaps.double() ** self.beta
        )


def get_positive_mask(matched, count):
    """(G, N) each object's positives."""
    return matched == torch.arange(count, device=matched.device)[:, None]


def compute_soft_targets(matched, alignment, overlaps, epsilon):
    is_positive = get_positive_mask(matched, len(alignment))
    scale = (overlaps * is_positive).amax(1, keepdim=True) / (
        (alignment * is_positive).amax(1, keepdim=True) + epsilon
    )
    return gather_matched(alignment * scale, matched)


@dataclass(kw_only=True)
class TOOD(TaskAligned):
    topk: int = 13
    alpha: float = 1.0
    warmup: float = 1 / 3

    def assign(self, image):
        overlaps = iou(image.boxes, image.predicted)
        alignment = self.compute_alignment(image, overlaps)
        is_selected = select_topk(alignment, self.topk) & (alignment > 0) & image.is_inside(image.boxes, 0.01)
        matched = resolve_conflicts(is_selected, overlaps)
        return matched, compute_soft_targets(matched, alignment, overlaps, 1e-7)

    def compute_terms(self, targets):
        return targets.compute_soft_target_terms()

    def is_warmup(self, scene):
        return scene.progress is not None and scene.progress < self.warmup

    def __call__(self, scene):
        return ATSS()(scene) if self.is_warmup(scene) else super().__call__(scene)

    def loss(self, scene, result=None):
        if self.is_warmup(scene):
            return {name: term for name, term in ATSS().loss(scene).items() if name != "centerness"}
        return super().loss(scene, result)


@dataclass(kw_only=True)
class Ultralytics(TaskAligned):
    topk: int = 10
    alpha: float = 0.5
    topk2: int | None = None
    widen: bool = True
    bins: int = 16

    def find_candidates(self, image):
        margin = -1e-6 * is_oriented(image.boxes)
        if not self.widen:
            return image.is_inside(image.boxes, margin)
        strides, rows = [max(stride) for stride in image.grid.strides], []
        for box in image.boxes:
            (short_side, long_side), stride = sorted(size(box)[0].tolist()), strides[0]
            for fine, coarse in pairwise(strides):
                if long_side > (2 * (self.bins - 1) or 30) * fine and short_side > coarse / 3:
                    stride = coarse
            min_side = max(1.001 * stride, strides[:2][-1])
            half_size = size(box).clamp(min=min_side) / 2
            parts = [center(box) - half_size, center(box) + half_size]
            parts = [center(box), 2 * half_size, box[:, 4:]] if is_oriented(box) else parts
            inside = image.is_inside(torch.cat(parts, 1), margin)
            rows.append(inside & (image.strides.amax(1) >= stride * (short_side < min_side)))
        return torch.stack(rows)

    def assign(self, image):
        compute_overlap = ak.ops.prob_iou if is_oriented(image.boxes) else ciou
        overlaps = compute_overlap(image.boxes, image.predicted).clamp(min=0) * self.find_candidates(image)
        alignment = self.compute_alignment(image, overlaps)
        is_selected = select_topk(alignment, self.topk) & (alignment > 0)
        matched = torch.where(
            is_selected.sum(0) > 1, overlaps.argmax(0), resolve_conflicts(is_selected, overlaps)
        )
        if self.topk2 is not None:
            is_positive = get_positive_mask(matched, len(alignment))
            matched = resolve_conflicts(
                is_positive & select_topk(alignment * is_positive, self.topk2), overlaps
            )
        return matched, compute_soft_targets(matched, alignment, overlaps, 1e-9)

    def compute_terms(self, targets):
        predicted, boxes, strides = targets.predicted, targets.boxes, targets.gather_priors("strides")
        if is_oriented(boxes):
            overlap = ak.ops.prob_iou(predicted, boxes, 0.01 * strides.prod(1))
        else:
            overlap = ciou(predicted, boxes)
        terms = {
            "cls": 0.5 * bce(targets.logits, targets.soft)[targets.loss_mask].sum(),
            "bbox": 7.5 * (targets.quality * (1 - overlap)).sum(),
        }
        if (distributions := targets.scene.predictions.distributions) is not None:
            bins = torch.arange(distributions.shape[3], device=distributions.device)
            sides = ltrb(targets.gather_priors("points"), align(boxes, predicted)) / strides.repeat(1, 2)
            bin_weights = (1 - (sides.clamp(0, len(bins) - 1.01)[..., None] - bins).abs()).clamp(min=0)
            entropy = -(bin_weights * distributions[targets.positive].double().log_softmax(2)).sum(2).mean(1)
            terms["dfl"] = 1.5 * (targets.quality * entropy).sum()
        if is_oriented(boxes):
            squareness = (-((boxes[:, 2] / boxes[:, 3]).log() ** 2) / 9).exp()
            terms["angle"] = (targets.quality * squareness * (2 * (predicted - boxes)[:, 4]).sin() ** 2).sum()
        scale = len(targets.images) / targets.quality.sum().clamp(min=1)
        return {name: term * scale for name, term in terms.items()}
