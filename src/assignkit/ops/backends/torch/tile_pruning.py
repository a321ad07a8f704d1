"""Finds the predicted boxes that overlap an object, without testing all pairs.

Neighboring priors predict similar boxes, so the bounding box of a tile of them excludes the tile for most objects.
This only saves time: scattered predictions give large bounding boxes and the same result.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from assignkit.ops.backends.torch.compaction import find_indices, sort_rows
from assignkit.ops.backends.torch.evaluation import create_view
from assignkit.ops.backends.torch.sorting import select_group_topk
from assignkit.ops.boxes import MIN_AREA, compute_area, iou
from assignkit.ops.candidates import Candidates
from assignkit.ops.gather import gather_rows
from assignkit.structures import Pairs, Scene
from assignkit.structures.oriented import compute_hulls, is_oriented

CHUNK_SIZE = 1 << 19  # IoUs; eight times as many tile tests
BOUND_TOLERANCE = 1e-3  # relative, and above any rounding error of a score
TILE_SIDE = 4
EMPTY = 1e12  # The box (EMPTY, EMPTY, -EMPTY, -EMPTY) overlaps nothing, and enlarges no bounding box.


class Tiles(NamedTuple):
    """T disjoint tiles of S predictions in each image."""

    slot: Tensor  # (S, B, T); arbitrary at padding
    boxes: Tensor  # (4, S, B, T) the hulls of the predicted boxes; the empty box at padding
    area_ratio: Tensor | None  # (S, B, T) an oriented box's area over that of its hull


def create_tiles(scene: Scene, prior_mask: Tensor | None) -> Tiles:
    """Return the predictions of the (B, N) `prior_mask`, in tiles of 4 x 4 cells of one anchor shape."""
    prior, mask = _get_tile_priors(scene.grid.shapes, scene.grid.priors_per_cell, scene.device)
    first_slot = torch.arange(0, scene.slot_count, scene.shape[1], device=scene.device)[:, None]
    if prior_mask is not None:
        mask = gather_rows(prior_mask.flatten(), prior + first_slot) & mask
        is_used = mask.view(torch.uint8).amax(0)
        if 2 * (max_count := max(1, int(is_used.sum(1).max()))) <= is_used.shape[1]:  # Drop the unused tiles.
            index = is_used.argsort(dim=1, descending=True)[:, :max_count].expand(len(mask), -1, -1)
            prior, mask = prior.expand_as(mask).gather(2, index), mask.gather(2, index)
    return _gather_tiles(scene, prior + first_slot, mask)


def create_window_tiles(scene: Scene, pairs: Pairs, mask: Tensor) -> Tiles:
    """Return the predictions of the (G, K) `pairs` at which `mask` is True, in one tile for each object and level."""
    objects, level_count, device = scene.objects, len(scene.grid.shapes), scene.device
    rows = objects.offsets[:-1, None] + torch.arange(max(1, *objects.counts), device=device)
    is_object = (rows < objects.offsets[1:, None])[:, None]
    index = torch.arange(mask.shape[1], device=device).view(level_count, -1).T[:, None, :, None]
    index = index.add(rows.clamp_(max=len(objects) - 1)[:, None], alpha=mask.shape[1])  # (S, B, L, objects)
    mask = gather_rows(mask.flatten(), index).logical_and_(is_object)
    return _gather_tiles(scene, gather_rows(pairs.slot.flatten(), index.flatten(2)), mask.flatten(2))


def _gather_tiles(scene: Scene, slot: Tensor, mask: Tensor) -> Tiles:
    boxes, area_ratio = gather_rows(scene.predicted.boxes.detach().flatten(0, 1), slot).float(), None
    if is_oriented(boxes):
        hulls = torch.stack(compute_hulls(boxes).unbind(-1)).movedim(0, -1)
        boxes, area_ratio = hulls, (compute_area(boxes) / compute_area(hulls)).nan_to_num_(1).clamp_(1e-6, 1)
    boxes = boxes.movedim(-1, 0)
    boxes.addcmul_((~mask).float(), boxes.new_tensor([EMPTY, EMPTY, -EMPTY, -EMPTY]).view(4, 1, 1, 1))
    return Tiles(slot, boxes.nan_to_num_(-EMPTY, EMPTY, -EMPTY), area_ratio)


@lru_cache(maxsize=64)
def _get_tile_priors(
    shapes: tuple[tuple[int, int], ...], per_cell: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return (S, 1, T) the priors of each tile, and False beyond the border of its level."""
    levels, start = [], 0
    for height, width in shapes:
        index = torch.arange(start, start := start + height * width * per_cell, device=device).view(
            height, width, -1
        )
        index = torch.nn.functional.pad(
            index, (0, 0, 0, -width % TILE_SIDE, 0, -height % TILE_SIDE), value=-1
        )
        levels.append(
            index.unfold(0, TILE_SIDE, TILE_SIDE).unfold(1, TILE_SIDE, TILE_SIDE).reshape(-1, TILE_SIDE**2)
        )
    prior = torch.cat(levels).T.contiguous()[:, None]
    return prior.clamp(min=0), prior >= 0


