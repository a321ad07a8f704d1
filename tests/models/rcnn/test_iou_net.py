"""Precise RoI pooling, and IoU-Net's training boxes, NMS and refinement."""

import pytest
import torch
from torch.nn.functional import grid_sample

import assignkit as ak
from assignkit.models import Detections
from assignkit.models.rcnn.iou_net import apply_guided_nms, refine_boxes, sample_jittered_boxes
from assignkit.models.rcnn.pooling import align_rois, pool_precise, pool_rois_precise

# Ordinary, within one cell, and past the map's borders.
BOXES = torch.tensor(
    [[1.3, 0.6, 7.2, 5.1], [2.2, 3.1, 2.9, 3.6], [-2.4, -0.7, 10.3, 7.6]], dtype=torch.float64
)


def create_features():
    return torch.randn(2, 7, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("side", [1, 3])
def test_precise_pooling_matches_numerical_integration(side):
    positions = (torch.arange(side * 200) + 0.5) / (side * 200)
    for (x1, y1, x2, y2), pooled in zip(BOXES, pool_precise(create_features(), BOXES, side), strict=True):
        x, y = torch.meshgrid(x1 + positions * (x2 - x1), y1 + positions * (y2 - y1), indexing="xy")
        points = torch.stack([x / 8, y / 6], -1).double() * 2 - 1
        values = grid_sample(create_features()[None], points[None], align_corners=True)[0]
        torch.testing.assert_close(
            pooled, values.view(2, side, 200, side, 200).mean((2, 4)), atol=2e-4, rtol=0
        )


def test_precise_pooling_passes_gradcheck():
    inputs = create_features().requires_grad_(), BOXES.clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda values, boxes: pool_precise(values, boxes, 2), inputs)


def test_both_poolings_read_same_position_and_level():
    strides, levels = (4, 8, 16, 64), []
    for stride in strides:  # channels that hold each cell's x, its y, and its stride and image
        x, y = torch.meshgrid(*[(torch.arange(512 // stride) + 0.5) * stride] * 2, indexing="xy")
        levels.append(torch.stack([torch.stack([x, y, x * 0 + stride + image]) for image in (0, 1)]))
    boxes = torch.tensor([[20.0, 30, 480, 470], [40, 50, 60, 90], [100, 60, 250, 200]])
    expected = torch.column_stack([ak.ops.compute_centers(boxes), torch.tensor([17, 4, 9])])
    for pool in (align_rois, pool_rois_precise):
        torch.testing.assert_close(
            pool(levels, strides, boxes, torch.tensor([1, 0, 1]), 1).flatten(1), expected
        )


def test_jittered_box_ious_are_uniform():
    torch.manual_seed(0)
    box = torch.tensor([[10.0, 20, 50, 120]])
    boxes, valid_mask = sample_jittered_boxes(ak.Objects(box, torch.tensor([0]), torch.tensor([1]), 2), 2000)
    assert valid_mask.sum(1).tolist() == [0, 2000]
    fractions = ak.ops.iou(boxes[1], box).histc(5, 0.5, 1) / 2000
    assert fractions.sum() == pytest.approx(1)
    assert (fractions - 0.2).abs().max() < 0.04


def test_guided_nms_keeps_highest_iou_with_highest_score():
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [1, 0, 11, 10], [50, 50, 60, 60]])
    candidates = Detections(boxes, torch.tensor([0.9, 0.3, 0.6, 0.2]), torch.tensor([0, 0, 1, 0]))
    kept = apply_guided_nms(candidates, torch.tensor([0.6, 0.9, 0.8, 0.7]), 0.5)
    assert torch.equal(kept.boxes, boxes[1:])
    assert kept.scores.tolist() == pytest.approx([0.9, 0.6, 0.2])


def test_refinement_increases_iou_and_rejects_decreasing_steps():
    target = torch.tensor([[20.0, 20, 60, 80]])
    start = target + torch.tensor([[3.0, -4, 5, 4], [0.01, 0.01, 0.01, 0.01]])
    with torch.no_grad():
        refined = refine_boxes(start, lambda boxes: ak.ops.iou(boxes, target), 5)
    assert ak.ops.iou(refined, target)[0] > ak.ops.iou(start, target)[0] + 0.1
    assert torch.equal(refined[1], start[1])
