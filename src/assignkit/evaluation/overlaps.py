"""The intersecting (box, annotation) pairs of a whole split, without a matrix per image."""

from typing import NamedTuple

import numpy as np

from assignkit.data.box_geometry import (
    clip_polygons,
    compute_areas,
    enclose_points,
    get_corners,
    get_hulls,
    get_sides,
    is_oriented,
    to_frame,
)

_CHUNK_SIZE = 1 << 18  # pairs
_IOU_DECIMALS = 10  # Rounding removes the error of clipping, so that an IoU of exactly 0.5 compares as such.


class Overlaps(NamedTuple):
    """P pairs of a box and an annotation of the same image, ordered by box.

    Attributes:
        box_index: (P,) index into the given boxes.
        gt_index: (P,) row of the annotation.
        iou: (P,) intersection over union.
        box_coverage: (P,) intersection over the box's area.
        gt_coverage: (P,) intersection over the annotation's area.
    """

    box_index: np.ndarray
    gt_index: np.ndarray
    iou: np.ndarray
    box_coverage: np.ndarray
    gt_coverage: np.ndarray


def find_overlaps(
    boxes: np.ndarray,
    image_indices: np.ndarray,
    gt_boxes: np.ndarray,
    gt_images: np.ndarray,
    min_coverage: float,
) -> Overlaps:
    """Return the pairs whose intersection covers at least `min_coverage` of either box.

    Args:
        boxes: (D, 4) pixel xyxy, or (D, 5) oriented boxes. Their intersections are exact.
        image_indices: (D,) each box's image.
        gt_boxes: The G annotations, of the same kind. With oriented `boxes`, they may be (G, 4, 2) quadrilaterals.
        gt_images: (G,) each annotation's image.
        min_coverage: A fraction above 0. Every pair with at least this IoU is included.
    """
    gt_corners = None
    if is_oriented(boxes):
        gt_corners = gt_boxes if gt_boxes.ndim == 3 else get_corners(gt_boxes)
        gt_boxes = enclose_points(gt_corners)
    boxes, gt_boxes = np.asarray(boxes, np.float64), np.asarray(gt_boxes, np.float64)
    gt_columns, columns = (np.ascontiguousarray(hulls.T) for hulls in (gt_boxes, get_hulls(boxes)))
    areas = np.multiply(*get_sides(boxes).T)
    gt_areas = np.multiply(*get_sides(gt_boxes).T) if gt_corners is None else compute_areas(gt_corners)
    order, starts, counts = _find_x_ranges(columns, image_indices, gt_columns, gt_images)
    boundaries = np.flatnonzero(np.diff(counts.cumsum() // _CHUNK_SIZE)) + 1
    chunks = []
    for chunk in np.split(np.arange(len(boxes)), boundaries):
        chunk_counts = counts[chunk]
        box_index = chunk.repeat(chunk_counts)
        shifts = starts[chunk] - (chunk_counts.cumsum() - chunk_counts)
        gt_index = order[shifts.repeat(chunk_counts) + np.arange(len(box_index))]
        first, second = columns.take(box_index, 1), gt_columns.take(gt_index, 1)
        low, high = np.maximum(first[:2], second[:2]), np.minimum(first[2:], second[2:])
        width, height = (high - low).clip(0)
        intersection, area, gt_area = width * height, areas[box_index], gt_areas[gt_index]
        min_area = np.minimum(area, gt_area)
        kept = np.flatnonzero((intersection > 0) & (min_area > 0) & (intersection >= min_coverage * min_area))
        if gt_corners is not None:  # So far, `intersection` is that of the hulls, which is an upper bound.
            polygons = to_frame(gt_corners[gt_index[kept]], get_corners(boxes[box_index[kept]]))
            intersection[kept] = compute_areas(clip_polygons(polygons)) * area[kept]
            kept = kept[(intersection[kept] / min_area[kept]).round(_IOU_DECIMALS) >= min_coverage]
        intersection, area, gt_area = intersection[kept], area[kept], gt_area[kept]
        ratios = intersection / np.stack([area + gt_area - intersection, area, gt_area])
        ratios = ratios if gt_corners is None else ratios.round(_IOU_DECIMALS)
        chunks.append((box_index[kept], gt_index[kept], *ratios))
    return Overlaps(*map(np.concatenate, zip(*chunks, strict=True)))


def _find_x_ranges(
    columns: np.ndarray, image_indices: np.ndarray, gt_columns: np.ndarray, gt_images: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the annotations by image and x1. Return that order, and each box's start and count of candidates in it."""
    max_widths = np.zeros(max(image_indices.max(initial=0), gt_images.max(initial=0)) + 1)
    np.maximum.at(max_widths, gt_images, gt_columns[2] - gt_columns[0])
    keys = gt_images + 1j * gt_columns[0]  # NumPy orders complex numbers lexicographically.
    order = keys.argsort()
    starts = keys[order].searchsorted(image_indices + 1j * (columns[0] - max_widths[image_indices]))
    stops = keys[order].searchsorted(image_indices + 1j * columns[2])
    return order, starts, (stops - starts).clip(0)


def find_best_pairs(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of the highest of the (P,) `values` for each distinct key. Ties go to the lowest index."""
    order = np.lexsort((-values, keys))
    return order[np.flatnonzero(np.diff(keys[order], prepend=-1))]


def rank_in_groups(keys: np.ndarray) -> np.ndarray:
    """Return for each of the (n,) `keys` the number of equal keys before it."""
    order = keys.argsort(kind="stable")
    ranks, ordered = np.empty_like(order), keys[order]
    ranks[order] = np.arange(len(keys)) - ordered.searchsorted(ordered)
    return ranks
