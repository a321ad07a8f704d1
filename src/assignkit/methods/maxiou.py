"""MaxIoU: the assigner of Faster R-CNN (arXiv 1506.01497) and RetinaNet (arXiv 1708.02002)."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from assignkit import ops
from assignkit.errors import InputError
from assignkit.losses import Positives, Term
from assignkit.methods.registry import register
from assignkit.methods.similarity_assigner import SimilarityAssigner
from assignkit.options import Fraction, NonNegativeFloat, PositiveFloat
from assignkit.structures import Anchors, Assignment, Head, Scene

ANCHORS = Anchors(scale=4, octaves=3, ratios=(0.5, 1, 2), stds=(1, 1, 1, 1))
LOW_QUALITY_SCORE = 2.0**16  # above any similarity; float32 holds it plus an object index exactly


@register("nwd", similarity="nwd")
@register("maxiou")
class MaxIoU(SimilarityAssigner):
    """A prior goes to the object of highest IoU, then to the lowest object index, if that IoU reaches `high`.

    An object that overlaps no prior gets no positive; in mmdet and torchvision it makes every prior positive.

    Args:
        high: A prior with at least this IoU is positive.
        low: A prior below this IoU is background. Between `low` and `high`, it is ignored.
        low_quality: The priors that have an object's highest IoU are also positive. With "mmdet" they go to that
            object, and to the highest index of several. With "torchvision" they go to their own best object.
        min_iou: The lowest IoU to which `low_quality` applies.
        beta: The transition point of the smooth L1 box loss. 0 is the L1 loss; the first RetinaNet had 0.11.
    """

    high: PositiveFloat = 0.5
    low: PositiveFloat = 0.4
    low_quality: Literal["mmdet", "torchvision"] | None = "mmdet"
    min_iou: Fraction = 0.0
    beta: NonNegativeFloat = 0.0

    model = "retinanet"
    rpn_defaults: ClassVar[dict[str, Any]] = {"high": 0.7, "low": 0.3, "min_iou": 0.3}
    loss_options = ("beta",)
    requires_grid = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise InputError(f"low ({self.low}) must not be above high ({self.high}).")

    @property
    def head(self) -> Head:
        return Head(offset=0.0, anchors=ANCHORS, nms_iou=0.5)

    def get_similarity(self, pair: ops.PairView) -> Tensor:
        return pair.evaluate_once(self.compute_similarity)

    def get_min_similarity(self, score: Tensor) -> Tensor:
        """Return the lowest value of `metric` at which a pair that reaches `score` can affect the result."""
        return score.clamp(min=0.999 * min(self.min_iou, self.low))

    def compute_priority(
        self, pair: ops.PairView, best: Tensor | None = None, index: Tensor | None = None
    ) -> Tensor:
        """Return the IoU, or -inf below `low`. A low-quality match gets its object's `index`, which is higher."""
        iou = self.get_similarity(pair)
        priority = iou.where(iou >= self.low, -torch.inf)
        return priority if best is None or index is None else index.where(iou >= best, priority)

    def assign(self, scene: Scene) -> Assignment:
        best_count, inputs = int(self.low_quality is not None), {}
        bound = ops.Bound(self.get_similarity, best_count, self.low, self.metric, self.get_min_similarity)
        candidates = ops.Candidates(scene, bound=bound)
        if self.low_quality is not None:
            best = ops.max_score_per_object(candidates, self.get_similarity).clamp_(
                min=max(self.min_iou, 1e-30)
            )
            index = torch.arange(
                LOW_QUALITY_SCORE, LOW_QUALITY_SCORE + len(best), dtype=best.dtype, device=best.device
            )
            inputs = {"best": ops.PerObject(best), "index": ops.PerObject(index)}
        matches, score = ops.best_object_per_prior(candidates, self.compute_priority, **inputs)
        pairs, score = ops.filter_pairs(matches, score >= min(self.high, LOW_QUALITY_SCORE), score)
        if self.low_quality == "torchvision":
            pairs = ops.reassign_priors(candidates, pairs, score >= LOW_QUALITY_SCORE, self.get_similarity)
        return Assignment(scene, pairs, ignored=matches if self.low < self.high else None)

    def compute_box_loss(self, pair: ops.PairView) -> Tensor:
        return ops.compute_smooth_l1(ops.compute_delta_errors(pair, ANCHORS.stds), self.beta)

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        box_term = positives.create_box_term(positives.evaluate(self.compute_box_loss))
        return {"cls": positives.create_class_term(), "bbox": box_term}
