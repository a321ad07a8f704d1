"""Score and window functions that methods share.

A score that is ranked must be built from arithmetic, exp and log. On a CPU, torch's sigmoid, exp2 and general
powers round a tensor's last few elements differently from the rest, which would break ties by memory position.
"""

import torch
from torch import Tensor

from assignkit.ops.boxes import encode_boxes, giou, iou, is_inside_box
from assignkit.ops.pair_view import PairView, clip_window
from assignkit.structures.oriented import is_oriented

FOCAL_ALPHA = 0.25  # with a gamma of 2


def _copy_under_autograd(values: Tensor) -> Tensor:
    """Return `values`, cloned if gradients are enabled, so that an in-place operation does not break backward."""
    return values.clone() if torch.is_grad_enabled() else values


def get_object_box(pair: PairView) -> Tensor:
    """Return the window of the points inside the object."""
    return pair.object_box


def compute_center_window(pair: PairView, radius: float | None, box: Tensor | None = None) -> Tensor:
    """Return the window within `radius` strides of the object's center, clipped to any `box`.

    If `radius` is None, the window is `box`, or the object's box if `box` is None too.
    """
    if radius is None:
        return pair.object_box if box is None else box
    half_size = pair.prior_stride * radius
    square = torch.cat([pair.object_center - half_size, pair.object_center + half_size], -1)
    return square if box is None else clip_window(square, box)


def is_inside_object(pair: PairView, margin: float = 0.0) -> Tensor:
    """Return whether the prior's point is more than `margin` pixels inside the object's box."""
    return is_inside_box(pair.prior_point, pair.object_box, margin)


def get_predicted_iou(pair: PairView) -> Tensor:
    """Return `PairView.predicted_iou`, as a score function."""
    return pair.predicted_iou


def compute_giou_loss(pair: PairView) -> Tensor:
    """Return 1 - GIoU of the predicted box."""
    return 1 - giou(pair.predicted_box, pair.object_box)


def compute_overlap_loss(pair: PairView) -> Tensor:
    """Return the GIoU loss of an upright predicted box, and 1 - IoU of an oriented one, as rotated detectors do."""
    return 1 - (iou if is_oriented(pair.object_box) else giou)(pair.predicted_box, pair.object_box)


def compute_delta_errors(pair: PairView, stds: tuple[float, ...]) -> Tensor:
    """Return (..., 4) the predicted deltas, or else the encoded predicted box, minus the encoded object box."""
    deltas = pair.predicted_deltas
    deltas = encode_boxes(pair.prior_box, pair.predicted_box, stds) if deltas is None else deltas
    return deltas - encode_boxes(pair.prior_box, pair.object_box, stds)


def compute_smooth_l1(errors: Tensor, beta: float) -> Tensor:
    """Return the smooth L1 loss of each error, which is the L1 loss for a `beta` of 0."""
    size = errors.abs()
    return torch.where(size < beta, size.square() * (0.5 / beta), size - beta / 2) if beta else size


def compute_probability(logit: Tensor) -> Tensor:
    """Return the sigmoid of `logit`, rounded independently of memory position so that it can be ranked."""
    return _copy_under_autograd(logit.neg().exp_()).add_(1).reciprocal_()


def compute_power(values: Tensor, exponent: float) -> Tensor:
    """Return nonnegative `values` to the `exponent`, rounded independently of memory position for ranking."""
    if exponent in (0, 0.5, 1, 2, 3):  # torch computes these by arithmetic
        return values.pow(exponent)
    return values.square().pow_(3) if exponent == 6 else values.log().mul_(exponent).exp_()


def compute_negative_bce(logit: Tensor) -> tuple[Tensor, Tensor]:
    """Return p = sigmoid(logit) and -ln(1 - p), for ranking. The loss is within 1e-7, and avoids the slow log1p."""
    odds = logit.clamp(max=80).exp_()
    odds_plus_one = odds + 1
    return _copy_under_autograd(odds).div_(odds_plus_one), _copy_under_autograd(odds_plus_one).log_().maximum(
        logit
    )


def compute_negative_focal_cost(logit: Tensor, objectness: Tensor | None = None) -> Tensor:
    """Return p^2 * -ln(1 - p), for ranking. It does not read `objectness`."""
    probability, loss = compute_negative_bce(logit)
    return probability.square_().mul_(loss)


def compute_focal_gain(logit: Tensor, alpha: float = FOCAL_ALPHA, gamma: float = 2.0) -> Tensor:
    """Return the focal loss of each `logit` for the target 1, minus its focal loss for the target 0."""
    probability, loss = compute_negative_bce(logit)
    positive_loss = (loss - logit).mul_(compute_power(1 - probability, gamma)).mul_(alpha)
    return positive_loss.addcmul_(compute_power(probability, gamma), loss, value=alpha - 1)


def compute_focal_cost(pair: PairView, where: Tensor | None = None) -> Tensor:
    """Return the prior's focal loss over all classes as a positive of the object.

    The result is undefined where the mask `where` is False.
    """
    background = pair.sum_classes(compute_negative_focal_cost, where)
    return compute_focal_gain(pair.class_logit).add_(background, alpha=1 - FOCAL_ALPHA)
