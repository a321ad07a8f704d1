"""AutoAssign: differentiable label assignment (Zhu et al., 2020, arXiv 2007.03496)."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from assignkit import ops
from assignkit.errors import InputError
from assignkit.losses import Positives, Term, compute_bce, compute_negative_loss, compute_normalizer
from assignkit.losses.fallback_box_loss import compute_candidate_box_loss, compute_candidate_factor
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.ops.gather import gather_rows, get_logit_indices
from assignkit.ops.min_positives import CandidateChunks
from assignkit.ops.primitives import max_iou_per_prior, prune_pairs
from assignkit.ops.ranking import gather_group_minimum
from assignkit.ops.segment import exp_or_zero, segment_max, segment_min, segment_sum
from assignkit.options import NonNegativeFloat, PositiveFloat
from assignkit.structures import Assignment, Head, Negatives, Pairs, Scene

NEGLIGIBLE_LOG_RATIO = 17.0  # A term e^17 times smaller than the largest is below float32's precision.


@register("autoassign")
class AutoAssign(Assigner):
    """Every point inside a box, on every level, is both a positive and a negative, each with a weight.

    A prior may serve several objects. An object that contains no point is skipped, without the constant
    that the published code adds for it. As an assigner it uses the untrained center prior; the loss's
    `assign` uses the learned center prior.

    Args:
        prior: The Gaussian over each box: one "learned" per class, one "shared" by all, "fixed" at
            mean 0 and sigma 1, or "none".
        confidence: What the positive weights favor: the "joint" confidence, only its "class" or "box"
            factor, or "none".
        objectness: "implicit" multiplies the class scores and has no target, "explicit" also learns to be
            1 inside boxes, and "none" omits it. It is also omitted if `Predictions.objectness` is None.
        negatives: The background weight of an object's own class inside its box: falling with the "iou"
            of the predicted box, or "one", or "zero".
        overlap: Where objects of one class overlap, use the "min" of their background weights, or the weight
            of the "last" object, as in the published code.
        temperature: The temperature of the confidence weighting (tau).
        box_weight: The weight of the GIoU loss inside the box confidence (lambda).
        pos_weight, neg_weight, center_weight: The weights of the loss terms "pos", "neg" and "center".
    """

    prior: Literal["learned", "shared", "fixed", "none"] = "learned"
    confidence: Literal["joint", "class", "box", "none"] = "joint"
    objectness: Literal["implicit", "explicit", "none"] = "implicit"
    negatives: Literal["iou", "one", "zero"] = "iou"
    overlap: Literal["min", "last"] = "min"
    temperature: PositiveFloat = 1 / 3
    box_weight: NonNegativeFloat = 5.0
    pos_weight: NonNegativeFloat = 0.25
    neg_weight: NonNegativeFloat = 0.75
    center_weight: NonNegativeFloat = 0.75

    soft = True
    supports_oriented = True
    state_name = "center_prior"

    @property
    def head(self) -> Head:
        if self.objectness == "none":
            return Head(offset=0.0, class_prior=0.02)
        return Head(offset=0.0, class_prior=0.02, branch="objectness", score="product")

    def create_state(self, num_classes: int) -> CenterPrior:
        return CenterPrior(1 if self.prior == "shared" else num_classes, self.prior in ("learned", "shared"))

    def compute_confidences(self, pair: ops.PairView, logit: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return ln of the joint confidence P, and ln of the confidence weighting exp(P / tau)."""
        log_class = logsigmoid(pair.class_logit if logit is None else logit)
        if self.objectness != "none" and pair.objectness is not None:
            log_class = log_class + logsigmoid(pair.objectness)
        log_box = -self.box_weight * compute_candidate_box_loss(pair, has_fallback=self.min_positives > 0)
        log_joint = log_class + log_box
        if self.confidence == "none":
            return log_joint, torch.zeros_like(log_joint)
        log_confidence = {"joint": log_joint, "class": log_class, "box": log_box}[self.confidence]
        return log_joint, log_confidence.exp() / self.temperature

    def assign(self, scene: Scene, center_prior: CenterPrior | None = None) -> Assignment:
        """Return every pair's positive weight, which sums to 1 for each object."""
        pairs, zeros = (
            Pairs.concatenate(list(CandidateChunks(scene, self.min_positives))),
            torch.zeros_like(scene.objects.centers),
        )
        gaussians = (
            torch.cat([zeros, zeros + 1], 1) if center_prior is None else center_prior(scene.objects.labels)
        )
        _, log_confidence = ops.evaluate_pairs(scene, pairs, self.compute_confidences)
        log_center = ops.evaluate_pairs(scene, pairs, compute_log_center, gaussian=ops.PerObject(gaussians))
        log_center = log_center * (self.prior != "none")
        log_weight = log_confidence + log_center
        weight = exp_or_zero(
            log_weight - gather_rows(ops.logsumexp_per_object(scene, pairs, log_weight), pairs.owner)
        )
        factor = ops.evaluate_pairs(scene, pairs, compute_candidate_factor) if self.min_positives else None
        return Assignment(
            scene,
            pairs,
            pairs.fill_padding(weight, 0),
            soft=True,
            find_negatives=partial(self.compute_negatives, scene),
            rescued=None if factor is None else pairs.fill_padding(factor < 1, False),
            terms={"center": exp_or_zero(log_center), "confidence": log_confidence.exp()},
        )

    def compute_negatives(self, scene: Scene, chunks: Iterable[Pairs] | None = None) -> Negatives:
        """Return the background weight of each candidate for its object's class, which is 1 at padding."""
        chunks, merged = chunks or CandidateChunks(scene, self.min_positives), None
        max_iou = max_iou_per_prior(scene, chunks).flatten() if self.negatives == "iou" else None
        for pairs in chunks:
            if max_iou is None:
                weight = torch.full_like(pairs.slot, self.negatives == "one", dtype=torch.float32)
            else:  # 1 for the object's worst predicted box and 0 for its best
                f = (1 - gather_rows(max_iou, pairs.slot)).clamp_(min=1e-12).reciprocal_()
                low = ops.min_per_object(scene, pairs, f)
                span = ops.max_per_object(scene, pairs, f) - low + 1e-12
                weight = 1 - f.sub_(gather_rows(low, pairs.owner)).add_(1e-12) / gather_rows(
                    span, pairs.owner
                )
            weight, owner = pairs.fill_padding(weight, 1), pairs.fill_padding(pairs.owner, -1)
            merged = self._merge_negatives(scene, merged, get_logit_indices(scene, pairs), weight, owner)
        assert merged is not None
        return Negatives(*merged[:2])

    def _merge_negatives(
        self, scene: Scene, merged: tuple[Tensor, ...] | None, entry: Tensor, weight: Tensor, owner: Tensor
    ) -> tuple[Tensor, ...]:
        """Add a chunk's negatives to `merged`. Duplicates are removed only between chunks, to bound the memory."""
        if merged is not None:
            entry, weight, owner = map(torch.cat, zip(merged, (entry, weight, owner), strict=True))
        if self.overlap == "last":
            last_owner = -gather_group_minimum(-owner.int(), entry, scene.predicted.logits.numel())
            weight = weight.masked_fill(owner < last_owner, 1)
        if merged is None:
            return entry, weight, owner
        entry, group = entry.unique(return_inverse=True)
        return entry, segment_min(weight, group, len(entry)), segment_max(owner, group, len(entry))

    def find_significant(self, scene: Scene, pairs: Pairs, gaussians: Tensor) -> Tensor:
        """Return (P,) False for pairs so far from the center that their weight is negligible for any predicted box."""
        log_center, log_class = ops.evaluate_pairs(
            scene, pairs, self.compute_log_bounds, gaussian=ops.PerObject(gaussians)
        )
        center_gap, class_gap = (
            gather_rows(ops.max_per_object(scene, pairs, x), pairs.owner).sub_(x)
            for x in (log_center, log_class)
        )
        gap = class_gap.sub_(2 * self.box_weight + 1.4).minimum(center_gap)
        return ~(gap > NEGLIGIBLE_LOG_RATIO + 1 / self.temperature)

    def compute_log_bounds(self, pair: ops.PairView, gaussian: Tensor) -> tuple[Tensor, Tensor]:
        """Return ln of the center prior, and ln of that times the class confidence, to within 2 ln 2."""
        log_center = compute_log_center(pair, gaussian)
        log_class = log_center + pair.class_logit.clamp(max=0)
        if self.objectness != "none" and pair.objectness is not None:
            log_class += pair.objectness.clamp(max=0)
        return log_center, log_class

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        """Return "pos", "neg", "center" if the prior is learned, and "objectness" if that is explicit."""
        assert positives.state is not None
        scene, objects = positives.scene, positives.scene.objects
        chunks, gaussians = CandidateChunks(scene, self.min_positives), positives.state(objects.labels)
        with torch.no_grad():
            negatives = self.compute_negatives(scene, chunks)
            pairs = Pairs.concatenate(
                [
                    x
                    if self.prior == "none"
                    else prune_pairs(x, partial(self.find_significant, scene, x, gaussians))
                    for x in chunks
                ]
            )

        log_center = ops.evaluate_pairs(scene, pairs, compute_log_center, gaussian=ops.PerObject(gaussians))
        mass = segment_sum(
            ops.sum_per_object(scene, pairs, log_center.exp()), objects.image, objects.batch_size
        )
        counts = objects.offsets.diff()
        totals = torch.stack([counts.sum(), mass.sum(), mass.new_full((), objects.batch_size)])
        object_count, total_mass, image_count = compute_normalizer(totals)

        negative_loss, logits = compute_negative_loss(
            scene.predicted.logits,
            positives.loss_mask * (self.neg_weight / total_mass),
            objectness=None if self.objectness == "none" else scene.predicted.objectness,
            negatives=negatives,
            gather_indices=get_logit_indices(scene, pairs),
        )
        log_joint, log_weight = ops.evaluate_pairs(
            scene, pairs, self.compute_confidences, logit=ops.PerPair(logits)
        )
        log_weight = log_weight if self.prior == "none" else log_weight + log_center
        bag_losses = torch.sub(
            *(ops.logsumexp_per_object(scene, pairs, x) for x in (log_weight, log_weight + log_joint))
        )
        if self.min_positives:
            bag_losses = bag_losses * ops.max_per_object(
                scene, pairs, ops.evaluate_pairs(scene, pairs, compute_candidate_factor)
            )
        terms: dict[str, Term] = {
            "pos": self.pos_weight * bag_losses.sum() / object_count,
            "neg": negative_loss,
        }

        if self.prior in ("learned", "shared"):  # keeps sigma from collapsing
            terms["center"] = (
                self.center_weight * (counts * (mass > 0) / mass.clamp(min=1e-12)).sum() / image_count
            )
        if self.objectness == "explicit":
            terms["objectness"] = _compute_objectness_loss(scene, chunks, positives.loss_mask)
        return terms


