"""The losses of Fast (arXiv 1504.08083), Faster (1506.01497) and Mask R-CNN (1703.06870), and IoU-Net (1807.11590)."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from assignkit import ops
from assignkit.errors import InputError
from assignkit.losses.distributed import compute_normalizer
from assignkit.losses.positives import Positives
from assignkit.losses.terms import BCE, MaskTerm, Term, compute_bce
from assignkit.methods.maxiou import MaxIoU
from assignkit.options import NonNegativeFloat

RPN_STDS = (1.0, 1.0, 1.0, 1.0)
ROI_STDS = (0.1, 0.1, 0.2, 0.2)
RPN_BETA = 1 / 9


def _compute_box_loss(pair: ops.PairView, stds: tuple[float, ...], beta: float) -> Tensor:
    return ops.compute_smooth_l1(ops.compute_delta_errors(pair, stds), beta)


def _create_sampled_terms(positives: Positives, stds: tuple[float, ...], beta: float) -> dict[str, Term]:
    """Return cross-entropy and smooth L1 on the deltas, both divided by the number of sampled priors."""
    sample_count = compute_normalizer(positives.loss_mask.expand(positives.scene.shape).sum())
    box_losses = positives.evaluate(_compute_box_loss, stds=stds, beta=beta)
    return {
        "cls": positives.create_class_term(BCE, sample_count),
        "bbox": positives.create_box_term(box_losses, normalizer=sample_count),
    }


def compute_rpn_terms(positives: Positives) -> dict[str, Term]:
    """Return the terms "cls" and "bbox" of the region proposal network, for the positives of any hard method."""
    return _create_sampled_terms(positives, RPN_STDS, RPN_BETA)


@dataclass(frozen=True, kw_only=True)
class RoIAssigner(MaxIoU):
    """The second stage: MaxIoU on proposals, softmax scores, and a mask loss if there are `Predictions.masks`."""

    beta: NonNegativeFloat = 1.0

    supports_softmax = True

    @classmethod
    def from_threshold(cls, threshold: float, **options: Any) -> Self:
        """Return the assigner whose positives have an IoU of at least `threshold`. All other RoIs are background."""
        return cls(high=threshold, low=threshold, low_quality=None, **options)

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        terms, masks = _create_sampled_terms(positives, ROI_STDS, self.beta), positives.scene.predicted.masks
        if masks is None:
            return terms
        pairs = positives.pairs
        logits = masks[positives.scene.objects.image[pairs.owner], pairs.fill_padding(pairs.prior, 0)].float()
        targets, has_mask = compute_mask_targets(positives, logits.shape[-1])
        losses = compute_bce(logits, targets).mean((1, 2)) * has_mask
        return terms | {"mask": MaskTerm(losses=losses, scale=has_mask / compute_normalizer(has_mask.sum()))}


def _get_prior_box(pair: ops.PairView) -> Tensor:
    return pair.prior_box


@torch.no_grad()
def compute_mask_targets(positives: Positives, resolution: int) -> tuple[Tensor, Tensor]:
    """Resample each positive's object mask on its RoI.

    Returns:
        (P, resolution, resolution) targets of 0 or 1; and (P,) 1 if the object has a mask, 0 if not or at padding.
    """
    masks = positives.scene.objects.masks
    if masks is None:
        raise InputError("Predictions.masks is set, but Objects.masks is None.")
    rois, boxes = (
        positives.evaluate(function)[..., None] for function in (_get_prior_box, ops.get_object_box)
    )
    bin_centers = (torch.arange(resolution, device=masks.device) + 0.5) / resolution
    pixels = rois[:, :2].lerp(rois[:, 2:], bin_centers)
    x, y = ((pixels - boxes[:, :2]) / (boxes[:, 2:] - boxes[:, :2]) * 2 - 1).nan_to_num_(0).unbind(1)
    points = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), -1)
    source = masks[positives.pairs.owner, None].float() / (255 if masks.dtype == torch.uint8 else 1)
    values = grid_sample(source, points, align_corners=False)[
        :, 0
    ]  # Zero padding gives 0.5 on the box's edge.
    return (values >= 0.5).float(), ((source > 0).flatten(1).any(1) & positives.pairs.mask).float()


@dataclass(frozen=True, kw_only=True)
class IoUHeadAssigner(RoIAssigner):
    """IoU-Net's third stage: each RoI's single logit regresses its IoU, mapped from [0.5, 1] to [-1, 1]."""

    def compute_iou_loss(self, pair: ops.PairView) -> Tensor:
        """Return the smooth L1 loss of the predicted IoU."""
        target = 4 * ops.iou(pair.prior_box, pair.object_box) - 3
        return ops.compute_smooth_l1(pair.class_logit - target, self.beta)

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        return {"iou": positives.compute_mean(positives.evaluate(self.compute_iou_loss))}
