"""Migration of run files from earlier formats. It runs in memory: a resumed run then writes the current format."""

import re
from typing import Any

from assignkit.data.readers.source import normalize_class_name
from assignkit.options import parse_name_and_options

FORMAT = 2

# The settings that a format 1 config may lack, with the values that reproduce its behavior. They are literals, so
# that the defaults and presets are free to change.
_FORMAT_1_SETTINGS: dict[str, Any] = {
    "weighting": None,
    "proposals": [],
    "steps": None,
    "eval_every": 1,
    "cuda_graph": True,
    "network": {
        "anchor_scale": None,
        "anchor_octaves": None,
        "anchor_ratios": None,
        "meta_anchor": False,
        "anchor_jitter": 0.5,
    },
    "optim": {"beta2": 0.99, "drops": [2 / 3, 8 / 9]},
    "rcnn": {
        "candidates": 500,
        "proposal_iou": 0.7,
        "train_proposals": 256,
        "test_proposals": 300,
        "iou": 0.5,
        "batch": 128,
        "fraction": 0.5,
        "pooled": 5,
        "hidden": 192,
        "class_boxes": False,
        "beta": 0.11,
        "mask_pooled": 14,
        "mask_depth": 2,
        "mask_channels": 32,
        "jittered": 64,
        "guided": True,
        "refine_steps": 5,
    },
    "detr": {
        "weights": None,
        "top_down": True,
        "encoder_layers": 3,
        "decoder_layers": 1,
        "heads": 4,
        "points": 2,
        "feedforward": 128,
        "dropout": 0.0,
        "queries": None,
        "min_queries": 100,
        "extra_queries": 200,
        "query_source": None,
        "reference_source": None,
        "refine": True,
        "share_head": True,
        "class_agnostic": False,
        "dense_method": None,
        "offset_lr": None,
    },
}

# The settings that were added within format 2, with the values that reproduce the behavior of a run without them.
_ADDED_SETTINGS: dict[str, Any] = {
    "weights": None,
    "oriented": False,
    "nms_free": False,
    "early_stopping": None,
    "trackers": [],
    "augment": {"vertical_flip": 0.0, "quarter_turn": 0.0, "rotation": 0.0, "rotation_probability": 0.5},
    "network": {"learn_upsampling": False},
}


def fill_added_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the nested settings of a saved config, plus the settings that were introduced after it was written."""
    groups = {
        name: added | config[name] for name, added in _ADDED_SETTINGS.items() if isinstance(added, dict)
    }
    return _ADDED_SETTINGS | config | groups


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a format 1 run.json in format 2."""
    return (
        {"data": None}
        | metadata
        | {
            "format": 2,
            "classes": [normalize_class_name(name) for name in metadata["classes"]],
            "fingerprint": None,
            "split": None,
            "pixel_format": {"legacy": True},
        }
    )


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the nested settings of a format 1 config in format 2.

    A setting that format 2 adds differs from its default only where that changes the behavior, so that `compare`
    still recognizes the runs that a new config would reproduce. The migration is idempotent, because a kill can
    leave a rewritten config.yaml beside a format 1 run.json.
    """
    config = _FORMAT_1_SETTINGS | fill_added_settings(config)
    for group in ("network", "optim", "rcnn", "detr"):
        config[group] = _FORMAT_1_SETTINGS[group] | config[group]
    network, detr = config["network"], config["detr"]

    config["method"] = _pin_released_mal_bag_size(config["method"])
    detr["dense_method"] = detr["dense_method"] and _pin_released_mal_bag_size(detr["dense_method"])

    default_reference_source = {"deformable-detr": "learned", "efficient-detr": "dense"}.get(config["model"])
    learns_references = (
        default_reference_source and (detr["reference_source"] or default_reference_source) == "learned"
    )
    detr.setdefault("reference_lr", 1.0 if learns_references else 0.1)

    patch_size = re.search(r"patch(\d+)", network["backbone"])
    is_aligned = (
        32 % int(patch_size[1]) == 0 if patch_size else not network["backbone"].startswith("convmixer")
    )
    network.setdefault("align_patches", is_aligned)
    return config


def _pin_released_mal_bag_size(method: str) -> str:
    """Append topk=50, its format 1 default, to the released variant of MAL."""
    name, options = parse_name_and_options(method)
    uses_default = name == "mal" and options.get("variant") == "released" and "topk" not in options
    return f"{method},topk=50" if uses_default else method
