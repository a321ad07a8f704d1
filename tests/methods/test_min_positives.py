"""`min_positives` gives every object positives that affect the loss."""

import pytest
import torch

import assignkit as ak
from tests.methods.comparison import HARD, SOFT, assert_finite, assert_same_run, get_pair_weights, run_method
from tests.scenes import (
    draw_scene_arguments,
    make_predictions,
    make_scene,
    make_scene_from_boxes,
    move_scene,
    with_outputs,
)
from tests.slow import MAIN_METHODS

TINY = [5, 5, 11, 11]  # between the points at 4 and 12


@pytest.mark.parametrize("name", ["atss", "atss-loss", "autoassign", "dsla", "fcos", "tood"])
def test_tiny_object_is_unassigned_by_default(name, device):
    assignment, values = run_method(
        name, make_scene_from_boxes([TINY], grid=ak.Grid([(16, 20)], [8])), device
    )
    assert assignment.unassigned.tolist() == [True]
    assert_finite(values)


@pytest.mark.parametrize("min_count", [1, 3])
@pytest.mark.parametrize("box", [TINY, [5, 5, 5.5, 5.5], [5, 21, 150, 23], [-90, 50, -80, 60]], ids=str)
@pytest.mark.slow(keep=MAIN_METHODS)
def test_fallback_positive_has_class_and_box_gradients(name, device, box, min_count):
    scene = make_scene_from_boxes([box], labels=[1], grid=ak.Grid([(16, 20)], [8]))
    assignment, (terms, gradients) = run_method(name, scene, device, min_positives=min_count)
    assert assignment.positives.item() >= min_count
    assert_finite((terms, gradients))
    best = (gradients["logits"][0, :, 1] * (assignment.quality[0] > 0.01)).argmin()
    assert assignment.matched[0, best] == 0
    assert gradients["logits"][0, best, 1] < -1e-5
    assert gradients["boxes"][0, best].abs().max() > 1e-6
    if assignment.rescued is not None:
        assert (assignment.weight[assignment.rescued] >= 0.1).all()


@pytest.mark.parametrize("min_count", [1, 3])
@pytest.mark.large
def test_no_object_loses_a_required_positive(name, device, min_count):
    for seed in range(6):
        scene = move_scene(
            make_scene(**draw_scene_arguments(seed) | {"mask": None, "counts": (6, 0, 7)}), device
        )
        before, after = (ak.create_assigner(name, min_positives=n)(scene) for n in (0, min_count))
        min_weight = 0 if name in SOFT else 0.01  # a positive with a lower soft target does not count
        old, new = get_pair_weights(before) >= min_weight, get_pair_weights(after) >= min_weight
        assert ((old & new).sum(1) >= old.sum(1).clamp(max=min_count)).all()
        assert (new.sum(1) >= min_count).all(), (seed, new.sum(1))
        assert (new.sum(1)[(new & ~old).any(1)] == min_count).all()
        if name in SOFT:
            assert (new >= old).all()
        else:
            assert len(after.pairs.slot.unique()) == len(after.pairs)


def test_result_is_unchanged_if_every_object_has_a_positive(name, device):
    scene = make_scene_from_boxes([[10, 10, 70, 80], [90, 40, 150, 110]], predictions="learning")
    assert_same_run(run_method(name, scene, device, min_positives=1), run_method(name, scene, device))


@pytest.mark.parametrize("name", HARD)
def test_identical_objects_get_a_prior_each(name, device):
    assignment, _ = run_method(name, make_scene_from_boxes([[45, 45, 51, 51]] * 6), device, min_positives=1)
    assert not assignment.unassigned.any()


@pytest.mark.large
def test_thousands_of_tiny_objects_get_positives(name, device):
    generator, grid = torch.Generator().manual_seed(0), ak.Grid([(32, 32), (16, 16), (8, 8)], [8, 16, 32])
    corner, size = (
        250 * torch.rand(3000, 2, generator=generator),
        2 + 6 * torch.rand(3000, 2, generator=generator),
    )
    image = torch.arange(3000) // 500
    objects = ak.Objects(torch.cat([corner, corner + size], 1), image % 3, image, 6)
    scene = ak.Scene(objects, grid, make_predictions(0, objects, grid, "untrained"), (256, 256), progress=0.7)
    assert ak.create_assigner(name, min_positives=1)(move_scene(scene, device)).unassigned.sum() <= 3


@pytest.mark.parametrize("name", ["atss", "fcos", "tal"])
@pytest.mark.large
def test_identical_large_objects_spread_inside_their_box(name, device):
    scene = make_scene_from_boxes([[10, 10, 150, 120]] * 100, grid=ak.Grid([(16, 20)], [8]))
    assignment = ak.create_assigner(name, min_positives=1)(move_scene(scene, device))
    assert not assignment.unassigned.any()
    assert ak.ops.is_inside_box(scene.grid.points[assignment.pairs.prior.cpu()], scene.objects.boxes[0]).all()


@pytest.mark.parametrize("name", ["atss", "autoassign", "dsla", "dw", "fcos", "tood"])
def test_disjoint_fallback_box_shrinks_and_moves_closer(name):
    """GIoU would inflate it, until it covered the object."""
    scene = make_scene_from_boxes([[6.5, 6.5, 9.5, 9.5]], grid=ak.Grid([(16, 20)], [8]))
    boxes = (scene.priors.points.repeat(1, 2) + torch.tensor([-2, -2, 2, 2]))[None]
    assignment, (_, gradients) = run_method(name, with_outputs(scene, boxes=boxes), min_positives=1)
    (prior,) = assignment.pairs.prior
    before, after = boxes[0, prior], boxes[0, prior] - 0.1 * gradients["boxes"][0, prior]
    assert ak.ops.compute_area(after) < ak.ops.compute_area(before)
    assert (ak.ops.compute_centers(after) - 8).norm() < (ak.ops.compute_centers(before) - 8).norm()
