"""Box geometry. Boxes are paired by broadcasting; results are float32, or float64 for float64 oriented boxes.

A box is upright, (..., 4) pixel xyxy, or oriented, (..., 5) cx, cy, w, h and an angle in radians, clockwise on screen.
`ciou` and `decode_boxes` take only upright boxes.

Any memory layout works. Contiguous coordinates, as `gather_rows` returns, are several times faster on a CPU.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.ops.oriented import MIN_AREA, BoxPair
from assignkit.structures.oriented import is_oriented, rotate_vector, stack_coordinates, unbind_oriented

Corners = tuple[Tensor, ...]


def _unbind_corners(boxes: Tensor) -> Corners:
    if boxes.shape[-1] != 4:
        raise InputError(
            f"Expected upright boxes of 4 values, (x1, y1, x2, y2), got {boxes.shape[-1]} values."
        )
    return boxes.float().unbind(-1)


def _compute_area(box: Corners) -> Tensor:
    return (box[2] - box[0]).mul_(box[3] - box[1])


def compute_area(boxes: Tensor) -> Tensor:
    """Return (...) the areas in square pixels."""
    if is_oriented(boxes):
        return boxes[..., 2].float() * boxes[..., 3]
    return _compute_area(_unbind_corners(boxes))


def compute_centers(boxes: Tensor) -> Tensor:
    """Return (..., 2) the centers, x and y."""
    return boxes[..., :2].float() if is_oriented(boxes) else (boxes[..., :2].float() + boxes[..., 2:]) / 2


def compute_sizes(boxes: Tensor) -> Tensor:
    """Return (..., 2) the widths and heights. Those of an oriented box are along its own sides."""
    if is_oriented(boxes):
        return boxes[..., 2:4].float()
    low, high = boxes.float().chunk(2, -1)
    return high - low


def resize_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Return boxes with the centers and angles of `boxes`, and these (..., 2) widths and heights."""
    if is_oriented(boxes):
        x, y, _, _, angle = unbind_oriented(boxes)
        return stack_coordinates(x, y, *sizes.unbind(-1), angle)
    center, half_size = compute_centers(boxes), sizes * 0.5
    return torch.cat([center - half_size, center + half_size], -1)


def shrink_boxes(boxes: Tensor, insets: Tensor) -> Tensor:
    """Return `boxes` with each side moved inward by (..., 2) `insets` pixels. An inset of 0 changes no bit."""
    if is_oriented(boxes):
        return resize_boxes(boxes, (compute_sizes(boxes) - 2 * insets).relu())
    low, high = boxes.chunk(2, -1)
    return torch.cat([low + insets, high - insets], -1)


def _compute_iou_and_union(a: Corners, b: Corners) -> tuple[Tensor, Tensor]:
    width, height = (a[i + 2].minimum(b[i + 2]).sub_(a[i].maximum(b[i])).relu_() for i in (0, 1))
    intersection = width * height
    union = (_compute_area(a) + _compute_area(b)).sub_(intersection).clamp_(min=MIN_AREA)
    return intersection / union, union


def _compute_enclosing_size(a: Corners, b: Corners) -> list[Tensor]:
    """Return the width and height of the smallest box that encloses both."""
    return [a[i + 2].maximum(b[i + 2]).sub_(a[i].minimum(b[i])) for i in (0, 1)]


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Return (...) the exact intersection over union, in [0, 1]."""
    if is_oriented(a) or is_oriented(b):
        return BoxPair(a, b).compute_iou_and_union()[0]
    return _compute_iou_and_union(_unbind_corners(a), _unbind_corners(b))[0]


def giou(a: Tensor, b: Tensor) -> Tensor:
    """Return (...) the generalized IoU, in [-1, 1]: IoU minus the fraction of the enclosing box outside the union.

    For oriented boxes, the enclosing box is the smallest rectangle that is parallel to one of the two.
    """
    if is_oriented(a) or is_oriented(b):
        overlap, union = (pair := BoxPair(a, b)).compute_iou_and_union()
        return overlap - 1 + union / pair.compute_enclosing_area().clamp(min=MIN_AREA)
    both = _unbind_corners(a), _unbind_corners(b)
    (overlap, union), (width, height) = _compute_iou_and_union(*both), _compute_enclosing_size(*both)
    return (overlap - 1).addcdiv_(union, (width * height).clamp_(min=MIN_AREA))


def ciou(a: Tensor, b: Tensor) -> Tensor:
    """Return (...) the complete IoU: IoU minus penalties for the center distance and the aspect ratios."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = both = _unbind_corners(a), _unbind_corners(b)
    (overlap, _), (width, height) = _compute_iou_and_union(*both), _compute_enclosing_size(*both)
    dx, dy = (ax1 - bx1).add_(ax2).sub_(bx2), (ay1 - by1).add_(ay2).sub_(by2)
    distance, diagonal = (
        (dx * dx).addcmul_(dy, dy),
        (width * width).addcmul_(height, height).clamp_(min=MIN_AREA),
    )
    aw, ah, bw, bh = ax2 - ax1, ay2 - ay1, bx2 - bx1, by2 - by1
    # The difference of the two arctangents, computed with a single `atan`.
    angle = ((aw * bh).addcmul_(bw, ah, value=-1) / (aw * bw).addcmul_(ah, bh).clamp_(min=1e-12)).atan()
    aspect = angle.square() * (4 / math.pi**2)
    trade_off = aspect.detach() / (aspect - overlap).detach().add_(1 + 1e-7)
    return overlap.addcdiv(distance, diagonal, value=-0.25).addcmul_(aspect, trade_off, value=-1)


