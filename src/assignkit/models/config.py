"""The settings of a detector: its layers and its post-processing."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from assignkit.options import Fraction, NonNegativeInt, PositiveFloat, PositiveInt

Norm = Literal["batch", "group", "none"]


class NetworkConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The layers of a detector.

    Args:
        backbone: Any timm model that can return feature maps.
        pretrained: Initialize the backbone with its published weights.
        freeze_stride: A pretrained backbone is frozen up to this stride; 0 trains all of it.
        freeze_norm: Freeze all BatchNorm layers of a pretrained backbone.
        align_patches: Resize the input of a backbone whose patch size does not divide 32, such as 14, so that
            a patch covers 16 pixels. False pads it, which shifts the features by up to one patch.
        learn_upsampling: Compute a level that is finer than the backbone's maps, as those of a ViT, by a transposed
            convolution (ViTDet, arXiv 2203.16527). False repeats the nearest features.
        strides: The strides of the FPN levels. Empty: chosen from the input size when training starts.
        channels: The number of channels in the FPN and the head.
        pyramid_norm: The normalization after each convolution of the FPN.
        extra_from: The input of the first level beyond stride 32: P5 ("pyramid") or C5 ("backbone").
        depth: The number of convolutions in each tower of the head.
        shared_tower: Use one tower for classification and regression, instead of one each.
        head_norm: The normalization in the towers. BatchNorm has separate statistics per level.
        output_kernel: The kernel size of the layers that output logits and boxes.
        distances: The activation that turns a point's outputs into distances to the sides of its box.
        anchor_scale: The side of the smallest anchor, in strides. None: the method's value.
        anchor_octaves: The number of anchor scales per octave. None: the method's value.
        anchor_ratios: The anchors' aspect ratios, height over width. None: the method's value.
        meta_anchor: Generate the output layers from each anchor's shape; with "features", also from the image.
        anchor_jitter: With `meta_anchor`, the maximum random change of the anchors' log sizes in a training step.
    """

    backbone: str = "mobilenetv3_large_100.ra_in1k"
    pretrained: bool = True
    freeze_stride: Literal[0, 2, 4, 8, 16, 32] = 8
    freeze_norm: bool = True
    align_patches: bool = True
    learn_upsampling: bool = False
    strides: tuple[Literal[4, 8, 16, 32, 64, 128], ...] = ()
    channels: PositiveInt = 64
    pyramid_norm: Norm = "batch"
    extra_from: Literal["pyramid", "backbone"] = "pyramid"
    depth: NonNegativeInt = 2
    shared_tower: bool = True
    head_norm: Norm = "batch"
    output_kernel: Literal[1, 3] = 1
    distances: Literal["exp", "relu"] = "exp"
    anchor_scale: PositiveFloat | None = None
    anchor_octaves: Annotated[int, Meta(ge=1, le=16)] | None = None
    anchor_ratios: Annotated[tuple[PositiveFloat, ...], Meta(min_length=1, max_length=16)] | None = None
    meta_anchor: bool | Literal["features"] = False
    anchor_jitter: Fraction = 0.5

    def __post_init__(self) -> None:
        if any(coarse != 2 * fine for fine, coarse in zip(self.strides, self.strides[1:], strict=False)):
            raise ValueError(f"each stride must be twice the one before, got {list(self.strides)}")
        if self.strides and self.strides[0] > 32:
            raise ValueError(f"the finest stride must be at most 32, got {self.strides[0]}")


class DetectConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The post-processing of predictions.

    Args:
        min_score: The confidence threshold. Keep it low for evaluation, since AP counts every detection.
        candidates: The maximum number of (prior, class) pairs per level before NMS; at least `max_detections`.
        nms_iou: The IoU threshold of NMS. None: the method's value.
        voting: After NMS, replace each box by the weighted mean of the overlapping boxes. None: the method's value.
        consensus: The exponent by which voting lowers the score of a box with few votes. 0 disables that.
    """

    min_score: Fraction = 0.01
    candidates: PositiveInt = 1000
    nms_iou: Fraction | None = None
    voting: bool | None = True
    consensus: Fraction = 0.5
