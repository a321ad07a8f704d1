"""FCOS: each level regresses the objects of its size range (Tian et al., 2019, arXiv 1904.01355)."""

import torch
from torch import Tensor

from assignkit import ops
from assignkit.losses.positives import Positives, Term, compute_pair_centerness
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.options import PositiveFloat
from assignkit.structures import Assignment, Head, Scene


@register("fcos")
class FCOS(Assigner):
    """A point inside a box is positive if its distance to the farthest side is in its level's range.

    A point that matches several objects goes to the smallest area, then to the lowest object index. The soft target is
    the centerness.

    Args:
        radius: Center sampling: the point must also be nearer to the center than this many strides.
        reach: Each level's range ends at this many strides, where the next begins. The last range is unbounded.
        closed: Whether the ranges include their ends. They do not in torchvision.
    """

    radius: PositiveFloat | None = 1.5
    reach: PositiveFloat = 8.0
    closed: bool = True

    has_soft_targets = True
    requires_predictions = False
    supports_oriented = True

    @property
    def head(self) -> Head:
        return Head(branch="quality", score="product")

    def get_range_limits(self, pair: ops.PairView) -> tuple[float, ...]:
        return 0.0, *(self.reach * stride for stride in pair.level_strides[:-1]), 1e30

    def compute_window(self, pair: ops.PairView) -> Tensor:
        """Return the center region, without most of the points that are outside the level's range."""
        limits, size = self.get_range_limits(pair), ops.compute_sizes(pair.object_box)
        low, high = pair.select_by_level(limits[:-1]), pair.select_by_level(tuple(x + 1 for x in limits[1:]))
        insets = (size - high.where(torch.maximum(*size.unbind(-1)) >= low, 0)[..., None]).relu_()
        return ops.compute_center_window(pair, self.radius, ops.shrink_boxes(pair.object_box, insets))

    def compute_priority(self, pair: ops.PairView) -> Tensor:
        distances = torch.maximum(*ops.compute_distances(pair.prior_point, pair.object_box))
        distance, limits = torch.maximum(*distances.unbind(-1)), self.get_range_limits(pair)
        low, high = pair.select_by_level(limits[:-1]), pair.select_by_level(limits[1:])
        is_outside = (
            (distance < low) | (distance > high) if self.closed else (distance <= low) | (distance >= high)
        )
        return ops.compute_area(pair.object_box).neg().masked_fill(is_outside, -torch.inf)

    def assign(self, scene: Scene) -> Assignment:
        pairs, _ = ops.best_object_per_prior(
            ops.Candidates(scene, self.compute_window), self.compute_priority
        )
        return Assignment(scene, pairs, ops.evaluate_pairs(scene, pairs, compute_pair_centerness))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        return positives.create_centerness_terms(box_weight=1.0)
