"""The interface through which a framework's model runs like one of our detectors."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import replace
from math import sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from assignkit.data import Dataset
from assignkit.errors import InputError
from assignkit.inference.layout import Layout
from assignkit.models.config import DetectConfig
from assignkit.models.detection_limit import MAX_EXEMPT_COUNT, UncappedDetectConfig
from assignkit.models.detections import Detections
from assignkit.models.detector import Detector
from assignkit.structures import Assignment, Objects, Scene
from assignkit.structures.oriented import is_oriented, to_long_edge, to_oriented

if TYPE_CHECKING:
    from assignkit.adapters import Attachment

NATIVE = "native"  # the name of a framework's own assigner


class NetworkInput(NamedTuple):
    """One image as the (1, C, H, W) `pixels` that a model takes, and its `layout` in them."""

    pixels: Tensor
    layout: Layout


class FrameworkDetector(Detector):
    """Takes images at their original size, and applies the framework's own preprocessing and postprocessing.

    Detections are in the original pixels. Scenes are in the pixels of the network's input.

    Args:
        network: The framework's model. The detector modifies it, so it must be a private copy.
        path: The file or directory that it was loaded from, if any.
        size: The framework's input size in pixels.
        class_names: The name of each label. None if the model has only placeholders.

    Attributes:
        attachment: Records the scenes and assignments. It has the user's method, if one was attached.
        default_config: The framework's score threshold for evaluation.
        is_trainable: `compare` can train it from its `path`.
        is_predicting: Use the framework's defaults for prediction instead of those for validation.
    """

    default_config = DetectConfig(min_score=0.0)
    is_trainable = False

    def __init__(
        self, network: Any, path: Path | None, size: int, class_names: Sequence[str] | None, num_classes: int
    ) -> None:
        super().__init__()
        self.attachment = ensure_attached(network)
        self.attachment.progress = 1.0
        self.network, self.path, self.size = network.eval(), path, size
        self.class_names, self.num_classes = class_names, num_classes
        self.is_predicting = False

    @property
    def title(self) -> str:
        """The model's file name, or else its class name."""
        return type(self.network).__name__ if self.path is None else self.path.name

    @property
    def method_name(self) -> str:
        """The name of the method that assigns the first stage, or `NATIVE`."""
        return next(iter(self.attachment.stages.values())).name or NATIVE

    @property
    def method_text(self) -> str:
        """`method_name` with its non-default options, such as "simota:radius=1.5"."""
        stage = self.attachment.first_stage
        options = ",".join(
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in (stage.method_options if stage.name else {}).items()
        )
        return f"{self.method_name}:{options}" if options else self.method_name

    @property
    def assigner_note(self) -> str | None:
        """Which assigner is assumed and how to name another, for a checkpoint without an attached method."""
        return None

    @property
    def backbone(self) -> nn.Module:
        return self.network

    @property
    def output_layers(self) -> nn.Module:
        return self.network

    def replace(self, **attributes: Any) -> Self:
        """Return a detector with another `size` or `is_predicting`, which shares the network."""
        detector = copy(self)
        for name, value in attributes.items():
            setattr(detector, name, value)
        return detector

    def get_nms_iou(self, config: DetectConfig) -> float | None:
        """Return the IoU threshold of NMS under `config`, or None for a model without NMS."""
        return None

    def infer_labels(self, dataset: Dataset) -> Sequence[int] | None:
        """Return the label of each class of `dataset` in a model without class names; None if too few labels."""
        if set(dataset.classes) <= set(map(str, range(self.num_classes))):
            return list(map(int, dataset.classes))
        return range(len(dataset.classes)) if len(dataset.classes) <= self.num_classes else None

    def rebuild_for_classes(self, classes: Sequence[str]) -> "FrameworkDetector | None":
        """Return the model that the framework's trainer would start from for `classes`, if it can be built."""
        return None

    @abstractmethod
    def compute_layout(self, height: int, width: int) -> Layout:
        """Return the layout of an image of this size in training, without augmentation."""

    @abstractmethod
    def preprocess(self, image: Tensor) -> NetworkInput:
        """Convert a (3, H, W) uint8 RGB `image` to the model's input in training."""

    @abstractmethod
    def run_loss(self, pixels: Tensor, boxes: Tensor, labels: Tensor) -> None:
        """Run the loss on one preprocessed image with (G, 4) or (G, 5) `boxes`, so that `attachment` records it."""

    @abstractmethod
    def detect_image(self, image: Tensor, config: DetectConfig, max_detections: int) -> Detections:
        """Return the detections of a (3, H, W) uint8 RGB `image` in its pixels, with any NMS `candidates`."""

    @torch.no_grad()
    def detect(
        self,
        images: Tensor,
        image_size: Tensor,
        config: DetectConfig,
        max_detections: int,
        proposals: Tensor | None = None,
    ) -> list[Detections]:
        if isinstance(config, UncappedDetectConfig):
            max_detections = max(max_detections, MAX_EXEMPT_COUNT)
        return [
            self.detect_image(image[:, :height, :width], config, max_detections)
            for image, (height, width) in zip(images, image_size.tolist(), strict=True)
        ]

    @torch.no_grad()
    def forward(
        self,
        images: Tensor,
        image_size: Tensor,
        objects: Objects,
        progress: float | None = None,
        proposals: Tensor | None = None,
    ) -> dict[str, Scene]:
        """Run the framework's loss on a batch of one image without ignore regions, and return its scenes."""
        ((height, width),) = image_size.tolist()
        pixels, layout = self.preprocess(images[0, :, :height, :width])
        scale, offset = get_box_transform(layout, height, width, objects.boxes)
        self.run_loss(pixels, objects.boxes * scale + offset, objects.labels)
        scenes = {name: stage.scene for name, stage in self.attachment.stages.items()}
        return {name: scene for name, scene in scenes.items() if scene is not None}

    def assign(self, stage_name: str, scene: Scene) -> Assignment:
        """Assign `scene` with the model's own assigner. The last scene of `forward` gets the recorded result."""
        stage = self.attachment.stages[stage_name]
        recorded = stage.assignment if scene is stage.scene else None
        return stage.loss.assign(scene) if recorded is None else recorded


