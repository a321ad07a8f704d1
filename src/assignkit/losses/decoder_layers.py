"""The losses of a DETR's L decoder layers, computed together: each function returns one value per layer."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision.ops import box_convert

from assignkit.losses.matched_class_loss import (
    ClassLossName,
    compute_class_targets,
    create_matched_class_loss,
)
from assignkit.losses.terms import ClassTerm
from assignkit.ops.boxes import giou, iou
from assignkit.structures import Pairs

TEMPERATURE = 5.0  # of D-FINE's distillation


def convert_softmax_to_log_odds(logits: Tensor) -> Tensor:
    """Return (..., C) logits whose sigmoids equal the softmax of (..., C + 1) `logits`, without its last class."""
    log_probabilities = logits.float().log_softmax(-1)[..., :-1].clamp(max=-1e-7)
    return log_probabilities - log_probabilities.expm1().neg().log()


class MatchedLayers:
    """The predicted boxes of L layers with their matches. Unless stated otherwise, losses are sums over the batch.

    Args:
        boxes: (L, B, Q, 4) float32 (cx, cy, w, h), relative to the image.
        targets, labels: (G, 4) the objects' boxes in that format, and (G,) their classes.
        owner, slot: (P,) each match's object, and its query's index in the flattened (L, B, Q).
    """

    def __init__(self, boxes: Tensor, targets: Tensor, labels: Tensor, owner: Tensor, slot: Tensor) -> None:
        self.boxes, self.targets, self.labels, self.owner, self.slot = boxes, targets, labels, owner, slot
        self.shape, self.layer_size = boxes.shape[:3], boxes.shape[1] * boxes.shape[2]

    @cached_property
    def _matched_boxes(self) -> Tensor:
        """(2, P, 4) the predicted and the target boxes."""
        return torch.stack([self.boxes.flatten(0, 2).index_select(0, self.slot), self.targets[self.owner]])

    @cached_property
    def _corners(self) -> tuple[Tensor, ...]:
        return box_convert(self._matched_boxes, "cxcywh", "xyxy").unbind()

    @cached_property
    def _iou(self) -> Tensor:
        return iou(*(corners.detach() for corners in self._corners))

    def _sum_per_layer(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.shape[0]).index_add(0, self.slot // self.layer_size, values)

    def select_layers(self, start: int, stop: int) -> MatchedLayers:
        """Return the layers from `start` to `stop`, exclusive."""
        (index,) = ((self.slot >= start * self.layer_size) & (self.slot < stop * self.layer_size)).nonzero().T
        slot = self.slot[index] - start * self.layer_size
        return MatchedLayers(self.boxes[start:stop], self.targets, self.labels, self.owner[index], slot)

    def merge_matches(self) -> MatchedLayers:
        """Match each query in every layer to its most frequent object, as DEIM does. `argsort` orders the ties."""
        object_count = max(1, len(self.labels))
        keys, counts = (
            (self.slot % self.layer_size * object_count + self.owner).cpu().unique(return_counts=True)
        )
        image_sizes = (keys // (object_count * self.shape[2])).bincount(minlength=1).tolist()
        ranks = torch.cat([image.argsort(descending=True).argsort() for image in counts.split(image_sizes)])
        slot, query = (keys // object_count).unique(return_inverse=True)
        best = torch.zeros_like(slot).scatter_reduce_(
            0, query, ranks * object_count + keys % object_count, "amin", include_self=False
        )
        slot, owner = slot.to(self.slot.device), best.to(self.slot.device) % object_count
        slot = slot + torch.arange(self.shape[0], device=slot.device)[:, None] * self.layer_size
        return MatchedLayers(
            self.boxes, self.targets, self.labels, owner.repeat(self.shape[0]), slot.flatten()
        )

    def compute_cross_entropies(self, logits: Tensor, no_object_weight: float) -> Tensor:
        """Return the weighted mean softmax loss of (L, B, Q, C + 1) `logits`, whose last class is the background."""
        labels = self.slot.new_full((self.shape.numel(),), logits.shape[3] - 1)
        labels[self.slot] = self.labels[self.owner]
        weight = (
            logits.new_full(labels.shape, no_object_weight).index_fill_(0, self.slot, 1).view(len(logits), -1)
        )
        losses = cross_entropy(logits.flatten(0, 2), labels, reduction="none").view_as(weight)
        return (losses * weight).sum(1) / weight.sum(1)

    def compute_class_losses(self, logits: Tensor, name: ClassLossName, alpha: float, gamma: float) -> Tensor:
        """Return the class loss `name` of (L, B, Q, C) `logits`."""
        rows, one, image = logits.flatten(0, 1), logits.new_ones(()), self.slot // self.shape[2]
        term = ClassTerm(
            logits=rows,
            pairs=Pairs(self.owner, self.slot % self.shape[2], self.slot),
            entry=self.labels[self.owner].add(self.slot, alpha=logits.shape[3]),
            target=compute_class_targets(name, self._iou, image, len(rows)),
            loss_mask=one,
            class_loss=create_matched_class_loss(name, alpha, gamma),
            scale=one,
        )
        return term.compute_per_prior().view(len(logits), -1).sum(1)

    def compute_box_losses(self) -> tuple[Tensor, Tensor]:
        """Return the L1 and the GIoU losses."""
        l1 = torch.sub(*self._matched_boxes).abs().sum(1)
        return self._sum_per_layer(l1), self._sum_per_layer(1 - giou(*self._corners))

    def compute_localization_losses(self, logits: Tensor, references: Tensor, offsets: Tensor) -> Tensor:
        """Return D-FINE's cross-entropy on the two bins around each target side, weighted by the IoU.

        Args:
            logits: (L, B, Q, 4 * K) over the offsets of the left, top, right and bottom from the reference box.
            references: (L, B, Q, 4) the reference boxes, in the format of `boxes`.
            offsets: (K,) each bin's offset in ascending order, as a fraction of the reference's side.
        """
        (center, size), targets = (
            references.detach().flatten(0, 2)[self.slot].chunk(2, 1),
            self._corners[1].detach(),
        )
        offset = (
            torch.cat([center - targets[:, :2], targets[:, 2:] - center], 1) / (size.repeat(1, 2) + 1e-16)
            - 0.5
        )
        left = (torch.bucketize(offset, offsets, right=True) - 1).clamp_(0, len(offsets) - 2)
        fraction = ((offset - offsets[left]) / (offsets[left + 1] - offsets[left])).clamp_(0, 1)
        rows = logits.flatten(0, 2).index_select(0, self.slot).unflatten(1, (4, -1)).log_softmax(2)
        low, high = rows.gather(2, torch.stack([left, left + 1], 2)).unbind(2)
        return self._sum_per_layer(low.lerp(high, fraction).sum(1) * -self._iou)

    def compute_distillation_losses(self, logits: Tensor, teacher: Tensor, teacher_classes: Tensor) -> Tensor:
        """Return D-FINE's mean KL divergence of (L, B, Q, 4 * K) `logits` from (B, Q, 4 * K) `teacher`.

        A matched query is weighted by its IoU, and an unmatched query by its highest score in the (B, Q, C) logits
        `teacher_classes`. The means of the two groups are weighted by the square roots of their sizes.
        """
        student, teacher = (
            (x / TEMPERATURE).unflatten(-1, (4, -1)).log_softmax(-1) for x in (logits, teacher.detach())
        )
        weight = teacher_classes.detach().amax(2).sigmoid().flatten().repeat(len(logits))
        is_matched = torch.zeros_like(weight).index_fill_(0, self.slot, 1)
        losses = (teacher.exp() * (teacher - student)).sum(-1).mean(-1).flatten()
        losses = losses * weight.index_copy_(0, self.slot, self._iou) * TEMPERATURE**2
        masks = torch.stack([is_matched, 1 - is_matched]).view(2, len(logits), -1)
        roots = masks.sum(2).sqrt()
        return ((losses.view(len(logits), -1) * masks).sum(2) / roots.clamp(min=1)).sum(0) / roots.sum(0)
