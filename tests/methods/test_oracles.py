"""Every method equals its dense oracle. ASSIGNKIT_SEEDS=30 tests more scenes."""

import os
from dataclasses import replace
from functools import cache

import pytest
import torch

import assignkit as ak
from tests.methods.comparison import assert_like_oracle, assert_same_run, assert_same_values, run_method
from tests.methods.variants import VARIANTS, format_variant
from tests.oracles import ORACLES
from tests.oracles.formulas import deltas
from tests.scenes import (
    PREDICTION_KINDS,
    draw_scene_arguments,
    make_objects,
    make_predictions,
    make_scene,
    with_ignore_regions,
    with_outputs,
)
from tests.slow import MAIN_METHODS

SEEDS = int(os.environ.get("ASSIGNKIT_SEEDS", "4"))

every_variant = pytest.mark.parametrize(
    "variant", range(len(VARIANTS)), ids=[format_variant(*v) for v in VARIANTS]
)


@cache
def get_seeded_scene(seed):
    return make_scene(**draw_scene_arguments(seed))


def assert_seeds_like_oracle(name, options, seeds, device):
    for seed in seeds:
        try:
            assert_like_oracle(name, get_seeded_scene(seed), device=device, **options)
        except AssertionError as error:
            error.add_note(
                f"in make_scene(**draw_scene_arguments({seed})), which is {draw_scene_arguments(seed)}"
            )
            raise


def test_every_method_has_an_oracle():
    assert set(ORACLES) >= set(ak.list_methods())


@pytest.mark.large
def test_defaults_match_oracle(name, device):
    assert_seeds_like_oracle(name, {}, range(3 * SEEDS), device)


@every_variant
@pytest.mark.large
def test_options_match_oracle(variant, device):
    assert_seeds_like_oracle(*VARIANTS[variant], range(3 * SEEDS + variant, 4 * SEEDS + variant), device)


@pytest.mark.parametrize("size", [1, 500])
@pytest.mark.slow(keep=MAIN_METHODS)
def test_chunk_size_does_not_change_the_result(name, size, set_chunk_size):
    scenes = [make_scene(1, "strip", "integer", "high", "random", (3, 0, 4))]
    scenes += [make_scene(2, predictions="shuffled"), make_scene(3, counts=(9, 2))] * (size > 1)
    unchunked = [run_method(name, scene, min_positives=1) for scene in scenes]
    set_chunk_size(size)
    for scene, expected in zip(scenes, unchunked, strict=True):
        assert_same_run(run_method(name, scene, min_positives=1), expected)


@pytest.mark.parametrize("predictions", PREDICTION_KINDS[:3])
@pytest.mark.large
@pytest.mark.slow(keep=MAIN_METHODS)
def test_full_size_image_matches_oracle(name, device, predictions):
    assert_like_oracle(name, make_scene(4, "large", predictions=predictions, counts=(14,)), device=device)


