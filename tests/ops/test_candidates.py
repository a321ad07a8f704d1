"""The torch backend's pruned searches find what a test of every object against every prior finds."""

from functools import partial
from unittest.mock import patch

import torch
from hypothesis import given, strategies as st
from torchvision.ops import box_iou

from assignkit import ops
from assignkit.ops.backends.torch import tile_pruning, windows
from assignkit.ops.backends.torch.expansion import iterate_chunks
from assignkit.ops.candidates import select_center_cells
from assignkit.ops.primitives import max_iou_per_prior
from tests.strategies import get_valid_mask, quick_settings, scenes, select_lowest, to_pair_mask

chunk_sizes = st.sampled_from([64, 1 << 19])


def mark_inside_pairs(scene):
    points, boxes = scene.grid.points, scene.objects.boxes[:, None]
    return ((points > boxes[..., :2]) & (points < boxes[..., 2:])).all(2) & get_valid_mask(scene)


def mark_nearby_pairs(scene, radius):
    center, offset, points = (
        scene.objects.centers[:, None],
        scene.grid.prior_strides * radius,
        scene.grid.points,
    )
    return ((points > center - offset) & (points < center + offset)).all(2) & get_valid_mask(scene)


def mark_candidates(scene, window=None, bound=None):
    return to_pair_mask(scene, *(pairs for _, pairs in iterate_chunks(ops.Candidates(scene, window, bound))))


def compute_dense_ious(scene):
    rows = zip(scene.objects.boxes, scene.objects.image, strict=True)
    return torch.cat(
        [box_iou(box[None], scene.predictions.boxes[image]) for box, image in rows]
    ) * get_valid_mask(scene)


def reduce_by_image(scene, values):
    image = scene.objects.image[:, None].expand_as(values)
    return torch.zeros(scene.shape).scatter_reduce_(0, image, values.float(), "amax")


@quick_settings
@given(scenes(), st.sampled_from([7, 1 << 19]))
def test_box_window_holds_the_inside_points(scene, chunk_size):
    with patch.object(windows, "CHUNK_SIZE", chunk_size):
        assert torch.equal(mark_candidates(scene, ops.get_object_box), mark_inside_pairs(scene))


@quick_settings
@given(scenes(), st.sampled_from([0.4, 1, 1.5, 2.5, 40]))
def test_center_window_holds_and_marks_the_nearby_points(scene, radius):
    window, expected = partial(ops.compute_center_window, radius=radius), mark_nearby_pairs(scene, radius)
    assert torch.equal(mark_candidates(scene, window), expected)
    assert torch.equal(ops.mark_priors(ops.Candidates(scene, window)), reduce_by_image(scene, expected) > 0)


@quick_settings
@given(scenes(), st.sampled_from([1, 4, 9, 13]))
def test_nearest_priors_match_sorted_distances(scene, k):
    distance = (scene.grid.points - scene.objects.centers[:, None]).square().sum(2).sqrt()
    levels = zip(
        distance.split(scene.grid.sizes, 1), get_valid_mask(scene).split(scene.grid.sizes, 1), strict=True
    )
    expected = torch.cat(
        [select_lowest(values, mask, k * scene.grid.priors_per_cell) for values, mask in levels], 1
    )
    assert torch.equal(to_pair_mask(scene, ops.select_nearest_priors(scene, k)), expected)


@quick_settings
@given(scenes(anchors=False), st.sampled_from([1, 2, 3]))
def test_center_cells_shift_inward_at_the_border(scene, side):
    expected = []
    for (height, width), points in zip(
        scene.grid.shapes, scene.grid.points.split(scene.grid.sizes), strict=True
    ):
        axes = zip((points[:width, 0], points[::width, 1]), scene.objects.centers.T, strict=True)
        distances = [(axis - center[:, None]).abs() for axis, center in axes]
        columns, rows = (select_lowest(x, torch.ones_like(x).bool(), side) for x in distances)
        expected.append((rows[:, :, None] & columns[:, None]).view(-1, height * width))
    assert torch.equal(
        to_pair_mask(scene, select_center_cells(scene, side)), torch.cat(expected, 1) & get_valid_mask(scene)
    )


@quick_settings
@given(scenes(anchors=True), st.sampled_from([0.0, 0.05, 0.4]))
def test_anchor_bound_keeps_every_anchor_that_reaches_the_threshold(scene, threshold):
    iou = box_iou(scene.objects.boxes, scene.grid.boxes)
    actual = mark_candidates(scene, bound=ops.Bound(ops.IOU, threshold=threshold, similarity=ops.IOU))
    assert actual[(iou >= threshold) & (iou > 0) & get_valid_mask(scene)].all()
    assert threshold < 0.4 or (iou[actual] > 0.1).all()  # The windows are tight.


@quick_settings
@given(scenes(anchors=True), st.sampled_from([1, 5, 50]))
def test_best_anchors_match_sorted_ious(scene, k):
    iou = box_iou(scene.objects.boxes, scene.grid.boxes)
    assert torch.equal(
        to_pair_mask(scene, ops.select_best_anchors(scene, k)),
        select_lowest(-iou, get_valid_mask(scene) & (iou > 0), k),
    )


@quick_settings
@given(scenes(), st.sampled_from([0.0, 0.1, 0.5]), chunk_sizes)
def test_prediction_bound_keeps_every_box_above_the_threshold(scene, threshold, chunk_size):
    with patch.object(tile_pruning, "CHUNK_SIZE", chunk_size):
        actual = mark_candidates(scene, bound=ops.Bound(ops.get_predicted_iou, threshold=threshold))
    assert actual[compute_dense_ious(scene) > threshold].all()
    assert (compute_dense_ious(scene)[actual] > 0.99 * threshold).all()


@quick_settings
@given(scenes())
def test_max_iou_per_prior_includes_objects_that_do_not_contain_the_prior(scene):
    candidates = ops.Candidates(scene, ops.get_object_box)
    actual, mask = (
        max_iou_per_prior(scene, [x for _, x in ops.expand_candidates(candidates)]),
        ops.mark_priors(candidates),
    )
    assert torch.equal(actual[mask], reduce_by_image(scene, compute_dense_ious(scene))[mask])


@quick_settings
@given(scenes(), chunk_sizes, st.booleans())
def test_top_ious_match_sorted_ious(scene, chunk_size, is_pool_nearby):
    nearby = ops.Candidates(scene, partial(ops.compute_center_window, radius=1.5))
    pool = ops.mark_priors(
        nearby if is_pool_nearby else ops.Candidates(scene, partial(ops.compute_center_window, radius=99))
    )
    expected = (
        torch.nn.functional.pad(compute_dense_ious(scene) * pool[scene.objects.image], (0, 5)).topk(5).values
    )
    with patch.object(tile_pruning, "CHUNK_SIZE", chunk_size):
        assert torch.equal(ops.top_ious_per_object(nearby, pool, 5).sort(descending=True).values, expected)