def compute_log_center(pair: ops.PairView, gaussian: Tensor) -> Tensor:
    """Return ln of the center prior, whose `gaussian` is (mean x, mean y, sigma x, sigma y) in strides."""
    mean, sigma = gaussian.chunk(2, -1)
    return torch.add(*((pair.center_offset - mean) / sigma).square().unbind(-1)) * -0.5


class CenterPrior(nn.Module):
    """A Gaussian around each object's center, in strides. `mean` and `sigma` are (C, 2), or (1, 2) if shared."""

    def __init__(self, row_count: int, is_learned: bool) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(row_count, 2), requires_grad=is_learned)
        self.sigma = nn.Parameter(torch.ones(row_count, 2), requires_grad=is_learned)

    def forward(self, labels: Tensor) -> Tensor:
        """Return (G, 4) the mean and the sigma for objects of these classes."""
        table = torch.cat([self.mean, self.sigma], 1).float()
        return table.index_select(0, labels * (len(table) > 1))


def _compute_objectness_loss(scene: Scene, chunks: Iterable[Pairs], loss_mask: Tensor) -> Tensor:
    """Return the mean BCE of the objectness, whose target is 1 at the candidates."""
    if (objectness := scene.predicted.objectness) is None:
        raise InputError("objectness='explicit' needs Predictions.objectness, which is None.")
    target = torch.zeros(scene.shape, dtype=torch.float32, device=scene.device)
    for pairs in chunks:
        target.view(-1).scatter_reduce_(0, pairs.slot, pairs.mask.float(), "amax")
    loss_mask = loss_mask.maximum(target)
    losses = compute_bce(objectness.float(), target)
    return (losses * loss_mask).sum() / compute_normalizer(loss_mask.sum())
