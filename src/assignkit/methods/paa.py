"""PAA: probabilistic anchor assignment (Kim and Lee, ECCV 2020, arXiv 2007.08103)."""

from typing import Literal

import torch
from torch import Tensor

from assignkit import ops
from assignkit.losses import Positives, Term, compute_normalizer
from assignkit.methods.base import Assigner
from assignkit.methods.maxiou import MaxIoU
from assignkit.methods.registry import register
from assignkit.ops.min_positives import MIN_SOFT_TARGET
from assignkit.options import PositiveFloat, PositiveInt
from assignkit.structures import Anchors, Assignment, Head, Pairs, Scene

BOX_WEIGHT = 1.3


@register("paa")
class PAA(Assigner):
    """Fit a two-component Gaussian mixture to the costs of each object's lowest-cost anchors.

    The anchors with a cost up to the mode of the lower component are positive.

    Args:
        topk: Candidates for each object on each level.
        threshold: The IoU threshold of the MaxIoU match that first gives each anchor at most one object.
        variant: The "official" rules, or "mmdet"'s: its own low-quality match, a box cost times 1.3, no positive from
            fewer than two candidates or from the higher component, and a class loss divided by at least the batch size.
    """

    topk: PositiveInt = 9
    threshold: PositiveFloat = 0.1
    variant: Literal["official", "mmdet"] = "official"

    @property
    def head(self) -> Head:
        return Head(offset=0.0, anchors=Anchors(), branch="quality", score="geometric", voting=True)

    def compute_cost(self, pair: ops.PairView) -> Tensor:
        cost, box_weight = ops.compute_focal_cost(pair), BOX_WEIGHT if self.variant == "mmdet" else 1
        return cost.add_(ops.compute_giou_loss(pair), alpha=box_weight).nan_to_num_(1e8, 1e8)

    def select_candidates(self, scene: Scene, matched: Tensor) -> tuple[Pairs, Tensor]:
        """Return (G, L * topk) each level's `matched` anchors of lowest cost, sorted by cost, and that cost."""
        slot, level_count = ops.find_indices(matched >= 0), len(scene.grid.shapes)
        pairs = Pairs(matched[slot].clamp(min=0), slot % scene.shape[1], slot, matched[slot] >= 0)
        cost = ops.evaluate_pairs(scene, pairs, self.compute_cost)
        group = pairs.fill_padding(scene.grid.level[pairs.prior] + pairs.owner * level_count, -1)
        rank, owner = ops.segment_rank(-cost, group), torch.arange(len(scene.objects), device=scene.device)
        index = (group * self.topk + rank + 1) * (pairs.mask & (rank < self.topk))  # Index 0 is discarded.
        cost, prior = (
            values.new_full((1 + len(owner) * level_count * self.topk,), fill).scatter_(0, index, values)[1:]
            for values, fill in [(cost, torch.inf), (pairs.prior, 0)]
        )
        cost, order = cost.view(len(owner), -1).sort(dim=1, stable=True)
        prior = prior.view_as(order).gather(1, order)
        return Pairs.from_indices(scene, owner[:, None], prior, cost < torch.inf), cost

    def assign(self, scene: Scene) -> Assignment:
        rule: Literal["mmdet", "torchvision"] = "mmdet" if self.variant == "mmdet" else "torchvision"
        prematch = MaxIoU(high=self.threshold, low=self.threshold, low_quality=rule).assign(scene)
        candidates, cost = self.select_candidates(scene, prematch.matched.flatten())
        lower, higher = ops.fit_gaussian_mixture(cost, candidates.mask)
        is_lower = (lower >= higher) & candidates.mask
        mode = torch.logaddexp(lower, higher).masked_fill_(~is_lower, -torch.inf).argmax(1, keepdim=True)
        is_positive = torch.arange(cost.shape[1], device=scene.device) <= mode
        if self.variant == "mmdet":
            is_positive &= is_lower & (candidates.mask.sum(1, keepdim=True) > 1)
        else:
            is_positive |= ~is_lower.any(1, keepdim=True)
        return Assignment(scene, *ops.filter_pairs(candidates, is_positive))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        iou = positives.clamp_fallback_targets(positives.evaluate(ops.get_predicted_iou))
        count = positives.count
        if self.variant == "mmdet":
            count = count.maximum(compute_normalizer(count.new_full((), positives.scene.shape[0])))
        # With `min_positives`, a predicted box that misses its object must still get a gradient.
        weight = iou.clamp(min=MIN_SOFT_TARGET) * positives.pairs.mask if self.min_positives else iou
        return {
            "cls": positives.create_class_term(normalizer=count),
            "bbox": BOX_WEIGHT * positives.create_box_term(positives.evaluate(ops.compute_giou_loss), weight),
            "iou": 0.5 * positives.compute_branch_loss(iou),
        }
