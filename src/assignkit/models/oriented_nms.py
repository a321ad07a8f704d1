"""Greedy NMS on oriented boxes, by exact IoU."""

from typing import NamedTuple

import torch
from torch import Tensor

from assignkit.ops.boxes import iou
from assignkit.structures.oriented import compute_hulls

_BLOCK_SIZE = 256  # boxes
_PAIRS_PER_CHUNK = 1 << 15  # in one call of the exact IoU


class Overlaps(NamedTuple):
    """(P,) pairs of a box index in `rows` and one in `columns`, and their `iou`."""

    rows: Tensor
    columns: Tensor
    iou: Tensor


def find_overlaps(a: Tensor, b: Tensor, mask: Tensor, min_iou: float) -> Overlaps:
    """Return the pairs of (N, 5) `a` and (M, 5) `b` in the (N, M) `mask` whose exact IoU exceeds `min_iou`.

    The IoU is computed only where an upper bound, from the boxes' areas and upright hulls, exceeds `min_iou`.
    """
    a_hulls, b_hulls = compute_hulls(a).T.contiguous(), compute_hulls(b).T.contiguous()
    for low, high in ((0, 2), (1, 3)):
        mask = mask & (a_hulls[low, :, None] < b_hulls[high]) & (a_hulls[high, :, None] > b_hulls[low])
    rows, columns = mask.nonzero().unbind(1)
    a_hulls, b_hulls = a_hulls[:, rows], b_hulls[:, columns]
    width, height = a_hulls[2:].minimum(b_hulls[2:]) - a_hulls[:2].maximum(b_hulls[:2])
    a_areas, b_areas = (a[:, 2] * a[:, 3])[rows], (b[:, 2] * b[:, 3])[columns]
    intersection = (width * height).minimum(a_areas).minimum(b_areas)
    pairs = torch.stack([rows, columns], 1)[intersection > min_iou * (a_areas + b_areas - intersection)]
    chunks = [pairs] if torch.compiler.is_exporting() else pairs.split(_PAIRS_PER_CHUNK)
    overlap = torch.cat([iou(a[chunk[:, 0]], b[chunk[:, 1]]) for chunk in chunks])
    indices = (overlap > min_iou).nonzero()[:, 0]
    return Overlaps(pairs[indices, 0], pairs[indices, 1], overlap[indices])


def apply_oriented_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float, max_count: int | None = None
) -> Tensor:
    """Class-wise NMS on (D, 5) `boxes`. Return up to `max_count` kept indices, by descending score.

    A box is removed if its IoU with a kept box of a higher score, or of an equal score and a lower index, exceeds
    `threshold`. Each block of boxes is compared with those kept so far and with itself, so memory is linear in D.
    """

    def find_suppressions(first: Tensor, second: Tensor, mask: Tensor | bool = True) -> Overlaps:
        return find_overlaps(
            boxes[first], boxes[second], (labels[first, None] == labels[second]) & mask, threshold
        )

    def suppress_within(block: Tensor) -> Tensor:
        rank = torch.arange(block.shape[0], device=block.device)
        rows, columns, _ = find_suppressions(block, block, rank[:, None] < rank)
        return block[resolve_suppressions(rows, columns, torch.ones_like(block)) > 0]

    order = scores.argsort(descending=True, stable=True)
    if torch.compiler.is_exporting():  # A trace cannot have a data-dependent number of blocks.
        return suppress_within(order)[:max_count]
    kept = order[:0]
    for block in order.split(_BLOCK_SIZE):
        is_unsuppressed = torch.ones_like(block, dtype=torch.bool)
        is_unsuppressed[find_suppressions(kept, block).columns] = False
        kept = torch.cat([kept, suppress_within(block[is_unsuppressed])])
        if max_count is not None and len(kept) >= max_count:
            break
    return kept[:max_count]


@torch.library.custom_op("assignkit::resolve_suppressions", mutates_args=())
def resolve_suppressions(rows: Tensor, columns: Tensor, ones: Tensor) -> Tensor:
    """Return (D,) int64, 1 for each box that greedy NMS keeps, if box `rows[i]` suppresses the later `columns[i]`.

    This is the fixed-point iteration of Cluster-NMS (Zheng et al., arXiv 2005.03572), from the (D,) int64 `ones`.
    It is an operator so that an export can translate its loop.
    """
    is_kept = ones
    while not (updated := (ones.index_add(0, columns, is_kept[rows]) == 1).long()).equal(is_kept):
        is_kept = updated
    return updated


@resolve_suppressions.register_fake
def _allocate_result(rows: Tensor, columns: Tensor, ones: Tensor) -> Tensor:
    return torch.empty_like(ones)
