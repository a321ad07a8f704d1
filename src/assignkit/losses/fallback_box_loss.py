"""The box loss of the pairs that `min_positives` adds.

Their point is outside a tiny box, so the first predictions do not overlap it. An overlap loss then has no gradient,
or, like GIoU, decreases fastest by enlarging the predicted box until it covers the object. A distance does neither.
"""

import torch
from torch import Tensor

from assignkit.ops.boxes import compute_centers, compute_sizes
from assignkit.ops.min_positives import compute_fallback_target
from assignkit.ops.pair_view import PairView
from assignkit.ops.primitives import evaluate_pairs, filter_pairs
from assignkit.ops.scores import compute_giou_loss, is_inside_object
from assignkit.structures import Pairs, Scene
from assignkit.structures.oriented import align_boxes, is_oriented


def compute_distance_loss(pair: PairView) -> Tensor:
    """Return the mean of a center distance and a size distance, over both axes.

    The center distance is in units of the object's side or the stride, whichever is larger. The size distance is
    between the logarithms of the sides, each with one pixel added. Oriented boxes add the difference of their angles.
    """
    predicted, target = pair.predicted_box, align_boxes(pair.object_box, pair.predicted_box)
    size, object_size = (compute_sizes(x).clamp(min=0) for x in (predicted, target))
    unit = object_size.maximum(pair.prior_stride) if pair.level_strides else object_size
    shift = (compute_centers(predicted) - pair.object_center) / unit
    distance = torch.add(*(shift.abs() + ((size + 1) / (object_size + 1)).log().abs()).unbind(-1))
    return (distance + (predicted[..., 4] - target[..., 4]).abs() if is_oriented(target) else distance) / 4


def replace_fallback_losses(scene: Scene, pairs: Pairs, losses: Tensor, is_fallback: Tensor) -> Tensor:
    """Return the (P,) `losses`, with the distance loss where `is_fallback` is True."""
    fallback_pairs, index = filter_pairs(pairs, is_fallback, torch.arange(len(pairs), device=scene.device))
    distance = evaluate_pairs(scene, fallback_pairs, compute_distance_loss)
    return losses.masked_fill(is_fallback, 0).index_add(0, index, distance.to(losses.dtype))


def compute_candidate_box_loss(pair: PairView, has_fallback: bool) -> Tensor:
    """Return a soft method's GIoU loss. With `has_fallback`, a point outside the box gets the distance loss."""
    loss = compute_giou_loss(pair)
    return loss.where(is_inside_object(pair), compute_distance_loss(pair)) if has_fallback else loss


def compute_candidate_factor(pair: PairView) -> Tensor:
    """Return the factor on a soft method's positive loss: 1, or for a point outside the box its fallback target."""
    return compute_fallback_target(pair).masked_fill(is_inside_object(pair), 1)
