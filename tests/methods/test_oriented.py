"""The methods on oriented boxes: against the oracles, against upright boxes at angle 0, and on both backends."""

import math
import os
from dataclasses import replace
from functools import cache

import pytest
import torch

import assignkit as ak
from assignkit.ops.ignore_regions import find_ignored_priors
from tests.kernels.backend import KERNEL_DEVICE, is_case_sampled, pad_scene, use_kernels
from tests.methods.comparison import (
    ORIENTED,
    assert_finite,
    assert_like_oracle,
    assert_same_assignment,
    assert_same_run,
    differentiate_loss,
    run_method,
)
from tests.scenes import (
    draw_scene_arguments,
    make_scene,
    move_scene,
    orient_scene,
    with_ignore_regions,
    with_outputs,
)

SEEDS = int(os.environ.get("ASSIGNKIT_SEEDS", "4"))

every_method = pytest.mark.parametrize("method", ORIENTED)


@cache
def get_seeded_scene(seed):
    return orient_scene(make_scene(**draw_scene_arguments(seed)), seed)


def test_the_documented_methods_support_oriented_boxes():
    assert set(ORIENTED) >= {"tal", "atss", "simota", "dsla", "fcos", "autoassign", "hungarian"}


@every_method
def test_matches_oracle(method, device):
    for seed in range(SEEDS + 1):
        assert_like_oracle(method, get_seeded_scene(seed), device=device)
    assert_like_oracle(method, with_ignore_regions(get_seeded_scene(1)), device=device)


@pytest.mark.parametrize("method", ["simota", "dsla", "autoassign"])
def test_pruning_in_a_crowd_matches_oracle(method, set_chunk_size):
    set_chunk_size(2000)
    assert_like_oracle(method, orient_scene(make_scene(5, counts=(70,)), 0))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("tal", {"widen": False, "topk2": 1}),
        ("fcos", {"radius": None}),
        ("simota", {"radius": None, "l1_from": 0}),
    ],
)
def test_options_match_oracle(method, options):
    scene = get_seeded_scene(1)
    logits = torch.randn(*scene.shape, 4, 16, generator=torch.Generator().manual_seed(0))
    assert_like_oracle(method, with_outputs(scene, distributions=logits), **options)


@pytest.mark.parametrize("method", sorted(set(ORIENTED) - {"tal"}))
@pytest.mark.parametrize("min_positives", [0, 2])
def test_angle_zero_assigns_as_upright_boxes(method, min_positives):
    assigner = ak.create_assigner(method, min_positives=min_positives)
    for seed in range(SEEDS):
        scene = make_scene(seed, boxes="integer", mask=[None, "random"][seed % 2])
        assert_same_assignment(assigner(orient_scene(scene)), assigner(scene))


@every_method
def test_another_form_of_the_objects_gives_the_same_result(method):
    scene = orient_scene(make_scene(3), 3)
    objects = scene.objects
    boxes = objects.boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, math.pi / 2])
    turned = replace(scene, objects=ak.Objects(boxes, objects.labels, objects.image, objects.batch_size))
    actual, expected = (run_method(method, x, min_positives=1) for x in (turned, scene))
    assert_same_run(actual, expected, 1e-3)
    assert not actual[0].unassigned.any()


@every_method
def test_runs_without_synchronization(method):
    scene = move_scene(pad_scene(with_ignore_regions(get_seeded_scene(1))), "meta")
    terms, gradients = differentiate_loss(ak.create_loss(method, 3, min_positives=1).to("meta"), scene)
    assert terms and gradients["boxes"].shape[2] == 5


@pytest.mark.parametrize(
    "method", [x for x in ORIENTED if x in ("tal", "dsla", "autoassign") or is_case_sampled(f"oriented:{x}")]
)
@pytest.mark.slow(keep="autoassign|tal")
def test_kernels_match_torch_backend(method):
    scene = pad_scene(orient_scene(make_scene(2, counts=(3,)), 2))
    with use_kernels():
        actual = run_method(method, scene, KERNEL_DEVICE, min_positives=1)
    assert_same_run(actual, run_method(method, scene, min_positives=1), 1e-4)


@every_method
def test_degenerate_predictions_and_empty_batches_give_finite_losses(method):
    scene = get_seeded_scene(0)
    boxes = scene.predictions.boxes.clone()
    boxes[:, ::2, 2], boxes[:, ::3, 3] = 0, 0
    assert_finite(run_method(method, with_outputs(scene, boxes=boxes), min_positives=1)[1])
    empty = ak.Objects.from_list([{"boxes": torch.zeros(0), "labels": torch.zeros(0)}] * scene.shape[0])
    assert_finite(run_method(method, replace(scene, objects=empty))[1])


@pytest.mark.parametrize("method", [*sorted(set(ak.list_methods()) - set(ORIENTED)), "atss:similarity=nwd"])
def test_other_methods_refuse_by_name(method):
    with pytest.raises(ak.InputError, match=f"{method.partition(':')[0]}.* only upright boxes"):
        ak.create_assigner(method)(get_seeded_scene(0))


@pytest.mark.parametrize("weighting", ak.list_weightings())
def test_weightings_work_or_refuse(weighting):
    loss = ak.create_loss("fcos", 3, weighting=weighting)
    if weighting != "kl":
        assert_finite(differentiate_loss(loss, get_seeded_scene(1)))
        return
    with pytest.raises(ak.InputError, match="only upright boxes"):
        loss(get_seeded_scene(1))


@pytest.mark.parametrize(
    ("box", "message"),
    [([9, 9, -4, 4, 0], "inverted"), ([9, 9, 4, 4, 45], "radians"), ([9, 9, 4, 4, math.nan], "not finite")],
)
def test_invalid_box_raises(box, message):
    with pytest.raises(ak.InputError, match=message):
        ak.Objects.from_list([{"boxes": torch.tensor([box]), "labels": torch.tensor([0])}])


@pytest.mark.parametrize("predictions", ["untrained", "learning"])
def test_tal_equals_ultralytics(predictions):
    tal = pytest.importorskip("ultralytics.utils.tal")
    for seed in (1, 3):  # Odd seeds have Ultralytics' grid offset.
        scene = orient_scene(make_scene(seed, predictions=predictions, counts=(12,)), seed)
        objects, outputs, grid = scene.objects, scene.predictions, scene.grid
        peer = tal.RotatedTaskAlignedAssigner(topk=10, num_classes=3, alpha=0.5, beta=6.0, stride=[8, 16, 32])
        targets = objects.labels[None, :, None].float(), objects.boxes[None], torch.ones(1, len(objects), 1)
        scores = peer(
            outputs.logits.sigmoid(), outputs.boxes, grid.points, *targets, grid.prior_strides[:, 0]
        )[2]
        torch.testing.assert_close(ak.create_assigner("tal")(scene).quality, scores.sum(2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_padded", [False, True])
def test_kernels_mark_the_priors_of_oriented_ignore_regions(is_padded):
    scene = with_ignore_regions(get_seeded_scene(1))
    expected = find_ignored_priors(scene)
    with use_kernels():
        actual = find_ignored_priors(move_scene(pad_scene(scene) if is_padded else scene, KERNEL_DEVICE))
    assert expected.any() and torch.equal(actual.cpu(), expected)
