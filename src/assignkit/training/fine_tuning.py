"""Starting a run from the weights of an earlier one, on other classes or with another method."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.models import MODEL_SPECIFIC_SETTINGS, NetworkConfig
from assignkit.runs.config import Config
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunDirectory
from assignkit.runs.settings import convert_to_settings, create_configured_method
from assignkit.training.presets import PRESETS

# The backbone and its FPN, which each family of models stores under another name.
_FEATURE_EXTRACTOR = re.compile(r"^model\.(rpn\.pyramid|pyramid|neck)\.")
_FEATURE_SETTINGS = (
    "backbone",
    "pretrained",
    "freeze_stride",
    "freeze_norm",
    "align_patches",
    "learn_upsampling",
    "channels",
)


def inherit_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat `settings`, with architecture defaults from the run in `settings["weights"]`, if that is set."""
    if not isinstance(settings.get("weights"), str):
        return dict(settings)
    source = RunDirectory(settings["weights"]).read_settings()[0]
    saved = convert_to_settings(source)
    _check_backbone(settings, source)
    model = source.model
    if isinstance(method := settings.get("method"), str) and method != source.method:
        default_model, detr_models = create_configured_method(method).model, MODEL_SPECIFIC_SETTINGS["detr."]
        is_dense = model not in detr_models + MODEL_SPECIFIC_SETTINGS["rcnn."]
        if is_dense or (model in detr_models) != (default_model in detr_models):
            model = default_model
    if settings.get("model", model) != source.model:
        keys = [f"network.{name}" for name in _FEATURE_SETTINGS]
        if source.preset in PRESETS.get(settings.get("model", model), ()):
            keys.append("preset")  # It sets the learning rate that suits the backbone.
    else:
        keys = ["model", "preset", *(key for key in saved if key.startswith(("network.", "rcnn.", "detr.")))]
        if not settings.keys() & {"method", "weighting"}:
            keys += ["method", "weighting"]
    keys += [
        key
        for key in ("oriented", "nms_free")
        if settings.get("model", model) in MODEL_SPECIFIC_SETTINGS[key]
    ]
    return {key: saved[key] for key in keys} | dict(settings)


def _check_backbone(settings: Mapping[str, Any], source: Config) -> None:
    """Raise InputError if the flat `settings`, or the preset that they name, select another backbone than `source`."""
    backbone, preset = settings.get("network.backbone"), str(settings.get("preset", source.preset))
    subject = "backbone"
    if backbone is None and preset != source.preset and preset in PRESETS[source.model]:
        subject = f"The backbone of the preset {preset}"
        backbone = PRESETS[source.model][preset].get("network.backbone", NetworkConfig().backbone)
    if backbone not in (None, source.network.backbone):
        raise InputError(
            f"{subject} is {backbone}, but the weights in {settings['weights']} are for "
            f"{source.network.backbone}. Omit one of the two settings."
        )


def load_initial_weights(run: Run) -> str:
    """Copy the weights of the run `run.config.weights` into `run`, and return a summary for the user.

    In a tensor with rows per class, the rows are copied for classes whose names match. All other rows, and the tensors
    that the earlier run lacks or has in another shape, keep their random initialization.
    """
    directory = RunDirectory(str(run.config.weights))
    source_config, source_metadata = directory.read_settings()
    source = {_normalize_name(name): tensor for name, tensor in directory.read_weight_tensors().items()}
    state = run.create_module_dict().state_dict()
    rows_per_class = _count_rows_per_class(run, state)
    new_tensor_count = 0
    for name, tensor in state.items():
        saved = source.get(_normalize_name(name))
        # Another model's output layers encode boxes differently, even if they have the same shape.
        if saved is None or (source_config.model != run.config.model and ".outputs." in name):
            new_tensor_count += 1
        elif name in rows_per_class:
            row_count = rows_per_class[name]
            new_tensor_count += not _copy_class_rows(
                name, saved, tensor, row_count, source_metadata.classes, run.classes
            )
        elif saved.shape == tensor.shape:
            tensor.copy_(saved)
        else:
            new_tensor_count += 1
    shared_count = len(set(run.classes) & set(source_metadata.classes))
    return (
        f"Loaded {len(state) - new_tensor_count} of {len(state)} tensors from {directory.path}. "
        f"Classes matched by name: {shared_count}; new: {len(run.classes) - shared_count}."
    )


def _normalize_name(name: str) -> str:
    return _FEATURE_EXTRACTOR.sub("features.", name).replace("loss.losses.dense.", "loss.")


def _count_rows_per_class(run: Run, state: Mapping[str, Tensor]) -> dict[str, int]:
    """Return by how many rows each tensor grows with one more class. This also covers user-defined methods."""
    metadata = msgspec.structs.replace(run.metadata, classes=(*run.classes, ""))
    larger = Run.create(run.config, metadata, download=False).create_module_dict().state_dict()
    tensors = ((name, tensor) for name, tensor in state.items() if tensor.ndim and name in larger)
    return {name: count for name, tensor in tensors if (count := len(larger[name]) - len(tensor))}


def _copy_class_rows(
    name: str,
    source: Tensor,
    target: Tensor,
    rows_per_class: int,
    source_classes: Sequence[str],
    classes: Sequence[str],
) -> bool:
    """Copy the rows of the shared classes and any background row. Return False if the layouts differ."""
    background_count = len(target) - rows_per_class * len(classes)
    if source.shape != (rows_per_class * len(source_classes) + background_count, *target.shape[1:]):
        return False
    source_rows, target_rows = (
        _get_class_rows(name, len(x), rows_per_class) for x in (source_classes, classes)
    )
    for label, class_name in enumerate(classes):
        if class_name in source_classes:
            target[target_rows[label]] = source[source_rows[source_classes.index(class_name)]]
    target[target_rows.numel() :] = source[source_rows.numel() :]
    return True


def _get_class_rows(name: str, class_count: int, rows_per_class: int) -> Tensor:
    """Return the (class_count, rows_per_class) row indices of each class in the tensor `name`."""
    rows = torch.arange(class_count * rows_per_class)
    if ".outputs.logits." in name:  # A dense head has all classes of one anchor in consecutive rows.
        return rows.view(rows_per_class, class_count).T
    if ".generators.logits." in name:  # MetaAnchor generates all kernels, then all biases.
        return torch.column_stack([rows[:-class_count].view(class_count, -1), rows[-class_count:]])
    return rows.view(class_count, rows_per_class)
