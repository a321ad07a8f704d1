"""Ultralytics' YOLO models for detection, segmentation, pose and oriented boxes, and its RT-DETR."""

from typing import Any

from ultralytics.engine.model import Model

from assignkit.adapters.attachment import Attachment
from assignkit.adapters.patching import Adapter, wrap_method
from assignkit.adapters.ultralytics.criterion import Criterion
from assignkit.adapters.ultralytics.network import NetworkAdapter
from assignkit.adapters.ultralytics.training import YOLOAdapter, train_attached, tune_unless_attached

__all__ = ["Criterion"]


def create_adapter(model: Any, method: str | None, **options: Any) -> Adapter:
    """Return the verified adapter of a `YOLO` or `RTDETR` object, or of a bare network."""
    options["method"] = method
    wrap_method(Model, "train", train_attached)
    wrap_method(Model, "tune", tune_unless_attached)
    if isinstance(model, Model):
        return YOLOAdapter(model, NetworkAdapter(model.model, Attachment({}), options).verify_loss())
    return NetworkAdapter(model, Attachment({}), options).verify_loss()
