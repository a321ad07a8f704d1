"""The presets of the transformer models."""

from typing import Any

from assignkit.training.presets.dense import RESNET50_1X

_DEFAULT: dict[str, Any] = {"method": "hungarian", "optim.output_lr": 1.0}

# The settings that the three papers have in common.
_PAPER: dict[str, Any] = RESNET50_1X | {
    "method": "hungarian",
    "size": (480, 800),
    "network.strides": (8, 16, 32, 64),
    "network.pyramid_norm": "group",
    "detr.top_down": False,
    "detr.encoder_layers": 6,
    "detr.decoder_layers": 6,
    "detr.heads": 8,
    "detr.points": 4,
    "detr.feedforward": 1024,
    "detr.dropout": 0.1,
    "detr.offset_lr": 0.1,
    "optim.name": "adamw",
    "optim.lr": 1e-4,
    "optim.backbone_lr": 0.1,
    "optim.beta2": 0.999,
    "optim.warmup_steps": 0,
    "optim.drops": (0.8,),
    "optim.clip": 0.1,
    "detect.min_score": 0.0,
}

_DETR: dict[str, Any] = _PAPER | {
    "epochs": 500,
    "batch_size": 64,
    "network.strides": (32,),
    "network.pyramid_norm": "none",
    "detr.feedforward": 2048,
    "detr.offset_lr": None,
    "detr.query_source": "zero",
    "detr.reference_source": "none",
}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "detr": {
        "default": _DEFAULT
        | {"network.strides": (16, 32), "detr.encoder_layers": 1, "detr.decoder_layers": 3},
        "paper": _DETR,
        "pretrained": _DETR
        | {
            "detr.weights": "facebook/detr-resnet-50",
            "epochs": 50,
            "batch_size": 4,
            "optim.output_lr": 10.0,
            "optim.schedule": "linear",
            "optim.warmup_steps": 30,
            "optim.average": 0.999,
        },
    },
    "deformable-detr": {
        "default": _DEFAULT | {"detr.encoder_layers": 1, "detr.decoder_layers": 3},
        "paper": _PAPER
        | {"epochs": 50, "batch_size": 32, "optim.lr": 2e-4, "detr.min_queries": 300, "detr.refine": False},
    },
    "efficient-detr": {
        "default": _DEFAULT,
        "paper": _PAPER
        | {"epochs": 36, "optim.drops": (2 / 3,), "detr.encoder_layers": 3, "detr.decoder_layers": 1},
    },
}
