"""The presets of the two-stage models."""

from typing import Any

from assignkit.training.presets.dense import RESNET50_1X

_DEFAULT: dict[str, Any] = {
    "method": "maxiou",
    "network.depth": 1,
    "network.anchor_scale": 4.0,
    "network.anchor_octaves": 1,
}

_PAPER: dict[str, Any] = RESNET50_1X | {
    "method": "maxiou",
    "network.strides": (4, 8, 16, 32, 64),
    "network.depth": 1,
    "network.shared_tower": True,
    "network.head_norm": "none",
    "network.output_kernel": 1,
    "network.anchor_scale": 8.0,
    "network.anchor_octaves": 1,
    "optim.lr": 0.02,
    "optim.warmup_steps": 500,
    "rcnn.candidates": 2000,
    "rcnn.train_proposals": 2000,
    "rcnn.test_proposals": 1000,
    "rcnn.batch": 512,
    "rcnn.fraction": 0.25,
    "rcnn.pooled": 7,
    "rcnn.hidden": 1024,
    "rcnn.class_boxes": True,
    "rcnn.beta": 1.0,
    "rcnn.mask_depth": 4,
    "rcnn.mask_channels": 256,
}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "faster-rcnn": {"default": _DEFAULT, "paper": _PAPER},
    "fast-rcnn": {"default": _DEFAULT, "paper": _PAPER},
    "mask-rcnn": {"default": _DEFAULT | {"rcnn.fraction": 0.25}, "paper": _PAPER},
    "iou-net": {"default": _DEFAULT, "paper": _PAPER},
}
