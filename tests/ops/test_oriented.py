"""Oriented geometry against Shapely, torchvision and the Gaussians' matrix formulas."""

import math

import pytest
import shapely
import torch
import torchvision

import assignkit as ak
from assignkit.structures.oriented import to_long_edge

ops = ak.ops


def make_pairs(count=400, origin=0.0, seed=0):
    """Return two sets of boxes: random, identical, in another form, edge to edge, nested, parallel and thin."""
    generator = torch.Generator().manual_seed(seed)
    a, b = torch.rand(2, 7, count, 5, generator=generator, dtype=torch.float64)
    a, b = (
        x * torch.tensor([60, 60, 120, 50, 12]) + torch.tensor([origin, origin, 1, 1, -6]) for x in (a, b)
    )
    b[1:5] = a[1:5]
    b[2, :, 2:4], b[2, :, 4] = a[2, :, 2:4].flip(1), a[2, :, 4] + math.pi / 2
    b[3, :, :2] += a[3, :, 2:3] * torch.stack([a[3, :, 4].cos(), a[3, :, 4].sin()], 1)
    b[4, :, 2] /= 3
    b[5, :, 4] = a[5, :, 4] + 1e-6 * torch.arange(count).remainder(3)
    a[6, :, 3] /= 40
    b[6] = a[6] + torch.tensor([0.3, 0.1, 0, 0, 0.01])
    return a.flatten(0, 1).float(), b.flatten(0, 1).float()


def to_polygons(boxes):
    return shapely.polygons(ops.compute_corners(boxes.double()).numpy())


def to_gaussians(boxes, divisor):
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    rotation = torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)
    return boxes[:, :2, None], rotation @ (boxes[:, 2:4].square() / divisor).diag_embed() @ rotation.mT


@pytest.mark.parametrize("origin", [0.0, 10_000.0])
def test_iou_equals_shapely(origin):
    a, b = make_pairs(origin=origin)
    intersection = shapely.area(shapely.intersection(to_polygons(a), to_polygons(b), grid_size=1e-9))
    union = ops.compute_area(a).double() + ops.compute_area(b) - torch.from_numpy(intersection)
    torch.testing.assert_close(
        ops.iou(a, b).double(), torch.from_numpy(intersection) / union, atol=2e-5, rtol=0
    )
    assert ops.iou(a, b)[shapely.distance(to_polygons(a), to_polygons(b)) > 1e-3].eq(0).all()


def test_iou_equals_torchvision():
    a, b = (x[:100] for x in make_pairs())
    converted = (x.double() * torch.tensor([1, 1, 1, 1, -180 / math.pi]) for x in (a, b))
    expected = torchvision.ops.box_iou(*converted, fmt="cxcywhr")
    torch.testing.assert_close(ops.iou(a[:, None], b), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("a", "b", "exact", "probabilistic"),
    [
        ([0, 0, 40, 10, math.pi / 6], [5, 4, 30, 12, math.pi / 4], 0.5158, 0.6399),
        ([0, 0, 40, 10, 0], [0, 0, 40, 10, math.pi / 2], 0.1429, 0.2724),
        ([0, 0, 10, 10, 0], [0, 0, 10, 10, math.pi / 4], 0.7071, 1),
        ([0, 0, 10, 10, 0], [10, 0, 10, 10, 0], 0, 0.1186),
        (*[[0, 0, 180.6422271729, 136.3633728027, 0.9559648633]] * 2, 1, 1),
    ],
)
def test_known_overlaps(a, b, exact, probabilistic):
    a, b = torch.tensor(a, dtype=torch.float32), torch.tensor(b, dtype=torch.float32)
    assert ops.iou(a, b).item() == pytest.approx(exact, abs=1e-4)
    assert ops.prob_iou(a, b).item() == pytest.approx(probabilistic, abs=6e-4)


@pytest.mark.parametrize("function", [ops.iou, ops.giou, ops.prob_iou, ops.kld, ops.gwd])
def test_gradients(function):
    a, b = make_pairs(count=6)
    index = [*range(6), *range(30, 36)]  # random and parallel boxes
    if function is ops.giou:  # The enclosing box of parallel boxes is not differentiable in the angle.
        index = index[:6]
    assert torch.autograd.gradcheck(function, [x[index].double().requires_grad_() for x in (a, b)], atol=1e-4)
    a[::5, 2] = 0
    gradients = torch.autograd.grad(function(a.requires_grad_(), b.requires_grad_()).sum(), [a, b])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_gaussian_distances_equal_matrix_formulas():
    a, b = (x.double() for x in make_pairs(count=50))
    (a_mean, a_covariance), (b_mean, b_covariance) = to_gaussians(a, 4), to_gaussians(b, 4)
    offset, a_determinant, b_determinant = a_mean - b_mean, a_covariance.det(), b_covariance.det()

    def compute_trace(matrix):
        return matrix.diagonal(dim1=1, dim2=2).sum(1)

    divergence = compute_trace(b_covariance.inverse() @ (a_covariance + offset @ offset.mT))
    torch.testing.assert_close(ops.kld(a, b), (divergence + (b_determinant / a_determinant).log()) / 2 - 1)
    root = (compute_trace(a_covariance @ b_covariance) + 2 * (a_determinant * b_determinant).sqrt()).sqrt()
    square = compute_trace(offset @ offset.mT + a_covariance + b_covariance) - 2 * root
    torch.testing.assert_close(ops.gwd(a, b).square(), square)
    mean = (a_covariance + b_covariance) / 6
    distance = compute_trace(offset.mT @ mean.inverse() @ offset) / 8
    distance += (9 * mean.det() / (a_determinant * b_determinant).sqrt()).log() / 2
    expected = 1 - (1 - distance.clamp(1e-7, 100).neg().exp() + 1e-7).sqrt()
    torch.testing.assert_close(ops.prob_iou(a, b), expected.relu(), atol=1e-6, rtol=0)


def test_angle_zero_equals_upright():
    a, b = (ops.compute_hulls(x).round() + torch.tensor([0, 0, 1, 1]) for x in make_pairs(count=50))
    assert torch.equal(ops.iou(ops.to_oriented(a), b), ops.iou(a, b))
    torch.testing.assert_close(ops.giou(ops.to_oriented(a), ops.to_oriented(b)), ops.giou(a, b))


def test_inside_test_and_hulls_equal_shapely():
    boxes, other = make_pairs(count=50)
    polygons, points = to_polygons(boxes), other[:, :2] + 0.123
    expected = shapely.contains_xy(polygons, *points.numpy().T)
    assert ops.is_inside_box(points, boxes).tolist() == expected.tolist()
    torch.testing.assert_close(ops.compute_hulls(boxes), torch.from_numpy(shapely.bounds(polygons)).float())
    distances = torch.cat(ops.compute_distances(points, boxes), 1)
    torch.testing.assert_close(ops.decode_oriented(points, distances, boxes[:, 4]), boxes, atol=1e-4, rtol=0)


def test_other_forms_are_the_same_box():
    boxes, references = make_pairs(count=50)
    aligned, long_edge = ops.align_boxes(boxes, references), to_long_edge(boxes)
    assert (aligned[:, 4] - references[:, 4]).abs().max() <= math.pi / 4 + 1e-5
    assert (long_edge[:, 2] >= long_edge[:, 3]).all() and long_edge[:, 4].abs().max() <= math.pi / 2 + 1e-6
    assert min(ops.iou(x, boxes).min() for x in (aligned, long_edge)) > 0.999
