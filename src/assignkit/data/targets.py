"""The annotations of a training image, and the geometric transforms that augmentation applies to them.

Coordinates are normalized: fractions of the image's width and height. Normalization makes a parallelogram of an
oriented box, so it is held as its four corners, (G, 8), until `convert_to_pixels` fits a rectangle again.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from assignkit.data.box_geometry import (
    clip_polygons,
    compute_areas,
    enclose_points,
    fit_rectangles,
    get_corners,
    rotate_points,
    to_frame,
)
from assignkit.data.dataset import Split
from assignkit.data.masks import Mask

_MIN_VISIBLE_FRACTION = 0.25  # An object that is cropped to less of its area is dropped.
_MIN_REGION_FRACTION = 1e-6  # The same for an oriented ignore region: above the rounding error.
_WHOLE_IMAGE = np.array([[[0, 0], [1, 1]]])


class Targets(NamedTuple):
    """The annotations of one image, in normalized coordinates.

    Attributes:
        boxes: (G, 4) xyxy, or (G, 8) the x, y pairs of the corners of oriented boxes.
        masks: The mask of each box, on its source image.
        mask_windows: (G, 4) the region of its source image that each box covers; x1 > x2 if flipped.
        proposals: (P, 5) xyxy and score.
        is_transposed: The masks must be transposed after they are sampled from their windows.
    """

    boxes: np.ndarray
    labels: np.ndarray
    ignore: np.ndarray
    masks: Sequence[Mask] | None = None
    mask_windows: np.ndarray | None = None
    proposals: np.ndarray | None = None
    is_transposed: bool = False

    @classmethod
    def from_split(cls, split: Split, index: int) -> "Targets":
        """Return the targets of image `index` of `split`."""
        sample = split[index]
        boxes = get_corners(sample.boxes).reshape(-1, 8) if split.is_oriented else sample.boxes
        boxes = boxes / _repeat_pair(sample.size[::-1], boxes)
        windows = None if sample.masks is None else boxes
        return cls(
            boxes, sample.labels, sample.ignore, sample.masks, windows, split.get_normalized_proposals(index)
        )


def convert_to_pixels(targets: Sequence[Targets], sizes: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return the float32 boxes of images of these (H, W) `sizes` in pixels: (G, 4), or (G, 5) if oriented."""
    parts = [
        each.boxes * _repeat_pair(size[::-1], each.boxes) for each, size in zip(targets, sizes, strict=True)
    ]
    boxes = np.concatenate(parts)
    return (fit_rectangles(boxes.reshape(-1, 4, 2)) if _has_corners(boxes) else boxes).astype(np.float32)


def crop_targets(parts: Sequence[Targets], crops: np.ndarray) -> list[Targets]:
    """Return the targets inside the crop of each image. One call for all tiles of a mosaic is faster than one each.

    Args:
        crops: (n, 2, 2) the normalized (x, y) corner and the (width, height) of each crop.
    """
    windows = np.tile(crops, parts[0].boxes.shape[1] // 2)
    shifted = [(part.boxes - offset) / scale for part, (offset, scale) in zip(parts, windows, strict=True)]
    all_boxes, is_kept = _clip_boxes(np.concatenate(shifted), np.concatenate([part.ignore for part in parts]))
    results, start = [], 0
    for part, (offset, scale) in zip(parts, windows, strict=True):
        rows = slice(start, start := start + len(part.boxes))
        keep = is_kept[rows]
        cropped = Targets(all_boxes[rows][keep], part.labels[keep], part.ignore[keep])
        if part.masks is not None:
            masks = list(compress(part.masks, keep))
            cropped = cropped._replace(masks=masks, mask_windows=cropped.boxes * scale + offset)
        if part.proposals is not None:
            boxes, keep = _clip_boxes((part.proposals[:, :4] - offset[:4]) / scale[:4])
            cropped = cropped._replace(proposals=np.column_stack([boxes, part.proposals[:, 4]])[keep])
        results.append(cropped)
    return results


def move_targets(targets: Targets, destination: tuple[int, int, int, int], size: tuple[int, int]) -> None:
    """Move `targets` in place to the pixel xyxy `destination` in an image of (H, W) `size`."""
    left, top, right, bottom = destination
    for boxes in [targets.boxes] if targets.proposals is None else [targets.boxes, targets.proposals[:, :4]]:
        extent, corner, sides = (
            _repeat_pair(pair, boxes) for pair in ((right - left, bottom - top), (left, top), size[::-1])
        )
        boxes[:] = (boxes * extent + corner) / sides


def flip_boxes(boxes: np.ndarray) -> np.ndarray:
    """Flip normalized xyxy boxes horizontally. Further columns are kept."""
    return np.column_stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3:]])


