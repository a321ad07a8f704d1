"""SimOTA: OTA without the solver (Ge et al., YOLOX, 2021, arXiv 2107.08430)."""

from typing import Literal

import torch
from torch import Tensor

from assignkit import ops
from assignkit.losses import BCE, Positives, Term, compute_bce
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.options import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from assignkit.structures import Assignment, Head, Scene

LOWEST_SCORE = -1e30  # in place of NaN, so that predictions that are not finite still reach the loss
DISJOINT_IOU_COST = 16.0  # a lower bound on -ln IoU for boxes that do not overlap
MIN_LOG = -100.0  # the limit on the logarithms in torch's BCE


@register("simota-2021", radius=2.5, variant="2021")
@register("simota")
class SimOTA(Assigner):
    """Each object selects the k priors of lowest cost: the class BCE of sqrt(p * objectness) plus 3 * -ln IoU.

    Priors outside the object's center region rank after all inside it. A prior that several objects select goes to
    the lowest cost among all objects, even one that did not select it, then to the lowest object index. The soft
    target is the predicted box's IoU.

    Args:
        topk: k is the sum of this many of the object's highest IoUs in the pool, rounded down, and at least 1.
        iou_weight: The weight of -ln IoU in the cost.
        radius: The center region: nearer than this many strides on both axes. None: the whole box.
        variant: With "simplified", the candidate pool is all objects' center regions. With "2021", the pool
            also includes the points inside their boxes, and a center region ends at the box.
        l1_from: The `Scene.progress` at which the L1 term starts. If `Scene.progress` is None, there is no L1 term.
    """

    topk: PositiveInt = 10
    iou_weight: NonNegativeFloat = 3.0
    radius: PositiveFloat | None = 1.5
    variant: Literal["simplified", "2021"] = "simplified"
    l1_from: Fraction = 0.95

    has_soft_targets = True
    loss_options = ("l1_from",)
    uses_progress = True
    supports_oriented = True

    @property
    def head(self) -> Head:
        return Head(branch="objectness", score="product", branch_prior=0.01, nms_iou=0.65)

    def compute_center_square(self, pair: ops.PairView) -> Tensor:
        return ops.compute_center_window(pair, self.radius)

    def compute_center_region(self, pair: ops.PairView) -> Tensor:
        return ops.compute_center_window(
            pair, self.radius, pair.object_box if self.variant == "2021" else None
        )

    def compute_object_score(self, pair: ops.PairView) -> Tensor:
        """Return minus the part of the cost that depends on the object."""
        score = _compute_joint_score(pair.class_logit.clone(), pair.objectness)
        log_odds = score.log().clamp_(min=MIN_LOG).sub_((1 - score).log_().clamp_(min=MIN_LOG))
        return log_odds.add_((pair.predicted_iou + 1e-8).log_(), alpha=self.iou_weight).nan_to_num_(
            LOWEST_SCORE
        )

    def get_object_score(self, pair: ops.PairView) -> Tensor:
        return pair.evaluate_once(self.compute_object_score)

    def compute_score(self, pair: ops.PairView) -> Tensor:
        """Return minus the cost."""
        return (self.get_object_score(pair) + pair.sum_classes(_compute_log_background)).nan_to_num_(
            LOWEST_SCORE
        )

    def assign(self, scene: Scene) -> Assignment:
        center = ops.Candidates(scene, self.compute_center_region)
        if self.variant == "simplified":
            pool = ops.mark_priors(center)
        else:
            pool = ops.mark_priors(ops.Candidates(scene, self.compute_center_square))
            pool |= ops.mark_priors(ops.Candidates(scene, ops.get_object_box))
        counts = ops.compute_dynamic_k(ops.top_ious_per_object(center, pool, self.topk))
        fallback = ops.Fallback(pool, max_disjoint_score=-DISJOINT_IOU_COST * self.iou_weight)
        selected, _ = ops.topk_per_object(
            center, self.compute_score, self.topk, counts=counts, fallback=fallback
        )
        pairs = ops.reassign_conflicts(center, selected, self.get_object_score)
        return Assignment(scene, pairs, ops.evaluate_pairs(scene, pairs, ops.get_predicted_iou))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        scene, logits = positives.scene, positives.gather_rows(positives.scene.predicted.logits)
        labels = ops.gather_rows(scene.objects.labels, positives.pairs.owner)
        target = torch.zeros_like(logits).scatter_(1, labels[:, None], positives.weight[:, None])
        terms: dict[str, Term] = {
            "cls": positives.compute_mean(compute_bce(logits, target).sum(1)),
            "bbox": 5 * positives.create_box_term(positives.evaluate(_compute_box_loss)),
            "objectness": positives.create_class_term(BCE, use_objectness=True),
        }
        if scene.progress is not None:
            terms["l1"] = positives.compute_mean(positives.evaluate(_compute_l1_loss)) * (
                scene.progress >= self.l1_from
            )
        return terms


def _compute_joint_score(logit: Tensor, objectness: Tensor | None) -> Tensor:
    """Return sqrt(p * objectness), overwriting `logit`."""
    score = logit.neg_().exp_().add_(1).rsqrt_()
    return score if objectness is None else score.mul_(ops.compute_probability(objectness).sqrt_())


def _compute_log_background(logit: Tensor, objectness: Tensor | None) -> Tensor:
    """Return minus the BCE of one class as a negative."""
    return _compute_joint_score(logit, objectness).neg_().add_(1).log_().clamp_(min=MIN_LOG)


def _compute_box_loss(pair: ops.PairView) -> Tensor:
    return 1 - ops.iou(pair.predicted_box, pair.object_box).square()


def _compute_l1_loss(pair: ops.PairView) -> Tensor:
    """Return the L1 distance of YOLOX's raw outputs: the center in strides, and the logarithm of the size."""
    cell = torch.cat([pair.prior_point - pair.prior_stride / 2, pair.prior_point + pair.prior_stride / 2], -1)
    boxes = pair.predicted_box, ops.align_boxes(pair.object_box, pair.predicted_box)
    predicted, target = (ops.encode_boxes(cell, box, (1, 1, 1, 1)) for box in boxes)
    return (predicted - target).abs().sum(-1)
