"""A dense detector without NMS: dual assignment (YOLOv10, arXiv 2405.14458), with YOLO26's selection and schedule."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from assignkit.methods import Loss, create_loss
from assignkit.models.box_coder import BoxCoder
from assignkit.models.config import DetectConfig
from assignkit.models.dense import DenseDetector
from assignkit.models.detections import Detections
from assignkit.models.model_spec import ModelSpec
from assignkit.models.one_to_one_head import OneToOneHead
from assignkit.models.postprocess import compute_scores, select_top_detections
from assignkit.models.staged_loss import StagedLoss
from assignkit.structures import Grid, Method, Objects, Predictions, Scene

DENSE, ONE_TO_ONE = "dense", "one_to_one"
_ONE_TO_ONE_METHOD = "tal:topk=7,topk2=1"
_ONE_TO_ONE_TERM = f"{ONE_TO_ONE}.cls"  # The boxes are the dense head's, so the other terms have no gradient.
_INITIAL_DENSE_WEIGHT, _FINAL_DENSE_WEIGHT = 0.8, 0.1


class DualLoss(StagedLoss):
    """w times the loss of "dense", plus 1 - w times that of "one_to_one". w falls linearly with the progress."""

    def compute_stage_terms(self, scenes: Mapping[str, Scene]) -> dict[str, Tensor]:
        progress = scenes[DENSE].progress
        decrease = (_INITIAL_DENSE_WEIGHT - _FINAL_DENSE_WEIGHT) * (1.0 if progress is None else progress)
        weight, terms = _INITIAL_DENSE_WEIGHT - decrease, super().compute_stage_terms(scenes)
        dense_terms = {name: weight * value for name, value in terms.items() if name.startswith(DENSE)}
        return dense_terms | {_ONE_TO_ONE_TERM: (1 - weight) * terms[_ONE_TO_ONE_TERM]}


class NmsFreeDetector(DenseDetector):
    """A `DenseDetector` with a second stage "one_to_one" on the same priors, whose highest scores are the detections.

    The inputs of the one-to-one head are detached, so only the method's loss trains the rest of the model.
    """

    def __init__(self, coder_type: type[BoxCoder], spec: ModelSpec) -> None:
        super().__init__(coder_type, spec)
        self.one_to_one = OneToOneHead(spec.network.channels, self._unit_grid.priors_per_cell)
        self.to(memory_format=torch.channels_last)

    @property
    def output_layers(self) -> nn.Module:
        return nn.ModuleList([super().output_layers, self.one_to_one.output])

    def create_loss(self, method: Method, num_classes: int) -> Loss:
        losses = {
            DENSE: cast(Loss, method.make_loss(num_classes)),
            ONE_TO_ONE: create_loss(_ONE_TO_ONE_METHOD, num_classes),
        }
        return DualLoss(losses, DENSE)

    def forward(
        self,
        images: Tensor,
        image_size: Tensor,
        objects: Objects,
        progress: float | None = None,
        proposals: Tensor | None = None,
    ) -> dict[str, Scene]:
        grid, stages = self._predict_stages(self.extract_features(images, progress))
        return {
            name: Scene(objects, grid, predictions, image_size=image_size, progress=progress)
            for name, predictions in stages.items()
        }

    def detect(
        self,
        images: Tensor,
        image_size: Tensor,
        config: DetectConfig,
        max_detections: int,
        proposals: Tensor | None = None,
    ) -> list[Detections]:
        batch, is_valid = self.detect_padded(images, image_size, config, max_detections)
        return [batch[image][mask] for image, mask in enumerate(is_valid)]

    @torch.no_grad()
    def detect_padded(
        self, images: Tensor, image_size: Tensor, config: DetectConfig, max_detections: int
    ) -> tuple[Detections, Tensor]:
        """Return the results of `detect` as one (B, K) batch, and the (B, K) mask that is False at its padding."""
        _, stages = self._predict_stages(self.extract_features(images))
        return select_top_detections(stages[ONE_TO_ONE], image_size, config, max_detections)

    def _predict_stages(self, levels: list[Tensor]) -> tuple[Grid, dict[str, Predictions]]:
        grid, predictions, features = self._run_head(levels)
        with torch.no_grad():
            scores = compute_scores(predictions, self._head_spec)
        logits = self.one_to_one([x.detach() for x in features], scores)
        return grid, {DENSE: predictions, ONE_TO_ONE: Predictions(logits, predictions.boxes.detach())}
