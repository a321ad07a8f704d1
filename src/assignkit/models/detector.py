"""The interface that training and inference use for every model."""

from abc import ABC, abstractmethod
from typing import cast

from torch import Tensor, nn

from assignkit.methods import Loss
from assignkit.models.config import DetectConfig
from assignkit.models.detections import Detections
from assignkit.structures import Grid, Method, Objects, Scene


class Detector(nn.Module, ABC):
    """The base class of all models.

    `images` are (B, 3, H, W) RGB from 0 to 255, padded at the right and bottom. `image_size`, (B, 2), is each
    image's height and width without padding. `progress` is the completed fraction of training, from 0 to 1.

    Attributes:
        learns_masks: The model requires `Objects.masks`, and returns `Detections.masks`.
        needs_proposals: It requires `proposals`: (B, P, 4) pixel xyxy, by descending score, padded with zeros.
        is_oriented: Its objects, predictions and detections are oriented boxes, (..., 5).
        has_static_shapes: Its training pass never synchronizes, takes `progress` as a 0-d tensor and padded
            objects, and runs operators that depend only on its inputs' shapes. So a CUDA graph can replay it.
    """

    learns_masks = False
    needs_proposals = False
    is_oriented = False
    has_static_shapes = False

    def create_loss(self, method: Method, num_classes: int) -> Loss:
        """Return the loss module for all stages. It holds the learned parameters of `method`."""
        return cast(Loss, method.make_loss(num_classes))

    def get_grid(self, height: int, width: int) -> Grid | None:
        """Return the grid of priors for images of this padded size, on the CPU. None for a model without a grid."""
        return None

    def get_lr_factors(self) -> dict[nn.Parameter, float]:
        """Return factors on `optim.lr` for single parameters. They override `backbone_lr` and `output_lr`."""
        return {}

    @property
    @abstractmethod
    def backbone(self) -> nn.Module:
        """The submodule that may be pretrained. `optim.backbone_lr` applies to it."""

    @property
    @abstractmethod
    def output_layers(self) -> nn.Module:
        """The layers that output logits and boxes. `optim.output_lr` applies to them."""

    @abstractmethod
    def forward(
        self,
        images: Tensor,
        image_size: Tensor,
        objects: Objects,
        progress: float | None = None,
        proposals: Tensor | None = None,
    ) -> dict[str, Scene]:
        """Return the `Scene` of each stage by name, as the input of the loss."""

    @abstractmethod
    def detect(
        self,
        images: Tensor,
        image_size: Tensor,
        config: DetectConfig,
        max_detections: int,
        proposals: Tensor | None = None,
    ) -> list[Detections]:
        """Return up to `max_detections` detections per image, by descending score, in input pixels."""