def flip_horizontally(targets: Targets) -> Targets:
    """Return the targets of the horizontally flipped image."""
    boxes = targets.boxes
    return targets._replace(
        boxes=boxes * ((-1, 1) * 4) + (1, 0) * 4 if _has_corners(boxes) else flip_boxes(boxes),
        mask_windows=None if targets.mask_windows is None else targets.mask_windows[:, [2, 1, 0, 3]],
        proposals=None if targets.proposals is None else flip_boxes(targets.proposals),
    )


def flip_vertically(targets: Targets) -> Targets:
    """Return the targets of the vertically flipped image."""
    windows = None if targets.mask_windows is None else targets.mask_windows[:, [0, 3, 2, 1]]
    return transpose_targets(flip_horizontally(transpose_targets(targets)))._replace(mask_windows=windows)


def transpose_targets(targets: Targets) -> Targets:
    """Return the targets of the image with x and y exchanged."""
    return targets._replace(
        boxes=targets.boxes[:, np.arange(targets.boxes.shape[1]) ^ 1],
        proposals=None if targets.proposals is None else targets.proposals[:, [1, 0, 3, 2, 4]],
        is_transposed=not targets.is_transposed,
    )


def rotate_targets(targets: Targets, angle: float, size: tuple[int, int]) -> Targets:
    """Return the targets, which have no masks, of an image of (H, W) `size` after a rotation about its center.

    An upright box becomes the hull of the rotated box.

    Args:
        angle: Radians, clockwise on screen.
    """

    def rotate_boxes(boxes: np.ndarray) -> np.ndarray:
        corners = boxes.reshape(-1, 4, 2) if _has_corners(boxes) else get_corners(boxes)
        corners = rotate_points((corners - 0.5) * size[::-1], angle) / size[::-1] + 0.5
        return corners.reshape(-1, 8) if _has_corners(boxes) else enclose_points(corners)

    if (rows := targets.proposals) is not None:
        targets = targets._replace(proposals=np.column_stack([rotate_boxes(rows[:, :4]), rows[:, 4]]))
    return crop_targets([targets._replace(boxes=rotate_boxes(targets.boxes))], _WHOLE_IMAGE)[0]


def concatenate_targets(parts: Sequence[Targets]) -> Targets:
    """Return the targets of all `parts`, which are in the coordinates of one image."""
    boxes, labels, ignore, masks, mask_windows, proposals, _ = zip(*parts, strict=True)
    return Targets(
        np.concatenate(boxes),
        np.concatenate(labels),
        np.concatenate(ignore),
        None if masks[0] is None else [mask for part in masks for mask in part],
        None if masks[0] is None else np.concatenate(mask_windows),
        None if proposals[0] is None else np.concatenate(proposals),
    )


def _has_corners(boxes: np.ndarray) -> bool:
    return boxes.shape[1] == 8


def _repeat_pair(pair: Sequence[float] | np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return an (x, y) `pair` once for each point in a row of `boxes`."""
    return np.array([*pair] * (boxes.shape[1] // 2))


def _clip_boxes(boxes: np.ndarray, ignore: np.ndarray | bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return `boxes` clipped to [0, 1], and the (G,) mask of those that retain `_MIN_VISIBLE_FRACTION`.

    An ignore region is kept if any of it is visible.
    """
    if _has_corners(boxes):
        corners, fractions = _shrink_to_visible(boxes.reshape(-1, 4, 2))
        keep = fractions >= np.where(ignore, _MIN_REGION_FRACTION, _MIN_VISIBLE_FRACTION)
        return corners.reshape(-1, 8), keep
    clipped = boxes.clip(0, 1)
    area, full_area = ((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (clipped.T, boxes.T))
    keep = (area > 0) & (ignore | (area >= _MIN_VISIBLE_FRACTION * full_area))
    return clipped, keep


def _shrink_to_visible(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink each (G, 4, 2) parallelogram along its own sides to its part inside [0, 1], and return its (G,) fraction.

    The angle is kept. The visible part touches all four sides of the result, so it contains the result's center.
    """
    low, high = np.split(enclose_points(corners), 2, 1)
    is_inside = ((low >= 0) & (high <= 1)).all(1)
    rows, fractions = np.flatnonzero(~is_inside & ((high > 0) & (low < 1)).all(1)), is_inside.astype(float)
    if len(rows):
        cut, corners = corners[rows], corners.copy()
        visible = to_frame(clip_polygons(cut), cut)
        fractions[rows] = compute_areas(visible)
        corners[rows] = cut[:, :1] + get_corners(enclose_points(visible)) @ (cut[:, [1, 3]] - cut[:, :1])
    return corners, fractions
