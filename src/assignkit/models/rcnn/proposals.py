"""The proposals of an R-CNN: (B, P, 4) pixel xyxy boxes in descending order of score, padded with zeros."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from assignkit.models.box_coder import DeltaBoxCoder
from assignkit.models.dense import DenseDetector
from assignkit.models.detections import apply_class_nms
from assignkit.models.model_spec import ModelSpec
from assignkit.models.postprocess import filter_candidates, select_topk_per_level
from assignkit.models.rcnn.config import RcnnConfig
from assignkit.models.rcnn.losses import RPN_STDS
from assignkit.structures import Anchors, Grid, Head, Objects, Predictions

_MIN_BOX_SIZE = 1e-3  # in pixels


def create_rpn(spec: ModelSpec) -> DenseDetector:
    """Return the region proposal network: a single-class RetinaNet with the method's points and anchors."""
    head = spec.method.head
    anchors = replace(head.anchors or Anchors(), stds=RPN_STDS)
    method = replace(spec.method, head=Head(offset=head.offset, anchors=anchors, class_prior=0.2))
    return DenseDetector(DeltaBoxCoder, replace(spec, method=method, num_classes=1))


@torch.no_grad()
def generate_proposals(
    grid: Grid, predictions: Predictions, image_size: Tensor, config: RcnnConfig, count: int
) -> Tensor:
    """Return (B, P, 4) each image's top `count` predicted boxes after NMS per level, clipped to `image_size`."""
    score, prior = select_topk_per_level(grid, predictions.logits.float(), max(config.candidates, count))
    boxes = predictions.boxes.gather(1, prior[..., None].expand(-1, -1, 4))
    candidates = filter_candidates(boxes, score, grid.level[prior], image_size, -torch.inf)
    kept = [each.boxes[apply_class_nms(each, config.proposal_iou, count)] for each, _ in candidates]
    return kept[0][None] if len(kept) == 1 else pad_sequence(kept, batch_first=True)  # An export cannot pad.


def pad_object_boxes(objects: Objects) -> Tensor:
    """Return the ground-truth boxes as (B, P, 4) proposals, without ignore regions and degenerate boxes."""
    boxes = objects.boxes if objects.assignable_rows is None else objects.boxes[objects.assignable_rows]
    return pad_sequence(list(boxes.split(objects.counts)), batch_first=True)


def is_valid_box(boxes: Tensor) -> Tensor:
    """Return (...) bool: False where the (..., 4) `boxes` are padding, or too small to encode deltas against."""
    return (boxes[..., 2:] - boxes[..., :2] > _MIN_BOX_SIZE).all(-1)


def replace_invalid_boxes(boxes: Tensor, valid_mask: Tensor) -> Tensor:
    """Return (..., 4) `boxes` with a unit box where `valid_mask` is False, so that their deltas are finite."""
    return boxes.where(valid_mask[..., None], boxes.new_tensor([0, 0, 1, 1]))