def _compute_requirements(
    hulls: Tensor, area_ratio: Tensor | None, min_iou: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the limits on a box whose IoU reaches `min_iou` with the box in each of the (4, ...) `hulls`.

    They are its hull's lowest upper corner and highest lower corner, its largest area and its smallest area.
    """
    (low, high), min_iou = hulls.chunk(2), min_iou * (1 - BOUND_TOLERANCE)
    size = (high - low).relu_()
    area = torch.mul(*size.unbind())
    if area_ratio is None:
        inset = size.mul_(min_iou)
    else:  # A strip along the hull's side, up to its middle, holds no more of an oriented box than of the hull.
        area, inset = area.mul_(area_ratio), size.mul_(min_iou.clamp(max=0.5))
    return low + inset, high - inset, area / min_iou, area.mul_(min_iou)


def _quantize_limits(scene: Scene, high: Tensor, low: Tensor, *areas: Tensor) -> Tensor:
    """Return (6, ...) int8 codes that increase with `high` and `areas[1]`, and decrease with `low` and `areas[0]`.

    Tiles and objects are rounded down to the same 128 steps, which preserves every true comparison by >=.
    """
    grid = scene.grid
    scale = 127 / max(max(h * y, w * x) for (h, w), (y, x) in zip(grid.shapes, grid.strides, strict=True))
    values = torch.cat([high, low, torch.stack(areas).clamp_(min=1).log2_()])
    origin, slope = values.new_tensor([[0, 0, 127, 127, 127, 0], [scale, scale, -scale, -scale, -5, 5]])[
        ..., None
    ]
    return values.flatten(1).mul_(slope).add_(origin).clamp_(0, 127).to(torch.int8).view_as(values)


def _iterate_intersections(
    scene: Scene,
    tiles: Tiles,
    tile_codes: Tensor,
    object_codes: Tensor,
    get_min_iou: Callable[[Tensor, Tensor], Tensor],
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield chunks of the H (object, tile) pairs in which all (6, B, T) `tile_codes` reach the (6, G) `object_codes`.

    A chunk has the (H,) ascending objects, and the (S, H) slots and IoUs. An IoU below `get_min_iou` of its
    object and slot may be replaced by 0.
    """
    objects, (tile_size, _, tile_count) = scene.objects, tiles.slot.shape
    boxes, slot = tiles.boxes.reshape(4 * tile_size, -1), tiles.slot.flatten(1)
    row_count = max(1, 8 * CHUNK_SIZE // tile_count)
    for start in range(0, max(1, len(objects)), row_count):
        image = objects.image[start : start + row_count]
        margin = (
            tile_codes.index_select(1, image).sub_(object_codes[:, start : start + row_count, None]).amin(0)
        )
        is_nonnegative = margin.bitwise_and_(-128).logical_not()
        for index in find_indices(is_nonnegative).split(max(1, CHUNK_SIZE // tile_size)):
            row = index // tile_count
            tile, owner = index.add(gather_rows(image, row) - row, alpha=tile_count), row + start
            predicted = boxes.index_select(1, tile).view(4, tile_size, len(index)).movedim(0, -1)
            tile_slot, hulls = slot.index_select(1, tile), gather_rows(objects.corners.T, owner)
            if tiles.area_ratio is None:
                yield owner, tile_slot, iou(predicted, hulls)
                continue
            area = compute_area(predicted).mul_(tiles.area_ratio.flatten(1).index_select(1, tile))
            bound = _bound_oriented_iou(predicted, area, hulls, compute_area(objects.boxes[owner]))
            yield (
                owner,
                tile_slot,
                _compute_ious(scene, owner, tile_slot, bound > get_min_iou(owner, tile_slot)),
            )


def _bound_oriented_iou(a_hulls: Tensor, a_area: Tensor, b_hulls: Tensor, b_area: Tensor) -> Tensor:
    """Return an upper bound on the IoU of oriented boxes, which costs a tenth of the IoU."""
    width, height = (
        (a_hulls[..., 2:].minimum(b_hulls[..., 2:]) - a_hulls[..., :2].maximum(b_hulls[..., :2]))
        .relu_()
        .unbind(-1)
    )
    intersection = (width * height).minimum(a_area).minimum(b_area)
    return (intersection / (a_area + b_area - intersection)).mul_(1 + 10 * BOUND_TOLERANCE)


def _compute_ious(scene: Scene, owner: Tensor, slot: Tensor, mask: Tensor) -> Tensor:
    """Return (S, H) the IoUs of the (H,) objects with the predictions at `slot` where `mask` is True, and else 0."""
    index = find_indices(mask)
    owner, selected = gather_rows(owner, index % max(1, len(owner))), gather_rows(slot.flatten(), index)
    ious = create_view(Candidates(scene), Pairs(owner, selected % scene.shape[1], selected)).predicted_iou
    return ious.new_zeros(slot.numel()).scatter_(0, index, ious.detach()).view_as(slot)


def _iterate_overlapping_tiles(
    scene: Scene, tiles: Tiles, min_iou: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    low, high = tiles.boxes.chunk(2)
    (width, height), objects, area_ratio = (high - low).unbind(), scene.objects, None
    if tiles.area_ratio is not None:
        area_ratio = compute_area(objects.boxes) / compute_area(objects.corners.T).clamp_(min=MIN_AREA)
        width.mul_(tiles.area_ratio)
    areas = (width * height).amin(0), height.mul_(width.relu_()).amax(0)  # The empty box changes neither.
    tile_codes = _quantize_limits(scene, high.amax(1), low.amin(1), *areas)
    object_codes = _quantize_limits(scene, *_compute_requirements(objects.corners, area_ratio, min_iou))
    return _iterate_intersections(
        scene, tiles, tile_codes, object_codes, lambda owner, _: gather_rows(min_iou, owner)
    )


def iterate_overlapping_pairs(
    scene: Scene, min_iou: Tensor, prior_mask: Tensor | None
) -> Iterator[tuple[Pairs, Tensor]]:
    """Yield chunks of the flat pairs whose predicted IoU is above the (G,) `min_iou`, with that IoU."""
    for owner, slot, ious in _iterate_overlapping_tiles(scene, create_tiles(scene, prior_mask), min_iou):
        index = find_indices(ious > gather_rows(min_iou, owner))
        owner, slot = gather_rows(owner, index % max(1, len(owner))), gather_rows(slot.flatten(), index)
        yield Pairs(owner, slot % scene.shape[1], slot), gather_rows(ious.flatten(), index)


def search_top_ious(scene: Scene, tiles: Tiles, k: int, min_iou: Tensor) -> Tensor:
    """Return (G, k) each object's highest IoUs with the boxes of `tiles`, of which `k` reach the (G,) `min_iou`."""
    best = min_iou[:, None].expand(-1, k)
    for owner, _, ious in _iterate_overlapping_tiles(scene, tiles, min_iou):
        index = find_indices((ious > gather_rows(min_iou, owner)).T)
        owner, ious = gather_rows(owner, index // len(ious)), gather_rows(ious.T.flatten(), index)
        # The elementwise maximum of an ascending and a descending row holds the k highest of both.
        best = sort_rows(best.maximum(select_group_topk(owner, ious, owner, k, slice(0, len(best)))[1]))
    return best


def max_iou_per_prior(scene: Scene, chunks: Iterable[Pairs]) -> Tensor:
    best = torch.full((scene.slot_count,), -1.0, dtype=torch.float32, device=scene.device)
    for pairs in chunks:  # These IoUs are lower bounds, which limit the objects that each tile must test.
        best.scatter_reduce_(0, pairs.slot, create_view(Candidates(scene), pairs).predicted_iou, "amax")
    tiles, area = create_tiles(scene, (best >= 0).view(scene.shape)), compute_area(scene.objects.boxes)
    min_high, max_low, max_area, min_area = _compute_requirements(
        tiles.boxes, tiles.area_ratio, gather_rows(best, tiles.slot).clamp_(min=1e-9)
    )
    min_area.add_(tiles.boxes[0].sub(EMPTY / 2).relu_())  # The empty box must not lower this limit.
    tile_codes = _quantize_limits(
        scene, max_low.amax(1), min_high.amin(1), min_area.amin(0), max_area.amax(0)
    )
    object_codes = _quantize_limits(scene, *scene.objects.corners.chunk(2), area, area)
    for _, slot, ious in _iterate_intersections(
        scene, tiles, tile_codes, object_codes, lambda _, slot: gather_rows(best, slot).relu_()
    ):
        best.scatter_reduce_(0, slot.flatten(), ious.flatten(), "amax")
    return best.view(scene.shape)
