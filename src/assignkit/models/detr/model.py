"""The detector of the models `detr`, `deformable-detr` and `efficient-detr`."""

from __future__ import annotations

from functools import lru_cache
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from assignkit.models.config import DetectConfig
from assignkit.models.detection_limit import expand_detection_limit
from assignkit.models.detections import Detections, apply_class_nms
from assignkit.models.detector import Detector
from assignkit.models.detr.flatten import Projection, Tokens, fill_padding
from assignkit.models.detr.head import Heads, compute_inverse_sigmoid, create_class_layer, decode_box_logits
from assignkit.models.detr.loss import DENSE, DetrLoss
from assignkit.models.detr.queries import DenseOutputs, QueryInitializer, find_top_indices
from assignkit.models.fpn import FPN
from assignkit.models.model_spec import ModelSpec
from assignkit.models.postprocess import compute_scores, filter_candidates
from assignkit.structures import Grid, Method, Objects, Predictions, Proposals, Scene

if TYPE_CHECKING:
    from assignkit.models.detr.transformer import Transformer

_ANCHOR_SIDE = 0.05  # relative to the image, on the finest level; it doubles with each level
_MARGIN = 0.01  # A token is invalid if its anchor's normalized center or size is this close to 0 or 1.

_create_grid = lru_cache(64)(Grid)


class StageOutputs(NamedTuple):
    """The outputs of the dense stage or of a decoder layer, and the box logits of its references."""

    predictions: Predictions
    reference: Tensor | None
    valid: Tensor | None