def ensure_attached(network: nn.Module) -> "Attachment":
    """Return the attachment of `network`. If it is not attached yet, attach it with its native assigner."""
    from assignkit.adapters import attach, get_attachment  # Our own models do not need the adapters.

    return get_attachment(network) or attach(network)


def normalize_boxes(boxes: Tensor, pixels: Tensor) -> Tensor:
    """Convert `boxes` to (cx, cy, w, h) as fractions of the (..., H, W) `pixels`, followed by any angle."""
    normalized = to_oriented(boxes) / boxes.new_tensor([pixels.shape[-1], pixels.shape[-2]] * 2 + [1])
    return normalized[:, : boxes.shape[1]]


def copy_network[T](network: T) -> T:
    """Return a deep copy of a user's model, with its attached method."""
    try:
        return deepcopy(network)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The {type(network).__name__} model cannot be deep-copied: {error}") from None


def get_box_transform(layout: Layout, height: int, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the offset that convert boxes of the kind of `like` from image pixels to input pixels."""
    scale = [layout.size[1] / width, layout.size[0] / height]
    if is_oriented(like):  # A letterbox keeps the aspect ratio, apart from rounding.
        side_scale = sqrt(scale[0] * scale[1])
        return like.new_tensor([*scale, side_scale, side_scale, 1]), like.new_tensor(
            [*layout.offset[::-1], 0, 0, 0]
        )
    return like.new_tensor(scale * 2), like.new_tensor(layout.offset[::-1] * 2)


def restore_boxes(detections: Detections, layout: Layout, height: int, width: int) -> Detections:
    """Convert `detections` from input pixels to those of the image, and clip upright boxes to it."""
    scale, offset = get_box_transform(layout, height, width, detections.boxes)
    if is_oriented(boxes := (detections.boxes - offset) / scale):
        return replace(detections, boxes=to_long_edge(boxes))
    return replace(detections, boxes=boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2)))
