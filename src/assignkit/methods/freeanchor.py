"""FreeAnchor: learning to match anchors (Zhang et al., 2019, arXiv 1909.02466)."""

from dataclasses import replace

import torch
from torch import Tensor

from assignkit import ops
from assignkit.losses import Positives, Term, compute_negative_loss, compute_normalizer
from assignkit.methods import maxiou
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.ops.gather import get_logit_indices
from assignkit.ops.min_positives import fill_bags
from assignkit.options import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from assignkit.structures import Assignment, Head, Negatives, Pairs, Scene

ANCHORS = replace(maxiou.ANCHORS, stds=(0.1, 0.1, 0.2, 0.2))
LOG_ZERO = -1e30  # Unlike -inf, it gives no NaN in the gradient of a softmax.


@register("freeanchor")
class FreeAnchor(Assigner):
    """Each object has a bag of the overlapping anchors of highest IoU, and maximizes their mean-max confidence.

    Bags may overlap. Ties go to the lowest prior index. A pair's weight is its weight in the mean-max.

    Args:
        topk: The bag size (n).
        threshold: The predicted IoU above which an anchor's weight as a negative falls below 1 (t).
        alpha, gamma: The weight of the positive term, with 1 - alpha for the negative term; and its focal exponent.
        box_weight, beta: The weight and the transition point of the smooth L1 loss in the confidence.
    """

    topk: PositiveInt = 50
    threshold: Fraction = 0.6
    alpha: Fraction = 0.5
    gamma: NonNegativeFloat = 2.0
    box_weight: NonNegativeFloat = 0.75
    beta: PositiveFloat = 0.11

    model = "retinanet"
    soft = True
    requires_grid = False

    @property
    def head(self) -> Head:
        return Head(offset=0.0, anchors=ANCHORS, nms_iou=0.5)

    def compute_box_losses(self, pair: ops.PairView) -> Tensor:
        """Return (..., 4) the smooth L1 loss of each delta."""
        return ops.compute_smooth_l1(ops.compute_delta_errors(pair, ANCHORS.stds), self.beta)

    def compute_negative_weight(self, pair: ops.PairView, best_iou: Tensor) -> Tensor:
        """Return 1 - R, where R rises from 0 at the threshold to 1 at the object's highest predicted IoU."""
        iou = pair.predicted_iou
        return ((best_iou - iou) / (best_iou - self.threshold)).where(iou > self.threshold, 1)

    def _find_negatives(self, scene: Scene) -> Negatives:
        candidates = ops.Candidates(scene, bound=ops.Bound(ops.get_predicted_iou, threshold=self.threshold))
        best_iou = ops.PerObject(ops.max_score_per_object(candidates, ops.get_predicted_iou))
        return ops.collect_negatives(candidates, self.compute_negative_weight, best_iou=best_iou)

    def _select_bags(self, scene: Scene) -> Pairs:
        bags = ops.select_best_anchors(scene, max(self.topk, self.min_positives))
        return fill_bags(scene, bags, self.min_positives)

    def _compute_mean_max(self, scene: Scene, bags: Pairs, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return (G, K) ln of the joint confidence P, and ln of the weight 1 / (1 - P), normalized per bag."""
        box_loss = ops.evaluate_pairs(scene, bags, self.compute_box_losses).sum(-1)
        log_joint = torch.nn.functional.logsigmoid(logits.float()) - self.box_weight * box_loss
        log_weight = -(-log_joint.expm1()).clamp(min=1e-12).log()
        return log_joint, bags.fill_padding(log_weight, LOG_ZERO).log_softmax(1)

    def assign(self, scene: Scene) -> Assignment:
        bags, logits = self._select_bags(scene), scene.predicted.logits
        _, log_weight = self._compute_mean_max(scene, bags, logits.take(get_logit_indices(scene, bags)))
        pairs, weight = ops.filter_pairs(bags, None, log_weight.exp())
        return Assignment(scene, pairs, weight, soft=True, find_negatives=lambda: self._find_negatives(scene))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        scene, object_count = positives.scene, positives.scene.objects.offsets[-1]
        with torch.no_grad():
            bags, negatives = self._select_bags(scene), self._find_negatives(scene)
        object_count, member_count = compute_normalizer(torch.stack([object_count, object_count * self.topk]))
        negative, logits = compute_negative_loss(
            scene.predicted.logits,
            positives.loss_mask * ((1 - self.alpha) / member_count),
            negatives=negatives,
            gather_indices=get_logit_indices(scene, bags).flatten(),
            gamma=self.gamma,
        )
        log_joint, log_weight = self._compute_mean_max(scene, bags, logits.view_as(bags.slot))
        log_mean_max = (log_joint + log_weight).logsumexp(1).where(bags.mask.any(1), 0)
        return {"positive_bag": -self.alpha * log_mean_max.sum() / object_count, "negative_bag": negative}
