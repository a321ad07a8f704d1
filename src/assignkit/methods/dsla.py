"""Dynamic soft label assignment, the assigner of RTMDet (Lyu et al., 2022, arXiv 2212.07784)."""

import math

import torch
from torch import Tensor

from assignkit import ops
from assignkit.losses import Positives, Term
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.ops.scores import compute_negative_bce, compute_negative_focal_cost
from assignkit.options import NonNegativeFloat, PositiveFloat, PositiveInt
from assignkit.structures import Assignment, Head, Scene

WINDOW_MARGIN = 2.0  # strides beyond the radius. Outside this window, the distance alone costs 100 or more.
LOWEST_SCORE = -1e35  # in place of NaN, so that predictions that are not finite still reach the loss


@register("dsla")
class DynamicSoftLabel(Assigner):
    """Each object selects the k priors of lowest cost: quality focal loss + 3 * -ln IoU + 10^(distance - radius).

    The pool is the points inside any object, so a positive may lie outside its own object. A prior that several
    objects select goes to the lowest cost among all objects, then to the lowest object index. The soft target is the
    predicted box's IoU. The exponent is limited to 30, where mmdet's overflows.

    Args:
        topk: k is the sum of this many of the object's highest IoUs in the pool, rounded down, and at least 1.
        iou_weight: The weight of -ln IoU in the cost.
        radius: The distance from the center, in strides, at which the last term is 1. None omits that term.
    """

    topk: PositiveInt = 13
    iou_weight: NonNegativeFloat = 3.0
    radius: PositiveFloat | None = 3.0

    has_soft_targets = True
    supports_oriented = True

    @property
    def head(self) -> Head:
        return Head(offset=0.0, nms_iou=0.65)

    def compute_window(self, pair: ops.PairView) -> Tensor:
        return ops.compute_center_window(pair, (self.radius or 0) + WINDOW_MARGIN)

    def compute_object_score(self, pair: ops.PairView) -> Tensor:
        """Return minus the cost, without the loss of all classes as negatives."""
        iou, (probability, loss) = pair.predicted_iou, compute_negative_bce(pair.class_logit)
        cost = (iou - probability).square_().mul_(loss.addcmul(pair.class_logit, iou, value=-1))
        cost.addcmul_(probability.square_(), loss, value=-1).sub_((iou + 1e-7).log_(), alpha=self.iou_weight)
        if self.radius is not None:
            exponent = (
                torch.add(*pair.center_offset.square().unbind(-1)).sqrt_().sub_(self.radius).clamp_(max=30)
            )
            cost.add_(exponent.mul_(math.log(10)).exp_())
        return cost.neg_().nan_to_num_(LOWEST_SCORE)

    def get_object_score(self, pair: ops.PairView) -> Tensor:
        return pair.evaluate_once(self.compute_object_score)

    def compute_score(self, pair: ops.PairView) -> Tensor:
        """Return minus the cost."""
        return (self.get_object_score(pair) - pair.sum_classes(compute_negative_focal_cost)).nan_to_num_(
            LOWEST_SCORE
        )

    def assign(self, scene: Scene) -> Assignment:
        pool = ops.mark_priors(ops.Candidates(scene, ops.get_object_box))
        nearby = ops.Candidates(scene.replace(valid=pool), self.compute_window)
        # A score above this threshold is higher than any outside the window.
        threshold = 0.0 if self.radius is None else -0.999 * 10**WINDOW_MARGIN
        selected, _ = ops.topk_per_object(
            nearby,
            self.compute_score,
            self.topk,
            threshold=threshold,
            counts=ops.compute_dynamic_k(ops.top_ious_per_object(nearby, pool, self.topk)),
            fallback=ops.Fallback(pool),
            upper_bound=self.get_object_score,
        )
        pairs = ops.reassign_conflicts(nearby, selected, self.compute_score, threshold=threshold)
        return Assignment(scene, pairs, ops.evaluate_pairs(scene, pairs, ops.get_predicted_iou))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        return positives.create_soft_target_terms()
