"""Loss terms that keep each sample's loss separate, so that a weighting can scale it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, softplus

from assignkit.losses.negative_focal import compute_negative_loss
from assignkit.ops.scores import FOCAL_ALPHA
from assignkit.structures import Negatives, Pairs


class ClassLoss(NamedTuple):
    """A class loss on sigmoid scores p. A negative's loss is negative_weight * p^gamma * -ln(1 - p).

    Attributes:
        positive: Returns the loss of a positive's own class from its (P,) logits and (P,) targets.
        detach_focal_weight: Treat p^gamma as a constant, as varifocal loss does in the DETRs.
    """

    negative_weight: float | Tensor
    gamma: float
    positive: Callable[[Tensor, Tensor], Tensor]
    detach_focal_weight: bool = False


def compute_bce(logits: Tensor, target: Tensor) -> Tensor:
    """Return the binary cross-entropy of each logit."""
    return binary_cross_entropy_with_logits(logits, target, reduction="none")


def create_quality_focal_loss(gamma: float) -> ClassLoss:
    """Return |target - p|^gamma * BCE(p, target)."""
    return ClassLoss(
        1.0, gamma, lambda x, target: (target - x.sigmoid()).abs().pow(gamma) * compute_bce(x, target)
    )


def create_focal_loss(alpha: float, gamma: float) -> ClassLoss:
    """Return the focal loss, which treats every target as 1."""
    return ClassLoss(1 - alpha, gamma, lambda x, _: alpha * (-gamma * softplus(x)).exp() * softplus(-x))


BCE = ClassLoss(1.0, 0.0, compute_bce)
FOCAL = create_focal_loss(FOCAL_ALPHA, 2.0)
QUALITY_FOCAL = create_quality_focal_loss(2.0)


@dataclass(frozen=True, kw_only=True, eq=False)
class _ScaledTerm:
    scale: Tensor

    def __rmul__(self, factor: float) -> Self:
        return replace(self, scale=factor * self.scale)

    __mul__ = __rmul__


@dataclass(frozen=True, kw_only=True, eq=False)
class ClassTerm(_ScaledTerm):
    """The sum of the class losses of all priors, times the scalar `scale`.

    Attributes:
        logits: (B, N, C).
        pairs: The P positives.
        entry: (P,) the index of each positive's own class in the flattened logits.
        target: (P,) the targets of those scores.
        loss_mask: (B, N) or a scalar: 1 for positives and background, 0 for the other priors.
        class_loss: None means the cross-entropy of a softmax whose last class is the background.
    """

    logits: Tensor
    pairs: Pairs
    entry: Tensor
    target: Tensor
    loss_mask: Tensor
    class_loss: ClassLoss | None

    def compute_per_prior(self) -> Tensor:
        """Return (B, N) each prior's loss over all classes, without `scale`."""
        shape, class_count, slot = self.logits.shape[:2], self.logits.shape[2], self.pairs.slot
        if self.class_loss is None:
            labels = slot.new_full((shape.numel(),), class_count - 1)
            labels.scatter_reduce_(
                0, slot, self.pairs.fill_padding(self.entry % class_count, class_count), "amin"
            )
            return (
                cross_entropy(self.logits.flatten(0, 1).float(), labels, reduction="none").view(shape)
                * self.loss_mask
            )
        negative, positive = self._compute_sigmoid_losses(self.class_loss, self.loss_mask, per_prior=True)
        return negative.flatten().index_add(0, slot, positive).view(shape)

    def compute_total(self) -> Tensor:
        """Return the scalar loss."""
        if self.class_loss is None:
            return self.compute_per_prior().sum() * self.scale
        negative, positive = self._compute_sigmoid_losses(
            self.class_loss, self.loss_mask * self.scale, per_prior=False
        )
        return negative + positive.sum() * self.scale

    def compute_probabilities(self) -> Tensor:
        """Return (P,) each positive's score for its own class, without gradient."""
        logits = self.logits.detach()
        if self.class_loss is None:
            return logits.float().softmax(2).take(self.entry)
        return logits.take(self.entry).float().sigmoid()

    def _compute_sigmoid_losses(
        self, loss: ClassLoss, scale: Tensor, *, per_prior: bool
    ) -> tuple[Tensor, Tensor]:
        negative, logits = compute_negative_loss(
            self.logits,
            scale * loss.negative_weight,
            negatives=Negatives(self.entry, (~self.pairs.mask).float()),
            gather_indices=self.entry,
            gamma=loss.gamma,
            detach_focal_weight=loss.detach_focal_weight,
            per_prior=per_prior,
        )
        return negative, self.pairs.fill_padding(
            loss.positive(self.pairs.fill_padding(logits, 0), self.target), 0
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class PositiveTerm(_ScaledTerm):
    """The sum of the positives' `losses`, (P,) or (P, 4) and 0 at padding, each times `scale`, a scalar or (P,)."""

    losses: Tensor

    def compute_per_positive(self) -> Tensor:
        """Return (P,) the losses without `scale`."""
        return self.losses if self.losses.dim() == 1 else self.losses.sum(1)

    def compute_total(self) -> Tensor:
        """Return the scalar loss."""
        return (self.compute_per_positive() * self.scale).sum()


class BoxTerm(PositiveTerm):
    """The method's main box loss."""


class MaskTerm(PositiveTerm):
    """Each positive's mean loss over the pixels of its mask."""


Term = Tensor | ClassTerm | PositiveTerm  # A weighting does not change a plain scalar.


def reduce_terms(terms: Mapping[str, Term]) -> dict[str, Tensor]:
    """Return each term as a scalar."""
    return {name: term if isinstance(term, Tensor) else term.compute_total() for name, term in terms.items()}