def test_ignore_regions_among_objects_match_oracle(name, device):
    for seed in range(SEEDS // 2):
        assert_like_oracle(name, with_ignore_regions(get_seeded_scene(seed)), device=device)


def test_single_level_matches_oracle(name, device):
    scene = make_scene(layout="single", counts=(9, 6))
    assert_like_oracle(name, scene, device=device)


@pytest.mark.parametrize("name", ["maxiou", "maxiou-loss"])
@pytest.mark.parametrize("low_quality", ["mmdet", "torchvision", None])
@pytest.mark.parametrize("chunk_size", [500, 1 << 20])
def test_proposals_match_oracle(name, device, low_quality, chunk_size, set_chunk_size):
    set_chunk_size(chunk_size)
    for seed in range(SEEDS):
        scene = get_seeded_scene(seed)
        proposals = make_scene(**draw_scene_arguments(seed) | {"predictions": "shuffled"}).predictions.boxes
        proposals = proposals.round() + torch.tensor([0, 0, 1, 1]) if seed % 2 else proposals
        assert_like_oracle(
            name, replace(scene, priors=ak.Proposals(proposals)), device=device, low_quality=low_quality
        )


@pytest.mark.parametrize("base", ["maxiou", "atss"])
def test_loss_aware_without_a_bonus_is_the_base_method(base):
    for scene in map(get_seeded_scene, range(SEEDS)):
        assert_same_run(run_method(f"{base}-loss", scene, threshold=0), run_method(base, scene))


@pytest.mark.parametrize(
    ("name", "progress"), [("simota", 0.5), ("simota", 0.95), ("tood", 0.1), ("tood", 0.4)]
)
def test_schedules_match_oracle(name, progress):
    for scene in map(get_seeded_scene, range(1, 4)):
        assert_like_oracle(name, replace(scene, progress=progress))


@pytest.mark.parametrize("bins", [4, 16])
def test_distribution_focal_loss_matches_oracle(bins):
    for scene in map(get_seeded_scene, range(1, 4)):
        logits = torch.randn(*scene.shape, 4, bins, generator=torch.Generator().manual_seed(0))
        assert_like_oracle("tal", with_outputs(scene, distributions=logits))


@pytest.mark.parametrize("name", ["fcos", "atss", "paa", "ota"])
def test_quality_branch_takes_precedence_over_objectness(name):
    scene = get_seeded_scene(1)
    assert_like_oracle(name, with_outputs(scene, quality=1 - scene.predictions.objectness))


@pytest.mark.parametrize("name", ["autoassign", "maxiou", "tal", "tood", "dsla", "freeanchor", "hungarian"])
def test_predictions_without_objectness_match_oracle(name):
    assert_like_oracle(name, with_outputs(get_seeded_scene(1), objectness=None))


@pytest.mark.parametrize("predictions", ["learning", "shuffled"])
@pytest.mark.large
def test_crowd_matches_oracle(name, device, predictions):
    assert_like_oracle(name, make_scene(5, predictions=predictions, counts=(70,)), device=device)


@pytest.mark.large
def test_more_objects_than_priors_match_oracle(name, device):
    assert_like_oracle(name, make_scene(6, "strip", counts=(90,)), device=device)


@pytest.mark.parametrize("name", ["maxiou", "maxiou-loss", "freeanchor", "paa"])
def test_off_center_anchors_match_oracle(name):
    cell = torch.tensor([[0, 0, 3, 2], [-5, -1, -1, 2], [-0.3, -0.2, 0.1, 0.4]])
    grid = ak.Grid([(12, 15), (6, 8)], [8, 16], 0.25, torch.stack([8 * cell, 16 * cell]))
    for seed in range(SEEDS // 2):
        objects = make_objects(seed, (8, 5), (96, 120), integer=seed % 2)
        assert_like_oracle(name, ak.Scene(objects, grid, make_predictions(seed, objects, grid)))


@pytest.mark.parametrize(
    ("mean", "sigma"),
    [([0, 0], [0.2, 0.2]), ([4, -5], [1, 0.7]), ([0.3, 0], [9, 0.4]), ([0.5, 0], [-1, 2])],
    ids=["narrow", "shifted", "long", "negative"],
)
def test_trained_center_prior_matches_oracle(mean, sigma):
    for scene in map(get_seeded_scene, range(SEEDS // 2)):
        assert_like_oracle("autoassign", scene, {"center_prior.mean": mean, "center_prior.sigma": sigma})


@pytest.mark.parametrize("name", ["maxiou", "freeanchor"])
def test_given_deltas_equal_derived_ones(name):
    scene = make_scene(layout="anchors")
    encoded = deltas(scene.predictions.boxes, scene.priors.boxes, ak.create_method(name).head.anchors.stds)
    terms, gradients = run_method(name, with_outputs(scene, deltas=encoded))[1]
    assert_same_values([terms], run_method(name, scene)[1][:1])
    assert gradients["deltas"].count_nonzero() > 0 == gradients["boxes"].count_nonzero()


def test_rfla_field_applies_only_to_points():
    assert_like_oracle("rfla", make_scene(), field=2.0)
    with pytest.raises(ak.InputError, match="serve as the fields"):
        ak.create_assigner("rfla", field=2.0)(make_scene(layout="anchors"))