class Detr(Detector):
    """A backbone, an encoder, an optional dense stage, and a decoder.

    The stages are "dense", on a `Grid`, and "decoder.0" onwards, whose priors are the queries' reference
    boxes as `Proposals`, or None for queries without references.

    Args:
        softmax: Classes are a softmax with "no object", as in DETR, and not sigmoids.
        dense: The method that trains the dense stage. None omits that stage.
    """

    has_static_shapes = True

    def __init__(
        self, spec: ModelSpec, transformer: Transformer, *, softmax: bool, dense: Method | None
    ) -> None:
        super().__init__()
        network, config, width = spec.network, spec.detr, spec.network.channels
        self._config, self._strides, self._softmax, self._dense = config, network.strides, softmax, dense
        download = spec.download and config.weights is None
        self.neck = (FPN if config.top_down else Projection)(network, download=download)
        self.transformer = transformer
        count = config.queries or max(config.min_queries, spec.max_objects)
        self.queries = QueryInitializer(width, count, config)
        outputs = [spec.num_classes + softmax] * config.decoder_layers
        self.branch = None
        if dense is not None:
            outputs.append(1 if config.class_agnostic else spec.num_classes)
            layer = nn.Linear(width, width)
            nn.init.eye_(layer.weight)  # A shared head then gets similar inputs from tokens and queries.
            self.to_dense = nn.Sequential(layer, nn.LayerNorm(width))
            self.branch = create_class_layer(width, 1, dense.head.branch_prior) if dense.head.branch else None
        self.heads = Heads(width, outputs, shared=config.share_head, softmax=softmax)
        self.neck.to(memory_format=torch.channels_last)

    @property
    def backbone(self) -> nn.Module:
        """The backbone and deformable attention's sampling offsets, which use its learning rate."""
        return nn.ModuleList([self.neck.backbone, *self._get_offset_layers()])

    def _get_offset_layers(self) -> nn.ModuleList:
        modules = self.transformer.named_modules()
        return nn.ModuleList(module for name, module in modules if name.endswith("sampling_offsets"))

    def get_lr_factors(self) -> dict[nn.Parameter, float]:
        config, offset_layers = self._config, self._get_offset_layers()
        factors = (
            {} if config.offset_lr is None else dict.fromkeys(offset_layers.parameters(), config.offset_lr)
        )
        if offset_layers and config.reference_source == "learned":
            factors |= dict.fromkeys(self.queries.point.parameters(), config.reference_lr)
        return factors

    @property
    def output_layers(self) -> nn.Module:
        return nn.ModuleList([*self.heads.output_layers, *filter(None, [self.branch])])

    def get_grid(self, height: int, width: int) -> Grid | None:
        shapes = tuple((ceil(height / stride), ceil(width / stride)) for stride in self._strides)
        return None if self._dense is None else _create_grid(shapes, self._strides)

    def create_loss(self, method: Method, num_classes: int) -> DetrLoss:
        classes = 1 if self._config.class_agnostic else num_classes
        dense = None if self._dense is None else super().create_loss(self._dense, classes)
        return DetrLoss(super().create_loss(method, num_classes), dense)

    def predict(
        self, images: Tensor, image_size: Tensor, progress: float | None = None
    ) -> tuple[Tokens, dict[str, StageOutputs]]:
        """Return the encoded tokens and each stage's outputs. This reads no tensor value, so it can be traced."""
        levels = self.neck(fill_padding(images, image_size, self.neck.backbone.mean))
        if self.training and self._dense is not None and self._dense.transform is not None:
            levels = self._dense.transform(levels, progress)
        tokens = self.transformer.encode_tokens(Tokens.from_levels(levels, self._strides, image_size))
        stages, dense_outputs = {}, None
        if self._dense is not None:
            stages[DENSE], dense_outputs = self._predict_dense(tokens, self._dense)
        queries = self.queries(images.shape[0], dense_outputs, progress)
        layers = self._config.decoder_layers
        for index in range(layers):
            queries = queries._replace(content=self.transformer.decode_queries(index, queries, tokens))
            logits, boxes = self.heads(index, self.transformer.norm(queries.content), queries.reference)
            predictions = Predictions(logits, decode_box_logits(boxes, tokens.extent), softmax=self._softmax)
            stages[f"decoder.{index}"] = StageOutputs(predictions, queries.reference, queries.valid)
            if self._config.refine and queries.reference is not None and index + 1 < layers:
                queries = self.queries.update_references(queries, boxes)
        return tokens, stages

    def _predict_dense(self, tokens: Tokens, method: Method) -> tuple[StageOutputs, DenseOutputs]:
        """Return the dense stage's predictions, from one anchor for each token."""
        centers = tokens.normalized_points
        sides = _ANCHOR_SIDE * tokens.stride / self._strides[0]
        anchors = torch.cat([centers, sides.expand_as(centers)], 2)
        valid = ((anchors > _MARGIN) & (anchors < 1 - _MARGIN)).all(2)
        features = self.to_dense(tokens.features)
        logits, boxes = self.heads(-1, features, compute_inverse_sigmoid(anchors))
        branch = {} if self.branch is None else {str(method.head.branch): self.branch(features).squeeze(2)}
        predictions = Predictions(
            logits,
            decode_box_logits(boxes, tokens.extent),
            branch.get("objectness"),
            quality=branch.get("quality"),
        )
        with torch.no_grad():
            scores = compute_scores(predictions, method.head).amax(2)
        return StageOutputs(predictions, None, valid), DenseOutputs(tokens.features, boxes, scores, valid)

    def forward(
        self,
        images: Tensor,
        image_size: Tensor,
        objects: Objects,
        progress: float | None = None,
        proposals: Tensor | None = None,
    ) -> dict[str, Scene]:
        tokens, stages = self.predict(images, image_size, progress)
        scenes = {}
        for name, (predictions, reference, valid) in stages.items():
            stage_objects = objects
            priors: Grid | Proposals | None = None
            if name == DENSE:
                stage_objects = objects.to_class_agnostic() if self._config.class_agnostic else objects
                priors = _create_grid(tuple(tokens.shapes), self._strides)
            elif reference is not None:
                priors = Proposals(decode_box_logits(reference.detach(), tokens.extent))
            scenes[name] = Scene(stage_objects, priors, predictions, image_size, valid, progress)
        return scenes

    def _select_top(
        self, images: Tensor, image_size: Tensor, config: DetectConfig, max_detections: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return (B, K, 4) boxes, (B, K) scores and (B, K) labels by descending score, for K <= `max_detections`.

        Under a softmax a query yields only its most probable class. With sigmoids it may yield several.
        """
        _, stages = self.predict(images, image_size)
        predictions, _, valid = list(stages.values())[-1]
        logits = predictions.logits.float()
        scores = logits.softmax(2)[..., :-1] if self._softmax else logits.sigmoid()
        max_detections = expand_detection_limit(max_detections, scores.flatten(1), config)
        scores, labels = scores.topk(1 if self._softmax else torch.sym_min(max_detections, scores.shape[2]))
        scores = scores if valid is None else scores * valid[..., None]
        index = find_top_indices(scores.flatten(1), max_detections)
        boxes = predictions.boxes.gather(1, (index // scores.shape[2])[..., None].expand(-1, -1, 4))
        return boxes, scores.flatten(1).gather(1, index), labels.flatten(1).gather(1, index)

    @torch.no_grad()
    def detect(
        self,
        images: Tensor,
        image_size: Tensor,
        config: DetectConfig,
        max_detections: int,
        proposals: Tensor | None = None,
    ) -> list[Detections]:
        """Return each image's detections. NMS runs only if `config.nms_iou` is set, and box voting never."""
        boxes, scores, labels = self._select_top(images, image_size, config, max_detections)
        return [
            detections if config.nms_iou is None else detections[apply_class_nms(detections, config.nms_iou)]
            for detections, _ in filter_candidates(boxes, scores, labels, image_size, config.min_score)
        ]
