from math import pi

import pytest
import torch

from assignkit.models.oriented_nms import apply_oriented_nms
from assignkit.ops import iou


def run_greedy_nms(boxes, scores, labels, threshold):
    suppresses = ((iou(boxes[:, None], boxes) > threshold) & (labels[:, None] == labels)).numpy()
    kept = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not suppresses[kept, index].any():
            kept.append(index)
    return kept


@pytest.mark.parametrize(("count", "threshold"), [(0, 0.5), (1, 0.5), (300, 0.0), (600, 0.1), (600, 0.5)])
def test_nms_equals_greedy_reference(count, threshold):
    generator = torch.Generator().manual_seed(count)
    boxes = torch.rand(count, 5, generator=generator) * torch.tensor([90, 90, 40, 10, pi])
    boxes += torch.tensor([9000, 0, 10, 5, 0])
    scores = torch.randint(50, (count,), generator=generator) / 50  # with ties
    labels = torch.randint(2, (count,), generator=generator)
    expected = run_greedy_nms(boxes, scores, labels, threshold)
    assert apply_oriented_nms(boxes, scores, labels, threshold).tolist() == expected
    assert apply_oriented_nms(boxes, scores, labels, threshold, 20).tolist() == expected[:20]


def test_removed_box_suppresses_nothing_along_a_chain():
    boxes = torch.tensor([0, 0, 14, 4, pi / 4]) + torch.arange(601)[:, None] * torch.tensor([2.0, 2, 0, 0, 0])
    kept = apply_oriented_nms(boxes, torch.linspace(1, 0, 601), torch.zeros(601, dtype=torch.int64), 0.5)
    assert kept.tolist() == list(range(0, 601, 2))
