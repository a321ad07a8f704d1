"""The detections of one image, NMS and box voting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from assignkit.models.box_embedding import decode_embeddings, embed_boxes
from assignkit.models.oriented_nms import apply_oriented_nms, find_overlaps
from assignkit.ops.boxes import iou
from assignkit.structures.oriented import compute_hulls, is_oriented

_VOTE_SIGMA = 0.025  # PAA's sigma_t
_VOTE_MIN_IOU = 0.01
_MIN_ORIENTED_IOU = 0.5  # A vote at this IoU has e^-10 of the full weight.
_PAIRS_PER_CHUNK = 1 << 22
_CPU_PAIRS_PER_CHUNK = 1 << 17  # for upright boxes, whose dense temporaries then stay in the cache


@dataclass(frozen=True, eq=False)
class Detections:
    """D detections: (D, 4) pixel xyxy `boxes`, (D,) `scores` and (D,) class indices `labels`.

    Oriented `boxes` are (D, 5): cx, cy, w, h in pixels, and the angle in radians, clockwise on screen.
    `masks`, (D, S, S), are probabilities in each box's own coordinates, so scaling a box scales its mask.
    Post-processing also holds a padded batch in one instance, with a leading B in every shape.
    `candidates` are the boxes that entered NMS, for error analysis. Indexing, `cat` and `cpu` drop them.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    masks: Tensor | None = None
    candidates: Detections | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def hulls(self) -> Tensor:
        """(D, 4) xyxy: `boxes` if they are upright, and otherwise the smallest upright box around each."""
        return compute_hulls(self.boxes)

    @property
    def _columns(self) -> list[Tensor]:
        return [self.boxes, self.scores, self.labels, *([] if self.masks is None else [self.masks])]

    def __getitem__(self, index: Tensor | slice | int | tuple[Any, ...]) -> Detections:
        return Detections(*(column[index] for column in self._columns))

    @classmethod
    def cat(cls, parts: Sequence[Detections]) -> Detections:
        return cls(*map(torch.cat, zip(*(part._columns for part in parts), strict=True)))

    def cpu(self) -> Detections:
        return Detections(*(column.cpu() for column in self._columns))

    def select_top(self, count: int | None = None) -> Detections:
        """Return the `count` detections with the highest scores, or all if None, by descending score."""
        return self[self.scores.argsort(descending=True, stable=True)[:count]]

    def gather(self, index: Tensor) -> Detections:
        """Select the (B, D) `index` from each image of a padded batch."""
        rows = torch.arange(len(index), device=index.device)[:, None]
        return self[rows, index]

    def split(self, counts: list[int]) -> list[Detections]:
        """Return consecutive parts with `counts` detections each. The inverse of `cat`."""
        return [Detections(*part) for part in zip(*(c.split(counts) for c in self._columns), strict=True)]


def apply_class_nms(detections: Detections, threshold: float, max_count: int | None = None) -> Tensor:
    """Class-wise NMS at the IoU `threshold`. Return up to `max_count` kept indices, by descending score."""
    if is_oriented(detections.boxes):
        return apply_oriented_nms(
            detections.boxes, detections.scores, detections.labels, threshold, max_count
        )
    return apply_nms(separate_classes(detections), detections.scores, threshold, max_count)


