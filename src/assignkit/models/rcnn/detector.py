"""Fast, Faster and Mask R-CNN."""

from dataclasses import replace
from typing import cast

import msgspec
import torch
from torch import Tensor, nn

from assignkit.losses import Positives
from assignkit.methods import Assigner, Loss
from assignkit.methods.weightings import SamplerConfig, StageSpec, Weighting
from assignkit.methods.weightings.stateless import Random
from assignkit.models.config import DetectConfig
from assignkit.models.detection_limit import expand_detection_limit
from assignkit.models.detections import Detections
from assignkit.models.detector import Detector
from assignkit.models.fpn import FPN
from assignkit.models.model_spec import ModelSpec
from assignkit.models.postprocess import filter_candidates, suppress_duplicates
from assignkit.models.rcnn.heads import MaskHead, RoIHead
from assignkit.models.rcnn.losses import ROI_STDS, RoIAssigner, compute_rpn_terms
from assignkit.models.rcnn.pooling import align_rois, get_pooling_strides
from assignkit.models.rcnn.proposals import (
    create_rpn,
    generate_proposals,
    is_valid_box,
    pad_object_boxes,
    replace_invalid_boxes,
)
from assignkit.models.staged_loss import StagedLoss
from assignkit.ops.boxes import decode_boxes
from assignkit.structures import Head, Method, Objects, Predictions, Proposals, Scene

RPN_SAMPLER = SamplerConfig(sample_count=256, positive_fraction=0.5)


