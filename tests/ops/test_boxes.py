import pytest
import torch
from torchvision.ops import box_iou, complete_box_iou_loss, generalized_box_iou_loss

from assignkit import ops
from assignkit.ops import scores


def create_random_boxes(seed):
    corner, size = torch.rand(2, 200, 2, generator=torch.Generator().manual_seed(seed)) * 60
    return torch.cat([corner, corner + size + 1], 1)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (ops.iou, lambda a, b: box_iou(a, b).diagonal()),
        (ops.giou, lambda a, b: 1 - generalized_box_iou_loss(a, b)),
        (ops.ciou, lambda a, b: 1 - complete_box_iou_loss(a, b)),
    ],
)
def test_overlaps_and_their_gradients_equal_torchvisions(function, reference):
    a, b = create_random_boxes(0).requires_grad_(), create_random_boxes(1)
    torch.testing.assert_close(function(a, b), reference(a, b))
    torch.testing.assert_close(*(torch.autograd.grad(f(a, b).sum(), a)[0] for f in (function, reference)))


def test_an_area_beyond_float16_has_an_iou_of_one_with_itself():
    box = torch.tensor([0, 0, 300, 300], dtype=torch.float16)
    assert ops.iou(box, box) == 1


def test_decode_undoes_encode():
    anchors, boxes, stds = create_random_boxes(0), create_random_boxes(1), (0.1, 0.1, 0.2, 0.2)
    torch.testing.assert_close(
        ops.decode_boxes(anchors, ops.encode_boxes(anchors, boxes, stds), stds), boxes, atol=1e-4, rtol=0
    )


def test_centerness_and_inside_test_match_known_values():
    box, points = torch.tensor([0.0, 0, 10, 20]), torch.tensor([[5.0, 10], [2, 10], [0, 10], [-3, -3]])
    assert ops.compute_centerness(points, box).tolist() == [1, 0.5, 0, 0]
    assert ops.is_inside_box(points, box).tolist() == [True, True, False, False]


def test_class_costs_hold_for_saturated_logits():
    logits = torch.tensor([-100.0, -8, -1, 0, 3, 20, 100])
    p, x = logits.double().sigmoid(), logits.double()
    expected = -0.25 * (1 - p) ** 2 * torch.nn.functional.logsigmoid(
        x
    ) + 0.75 * p**2 * torch.nn.functional.logsigmoid(-x)
    torch.testing.assert_close(scores.compute_focal_gain(logits), expected.float())
