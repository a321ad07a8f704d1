"""torchvision's variant of FCOS's assignment. It is not registered, because it depends on a model's anchor sizes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from assignkit import ops
from assignkit.methods.fcos import FCOS
from assignkit.options import PositiveFloat


@dataclass(frozen=True, kw_only=True)
class TorchvisionFCOS(FCOS):
    """FCOS with the radius and the ranges measured in each level's `anchor_sides`, in pixels, instead of strides."""

    anchor_sides: tuple[float, ...] = ()
    radius: PositiveFloat = 1.5

    def compute_window(self, pair: ops.PairView) -> Tensor:
        radius = pair.select_by_level(self.anchor_sides)[..., None] * self.radius
        center = pair.object_center
        return ops.clip_window(torch.cat([center - radius, center + radius], -1), pair.object_box)

    def compute_priority(self, pair: ops.PairView) -> Tensor:
        distances = torch.maximum(*ops.compute_distances(pair.prior_point, pair.object_box))
        distance, limits = torch.maximum(*distances.unbind(-1)), [self.reach * x for x in self.anchor_sides]
        is_above = distance > pair.select_by_level((0.0, *(limit / 2 for limit in limits[1:])))
        is_in_range = is_above & (distance < pair.select_by_level((*limits[:-1], 1e30)))
        return (1e8 - ops.compute_area(pair.object_box)).where(is_in_range, -torch.inf)
