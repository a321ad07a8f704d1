"""The argument of `Assigner.compute_loss_terms`: an assignment's positives, and the loss terms that methods share."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from assignkit.errors import InputError
from assignkit.losses.distributed import compute_normalizer
from assignkit.losses.fallback_box_loss import replace_fallback_losses
from assignkit.losses.terms import FOCAL, QUALITY_FOCAL, BoxTerm, ClassLoss, ClassTerm, Term, compute_bce
from assignkit.ops.boxes import compute_centerness
from assignkit.ops.gather import get_logit_indices
from assignkit.ops.min_positives import compute_fallback_target
from assignkit.ops.pair_view import PairFunction, PairView
from assignkit.ops.primitives import evaluate_pairs
from assignkit.ops.scores import compute_overlap_loss
from assignkit.structures import Assignment


class Positives:
    """An assignment's P pairs, which may include padding. Terms and means leave the padding out.

    A `normalizer` of None means the number of positives. Every process must create the same terms in the same order,
    because normalizers are summed over all processes.

    Attributes:
        weight: (P,) the soft targets, 0 at padding.
        is_fallback: (P,) True for the pairs that `min_positives` added, or None.
        state: The module that `Assigner.create_state` returned.
    """

    def __init__(self, assignment: Assignment, state: nn.Module | None = None) -> None:
        self.assignment, self.scene, self.state = assignment, assignment.scene, state
        self.pairs, self.is_fallback = assignment.padded_pairs, assignment.padded_rescued
        self.weight = self.pairs.fill_padding(assignment.padded_weight, 0).float()

    @cached_property
    def count(self) -> Tensor:
        """The number of positives, as a normalizer."""
        return compute_normalizer(self.pairs.mask.sum())

    @cached_property
    def loss_mask(self) -> Tensor:
        """1 for the priors that are positive or background, and 0 for the others: (B, N), or a scalar if all are."""
        valid, ignored = self.scene.valid, self.assignment.ignored_mask
        if ignored is None:
            return self.weight.new_ones(()) if valid is None else valid.float()
        mask = (~ignored if valid is None else valid & ~ignored).float().flatten()
        return mask.scatter_reduce_(0, self.pairs.slot, self.pairs.mask.float(), "amax").view(
            self.scene.shape
        )

    def evaluate(self, function: PairFunction, **inputs: Any) -> Any:
        """Return (P, ...) a differentiable score function of each positive, which is 0 at padding."""
        return evaluate_pairs(self.scene, self.pairs, function, **inputs)

    def gather_rows(self, predictions: Tensor) -> Tensor:
        """Return (P, ...) the float32 values of (B, N, ...) `predictions` at the positives, and 0 at padding."""
        rows = predictions.flatten(0, 1).index_select(0, self.pairs.slot).float()
        return (
            rows.where(self.pairs.mask.view(-1, *[1] * (rows.dim() - 1)), 0) if self.pairs.is_padded else rows
        )

    def clamp_fallback_targets(self, targets: Tensor) -> Tensor:
        """Return (P,) soft `targets` without gradient, raised on fallback pairs so that these pairs affect the loss."""
        if self.is_fallback is None:
            return targets.detach()
        return targets.detach().maximum(self.is_fallback * self.evaluate(compute_fallback_target))

    def compute_mean(self, losses: Tensor, normalizer: Tensor | None = None) -> Tensor:
        """Return the sum of (P,) or (P, D) `losses`, divided by `normalizer`."""
        return self.pairs.fill_padding(losses, 0).sum() / (self.count if normalizer is None else normalizer)

    def compute_branch_loss(self, target: Tensor) -> Tensor:
        """Return the mean BCE of the centerness or IoU branch against the (P,) `target`."""
        predictions = self.scene.predicted
        if (logits := predictions.objectness if predictions.quality is None else predictions.quality) is None:
            raise InputError(
                "This loss trains a centerness or IoU branch, but Predictions has neither quality nor objectness."
            )
        return self.compute_mean(compute_bce(self.gather_rows(logits), target))

    def create_class_term(
        self,
        class_loss: ClassLoss = FOCAL,
        normalizer: Tensor | None = None,
        target: Tensor | None = None,
        *,
        use_objectness: bool = False,
    ) -> ClassTerm:
        """Return the class loss of all priors; with `Predictions.softmax`, the cross-entropy.

        Args:
            target: (P,) the target of each positive's own class. None means 1.
            use_objectness: Train the objectness, as a single class, in place of the class scores.
        """
        predictions = self.scene.predicted
        if not use_objectness:
            logits, entry = predictions.logits, get_logit_indices(self.scene, self.pairs)
        elif predictions.objectness is None:
            raise InputError("This loss learns the background through Predictions.objectness, which is None.")
        else:
            logits, entry = predictions.objectness[..., None], self.pairs.slot
        return ClassTerm(
            logits=logits,
            pairs=self.pairs,
            entry=entry,
            target=torch.ones_like(self.weight) if target is None else target,
            loss_mask=self.loss_mask,
            class_loss=None if predictions.softmax else class_loss,
            scale=1 / (self.count if normalizer is None else normalizer),
        )

    def create_box_term(
        self, losses: Tensor, weight: Tensor | None = None, normalizer: Tensor | None = None
    ) -> BoxTerm:
        """Return the box term of (P,) overlap `losses` or of (P, 4) per-coordinate `losses`.

        On fallback pairs, the distance loss replaces an overlap loss. With a (P,) `weight`, which must be 0 at padding,
        the default `normalizer` is the sum of `weight`.
        """
        if losses.dim() == 1 and self.is_fallback is not None:
            losses = replace_fallback_losses(self.scene, self.pairs, losses, self.is_fallback)
        if normalizer is None:
            normalizer = self.count if weight is None else compute_normalizer(weight.sum(), 1e-6)
        return BoxTerm(
            losses=self.pairs.fill_padding(losses, 0), scale=(1 if weight is None else weight) / normalizer
        )

    def create_centerness_terms(
        self, box_weight: float, function: PairFunction | None = None
    ) -> dict[str, Term]:
        """Return FCOS's terms: "cls" (focal), "bbox" (weighted by centerness) and "centerness" (the branch's BCE).

        `box_weight` scales "bbox". A score `function`, if given, replaces the centerness.
        """
        centerness = self.clamp_fallback_targets(self.evaluate(function or compute_pair_centerness))
        return {
            "cls": self.create_class_term(),
            "bbox": box_weight * self.create_box_term(self.evaluate(compute_overlap_loss), centerness),
            "centerness": self.compute_branch_loss(centerness),
        }

    def create_soft_target_terms(self) -> dict[str, Term]:
        """Return the terms of RTMDet: quality focal, and twice the overlap loss weighted by the soft target."""
        normalizer = compute_normalizer(self.weight.sum())
        return {
            "cls": self.create_class_term(QUALITY_FOCAL, normalizer, self.weight),
            "bbox": 2 * self.create_box_term(self.evaluate(compute_overlap_loss), self.weight, normalizer),
        }


def compute_pair_centerness(pair: PairView) -> Tensor:
    """Return the centerness of the prior's point in the object's box."""
    return compute_centerness(pair.prior_point, pair.object_box)
