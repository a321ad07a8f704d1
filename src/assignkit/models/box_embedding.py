"""A continuous representation of oriented boxes, in which they can be regressed and averaged.

The angle is periodic, and a quarter turn swaps the sides, so (cx, cy, w, h, angle) is discontinuous in the box. With
r = ln(w / h), the embedding (cx, cy, ln sqrt(w h), r cos 2a, r sin 2a, cos 4a, sin 4a) is the same for every form of a
box with the angle a. Its last two values orient a square, for which r is 0.
"""

import torch
from torch import Tensor

from assignkit.structures.oriented import is_oriented, unbind_oriented

ANGLE_CHANNELS = 3
_MIN_SIDE = 0.01  # pixels, so that the logarithm is finite
_MAX_LOG_RATIO = 10.0
_UPRIGHT_BIAS = 0.1  # added to cos 4a, so that an untrained angle branch gives upright boxes


def embed_boxes(boxes: Tensor) -> Tensor:
    """Return the (..., 7) embeddings of (..., 5) oriented boxes. (..., 4) upright boxes are their own embeddings."""
    if not is_oriented(boxes):
        return boxes
    x, y, log_size, log_ratio, angle = _to_log_shape(boxes)
    elongation = log_ratio * (2 * angle).cos(), log_ratio * (2 * angle).sin()
    return torch.stack([x, y, log_size, *elongation, (4 * angle).cos(), (4 * angle).sin()], -1)


def decode_embeddings(embeddings: Tensor) -> Tensor:
    """Return the boxes of results of `embed_boxes`, or of their weighted means. Angles are in [-pi / 4, pi / 4]."""
    return embeddings if embeddings.shape[-1] == 4 else _create_boxes(*embeddings.unbind(-1))


def decode_angle_branch(boxes: Tensor, outputs: Tensor) -> Tensor:
    """Return (..., 5) oriented boxes from a head's decoded xyxy `boxes` and the (..., 3) outputs of its angle branch.

    `boxes` give the center, the area and r cos 2a, and the first output is r sin 2a. These determine the angle of an
    elongated box, and the other two outputs correct (cos 4a, sin 4a). Outputs of 0 leave `boxes` unchanged.
    """
    x, y, log_size, axial, _ = _to_log_shape(boxes)
    diagonal, cos_offset, sin_offset = outputs.unbind(-1)
    cos = axial.square() - diagonal.square() + cos_offset + _UPRIGHT_BIAS
    return _create_boxes(x, y, log_size, axial, diagonal, cos, 2 * axial * diagonal + sin_offset)


def _to_log_shape(boxes: Tensor) -> tuple[Tensor, ...]:
    """Return cx, cy, ln sqrt(w h), ln(w / h) and the angle of upright or oriented `boxes`."""
    x, y, width, height, angle = unbind_oriented(boxes)
    log_width, log_height = width.clamp(min=_MIN_SIDE).log(), height.clamp(min=_MIN_SIDE).log()
    return x, y, (log_width + log_height) / 2, log_width - log_height, angle


def _create_boxes(
    x: Tensor, y: Tensor, log_size: Tensor, axial: Tensor, diagonal: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    angle = torch.atan2(sin, cos) / 4
    log_ratio = axial * (2 * angle).cos() + diagonal * (2 * angle).sin()
    half_ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO) / 2
    return torch.stack([x, y, (log_size + half_ratio).exp(), (log_size - half_ratio).exp(), angle], -1)
