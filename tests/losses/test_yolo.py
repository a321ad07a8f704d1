import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import assignkit as ak
from assignkit.losses.yolo import FusedYOLOLoss, compute_yolo_loss_parts, decode_yolo_boxes
from tests.losses.graph_emulation import emulate_replay

GRID = ak.Grid([(8, 12), (4, 6)], [8, 16])


def create_inputs(seed, bin_count, object_count=5):
    """Return a scene without predictions, and (2, 3, N) logits and (2, 4 * bin_count, N) distributions."""
    torch.manual_seed(seed)
    corners, sides = torch.rand(2, object_count, 2) * 30 + 3
    image = torch.randint(2, (object_count,)).sort().values
    objects = ak.Objects(
        torch.cat([corners, corners + sides], 1), torch.randint(3, (object_count,)), image, 2
    )
    distributions = torch.randn(2, 4, bin_count, len(GRID)) - torch.arange(bin_count)[:, None]
    distributions = distributions.abs() + 0.5 if bin_count == 1 else distributions
    outputs = 3 * torch.randn(2, 3, len(GRID)), distributions.flatten(1, 2)
    return ak.Scene(objects, GRID, None, (64, 96)), *(x.requires_grad_() for x in outputs)


def compute_dense_losses(assignment, logits, distributions):
    """The same loss with dense targets and autograd."""
    scene, pairs, weight = assignment.scene, assignment.pairs, assignment.weight
    image, bins = scene.objects.image[pairs.owner], torch.arange(distributions.shape[1] // 4)
    targets = torch.zeros_like(logits)
    targets[image, scene.objects.labels[pairs.owner], pairs.prior] = weight
    rows = distributions[image, :, pairs.prior].unflatten(1, (4, -1))
    distances = rows[..., 0] if len(bins) == 1 else (rows.softmax(2) * bins).sum(2)
    points, strides, boxes = (
        GRID.points[pairs.prior].repeat(1, 2),
        GRID.prior_strides[pairs.prior, :1],
        scene.objects.boxes[pairs.owner],
    )
    signs = torch.tensor([-1, -1, 1, 1])
    sides = (boxes - points) * signs / strides
    if len(bins) == 1:
        distance_loss = (distances - sides).abs() * strides / torch.tensor([96, 64] * 2)
    else:
        two_hot = (1 - (sides.clamp(0, len(bins) - 1.01)[..., None] - bins).abs()).relu()
        distance_loss = -(two_hot * rows.log_softmax(2)).sum(2)
    box_loss = 1 - ak.ops.ciou(points + distances * signs * strides, boxes)
    class_loss = binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    return torch.stack([box_loss @ weight, class_loss, distance_loss.mean(1) @ weight]) / weight.sum().clamp(
        min=1
    )


@pytest.mark.parametrize("method", ["tal", "hungarian"])
@pytest.mark.parametrize("bin_count", [1, 6])
@pytest.mark.parametrize("seed", range(4))
def test_fused_loss_equals_dense_loss(seed, bin_count, method):
    scene, *outputs = create_inputs(seed, bin_count, object_count=3 * seed)
    actual, assignment = FusedYOLOLoss()(ak.create_assigner(method), scene, *outputs)
    expected, gains = compute_dense_losses(assignment, *outputs), torch.rand(3)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x @ gains, outputs) for x in (actual, expected)))


def test_loss_does_not_synchronize():
    scene, *outputs = create_inputs(0, 6)
    objects = scene.objects.pad(scene.objects.get_capacity(GRID)).to("meta")
    logits, distributions = (x.detach().to("meta") for x in outputs)
    predictions = ak.Predictions(logits.mT, decode_yolo_boxes(distributions, GRID.to("meta")))
    assignment = ak.create_assigner("tal")(ak.Scene(objects, GRID, predictions, (64, 96)))
    assert compute_yolo_loss_parts(assignment, logits, distributions).losses.shape == (3,)


@pytest.mark.parametrize("offset", [0, 1])
def test_replay_keeps_earlier_results_and_stops_after_a_difference(offset, monkeypatch, caplog):
    graphs, loss, assigner, steps = (
        emulate_replay(monkeypatch, offset),
        FusedYOLOLoss(),
        ak.create_assigner("tal"),
        [],
    )
    for seed in range(5):
        scene, *outputs = create_inputs(seed, 6)
        steps.append((*loss(assigner, scene, *outputs, cpu_objects=scene.objects), outputs))
    for actual, assignment, outputs in steps:
        expected = compute_dense_losses(assigner(assignment.scene), *outputs)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), outputs) for x in (actual, expected)))
    assert len(graphs) == 1 and ("without a CUDA graph" in caplog.text) == bool(offset)