class RCNN(Detector):
    """A detector that pools regions of interest (RoIs) from an FPN, classifies them and regresses their boxes.

    The method assigns the stage "rpn", which generates the proposals. The stage "roi" holds the sampled RoIs,
    positives first, and the weighting applies to it.

    Args:
        has_rpn: False omits the stage "rpn", so the caller must pass proposals (Fast R-CNN).
        has_masks: Add a mask head (Mask R-CNN).
    """

    def __init__(self, spec: ModelSpec, *, has_rpn: bool = True, has_masks: bool = False) -> None:
        super().__init__()
        network, config, num_classes = spec.network, spec.rcnn, spec.num_classes
        self.needs_proposals, self.learns_masks = not has_rpn, has_masks
        self.config, self.strides = config, network.strides
        self.rpn = create_rpn(spec) if has_rpn else None
        if not has_rpn:
            fpn_config = msgspec.structs.replace(network, strides=get_pooling_strides(network.strides))
            self.pyramid = FPN(fpn_config, download=spec.download)
        self._head_spec = Head(nms_iou=0.5, variances=spec.method.head.variances)
        box_outputs = ["deltas", "log_variances"] if self._head_spec.variances else ["deltas"]
        box_widths = dict.fromkeys(box_outputs, 4 * (num_classes if config.class_boxes else 1))
        self.box_head = RoIHead(network.channels, config, {"logits": num_classes + 1} | box_widths)
        self.mask_head = MaskHead(network.channels, config, num_classes) if has_masks else None
        self._roi_assigner = RoIAssigner.from_threshold(config.iou, beta=config.beta)
        self._weighting: Weighting = spec.method.weighting or Random()
        sampler = SamplerConfig(config.batch, config.fraction)
        self._roi_stage = StageSpec(self._roi_assigner.compute_loss_terms, sampler, has_masks)
        self.to(memory_format=torch.channels_last)

    @property
    def backbone(self) -> nn.Module:
        return self.pyramid.backbone if self.rpn is None else self.rpn.backbone

    @property
    def output_layers(self) -> nn.Module:
        layers = [
            self.box_head.outputs,
            self.mask_head and self.mask_head.output,
            self.rpn and self.rpn.output_layers,
        ]
        return nn.ModuleList(layer for layer in layers if layer is not None)

    def create_loss(self, method: Method, num_classes: int) -> Loss:
        return StagedLoss(self.create_stage_losses(method, num_classes), "roi")

    def create_stage_losses(self, method: Method, num_classes: int) -> dict[str, Loss]:
        """Return the loss of each stage by name."""
        roi_loss = self._weighting.create_loss(self._roi_assigner, num_classes, self._roi_stage)
        losses: dict[str, Loss] = {"roi": roi_loss}
        if self.rpn is not None:
            rpn_stage = StageSpec(compute_rpn_terms, RPN_SAMPLER)
            losses["rpn"] = Random().create_loss(cast(Assigner, method.proposer), 1, rpn_stage)
        return losses

    def forward(
        self,
        images: Tensor,
        image_size: Tensor,
        objects: Objects,
        progress: float | None = None,
        proposals: Tensor | None = None,
    ) -> dict[str, Scene]:
        levels = self._extract_features(images, progress)
        return self.create_scenes(levels, image_size, objects, progress, proposals)

    def create_scenes(
        self,
        levels: list[Tensor],
        image_size: Tensor,
        objects: Objects,
        progress: float | None,
        proposals: Tensor | None,
    ) -> dict[str, Scene]:
        """Return the scene of each stage by name, for the (B, C, H, W) FPN `levels`. See `forward`."""
        scenes, count = {}, self.config.train_proposals
        if self.rpn is not None:
            grid, predictions = self.rpn.predict(levels)
            scenes["rpn"] = Scene(
                objects.to_class_agnostic(), grid, predictions, image_size, progress=progress
            )
            proposals = generate_proposals(grid, predictions, image_size, self.config, count)
        boxes = torch.cat([pad_object_boxes(objects), _truncate_proposals(proposals, count)], 1)
        valid_mask = is_valid_box(boxes)
        priors = Proposals(replace_invalid_boxes(boxes, valid_mask))
        scene, labels = self._sample_rois(
            levels, Scene(objects, priors, None, image_size, valid_mask, progress)
        )
        predictions = self._predict_boxes(levels, scene.reference_boxes, labels)
        if self.mask_head is not None:
            predictions = replace(
                predictions, masks=self._predict_positive_masks(levels, scene.reference_boxes, labels)
            )
        return scenes | {"roi": replace(scene, predictions=predictions)}

    def _extract_features(self, images: Tensor, progress: float | None = None) -> list[Tensor]:
        return self.pyramid(images) if self.rpn is None else self.rpn.extract_features(images, progress)

    @torch.no_grad()
    def _sample_rois(self, levels: list[Tensor], scene: Scene) -> tuple[Scene, Tensor]:
        """Return a scene of the sampled RoIs, positives first, and their (B, R) labels: -1 unless positive."""
        if self._weighting.samples_by_loss:  # Only the class loss is ranked, so the boxes need no labels.
            scene = scene.replace(predictions=self._predict_boxes(levels, scene.reference_boxes, None))
        matched = self._weighting.sample_priors(Positives(self._roi_assigner(scene)), self._roi_stage).matched
        order = matched.clamp(max=0).argsort(dim=1, descending=True, stable=True)
        order = order[:, : max(1, int((matched >= -1).sum(1).max()))]
        matched = matched.gather(1, order)
        boxes = scene.reference_boxes.gather(1, order[..., None].expand(-1, -1, 4))
        labels = torch.cat([scene.objects.labels, matched.new_full((2,), -1)])[matched]
        return scene.replace(priors=Proposals(boxes), predictions=None, valid=matched >= -1), labels

    def _run_box_head(self, levels: list[Tensor], rois: Tensor) -> dict[str, Tensor]:
        """Return the outputs for (B, R, 4) `rois`: "logits" as (B, R, C + 1), the others as (B, R, C or 1, 4)."""
        image_index = torch.arange(len(rois), device=rois.device).repeat_interleave(rois.shape[1])
        pooled = align_rois(levels, self.strides, rois.flatten(0, 1), image_index, self.config.pooled)
        outputs = self.box_head(pooled)
        shapes = {
            name: x.shape[1:] if name == "logits" else (x.shape[1] // 4, 4) for name, x in outputs.items()
        }
        return {name: output.view(*rois.shape[:2], *shapes[name]) for name, output in outputs.items()}

    def _predict_boxes(self, levels: list[Tensor], rois: Tensor, labels: Tensor | None) -> Predictions:
        """Return each RoI's logits, and its box for the class in (B, R) `labels`, or for class 0 without a label."""
        outputs = self._run_box_head(levels, rois)
        logits = outputs.pop("logits")
        roi_index = torch.arange(rois.shape[1], device=rois.device).expand(rois.shape[:2])
        labels = torch.zeros_like(roi_index) if labels is None else labels.clamp(min=0)
        outputs = {name: _gather_class_outputs(x, roi_index, labels) for name, x in outputs.items()}
        deltas, log_variances = outputs["deltas"], outputs.get("log_variances")
        boxes = decode_boxes(rois, deltas, ROI_STDS)
        return Predictions(logits, boxes, deltas=deltas, log_variances=log_variances, softmax=True)

    def _predict_masks(
        self, levels: list[Tensor], boxes: Tensor, image_index: Tensor, labels: Tensor
    ) -> Tensor:
        pooled = align_rois(levels, self.strides, boxes, image_index, self.config.mask_pooled)
        return cast(MaskHead, self.mask_head)(pooled, labels)

    def _predict_positive_masks(self, levels: list[Tensor], rois: Tensor, labels: Tensor) -> Tensor:
        """Return (B, K, S, S) mask logits of the first K >= 1 RoIs, which include all positives; 0 for the others."""
        labels = labels[:, : max(1, int((labels >= 0).sum(1).max()))]
        index = (labels >= 0).nonzero(as_tuple=True)
        logits = self._predict_masks(levels, rois[index], index[0], labels[index])
        return logits.new_zeros(*labels.shape, *logits.shape[1:]).index_put(index, logits)

    @torch.no_grad()
    def detect(
        self,
        images: Tensor,
        image_size: Tensor,
        config: DetectConfig,
        max_detections: int,
        proposals: Tensor | None = None,
    ) -> list[Detections]:
        levels, count = self._extract_features(images), max(self.config.test_proposals, max_detections)
        if self.rpn is not None:
            proposals = generate_proposals(*self.rpn.predict(levels), image_size, self.config, count)
        boxes, scores, labels, log_variances = self._select_candidates(
            levels, _truncate_proposals(proposals, count), config, max(config.candidates, 3 * max_detections)
        )
        max_detections = expand_detection_limit(max_detections, scores, config)
        per_image, results = filter_candidates(boxes, scores, labels, image_size, config.min_score), []
        for index, (candidates, is_kept) in enumerate(per_image):
            image_levels = [level[index, None] for level in levels]
            image_variances = None if log_variances is None else log_variances[index][is_kept]
            detections = self.apply_nms(
                image_levels, candidates, image_variances, image_size[index], config, max_detections
            )
            if self.mask_head is not None:
                image_index = torch.zeros_like(detections.labels)
                masks = self._predict_masks(image_levels, detections.boxes, image_index, detections.labels)
                detections = replace(detections, masks=masks.sigmoid())
            results.append(detections)
        return results

    def _select_candidates(
        self, levels: list[Tensor], rois: Tensor, config: DetectConfig, count: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the boxes, scores, labels and any log variances of each image's top `count` (RoI, class) pairs."""
        outputs = self._run_box_head(levels, rois)
        scores = outputs.pop("logits").softmax(2)[..., :-1] * is_valid_box(rois)[..., None]
        count = expand_detection_limit(count, scores.flatten(1), config)
        top_scores, flat_index = scores.flatten(1).topk(torch.sym_min(count, scores[0].numel()))
        roi_index, labels = flat_index // scores.shape[2], flat_index % scores.shape[2]
        outputs = {name: _gather_class_outputs(x, roi_index, labels) for name, x in outputs.items()}
        boxes = decode_boxes(
            rois.gather(1, roi_index[..., None].expand(-1, -1, 4)), outputs["deltas"], ROI_STDS
        )
        return boxes, top_scores, labels, outputs.get("log_variances")

    def apply_nms(
        self,
        levels: list[Tensor],
        candidates: Detections,
        log_variances: Tensor | None,
        image_size: Tensor,
        config: DetectConfig,
        max_detections: int,
    ) -> Detections:
        """Return at most `max_detections` of one image's K `candidates`.

        Args:
            levels: The image's (1, C, H, W) feature maps.
            log_variances: (K, 4) for variance voting, or None.
            image_size: (2,) height and width in pixels.
        """
        with torch.autocast(image_size.device.type, enabled=False):
            return suppress_duplicates(candidates, log_variances, self._head_spec, config, max_detections)


def _truncate_proposals(proposals: Tensor | None, count: int) -> Tensor:
    """Return the first `count` of the (B, P, 4) `proposals` and one row of padding, so that P is never 0."""
    if proposals is None:
        raise ValueError("proposals is None, but this model has no region proposal network.")
    return nn.functional.pad(proposals[:, :count].float(), (0, 0, 0, 1))


def _gather_class_outputs(outputs: Tensor, roi_index: Tensor, labels: Tensor) -> Tensor:
    """Return (B, K, 4) the entries of (B, R, C or 1, 4) `outputs` at the (B, K) `roi_index` and `labels`."""
    index = roi_index * outputs.shape[2] + labels.clamp(max=outputs.shape[2] - 1)
    return outputs.flatten(1, 2).gather(1, index[..., None].expand(-1, -1, 4))
