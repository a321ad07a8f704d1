"""FCOS (arXiv 1904.01355)."""

import math
from dataclasses import dataclass

from tests.oracles.base import Oracle
from tests.oracles.formulas import area, centerness, gather_matched, ltrb, resolve_conflicts


@dataclass(kw_only=True)
class FCOS(Oracle):
    radius: float | None = 1.5
    reach: float = 8.0
    closed: bool = True

    def assign(self, image):
        ends = [self.reach * max(stride) for stride in image.grid.strides[:-1]]
        limits = image.points.new_tensor([0, *ends, math.inf])
        low, high = limits[image.level], limits[image.level + 1]
        farthest = ltrb(image.points, image.boxes).amax(2)
        in_range = (
            (low <= farthest) & (farthest <= high) if self.closed else (low < farthest) & (farthest < high)
        )
        is_selected = image.is_inside(image.boxes) & in_range
        if self.radius is not None:
            is_selected &= image.is_near_center(self.radius)
        matched = resolve_conflicts(is_selected, -area(image.boxes).expand_as(is_selected))
        return matched, gather_matched(centerness(image.points, image.boxes), matched)

    def compute_terms(self, targets):
        return targets.compute_centerness_terms(box_weight=1)
