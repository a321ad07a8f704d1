"""The one-stage detector of the models `fcos` and `retinanet`."""

from math import ceil

import torch
from torch import Tensor, nn

from assignkit.models.box_coder import BoxCoder, DeltaBoxCoder, DistanceBoxCoder
from assignkit.models.box_embedding import decode_angle_branch
from assignkit.models.config import DetectConfig
from assignkit.models.detections import Detections
from assignkit.models.detector import Detector
from assignkit.models.fpn import FPN
from assignkit.models.head import DenseHead
from assignkit.models.meta_anchor import jitter_anchors
from assignkit.models.model_spec import ModelSpec
from assignkit.models.postprocess import postprocess_predictions
from assignkit.structures import Grid, Objects, Predictions, Scene

_GRID_CACHE_SIZE = 64


class DenseDetector(Detector):
    """A backbone, an FPN and a dense head. Its only stage is named "dense"."""

    def __init__(self, coder_type: type[BoxCoder], spec: ModelSpec) -> None:
        super().__init__()
        network, head = spec.network, spec.method.head
        box_coder = coder_type(network, head)
        self.pyramid = FPN(network, download=spec.download)
        self.head = DenseHead(spec, len(box_coder.anchors or [None]), box_coder.bias)
        self.coding = box_coder  # The attribute name is a state_dict key.
        self._head_spec, self._feature_transform = head, spec.method.transform
        self._anchor_jitter = network.anchor_jitter if network.meta_anchor else 0
        # A feature transform is part of the method, whose loss declares whether it has static shapes.
        self.has_static_shapes = True
        self.is_oriented = spec.oriented
        anchors = box_coder.anchors.boxes(network.strides) if box_coder.anchors else None
        self._unit_grid = Grid([(1, 1)] * len(network.strides), network.strides, head.offset, anchors)
        self._grid_cache: dict[tuple[torch.Size, ...], Grid] = {}
        self.to(memory_format=torch.channels_last)

    @property
    def backbone(self) -> nn.Module:
        return self.pyramid.backbone

    @property
    def output_layers(self) -> nn.Module:
        return self.head.outputs

    def get_grid(self, height: int, width: int) -> Grid:
        strides = self._unit_grid.strides
        return self._get_grid_for_shapes(
            tuple(torch.Size([ceil(height / y), ceil(width / x)]) for y, x in strides)
        )

    def extract_features(self, images: Tensor, progress: float | None = None) -> list[Tensor]:
        """Return a (B, channels, h, w) map per FPN level. In training, the method's feature transform is applied."""
        levels = self.pyramid(images)
        return (
            self._feature_transform(levels, progress) if self.training and self._feature_transform else levels
        )

    def predict(self, levels: list[Tensor]) -> tuple[Grid, Predictions]:
        """Return the priors and the predictions for FPN `levels`. Boxes are float32, also under autocast."""
        return self._run_head(levels)[:2]

    def _run_head(self, levels: list[Tensor]) -> tuple[Grid, Predictions, list[Tensor]]:
        """Return the results of `predict`, and the features of the head's class tower."""
        device = levels[0].device
        grid = self._get_grid_for_shapes(tuple(level.shape[-2:] for level in levels)).to(device)
        if self.training and self._anchor_jitter:
            grid = grid.with_anchors(jitter_anchors(grid.cell_boxes, self._anchor_jitter))
        outputs, features = self.head(levels, grid)
        boxes, deltas = self.coding(outputs.pop("boxes").float(), grid)
        if self.is_oriented:
            boxes, deltas = decode_angle_branch(boxes, outputs.pop("angle").float()), None
        logits, variances = outputs.pop("logits"), outputs.pop("log_variances", None)
        branch = {name: output.squeeze(-1) for name, output in outputs.items()}
        predictions = Predictions(
            logits,
            boxes,
            branch.get("objectness"),
            quality=branch.get("quality"),
            deltas=deltas,
            log_variances=variances,
        )
        return grid, predictions, features

    def forward(
        self,
        images: Tensor,
        image_size: Tensor,
        objects: Objects,
        progress: float | None = None,
        proposals: Tensor | None = None,
    ) -> dict[str, Scene]:
        return {
            "dense": Scene(
                objects,
                *self.predict(self.extract_features(images, progress)),
                image_size=image_size,
                progress=progress,
            )
        }

    @torch.no_grad()
    def detect(
        self,
        images: Tensor,
        image_size: Tensor,
        config: DetectConfig,
        max_detections: int,
        proposals: Tensor | None = None,
    ) -> list[Detections]:
        grid, predictions = self.predict(self.extract_features(images))
        with torch.autocast(images.device.type, enabled=False):
            return postprocess_predictions(
                grid, predictions, image_size, self._head_spec, config, max_detections
            )

    def _get_grid_for_shapes(self, shapes: tuple[torch.Size, ...]) -> Grid:
        if torch.compiler.is_exporting():  # Symbolic shapes are not hashable.
            return self._unit_grid.with_shapes(shapes)
        if shapes not in self._grid_cache:
            if len(self._grid_cache) == _GRID_CACHE_SIZE:
                del self._grid_cache[next(iter(self._grid_cache))]
            self._grid_cache[shapes] = self._unit_grid.with_shapes(shapes)
        return self._grid_cache[shapes]


BOX_CODERS: dict[str, type[BoxCoder]] = {"fcos": DistanceBoxCoder, "retinanet": DeltaBoxCoder}  # by model
