"""The weightings without learned state: samplers, focal losses, and the KL loss."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from assignkit import losses, ops
from assignkit.errors import InputError
from assignkit.losses import Positives, Term
from assignkit.losses.distributed import disable_all_reduce
from assignkit.losses.terms import BoxTerm, ClassTerm
from assignkit.methods.weightings.base import WEIGHTINGS, StageSpec, Weighting, get_single_term
from assignkit.options import Fraction, NonNegativeFloat, PositiveInt
from assignkit.structures import Assignment

MIN_LOG_VARIANCE = -20.0  # This bounds the KL loss's weight, so that the loss stays finite.


@WEIGHTINGS.register("random")
class Random(Weighting):
    """Positives and negatives drawn uniformly, with plain cross-entropy as their class loss.

    Args:
        batch: The number of samples per image. None: the stage sampler's count, or 512 without a sampler.
        fraction: The maximum fraction of positives among them. None: the stage sampler's fraction, or 0.25.
    """

    batch: PositiveInt | None = None
    fraction: Fraction | None = None

    def sample_priors(self, positives: Positives, stage: StageSpec) -> Assignment:
        (sample_count, fraction), prior_losses = stage.sampler or (512, 0.25), None
        if self.samples_by_loss:
            with torch.no_grad(), disable_all_reduce():
                terms = self.weight_terms(positives, stage.compute_loss_terms(positives))
                prior_losses = get_single_term(terms, ClassTerm)[1].compute_per_prior()
        fraction = fraction if self.fraction is None else self.fraction
        return ops.sample_priors(positives.assignment, self.batch or sample_count, fraction, prior_losses)

    def weight_terms(self, positives: Positives, terms: dict[str, Term]) -> dict[str, Term]:
        return _replace_class_term(terms, class_loss=losses.BCE)


@WEIGHTINGS.register("ohem")
class OHEM(Random):
    """Online hard example mining (arXiv 1604.03540), as in mmdet: `Random` with the highest class losses."""

    samples_by_loss = True


@WEIGHTINGS.register("focal")
class Focal(Weighting):
    """Each class's cross-entropy with a hard target, times alpha_t * (1 - p_t)^gamma (arXiv 1708.02002)."""

    alpha: Fraction = 0.25
    gamma: NonNegativeFloat = 2.0

    supports_softmax = False

    def weight_terms(self, positives: Positives, terms: dict[str, Term]) -> dict[str, Term]:
        return _replace_class_term(terms, class_loss=losses.create_focal_loss(self.alpha, self.gamma))


@WEIGHTINGS.register("varifocal")
class Varifocal(Weighting):
    """A positive is weighted by its soft target, and a negative by alpha * p^gamma (arXiv 2008.13367)."""

    alpha: NonNegativeFloat = 0.75
    gamma: NonNegativeFloat = 2.0

    supports_softmax = False
    requires_soft_targets = True

    def weight_terms(self, positives: Positives, terms: dict[str, Term]) -> dict[str, Term]:
        class_loss = losses.ClassLoss(self.alpha, self.gamma, lambda x, y: y * losses.compute_bce(x, y))
        return _replace_class_term(terms, class_loss=class_loss, target=positives.weight)


@WEIGHTINGS.register("kl")
class KL(Weighting):
    """Each side of a box is weighted by its inverse predicted variance (He et al., 2019, arXiv 1809.08545)."""

    requires_variances = True
    supports_oriented = False

    def compute_side_losses(self, pair: ops.PairView, log_variance: Tensor) -> Tensor:
        """Return (..., 4) exp(-a) * smooth L1 + a / 2, for a = ln variance and errors in units of the prior's size."""
        size = pair.prior_box[..., 2:] - pair.prior_box[..., :2]
        errors = (pair.predicted_box - pair.object_box) / torch.cat([size, size], -1)
        log_variance = log_variance.clamp(min=MIN_LOG_VARIANCE)
        return (-log_variance).exp() * ops.compute_smooth_l1(errors, 1.0) + log_variance / 2

    def weight_terms(self, positives: Positives, terms: dict[str, Term]) -> dict[str, Term]:
        if (log_variances := positives.scene.predicted.log_variances) is None:
            raise InputError("The kl weighting needs Predictions.log_variances, which is None.")
        side_losses = positives.evaluate(self.compute_side_losses, log_variance=ops.PerPrior(log_variances))
        name, term = get_single_term(terms, BoxTerm)
        return terms | {name: replace(term, losses=side_losses)}


def _replace_class_term(terms: dict[str, Term], **fields: Any) -> dict[str, Term]:
    """Return `terms` with other `fields` in the `ClassTerm`, unless that is a softmax loss."""
    name, term = get_single_term(terms, ClassTerm)
    return terms if term.class_loss is None else terms | {name: replace(term, **fields)}
