"""A trained detector, loaded from its run directory."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from assignkit.errors import report_out_of_memory
from assignkit.methods import Loss
from assignkit.models import Detector, ModelSpec, create_model, create_model_method
from assignkit.runs.config import Config
from assignkit.runs.device import select_device
from assignkit.runs.run_directory import RunDirectory, RunMetadata
from assignkit.runs.settings import merge_settings, resolve_loaded
from assignkit.structures import Method


@dataclass(frozen=True, eq=False)
class Run:
    """A model with its config, its loss and the metadata of its dataset.

    Attributes:
        loss: The method's loss, with its learned parameters. `loss.assign(scene)` returns its assignment.
        path: The directory or file that it was loaded from, if any.
    """

    config: Config
    metadata: RunMetadata
    method: Method
    model: Detector
    loss: Loss
    path: Path | None = None

    @classmethod
    def create(cls, config: Config, metadata: RunMetadata, *, download: bool) -> "Run":
        """Return an untrained run. `download` allows fetching pretrained weights."""
        method = create_model_method(config.model, config.method, config.weighting)
        class_count = len(metadata.classes)
        spec = ModelSpec(
            method=method,
            num_classes=class_count,
            network=config.network,
            detr=config.detr,
            rcnn=config.rcnn,
            oriented=config.oriented,
            nms_free=config.nms_free,
            classes=metadata.classes,
            max_objects=metadata.max_detections,
            download=download,
        )
        model = create_model(config.model, spec)
        return cls(config, metadata, method, model, model.create_loss(method, class_count))

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in label order."""
        return self.metadata.classes

    @property
    def device(self) -> torch.device:
        """The device of the model's parameters."""
        return next(self.model.parameters()).device

    def create_module_dict(self) -> nn.Module:
        """Return the model and the loss as one module, whose state dict is the weights file."""
        return nn.ModuleDict({"model": self.model, "loss": self.loss})


@report_out_of_memory("the size of the model", "the memory that other processes use")
def load(run: str | Path, device: str = "auto", **settings: Any) -> Run:
    """Load the best weights of a run for inference, without network access.

    Args:
        run: The run directory.
        device: "auto", "cpu", "cuda" or "mps".
        settings: Overrides of the settings that the weights do not depend on: `eval_size`, `detect`, the inference
            settings of an R-CNN, and the anchors of a model with `meta_anchor`.

    Returns:
        The run, with its model on `device` and in eval mode.
    """
    directory = RunDirectory(run)
    config, metadata = directory.read_settings()
    loaded = Run.create(resolve_loaded(config, merge_settings(None, settings)), metadata, download=False)
    directory.read_weights(loaded.create_module_dict())
    loaded.create_module_dict().to(select_device(device)).eval()
    return replace(loaded, path=Path(run).absolute())
