"""The presets of the one-stage models."""

from typing import Any

# ResNet-50 with FPN on the "1x" schedule, which the papers share.
RESNET50_1X: dict[str, Any] = {
    "size": (800, 800),
    "max_size": 1333,
    "epochs": 12,
    "batch_size": 16,
    "network.backbone": "resnet50.a1_in1k",
    "network.freeze_stride": 4,
    "network.strides": (8, 16, 32, 64, 128),
    "network.channels": 256,
    "network.pyramid_norm": "none",
    "network.depth": 4,
    "network.shared_tower": False,
    "network.output_kernel": 3,
    "augment.mosaic": 0.0,
    "augment.scale": (1.0, 1.0),
    "augment.color": 0.0,
    "optim.name": "sgd",
    "optim.lr": 0.01,
    "optim.backbone_lr": 1.0,
    "optim.output_lr": 1.0,
    "optim.method_lr": 1.0,
    "optim.weight_decay": 1e-4,
    "optim.schedule": "steps",
    "optim.clip": None,
    "optim.average": 0.0,
    "detect.min_score": 0.05,
    "detect.voting": None,
    "detect.consensus": 0.0,
}

_SMALL: dict[str, Any] = {"optim.backbone_lr": 0.3}

# The model sizes, which share the default recipe. docs/models.md has the trials that chose their backbones.
_SIZES: dict[str, dict[str, Any]] = {
    "default": _SMALL,
    "small": _SMALL,
    "medium": {"network.backbone": "convnext_pico.d1_in1k", "network.channels": 96, "optim.backbone_lr": 0.1},
    "large": {
        "network.backbone": "convnext_tiny.fb_in22k",
        "network.channels": 128,
        "optim.backbone_lr": 0.05,
    },
}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "fcos": {
        **_SIZES,
        "paper": RESNET50_1X
        | {"network.head_norm": "group", "network.distances": "relu", "optim.warmup_steps": 1000},
    },
    "retinanet": {
        # With one tower for classes and boxes, the anchor-based methods converge much more slowly: docs/evidence.md.
        **{name: size | {"network.shared_tower": False} for name, size in _SIZES.items()},
        "paper": RESNET50_1X
        | {"network.head_norm": "none", "network.extra_from": "backbone", "optim.warmup_steps": 500},
    },
}
