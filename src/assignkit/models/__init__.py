"""Detectors. Each is built for a `Method`, and returns one named `Scene` per stage."""

from functools import partial

import torch

from assignkit.errors import InputError, create_unknown_name_error
from assignkit.methods import create_method
from assignkit.models.config import DetectConfig, NetworkConfig
from assignkit.models.dense import BOX_CODERS, DenseDetector
from assignkit.models.detections import Detections
from assignkit.models.detector import Detector
from assignkit.models.detr import build as detr
from assignkit.models.model_spec import ModelSpec
from assignkit.models.nms_free import NmsFreeDetector
from assignkit.models.rcnn import build as rcnn
from assignkit.structures import Method

__all__ = [
    "MODEL_SPECIFIC_SETTINGS",
    "DetectConfig",
    "Detections",
    "Detector",
    "ModelSpec",
    "NetworkConfig",
    "create_model",
    "create_model_method",
]


def _create_dense_model(name: str, spec: ModelSpec) -> Detector:
    return (NmsFreeDetector if spec.nms_free else DenseDetector)(BOX_CODERS[name], spec)


_MODEL_FACTORIES = (
    {name: partial(_create_dense_model, name) for name in BOX_CODERS} | rcnn.MODELS | detr.MODELS
)
# The prefix of each setting that only some models read, and the names of those models.
MODEL_SPECIFIC_SETTINGS = {
    "rcnn.": list(rcnn.MODELS),
    "detr.": list(detr.MODELS),
    "network.meta_anchor": ["retinanet"],
    "oriented": list(BOX_CODERS),
    "nms_free": list(BOX_CODERS),
}


def create_model_method(model: str, method: str, weighting: str | None) -> Method:
    """Return the `Method` that `model` is built for.

    Args:
        model: A model name, such as "fcos".
        method: A method name with its options, such as "atss:topk=5".
        weighting: A weighting in the same form, or None.

    Raises:
        InputError: If the three cannot be combined. The message lists the valid combinations.
    """
    if model in rcnn.MODELS:
        return rcnn.create_model_method(model, method, weighting)
    if model in detr.MODELS and weighting is not None:
        others = ", ".join([*BOX_CODERS, *rcnn.MODELS])
        raise InputError(
            f"{model} takes no weighting, only the method hungarian. A weighting can be used with: {others}."
        )
    return create_method(method, weighting=weighting)


def create_model(name: str, spec: ModelSpec) -> Detector:
    """Return the model `name`, such as "fcos", with the head that `spec.method` requires."""
    if name not in _MODEL_FACTORIES:
        raise create_unknown_name_error("model", name, _MODEL_FACTORIES)
    if not spec.network.strides:
        raise InputError("NetworkConfig.strides is empty. Give the FPN's strides, such as (8, 16, 32).")
    with torch.inference_mode(False):  # `Backbone` inspects the autograd graph of a forward pass.
        return _MODEL_FACTORIES[name](spec)
