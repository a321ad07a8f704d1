"""Initializes `detr` from a checkpoint in transformers' format, such as facebook/detr-resnet-50."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.models.detr.model import Detr
from assignkit.models.model_spec import ModelSpec

_QUERIES, _CLASSES = "queries.position.weight", "heads.classes.0"
_RENAMES = [
    (r"^model\.backbone\.(conv_encoder\.)?model\.", "neck.backbone.body."),
    (r"^model\.input_projection", "neck.blocks.0.0"),
    (r"^model\.query_position_embeddings\.weight", _QUERIES),
    (r"^model\.decoder\.layernorm", "transformer.norm"),
    (r"^model\.(encoder|decoder)\.layers", r"transformer.\1"),
    (r"(coder\.\d+)\.fc", r"\1.mlp.fc"),
    (r"\.out_proj\.", ".o_proj."),
    (r"^class_labels_classifier", _CLASSES),
    *((rf"^bbox_predictor\.layers\.{i}", f"heads.boxes.0.{2 * i}") for i in range(3)),
]
_SKIPPED_KEYS = ("num_batches_tracked", "neck.backbone.mean", "neck.backbone.std")
_NEW_QUERY_NOISE = 0.3  # relative to the standard deviation of the trained queries


def load_checkpoint(source: str, model: Detr, spec: ModelSpec) -> None:
    """Load the checkpoint `source`, a hub name or a directory, adapted to the classes and queries of `model`."""
    settings, saved = _read_checkpoint(source)
    weights = {
        _rename_key(name): tensor for name, tensor in saved.items() if not name.endswith(_SKIPPED_KEYS)
    }
    expected = {
        name: tensor for name, tensor in model.state_dict().items() if not name.endswith(_SKIPPED_KEYS)
    }
    heads = spec.detr.heads
    fixed_settings = {  # settings that do not affect the shapes of the weights
        "encoder_attention_heads": heads,
        "decoder_attention_heads": heads,
        "activation_function": "relu",
        "dilation": False,
    }
    differences = [name for name, value in fixed_settings.items() if settings.get(name, value) != value]
    differences += sorted(weights.keys() ^ expected.keys())
    if not differences:
        weights[_QUERIES] = _resize_queries(weights[_QUERIES], model.queries.count)
        known = {str(name).casefold(): int(row) for row, name in settings.get("id2label", {}).items()}
        names = spec.classes or ("",) * spec.num_classes
        for key in (f"{_CLASSES}.weight", f"{_CLASSES}.bias"):
            weights[key] = _remap_classes(weights[key], [known.get(name.casefold()) for name in names])
        differences = [name for name, tensor in expected.items() if tensor.shape != weights[name].shape]
    if differences:
        raise InputError(
            f"The checkpoint {source} is incompatible with this model: they differ in {differences[0]}. "
            "--preset pretrained has the layers of facebook/detr-resnet-50; override the settings that differ."
        )
    model.load_state_dict(weights, strict=False)


def _read_checkpoint(source: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    from huggingface_hub import hf_hub_download  # slow to import, and only needed here

    try:
        settings, weights = (
            Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))
            for name in ("config.json", "model.safetensors")
        )
        return dict(json.loads(settings.read_bytes())), safetensors.torch.load_file(weights)
    except Exception as error:  # The hub's client and the parsers have many error types and no common base.
        raise InputError(
            f"Could not read detr.weights={source}: {' '.join(str(error).split())}\n"
            "Give a name on the Hugging Face hub, or a directory with config.json and model.safetensors."
        ) from error


def _rename_key(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _resize_queries(trained: Tensor, count: int) -> Tensor:
    """Return `count` query embeddings. Rows beyond `len(trained)` are copies of `trained` with added noise."""
    queries = trained[torch.arange(count) % len(trained)]
    added = queries[len(trained) :]
    added += torch.randn_like(added) * trained.std() * _NEW_QUERY_NOISE
    return queries


def _remap_classes(trained: Tensor, rows: list[int | None]) -> Tensor:
    """Return the `rows` of `trained`, then its "no object" row. None, a new class, gets the mean of the class rows."""
    mean = trained[:-1].mean(0)
    return torch.stack([*(mean if row is None else trained[row] for row in rows), trained[-1]])
