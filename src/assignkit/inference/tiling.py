"""The overlapping tiles of a large image, and the merging of their detections."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product
from math import ceil, cos
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import roi_align

from assignkit.data.augment import Rectangle, Size
from assignkit.errors import InputError
from assignkit.models.detections import Detections
from assignkit.models.oriented_nms import find_overlaps
from assignkit.ops.boxes import iou
from assignkit.structures.oriented import compute_corners, is_oriented, to_oriented

_MIN_TILE_SIZE = 32
_MIN_OVERLAP = 0.25  # of the tile size
_BORDER_MARGIN = 0.0625  # of the tile size. A side this close to its tile's border may be truncated.
_MATCH_IOU = 0.5
_MAX_PARALLEL_ANGLE = 0.2  # radians. The box of an object's cut-off corner may have any angle.
_NEIGHBOR_OFFSETS = ((0, 1), (1, -1), (1, 0), (1, 1))  # (row, column), each adjacent pair once


class Tile(NamedTuple):
    """The pixel xyxy `crop` of an image. The `core` rectangles, which end halfway into each overlap, partition it."""

    row: int
    column: int
    crop: Rectangle
    core: tuple[float, float, float, float]


def check_tile_size(tile_size: int) -> None:
    if not isinstance(tile_size, int | np.integer) or tile_size < _MIN_TILE_SIZE:
        raise InputError(f"tile must be an integer of at least {_MIN_TILE_SIZE} pixels, got {tile_size!r}.")


def compute_tiles(image_size: Size, tile_size: int) -> list[Tile]:
    """Return evenly spaced tiles that cover an image of (height, width) and overlap by at least a quarter."""

    def split_axis(length: int) -> list[tuple[int, int, float, float]]:
        side, overlap = min(length, tile_size), tile_size * _MIN_OVERLAP
        count = max(1, ceil((length - overlap) / (tile_size - overlap)))
        starts = np.linspace(0, length - side, count).round().astype(int).tolist()
        bounds = [0, *((start + side + following) / 2 for start, following in pairwise(starts)), length]
        return [(start, start + side, *core) for start, core in zip(starts, pairwise(bounds), strict=True)]

    rows, columns = map(split_axis, image_size)
    return [
        Tile(row, column, (x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3]))
        for (row, y), (column, x) in product(enumerate(rows), enumerate(columns))
    ]


def move_to_image(detections: Detections, tile: Tile) -> Detections:
    """Shift `detections` from the pixels of `tile` to those of the image, and drop boxes outside `tile.core`.

    Such an object may be truncated in this tile, and a neighboring tile contains it with more context.
    """
    shift = (*tile.crop[:2], 0, 0, 0) if is_oriented(detections.boxes) else tile.crop[:2] * 2
    moved = replace(detections, boxes=detections.boxes + torch.tensor(shift))
    return moved[_find_intersecting(moved.hulls, torch.tensor(tile.core))]


def merge_tiles(parts: Sequence[Detections], tiles: Sequence[Tile]) -> Detections:
    """Return each object once, by descending score, given the result of `move_to_image` for each of `tiles`.

    An object keeps the box and the score of its best detection. A side of that box at its tile's border is
    replaced by the same side of the matched detection in which that side is farthest from its own tile's border.
    An oriented box at its tile's border is replaced as a whole, by `_join_oriented_boxes`.
    """
    detections = Detections.cat(parts)
    tile_indices = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
    crops = torch.tensor([tile.crop for tile in tiles])[tile_indices]
    # A tile border on the image's border truncates no object.
    is_image_border = crops == torch.tensor([0, 0, *tiles[-1].crop[2:]])
    border_distances = (detections.hulls - crops) * torch.tensor([1, 1, -1, -1])
    border_distances.masked_fill_(is_image_border, torch.inf)
    margin = _BORDER_MARGIN * max(tiles[0].crop[2:])
    boxes, is_kept = detections.boxes.clone(), torch.ones(len(detections), dtype=torch.bool)
    for group in _group_matches(_match_neighbors(parts, tiles), tile_indices.tolist()):
        members = torch.tensor(group)
        best = members[detections.scores[members].argmax()]
        if is_oriented(boxes):
            boxes[best] = _join_oriented_boxes(
                detections[members], border_distances[members].amin(1) >= margin
            )
        else:
            farthest = members[border_distances[members].argmax(0)]
            boxes[best] = detections.boxes[farthest.where(border_distances[best] < margin, best), range(4)]
        is_kept[members] = members == best
        if detections.masks is not None:
            detections.masks[best] = _merge_masks(
                detections.masks[members], detections.boxes[members], boxes[best]
            )
    return Detections(boxes, detections.scores, detections.labels, detections.masks)[is_kept].select_top()


def _join_oriented_boxes(matched: Detections, is_complete: Tensor) -> Tensor:
    """Return the (5,) box of the best of one object's `matched` detections for which `is_complete` is True.

    If each is truncated by its tile, extend the longest to the midpoints of the sides of those parallel to it.
    """
    if is_complete.any():
        return matched[is_complete].select_top(1).boxes[0]
    angle = matched.boxes[matched.boxes[:, 2:4].amax(1).argmax(), 4]
    axes = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()]).view(2, 2)
    is_parallel = (4 * (matched.boxes[:, 4] - angle)).cos() > cos(4 * _MAX_PARALLEL_ANGLE)
    corners = compute_corners(matched.boxes[is_parallel])
    low, high = ((corners + corners.roll(1, 1)).flatten(0, 1) / 2 @ axes.T).aminmax(dim=0)
    return torch.cat([(low + high) / 2 @ axes, high - low, angle[None]])


def _match_neighbors(parts: Sequence[Detections], tiles: Sequence[Tile]) -> list[tuple[float, int, int]]:
    """Return (priority, index, index) for the detections of adjacent tiles that show the same object.

    Boxes are compared only in the intersection of the two tiles, so a truncated box matches the complete box.
    """
    tile_indices = {(tile.row, tile.column): index for index, tile in enumerate(tiles)}
    offsets = np.cumsum([0, *map(len, parts)]).tolist()
    matches: list[tuple[float, int, int]] = []
    for (first, tile), (down, right) in product(enumerate(tiles), _NEIGHBOR_OFFSETS):
        if (second := tile_indices.get((tile.row + down, tile.column + right))) is None:
            continue
        crops = torch.tensor([tile.crop, tiles[second].crop], dtype=torch.float32)
        region = torch.cat([crops[:, :2].amax(0), crops[:, 2:].amin(0)])
        a, b = parts[first], parts[second]
        a_indices, b_indices = (_find_intersecting(part.hulls, region) for part in (a, b))
        overlap = _compute_iou_in_region(a[a_indices], b[b_indices], region)
        rows, columns = (overlap >= _MATCH_IOU).nonzero().T
        a_indices, b_indices = a_indices[rows], b_indices[columns]
        priority = overlap[rows, columns] * a.scores[a_indices] * b.scores[b_indices]
        indices = (a_indices + offsets[first]).tolist(), (b_indices + offsets[second]).tolist()
        matches += zip(priority.tolist(), *indices, strict=True)
    return matches


def _find_intersecting(hulls: Tensor, region: Tensor) -> Tensor:
    """Return the indices of the (D, 4) xyxy `hulls` that have an area in the (4,) xyxy `region`."""
    return (hulls[:, 2:].minimum(region[2:]) > hulls[:, :2].maximum(region[:2])).all(1).nonzero()[:, 0]


def _compute_iou_in_region(a: Detections, b: Detections, region: Tensor) -> Tensor:
    """Return the pairwise IoU of the parts of `a` and `b` in the (4,) xyxy `region`; 0 between classes."""
    same_class = a.labels[:, None] == b.labels
    if not is_oriented(a.boxes):
        a_boxes, b_boxes = (x.boxes.clamp(region[:2].repeat(2), region[2:].repeat(2)) for x in (a, b))
        return iou(a_boxes[:, None], b_boxes) * same_class
    rows, columns, _ = find_overlaps(a.boxes, b.boxes, same_class, 0.0)
    a_boxes, b_boxes = a.boxes[rows], b.boxes[columns]
    a_area, b_area = (_compute_intersection(boxes, to_oriented(region)) for boxes in (a_boxes, b_boxes))
    # Each box lies in its own tile, apart from corners, so their intersection lies in `region`.
    intersection = _compute_intersection(a_boxes, b_boxes).minimum(a_area).minimum(b_area)
    overlap = (intersection / (a_area + b_area - intersection)).nan_to_num(0)
    return overlap.new_zeros(same_class.shape).index_put((rows, columns), overlap)


def _compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    """Return (...) the area that the oriented boxes `a` and `b` share."""
    overlap = iou(a, b)
    return overlap / (1 + overlap) * (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3])


def _group_matches(
    matches: list[tuple[float, int, int]], tile_indices: Sequence[int]
) -> list[tuple[int, ...]]:
    """Join matched detections by descending priority. A group has at most one detection of each tile."""
    groups: dict[int, tuple[int, ...]] = {}
    for _, first, second in sorted(matches, reverse=True):
        joined = groups.get(first, (first,)) + groups.get(second, (second,))
        if len({tile_indices[index] for index in joined}) == len(joined):
            groups |= dict.fromkeys(joined, joined)
    return list(set(groups.values()))


def _merge_masks(masks: Tensor, boxes: Tensor, merged_box: Tensor) -> Tensor:
    """Return the (S, S) union of (M, S, S) `masks` over their `boxes`, resampled to `merged_box`."""
    side = masks.shape[-1]
    corners, extents = boxes[:, :2].repeat(1, 2), (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    windows = (merged_box - corners) / extents * side
    return roi_align(masks[:, None].float(), list(windows[:, None]), side, aligned=True).amax(0)[0]
