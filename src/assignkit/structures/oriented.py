"""Conversions between upright and oriented boxes.

An upright box is (..., 4) pixel xyxy. An oriented box is (..., 5): cx, cy, w, h in pixels, and an angle in radians,
clockwise on screen. (w, h, angle), (h, w, angle + pi / 2) and (w, h, angle + pi) are the same box. Results are float32,
or float64 for float64 boxes.
"""

import math

import torch
from torch import Tensor


def is_oriented(boxes: Tensor) -> bool:
    """Return whether `boxes` have five values each."""
    return boxes.shape[-1] == 5


def to_float(values: Tensor) -> Tensor:
    """Return `values` in float32, unless they are float64."""
    return values if values.dtype == torch.float64 else values.float()


def stack_coordinates(*coordinates: Tensor) -> Tensor:
    """Return (..., D) the D `coordinates`, broadcast against each other."""
    return torch.stack(torch.broadcast_tensors(*coordinates), -1)


def unbind_oriented(boxes: Tensor) -> tuple[Tensor, ...]:
    """Return (...) cx, cy, w, h and the angle of upright or oriented `boxes`."""
    if is_oriented(boxes):
        return to_float(boxes).unbind(-1)
    x1, y1, x2, y2 = to_float(boxes).unbind(-1)
    return (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, torch.zeros_like(x1)


def to_oriented(boxes: Tensor) -> Tensor:
    """Return (..., 5) upright or oriented `boxes` as oriented boxes. An upright box gets the angle 0."""
    return stack_coordinates(*unbind_oriented(boxes))


def compute_hulls(boxes: Tensor) -> Tensor:
    """Return (..., 4) the smallest upright box around each box. Upright `boxes` are returned unchanged."""
    if not is_oriented(boxes):
        return boxes
    x, y, width, height, angle = unbind_oriented(boxes)
    cos, sin = angle.cos().abs() / 2, angle.sin().abs() / 2
    half_width, half_height = width * cos + height * sin, width * sin + height * cos
    return stack_coordinates(x - half_width, y - half_height, x + half_width, y + half_height)


def compute_corners(boxes: Tensor) -> Tensor:
    """Return (..., 4, 2) the corners, x and y, clockwise on screen from the box's own top left."""
    x, y, width, height, angle = unbind_oriented(boxes)
    signs = (-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)
    offsets = (rotate_vector(i * width, j * height, angle.cos(), angle.sin()) for i, j in signs)
    return torch.stack([stack_coordinates(x + dx, y + dy) for dx, dy in offsets], -2)


def rotate_vector(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vector (x, y) rotated clockwise on screen by the angle of this cosine and sine."""
    return x * cos - y * sin, x * sin + y * cos


def to_long_edge(boxes: Tensor, start: float = -math.pi / 2) -> Tensor:
    """Return (..., 5) the same boxes with w >= h and an angle in [start, start + pi)."""
    x, y, width, height, angle = unbind_oriented(boxes)
    offset = (angle + (width < height) * (math.pi / 2) - start).remainder(math.pi)
    angle = offset.where(offset < math.pi, 0) + start  # `remainder` can round up to its divisor.
    return stack_coordinates(x, y, width.maximum(height), width.minimum(height), angle)


def align_boxes(boxes: Tensor, references: Tensor) -> Tensor:
    """Return the same `boxes`, each in the form whose angle is within pi / 4 of its oriented reference's.

    Their sizes and angles can then be subtracted from those of `references`. Upright `boxes` are returned unchanged.
    """
    if not is_oriented(boxes):
        return boxes
    x, y, width, height, angle = unbind_oriented(boxes)
    quarter_turns = ((references[..., 4].detach() - angle) * (2 / math.pi) + 0.5).floor()
    is_odd = (quarter_turns * 0.5).floor() * 2 != quarter_turns
    width, height = height.where(is_odd, width), width.where(is_odd, height)
    return stack_coordinates(x, y, width, height, angle + quarter_turns * (math.pi / 2))


def decode_oriented(points: Tensor, distances: Tensor, angle: Tensor) -> Tensor:
    """Return (..., 5) the boxes of a head that predicts distances to the sides.

    Args:
        points: (..., 2) the priors' points in pixels.
        distances: (..., 4) pixels from the point to the box's own left, top, right and bottom sides.
        angle: (...) in radians.
    """
    (left, top, right, bottom), angle = to_float(distances).unbind(-1), to_float(angle)
    dx, dy = rotate_vector((right - left) / 2, (bottom - top) / 2, angle.cos(), angle.sin())
    return stack_coordinates(points[..., 0] + dx, points[..., 1] + dy, left + right, top + bottom, angle)
