"""Multiple Anchor Learning (Ke et al., 2020, arXiv 1912.02252): anchor selection and anchor depression."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from assignkit import ops
from assignkit.errors import InputError
from assignkit.losses import Positives, Term
from assignkit.methods.freeanchor import FreeAnchor
from assignkit.methods.registry import register
from assignkit.ops.primitives import sort_rows
from assignkit.ops.ranking import WORST_RANK, encode_ranks
from assignkit.options import Fraction, NonNegativeFloat, PositiveInt
from assignkit.structures import Assignment, Head, Scene, Transform

# The fraction of positions that is depressed, as a function of the progress t and of m = min(t, 1 - t).
SCHEDULES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "constant": lambda t, m: torch.full_like(t, 0.5),
    "step": lambda t, m: (6 * t).floor().clamp(max=5) / 10,
    "symmetric-step": lambda t, m: (5.5 - ((12 * t).floor() - 5.5).abs()).relu() / 10,
    "linear": lambda t, m: t / 2,
    "symmetric-linear": lambda t, m: m,
    "sigmoid": lambda t, m: (10 * t - 5).sigmoid() / 2,
    "symmetric-sigmoid": lambda t, m: (10 * m - 5).sigmoid() / 2,
    "log": lambda t, m: (1 + 9 * t).log10() / 2,
    "symmetric-log": lambda t, m: (1 + 18 * m).log10() / 2,
}
ROUND_UP = 1 + 1e-6  # A float32 product that should be an integer must not be rounded down.


@register("mal")
class MAL(FreeAnchor):
    """Each object keeps its bag's most confident anchors: all at the start of training, and only one at the end.

    An anchor kept by several objects goes to the highest confidence, then to the lowest object index. Depression
    scales down the features of highest attention, so that other anchors are selected too.

    Args:
        variant: "paper" selects as above. "released" has FreeAnchor's loss, with its `threshold`, `alpha` and `gamma`.
        topk: The bag size (k). Default: 50 in the "paper" variant, and 40 in the "released" variant.
        selection: The number of anchors kept: decreasing from k to 1, "all", or "top-1".
        confidence: The class probability plus `box_weight` times the predicted "iou", or the negated "loss".
        low: An anchor that is not kept is ignored if its IoU with any object is at least `low`. None: it is background.
        box_scale: A further factor on the box loss. FreeAnchor's deltas make it about eight times RetinaNet's, which
            halves the AP of a short run with a shared tower. Training therefore uses 1/8.
        depression: The schedule of the fraction of positions that is depressed.
        factor: The factor on depressed features. None, as in the paper: 1, and 1 + attention on all others.
        channels: Also depress the scheduled fraction of the channels, selected by highest mean.
    """

    variant: Literal["paper", "released"] = "paper"
    topk: PositiveInt = None  # type: ignore[assignment]  # Resolved from the variant in __post_init__.
    selection: Literal["all-to-top-1", "all", "top-1"] = "all-to-top-1"
    confidence: Literal["iou", "loss"] = "iou"
    low: Fraction | None = 0.4
    box_scale: NonNegativeFloat = 1.0
    depression: Literal["none", *SCHEDULES] = "symmetric-step"  # type: ignore[valid-type]
    factor: Fraction | None = 0.25
    channels: bool = False

    loss_options = ("box_scale",)

    def __post_init__(self) -> None:
        if self.topk is None:
            object.__setattr__(self, "topk", 40 if self.variant == "released" else 50)
        super().__post_init__()
        paper_options = "selection", "confidence", "low", "box_scale"
        for name in paper_options if self.soft else ("threshold", "alpha", "gamma"):
            if getattr(self, name) != getattr(MAL, name):
                raise InputError(f"The option {name} has no effect on mal's {self.variant} variant.")

    @property
    def soft(self) -> bool:  # type: ignore[override]
        return self.variant == "released"

    @property
    def requires_progress(self) -> bool:  # type: ignore[override]
        return not self.soft and self.selection == "all-to-top-1"

    @property
    def head(self) -> Head:
        return replace(super().head, class_prior=0.02) if self.soft else super().head

    @property
    def train_defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return {} if self.soft else {"box_scale": 0.125}

    @property
    def transform(self) -> Transform | None:
        return None if self.depression == "none" else self.depress_features

    def compute_confidence(self, pair: ops.PairView) -> Tensor:
        """Return the joint confidence F, which ranks the anchors of a bag."""
        if self.confidence == "iou":
            return ops.compute_probability(pair.class_logit) + self.box_weight * pair.predicted_iou
        return -ops.compute_focal_cost(pair) - self.box_weight * self.compute_box_losses(pair).sum(-1)

    def compute_ignore_score(self, pair: ops.PairView) -> Tensor:
        """Return the anchor's IoU if it is at least `low`, and otherwise -inf."""
        return (iou := ops.IOU(pair)).where(iou >= (self.low or 1e-30), -torch.inf)

    def assign(self, scene: Scene) -> Assignment:
        if self.soft:
            return super().assign(scene)
        bags, ignored = ops.select_best_anchors(scene, self.topk), None
        # The boxes are encoded again, because the deltas of an R-CNN's first stage have other stds.
        decoded = scene.replace(predictions=replace(scene.predicted, deltas=None))
        confidence = ops.evaluate_pairs(decoded, bags, self.compute_confidence)
        rank = bags.fill_padding(encode_ranks(confidence, bags.prior), WORST_RANK)
        progress: Any = scene.progress if self.requires_progress else float(self.selection == "top-1")
        is_dropped = torch.arange(self.topk, device=scene.device) / self.topk + progress > ROUND_UP
        last_rank = sort_rows(rank).masked_fill_(is_dropped, -WORST_RANK).amax(1, keepdim=True)
        kept = bags.restrict(rank <= last_rank)
        pairs, confidence = ops.resolve_conflicts(scene, kept, confidence, confidence)
        if self.low is not None:
            nearby = ops.Candidates(scene, bound=ops.Bound(ops.IOU, threshold=self.low, similarity=ops.IOU))
            ignored, _ = ops.best_object_per_prior(nearby, self.compute_ignore_score)
        return Assignment(scene, pairs, ignored=ignored, terms={"confidence": confidence}, candidates=bags)

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        if self.soft:
            return super().compute_loss_terms(positives)
        box_term = positives.create_box_term(positives.evaluate(self.compute_box_losses))
        return {"cls": positives.create_class_term(), "bbox": self.box_scale * self.box_weight * box_term}

    def depress_features(self, levels: Sequence[Tensor], progress: float | Tensor | None) -> list[Tensor]:
        """Return (B, C, H, W) `levels`, scaled down where an image's attention sum_c mean(U_c) * U_c is highest."""
        if progress is None:
            raise InputError("The depression of mal needs the training progress, from 0 to 1, got None.")
        progress = torch.as_tensor(progress, dtype=torch.float32, device=levels[0].device)
        fraction = SCHEDULES[self.depression](progress, progress.minimum(1 - progress))
        return [x * self._compute_factors(x.detach().float(), fraction).to(x.dtype) for x in levels]

    def _compute_factors(self, features: Tensor, fraction: Tensor) -> Tensor:
        means = features.mean((2, 3), keepdim=True)
        attention = (features * means).sum(1, keepdim=True)
        is_depressed = _is_in_top_fraction(attention, fraction)
        if self.channels:
            is_depressed = is_depressed | _is_in_top_fraction(means, fraction)
        if self.factor is None:
            return (1 + attention).where(~is_depressed, 1)
        return torch.where(is_depressed, self.factor, 1.0)


def _is_in_top_fraction(values: Tensor, fraction: Tensor) -> Tensor:
    """Return True for the top `fraction` of each image's `values`. Values that tie with the cutoff are excluded."""
    count = values[0].numel()
    index = count - 1 - (fraction * (count * ROUND_UP)).long().view(1)
    return values > sort_rows(values.flatten(1)).index_select(1, index).view(-1, 1, 1, 1)