def _compute_local_offset(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the offset of each point from the center of its oriented box, along that box's width and height."""
    x, y, _, _, angle = unbind_oriented(boxes)
    return rotate_vector(points[..., 0] - x, points[..., 1] - y, angle.cos(), -angle.sin())


def compute_distances(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (..., 2) pixel distances to the left and top sides, and to the right and bottom. Negative outside."""
    if is_oriented(boxes):
        offset, half_size = (
            stack_coordinates(*_compute_local_offset(points, boxes)),
            compute_sizes(boxes) * 0.5,
        )
        return half_size + offset, half_size - offset
    low, high = boxes.float().chunk(2, -1)
    return points - low, high - points


def is_inside_box(points: Tensor, boxes: Tensor, margin: float = 0.0) -> Tensor:
    """Return whether each (..., 2) point lies more than `margin` pixels inside its box."""
    if is_oriented(boxes):
        (u, v), (width, height) = _compute_local_offset(points, boxes), compute_sizes(boxes).unbind(-1)
        return torch.minimum(width * 0.5 - u.abs(), height * 0.5 - v.abs()) > margin
    return torch.minimum(*torch.minimum(*compute_distances(points, boxes)).unbind(-1)) > margin


def compute_centerness(points: Tensor, boxes: Tensor) -> Tensor:
    """Return FCOS's centerness of (..., 2) points: 1 at the box's center, and 0 on its border and outside."""
    before, after = compute_distances(points, boxes)
    return torch.mul(*(before.minimum(after).relu_() / before.maximum(after)).unbind(-1)).sqrt()


def _scale_columns(values: Tensor, factors: Sequence[float]) -> Tensor:
    """Multiply each column by a Python number. A tensor of `factors` would need a copy that a graph cannot capture."""
    if len(set(factors)) == 1:
        return values * factors[0]
    return torch.cat([values[..., index : index + 1] * factor for index, factor in enumerate(factors)], -1)


def encode_boxes(anchors: Tensor, boxes: Tensor, stds: Sequence[float]) -> Tensor:
    """Return (..., 4) deltas: the center's shift in anchor sizes and the log of the size ratio, divided by `stds`."""
    size = anchors[..., 2:] - anchors[..., :2]
    shift = (compute_centers(boxes) - compute_centers(anchors)) / size
    log_ratio = (compute_sizes(boxes).clamp(min=1e-6) / size).log()
    return _scale_columns(torch.cat([shift, log_ratio], -1), [1 / std for std in stds])


def decode_boxes(anchors: Tensor, deltas: Tensor, stds: Sequence[float]) -> Tensor:
    """Return (..., 4) boxes, the inverse of `encode_boxes`. A side grows at most 1000 / 16 times."""
    size = anchors[..., 2:] - anchors[..., :2]
    shift, log_ratio = _scale_columns(deltas.float(), stds).chunk(2, -1)
    center, half = (
        compute_centers(anchors) + shift * size,
        log_ratio.clamp(max=math.log(1000 / 16)).exp() * size / 2,
    )
    return torch.cat([center - half, center + half], -1)