def separate_classes(detections: Detections) -> Tensor:
    """Return the (..., D, 4) boxes, shifted so that different classes never overlap.

    Class-agnostic NMS on the shifted boxes can be exported; torchvision's `batched_nms` cannot.
    """
    boxes, labels = detections.boxes, detections.labels
    coordinates = torch.cat([boxes.flatten(-2), boxes.new_zeros(*boxes.shape[:-2], 1)], -1)
    span = coordinates.amax(-1, keepdim=True)[..., None] + 1
    shift = torch.stack([labels % 32, labels // 32], -1) * span  # 2-D offsets stay small for float32.
    return boxes + torch.cat([shift, shift], -1)


def apply_nms(boxes: Tensor, scores: Tensor, threshold: float, max_count: int | None) -> Tensor:
    """Class-agnostic NMS on (D, 4) xyxy `boxes`. Return up to `max_count` kept indices, by descending score."""
    from torchvision.ops import nms  # Importing torchvision takes seconds.

    if not torch.compiler.is_exporting() and max_count and boxes.is_cpu:
        # A box never suppresses one with a higher score, so NMS on a prefix suffices if it keeps `max_count`.
        order, count = scores.argsort(descending=True, stable=True), 2 * max_count
        while count < len(order):
            prefix = order[:count]
            kept = prefix[nms(boxes[prefix], scores[prefix], threshold)]
            if len(kept) >= max_count:
                return kept[:max_count]
            count *= 2
    kept = nms(boxes, scores, threshold)
    return kept if max_count is None else kept[:max_count]


def apply_score_voting(kept: Detections, candidates: Detections, consensus: float = 0.0) -> Detections:
    """PAA's score voting: replace each `kept` box by the weighted mean of the overlapping `candidates` of its class.

    Each score is multiplied by (n / (n + 1)) ** `consensus`, where n is the total weight of the votes divided by
    the score. That ranks a box with many votes above an isolated one. PAA uses `consensus=0`.
    The order of `kept` is preserved. Both arguments may be padded batches, with score 0 in the padding.
    """
    embeddings, means, totals = embed_boxes(candidates.boxes), [], []
    for chunk in _split_into_chunks(kept, candidates):
        overlap = _compute_same_class_iou(chunk, candidates)
        kernel = (overlap - 1).square_().div_(-_VOTE_SIGMA).exp_()
        weight = kernel.mul_(candidates.scores[..., None, :]).mul_(overlap.gt_(_VOTE_MIN_IOU))
        totals.append(weight.sum(-1))
        means.append(weight @ embeddings / totals[-1][..., None])
    total = torch.cat(totals, -1)
    scores = kept.scores * (total / (total + kept.scores)) ** consensus
    return Detections(decode_embeddings(torch.cat(means, -2)), scores, kept.labels)


def apply_soft_voting(detections: Detections, threshold: float = 0.65, min_score: float = 0.05) -> Detections:
    """Merge the detections of several augmented copies of an image, by ATSS's soft voting.

    Each box that NMS keeps at the IoU `threshold` becomes the score-weighted mean of itself and the boxes that it
    suppressed. A suppressed box is also returned, with its score times (1 - IoU), if this product reaches `min_score`.
    """
    if not len(detections):
        return detections
    kept = detections[apply_class_nms(detections, threshold)]
    (group, overlap), weight = (
        assign_to_kept_boxes(detections, kept, threshold),
        detections.scores[:, None],
    )
    terms = torch.cat([embed_boxes(detections.boxes) * weight, weight], 1)
    sums = terms.new_zeros(len(kept), terms.shape[1]).index_add_(0, group, terms)
    merged = Detections(decode_embeddings(sums[:, :-1] / sums[:, -1:]), kept.scores, kept.labels)
    decayed = Detections(detections.boxes, detections.scores * (1 - overlap), detections.labels)
    return Detections.cat([merged, decayed[decayed.scores >= min_score]])


def assign_to_kept_boxes(detections: Detections, kept: Detections, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the (D,) index of the `kept` box that suppressed each detection or equals it, and their (D,) IoU."""
    groups, overlaps = [], []
    for chunk in _split_into_chunks(detections, kept):
        overlap = _compute_same_class_iou(chunk, kept)
        # The first kept box above the threshold, or the one with the highest IoU if rounding leaves none.
        group = overlap.masked_fill(overlap > threshold, 1).argmax(1)
        groups.append(group)
        overlaps.append(overlap.gather(1, group[:, None])[:, 0])
    return torch.cat(groups), torch.cat(overlaps)


def _compute_same_class_iou(a: Detections, b: Detections) -> Tensor:
    """Return the pairwise IoU of `a` and `b`, with 0 between different classes.

    Oriented detections must be of one image, and also get 0 for an IoU of at most `_MIN_ORIENTED_IOU`.
    """
    same_class = a.labels[..., None] == b.labels[..., None, :]
    if is_oriented(a.boxes):
        rows, columns, overlap = find_overlaps(a.boxes, b.boxes, same_class, _MIN_ORIENTED_IOU)
        return overlap.new_zeros(same_class.shape).index_put((rows, columns), overlap)
    return iou(a.boxes[..., None, :], b.boxes[..., None, :, :]).mul_(same_class)


def _split_into_chunks(detections: Detections, others: Detections) -> list[Detections]:
    """Return at least one chunk of `detections`, each with a bounded number of pairs with `others`."""
    if torch.compiler.is_exporting():  # An exported graph cannot have a data-dependent loop.
        return [detections]
    *batch, count = detections.scores.shape
    is_cache_bound = others.boxes.is_cpu and not is_oriented(others.boxes)
    pair_count = _CPU_PAIRS_PER_CHUNK if is_cache_bound else _PAIRS_PER_CHUNK
    rows, images = max(1, pair_count // max(1, others.scores.numel())), [slice(None)] * len(batch)
    return [detections[*images, start : start + rows] for start in range(0, max(1, count), rows)]
