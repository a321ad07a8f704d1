from math import pi

import pytest
import torch

from assignkit.models.box_embedding import decode_angle_branch, decode_embeddings, embed_boxes
from assignkit.models.detections import Detections, apply_score_voting, apply_soft_voting
from assignkit.ops import iou
from assignkit.structures.oriented import to_oriented


def create_boxes(count=500):
    values = torch.rand(count, 5, generator=torch.Generator().manual_seed(0))
    boxes = values * torch.tensor([500, 500, 100, 100, 4 * pi]) + torch.tensor([0, 0, 2, 2, -2 * pi])
    boxes[::4, 3] = boxes[::4, 2]
    return boxes


def test_decoding_inverts_embedding_also_for_squares():
    boxes = create_boxes()
    assert iou(decode_embeddings(embed_boxes(boxes)), boxes).min() > 0.999


def test_every_form_of_a_box_has_one_embedding():
    boxes = create_boxes()
    turned = boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, pi / 2])
    torch.testing.assert_close(embed_boxes(turned), embed_boxes(boxes), atol=1e-4, rtol=0)


def test_angle_branch_of_zeros_keeps_upright_boxes_and_has_finite_gradients():
    boxes = torch.tensor([[2.0, 4, 30, 10], [5, 5, 15, 15], [0, 0, 3, 90], [7, 7, 7, 7]], requires_grad=True)
    outputs = torch.zeros(4, 3, requires_grad=True)
    decoded = decode_angle_branch(boxes, outputs)
    torch.testing.assert_close(decoded, to_oriented(boxes), atol=0.011, rtol=0)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(decoded.sum(), (boxes, outputs)))


def test_angle_branch_reaches_every_angle_continuously():
    angle = torch.linspace(-pi, pi, 361)
    half_sizes = torch.stack([(2 * angle).cos(), -(2 * angle).cos()], 1).mul(0.5).exp() * 10
    outputs = torch.stack([(2 * angle).sin(), torch.full_like(angle, -0.1), torch.zeros_like(angle)], 1)
    decoded = decode_angle_branch(torch.cat([-half_sizes, half_sizes], 1), outputs)
    expected = torch.tensor([0, 0, 20 * torch.e**0.5, 20 / torch.e**0.5]).expand(361, 4)
    assert iou(decoded, torch.column_stack([expected, angle])).min() > 0.999


@pytest.mark.parametrize(
    "vote", [lambda x: apply_score_voting(x[:1], x), apply_soft_voting], ids=["score", "soft"]
)
def test_voting_averages_across_the_angle_boundary(vote):
    boxes = torch.tensor(
        [[50, 50, 40, 10, pi / 2 - 0.01], [50, 50, 40, 10, 0.01 - pi / 2], [50, 50, 10, 40, 0]]
    )
    voted = vote(Detections(boxes, torch.tensor([0.9, 0.9, 0.5]), torch.zeros(3, dtype=torch.int64)))
    assert len(voted) == 1 and iou(voted.boxes[0], boxes[2]) > 0.998
