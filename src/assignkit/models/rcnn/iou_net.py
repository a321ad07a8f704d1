"""IoU-Net (Jiang et al., 2018, arXiv 1807.11590): a Faster R-CNN that also predicts each box's IoU."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from assignkit.methods import Loss
from assignkit.models.config import DetectConfig
from assignkit.models.detections import Detections, apply_class_nms, assign_to_kept_boxes
from assignkit.models.model_spec import ModelSpec
from assignkit.models.postprocess import clip_to_image
from assignkit.models.rcnn.detector import RCNN
from assignkit.models.rcnn.heads import RoIHead
from assignkit.models.rcnn.losses import IoUHeadAssigner
from assignkit.models.rcnn.pooling import pool_rois_precise
from assignkit.models.rcnn.proposals import is_valid_box, pad_object_boxes, replace_invalid_boxes
from assignkit.ops.boxes import decode_boxes, iou
from assignkit.structures import Method, Objects, Predictions, Proposals, Scene

MIN_IOU = 0.5
STEP_SIZE = 0.5
CONVERGENCE_TOLERANCE = 0.001
MAX_IOU_DECREASE = 0.01
_JITTER_MAGNITUDE_COUNT = 48


class IoUNet(RCNN):
    """Adds the stage "iou", whose priors are jittered ground-truth boxes with one logit each: 4 * IoU - 3."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.iou_head = RoIHead(spec.network.channels, spec.rcnn, {"iou": 1})

    @property
    def output_layers(self) -> nn.Module:
        return nn.ModuleList([super().output_layers, self.iou_head.outputs])

    def create_stage_losses(self, method: Method, num_classes: int) -> dict[str, Loss]:
        iou_loss = Loss(IoUHeadAssigner.from_threshold(MIN_IOU), 1)
        return super().create_stage_losses(method, num_classes) | {"iou": iou_loss}

    def create_scenes(
        self,
        levels: list[Tensor],
        image_size: Tensor,
        objects: Objects,
        progress: float | None,
        proposals: Tensor | None,
    ) -> dict[str, Scene]:
        boxes, valid_mask = sample_jittered_boxes(objects, self.config.jittered)
        image_index = torch.arange(len(boxes), device=boxes.device).repeat_interleave(boxes.shape[1])
        logits = self._run_iou_head(levels, boxes.flatten(0, 1), image_index).view(*valid_mask.shape, 1)
        predictions = Predictions(logits, boxes)
        scene = Scene(objects.to_class_agnostic(), Proposals(boxes), predictions, image_size, valid_mask)
        return super().create_scenes(levels, image_size, objects, progress, proposals) | {"iou": scene}

    def _run_iou_head(self, levels: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        pooled = pool_rois_precise(levels, self.strides, boxes, image_index, self.config.pooled)
        return self.iou_head(pooled)["iou"][:, 0]

    def apply_nms(
        self,
        levels: list[Tensor],
        candidates: Detections,
        log_variances: Tensor | None,
        image_size: Tensor,
        config: DetectConfig,
        max_detections: int,
    ) -> Detections:
        with torch.inference_mode(False), torch.no_grad():  # Autograd cannot save inference tensors.
            levels = [level.clone() if level.is_inference() else level for level in levels]

            def predict_iou(boxes: Tensor) -> Tensor:
                return (
                    self._run_iou_head(levels, boxes, boxes.new_zeros(len(boxes), dtype=torch.int64)) + 3
                ) / 4

            threshold = self._head_spec.nms_iou if config.nms_iou is None else config.nms_iou
            if self.config.guided:
                kept = apply_guided_nms(candidates, predict_iou(candidates.boxes), threshold)
                kept = kept.select_top(max_detections)
            else:
                kept = candidates[apply_class_nms(candidates, threshold, max_detections)]
            boxes = refine_boxes(kept.boxes.clone(), predict_iou, self.config.refine_steps)
        boxes = clip_to_image(boxes[None], image_size[None])[0]
        return replace(kept, boxes=boxes.where(is_valid_box(boxes)[:, None], kept.boxes))


def sample_jittered_boxes(objects: Objects, count: int) -> tuple[Tensor, Tensor]:
    """Draw `count` objects per image, and jitter each box to an IoU that is uniform between 0.5 and 1.

    Returns:
        (B, count, 4) pixel xyxy boxes; and (B, count) False in images without objects.
    """
    boxes = nn.functional.pad(pad_object_boxes(objects), (0, 0, 0, 1))
    object_draw, iou_draw = torch.rand(2, len(boxes), count, 1, device=boxes.device)
    object_index = (object_draw * boxes.new_tensor(objects.counts)[:, None, None]).long()
    boxes = boxes.gather(1, object_index.expand(-1, -1, 4))
    valid_mask = is_valid_box(boxes)
    boxes = replace_invalid_boxes(boxes, valid_mask)[:, :, None]
    # A line search along a random direction finds the magnitude whose IoU is closest to the target.
    direction = nn.functional.normalize(torch.randn_like(boxes), p=1, dim=3)
    magnitudes = torch.linspace(0, 1.2, _JITTER_MAGNITUDE_COUNT, device=boxes.device)
    jittered = decode_boxes(boxes, direction * magnitudes[:, None], (1, 1, 1, 1))
    actual_iou, target_iou = iou(jittered, boxes), MIN_IOU + iou_draw * (1 - MIN_IOU)
    error = (actual_iou - target_iou).abs_().masked_fill_(actual_iou < MIN_IOU, 1)
    return jittered.take_along_dim(error.argmin(2)[..., None, None], 2)[:, :, 0], valid_mask


def apply_guided_nms(candidates: Detections, predicted_iou: Tensor, threshold: float) -> Detections:
    """Apply class-wise NMS to K `candidates`, ranked by their (K,) `predicted_iou`.

    A kept box takes the highest score among itself and the boxes that it suppresses.
    """
    if not len(candidates):
        return candidates
    kept = candidates[apply_class_nms(replace(candidates, scores=predicted_iou), threshold)]
    kept_index, _ = assign_to_kept_boxes(candidates, kept, threshold)
    return replace(kept, scores=kept.scores.scatter_reduce(0, kept_index, candidates.scores, "amax"))


def refine_boxes(boxes: Tensor, predict_iou: Callable[[Tensor], Tensor], max_steps: int) -> Tensor:
    """Return (K, 4) pixel xyxy `boxes` after gradient ascent on `predict_iou`, which maps them to (K,) IoUs.

    The gradient is scaled by each box's width and height. A box stops when a step changes its prediction by less
    than `CONVERGENCE_TOLERANCE`, or before a step that would lower it by more than `MAX_IOU_DECREASE`.
    """

    @torch.enable_grad()
    def compute_value_and_gradient(inputs: Tensor) -> tuple[Tensor, Tensor]:
        inputs = inputs.detach().requires_grad_()
        value = predict_iou(inputs)
        return value.detach(), torch.autograd.grad(value.sum(), inputs)[0]

    if not max_steps:
        return boxes
    value, gradient = compute_value_and_gradient(boxes)
    is_active = torch.ones_like(boxes[:, :1], dtype=torch.bool)
    for _ in range(max_steps):
        updated = boxes + STEP_SIZE * gradient * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        previous_value, (value, gradient) = value, compute_value_and_gradient(updated)
        gain = (value - previous_value)[:, None]
        is_active = is_active & (gain >= -MAX_IOU_DECREASE)
        boxes = updated.where(is_active, boxes)
        is_active = is_active & (gain.abs() >= CONVERGENCE_TOLERANCE)
    return boxes
