"""The class losses of DETRs. All but "focal" derive a positive's target from the IoU q of its predicted box."""

from typing import Literal

from torch import Tensor

from assignkit.losses.terms import ClassLoss, compute_bce as bce, create_focal_loss
from assignkit.ops.segment import segment_max

ClassLossName = Literal["focal", "varifocal", "matchability", "iou-aware", "stable"]

CLASS_LOSSES = {  # the published weight of the term, alpha and gamma
    "focal": (2.0, 0.25, 2.0),  # Deformable DETR
    "varifocal": (1.0, 0.75, 2.0),  # RT-DETR
    "matchability": (1.0, 1.0, 1.5),  # DEIM
    "iou-aware": (1.0, 0.25, 2.0),  # RF-DETR
    "stable": (6.0, 0.25, 2.0),  # Stable-DINO
}


def create_matched_class_loss(name: ClassLossName, alpha: float, gamma: float) -> ClassLoss:
    """Return the loss `name`, for the targets of `compute_class_targets`."""

    def compute_iou_aware_loss(logit: Tensor, q: Tensor) -> Tensor:
        return bce(logit, (logit.detach().sigmoid() ** alpha * q ** (1 - alpha)).clamp(min=0.01))

    return {
        "focal": create_focal_loss(alpha, gamma),
        "varifocal": ClassLoss(alpha, gamma, lambda x, q: q * bce(x, q), detach_focal_weight=True),
        "matchability": ClassLoss(alpha, gamma, lambda x, q: bce(x, q**gamma), detach_focal_weight=True),
        "iou-aware": ClassLoss(1.0, gamma, compute_iou_aware_loss),
        "stable": ClassLoss(1 - alpha, gamma, lambda x, t: alpha * abs(t - x.sigmoid()) ** gamma * bce(x, t)),
    }[name]


def compute_class_targets(name: ClassLossName, q: Tensor, image: Tensor, count: int) -> Tensor:
    """Return the (P,) class targets: the IoUs `q`, or for "stable", q^2 divided by its maximum in the same image.

    `image` is (P,) each pair's image index, and `count` the number of images.
    """
    return (q / segment_max(q, image, count).clamp(min=1e-20)[image]) ** 2 if name == "stable" else q
