"""DW: dual weighting label assignment (Li et al., 2022, arXiv 2203.09730)."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from assignkit import ops
from assignkit.losses import Positives, Term, compute_negative_loss, compute_normalizer
from assignkit.losses.fallback_box_loss import compute_candidate_box_loss, compute_candidate_factor
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.ops.gather import get_logit_indices
from assignkit.ops.min_positives import CandidateChunks
from assignkit.ops.segment import exp_or_zero
from assignkit.options import NonNegativeFloat, PositiveFloat
from assignkit.structures import Assignment, Head, Negatives, Pairs, Scene

NEGLIGIBLE_LOG_WEIGHT = -25.0  # A positive weight below this cannot change a float32 loss.


@register("dw")
class DualWeighting(Assigner):
    """Every point inside a box has a positive weight by its confidence, and a negative weight by its IoU.

    With s the class score times the objectness, and t = s * exp(-`box_weight` * GIoU loss), the positive weight
    is t e^(5t) Gauss over the object's sum of t e^(3t) Gauss. A pair's `weight` is that, normalized per object. The
    negative weight is s^2 times a factor that is 1 below IoU 0.5 and falls to 0 at the object's best box.

    Args:
        sigma: The standard deviation of the fixed Gaussian around each center, in strides.
        box_weight: The weight of the GIoU loss, in t and in the loss.
        pos_weight: The weight of the loss terms "pos" and "bbox".
    """

    sigma: PositiveFloat = 1.11
    box_weight: NonNegativeFloat = 5.0
    pos_weight: NonNegativeFloat = 0.25

    soft = True

    @property
    def head(self) -> Head:
        return Head(class_prior=0.02, branch="objectness", score="product")

    def compute_log_factors(self, pair: ops.PairView) -> tuple[Tensor, Tensor]:
        """Return ln(t e^(3t) Gauss), and t."""
        box_loss = compute_candidate_box_loss(pair, self.min_positives > 0)
        log_t = _compute_log_score(pair, pair.class_logit) - self.box_weight * box_loss
        t, distance = log_t.exp(), torch.add(*pair.center_offset.square().unbind(-1))
        return log_t.add(distance, alpha=-0.5 / self.sigma**2).add_(t, alpha=3), t

    def compute_log_weights(self, scene: Scene, pairs: Pairs) -> Tensor:
        log_term, t = ops.evaluate_pairs(scene, pairs, self.compute_log_factors)
        return log_term.add(t, alpha=2).sub_(
            ops.gather_rows(ops.logsumexp_per_object(scene, pairs, log_term), pairs.owner)
        )

    def compute_negative_factors(self, scene: Scene, chunks: Iterable[Pairs]) -> tuple[Pairs, Tensor]:
        """Return the pairs whose factor is below 1, and that factor; for a repeated (prior, class), the lowest."""
        parts, factors = [], []
        for pairs in chunks:
            square = ops.evaluate_pairs(scene, pairs, ops.get_predicted_iou).square()
            best, worst = ops.max_per_object(scene, pairs, square), ops.min_per_object(scene, pairs, square)
            span = (best - worst.clamp(min=0.25)).clamp_(min=1e-12)
            pairs, square = ops.filter_pairs(pairs, square >= 0.25, square)
            parts.append(pairs)
            factors.append((ops.gather_rows(best, pairs.owner) - square) / ops.gather_rows(span, pairs.owner))
        pairs, factor = Pairs.concatenate(parts), torch.cat(factors)
        group = pairs.fill_padding(get_logit_indices(scene, pairs), -1)
        pairs, factor = ops.filter_pairs(pairs, ops.segment_rank(-factor, group) == 0, factor)
        return pairs, pairs.fill_padding(factor, 1)

    def find_negatives(self, scene: Scene) -> Negatives:
        pairs, factor = self.compute_negative_factors(scene, CandidateChunks(scene, self.min_positives))
        return Negatives(get_logit_indices(scene, pairs), factor)

    def assign(self, scene: Scene) -> Assignment:
        chunks = list(CandidateChunks(scene, self.min_positives))
        pairs, log_weight = (
            Pairs.concatenate(chunks),
            torch.cat([self.compute_log_weights(scene, x) for x in chunks]),
        )
        weight = exp_or_zero(
            log_weight - ops.gather_rows(ops.logsumexp_per_object(scene, pairs, log_weight), pairs.owner)
        )
        terms = {"positive weight": exp_or_zero(log_weight)}
        return Assignment(
            scene, pairs, weight, True, find_negatives=partial(self.find_negatives, scene), terms=terms
        )

    def compute_positive_losses(
        self, pair: ops.PairView, logit: Tensor, log_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        weight = log_weight.exp() * compute_candidate_factor(pair) if self.min_positives else log_weight.exp()
        return -weight * _compute_log_score(pair, logit), weight * compute_candidate_box_loss(
            pair, self.min_positives > 0
        )

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        scene, chunks, parts = positives.scene, CandidateChunks(positives.scene, self.min_positives), []
        with torch.no_grad():
            for pairs in chunks:
                log_weight = self.compute_log_weights(scene, pairs)
                parts.append(ops.filter_pairs(pairs, ~(log_weight < NEGLIGIBLE_LOG_WEIGHT), log_weight))
            pairs, log_weight = Pairs.concatenate([x[0] for x in parts]), torch.cat([x[1] for x in parts])
            reduced, factor = self.compute_negative_factors(scene, chunks)
        object_count, reduction = compute_normalizer(
            torch.stack([scene.objects.offsets[-1], (1 - factor).sum()])
        )
        entry = get_logit_indices(scene, reduced)
        negative_loss, logits = compute_negative_loss(
            scene.predicted.logits,
            positives.loss_mask / reduction,
            objectness=scene.predicted.objectness,
            negatives=Negatives(entry, (~reduced.mask).float()),
            gather_indices=torch.cat([get_logit_indices(scene, pairs), entry]),
        )
        positive_logit, reduced_logit = map(ops.PerPair, logits.split([len(pairs), len(reduced)]))
        inputs = {"logit": positive_logit, "log_weight": ops.PerPair(log_weight)}
        class_losses, box_losses = ops.evaluate_pairs(scene, pairs, self.compute_positive_losses, **inputs)
        loss_mask = ops.PerPrior(positives.loss_mask.expand(scene.shape))
        reduced_losses = ops.evaluate_pairs(
            scene, reduced, _compute_negative, logit=reduced_logit, loss_mask=loss_mask
        )
        return {
            "pos": self.pos_weight * class_losses.sum() / object_count,
            "bbox": self.box_weight * self.pos_weight * box_losses.sum() / object_count,
            "neg": negative_loss + (factor * reduced_losses).sum() / reduction,
        }


def _compute_log_score(pair: ops.PairView, logit: Tensor) -> Tensor:
    return logsigmoid(logit) if pair.objectness is None else logsigmoid(logit) + logsigmoid(pair.objectness)


def _compute_negative(pair: ops.PairView, logit: Tensor, loss_mask: Tensor) -> Tensor:
    """Return s^2 * -ln(1 - s), which stays finite where s rounds to 1."""
    log_complement = logsigmoid(-logit)
    if pair.objectness is not None:  # 1 - s = (1 - p) * (1 + e^logit * (1 - objectness))
        log_complement = log_complement - logsigmoid(-logit - logsigmoid(-pair.objectness))
    return -loss_mask * (2 * _compute_log_score(pair, logit)).exp() * log_complement
