"""SimOTA (YOLOX, arXiv 2107.08430), in its 2021 and its simplified form."""

import math
from dataclasses import dataclass

import torch

from tests.oracles.base import Oracle
from tests.oracles.formulas import (
    align,
    bce,
    center,
    compute_dynamic_k,
    gather_matched,
    iou,
    select_topk,
    size,
)


def select_lowest_cost(cost, overlaps, pool, topk):
    """Select the k priors of lowest cost in `pool` for each object. A conflict goes to the lowest cost."""
    is_selected = (
        select_topk(-cost.masked_fill(~pool, math.inf), compute_dynamic_k(overlaps * pool, topk)) & pool
    )
    count = is_selected.sum(0)
    matched = torch.where(count > 1, cost.argmin(0), is_selected.int().argmax(0)).masked_fill(count == 0, -1)
    return matched, gather_matched(overlaps, matched)


@dataclass(kw_only=True)
class SimOTA(Oracle):
    topk: int = 10
    radius: float = 1.5
    variant: str = "simplified"
    iou_weight: float = 3.0
    l1_from: float = 0.95

    def assign(self, image):
        inside, near = image.is_inside(image.boxes), image.is_near_center(self.radius)
        pool, is_preferred = (inside | near, inside & near) if self.variant == "2021" else (near, near)
        if self.radius is None:
            pool = is_preferred = inside
        objectness = 1 if image.objectness is None else image.objectness.double().sigmoid()[:, None]
        score = (image.logits.double().sigmoid() * objectness).sqrt()
        positive_cost, negative_cost = -score.log().clamp(min=-100), -(1 - score).log().clamp(min=-100)
        overlaps = iou(image.boxes, image.predicted).double()
        cost = (
            negative_cost.sum(1)
            + image.gather_classes(positive_cost - negative_cost)
            - self.iou_weight * (overlaps + 1e-8).log()
        )
        return select_lowest_cost(cost + 1e5 * ~is_preferred, overlaps, pool.any(0), self.topk)

    def compute_terms(self, targets):
        predicted, boxes, progress = targets.predicted, targets.boxes, targets.scene.progress
        objectness = targets.scene.predictions.objectness.double()
        terms = {
            "cls": bce(targets.logits, targets.soft)[targets.positive].sum(),
            "bbox": 5 * (1 - iou(predicted, boxes) ** 2).sum(),
            "objectness": bce(objectness, targets.positive.double())[targets.loss_mask].sum(),
        }
        if progress is not None:
            shift = (center(predicted) - center(boxes)) / targets.gather_priors("strides")
            scale = (size(predicted) / size(align(boxes, predicted))).log()
            terms["l1"] = (shift.abs().sum() + scale.abs().sum()) * (progress >= self.l1_from)
        return {name: term / targets.count for name, term in terms.items()}
