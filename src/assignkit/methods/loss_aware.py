"""Loss-aware MaxIoU and ATSS: an anchor's IoU is raised by how well it already predicts the object.

Megvii's review article on label assignment describes the idea without settings, so assignkit chose the defaults.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from assignkit import ops
from assignkit.methods.atss import ATSS
from assignkit.methods.maxiou import MaxIoU
from assignkit.methods.registry import register
from assignkit.ops.scores import FOCAL_ALPHA, compute_negative_focal_cost
from assignkit.options import NonNegativeFloat


@dataclass(frozen=True, kw_only=True)
class LossAware:
    """q = IoU + max(0, threshold - loss) in place of the IoU, wherever the anchor overlaps the object.

    Args:
        threshold: The loss below which a pair's IoU is raised (T). 0 gives the base method.
        box_weight: The weight of the GIoU loss, which is added to the focal loss over all classes (lambda).
    """

    threshold: NonNegativeFloat = 1.0
    box_weight: NonNegativeFloat = 1.0
    similarity: Literal["iou"] = "iou"

    requires_predictions = True

    def compute_similarity(self, pair: ops.PairView) -> Tensor:
        iou, margin = ops.IOU(pair), self.threshold - self.box_weight * ops.compute_giou_loss(pair)
        # The loss of the object's class alone excludes most pairs, before all classes are summed.
        may_gain = (iou > 0) & (margin > FOCAL_ALPHA * compute_negative_focal_cost(-pair.class_logit))
        return iou + (margin - ops.compute_focal_cost(pair, may_gain)).relu_().nan_to_num_(0).where(
            may_gain, 0
        )


@register("maxiou-loss")
class LossAwareMaxIoU(LossAware, MaxIoU):
    """MaxIoU on q = IoU + max(0, threshold - loss). The number of positives grows as the loss falls.

    At T = 1, any overlapping anchor that predicts a large object well becomes positive. These outnumber a small
    object's positives several hundred times, so small objects are never learned. Training therefore uses T = 0.2.
    """

    train_defaults: ClassVar[dict[str, Any]] = {"threshold": 0.2}

    def get_min_similarity(self, score: Tensor) -> Tensor:
        return super().get_min_similarity(score) - self.threshold


@register("atss-loss")
class LossAwareATSS(LossAware, ATSS):
    """ATSS on q = IoU + max(0, threshold - loss). The candidates are still selected by distance."""
