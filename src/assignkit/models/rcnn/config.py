"""The settings of the two-stage models."""

from typing import Annotated

from msgspec import Meta, Struct

from assignkit.options import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt


class RcnnConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The proposals, the sampler and the heads of an R-CNN. Counts are per image.

    Args:
        candidates: The number of top-scoring anchors per level that enter the proposal NMS. It is raised to the
            number of proposals if that is larger.
        proposal_iou: The IoU threshold of the proposal NMS.
        train_proposals: The number of proposals kept after that NMS in training.
        test_proposals: The number of proposals kept in inference. It is raised to `max_detections` if that is larger.
        iou: The minimum IoU of a positive RoI with its object.
        batch: The number of RoIs sampled for the second stage.
        fraction: The maximum fraction of positives among the sampled RoIs.
        pooled: The output size of RoIAlign for the box head, in bins per side.
        hidden: The width of the box head's two fully connected layers.
        class_boxes: Regress one box per class instead of a class-agnostic box.
        beta: The transition point of the second stage's smooth L1 loss.
        mask_pooled: The output size of RoIAlign for the mask head. Masks have twice this resolution.
        mask_depth: The number of convolutions in the mask head.
        mask_channels: The number of channels of the mask head's convolutions.
        jittered: The number of jittered ground-truth boxes that train IoU-Net's head.
        guided: Rank boxes in IoU-Net's NMS by predicted IoU instead of class score.
        refine_steps: The maximum number of gradient ascent steps on a detection's predicted IoU.
    """

    candidates: PositiveInt = 500
    proposal_iou: Fraction = 0.7
    train_proposals: PositiveInt = 256
    test_proposals: PositiveInt = 300
    iou: Annotated[float, Meta(gt=0, le=1)] = 0.5
    batch: PositiveInt = 128
    fraction: Fraction = 0.5
    pooled: PositiveInt = 5
    hidden: PositiveInt = 192
    class_boxes: bool = False
    beta: NonNegativeFloat = 0.11
    mask_pooled: PositiveInt = 14
    mask_depth: NonNegativeInt = 2
    mask_channels: PositiveInt = 32
    jittered: PositiveInt = 64
    guided: bool = True
    refine_steps: NonNegativeInt = 5
