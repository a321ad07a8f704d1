"""The Triton backend equals the dense oracles and the torch backend. ASSIGNKIT_SEEDS=30 tests more scenes."""

import os
from dataclasses import replace

import pytest
import torch

import assignkit as ak
from assignkit.structures import ObjectCapacity
from tests.kernels.backend import INTERPRETER_STRIDE, KERNEL_DEVICE, is_case_sampled, pad_scene, use_kernels
from tests.methods.comparison import assert_like_oracle, assert_same_run, assert_same_values, run_method
from tests.methods.variants import VARIANTS, format_variant
from tests.scenes import (
    draw_scene_arguments,
    make_scene,
    make_scene_from_boxes,
    map_outputs,
    with_ignore_regions,
    with_outputs,
)
from tests.slow import MAIN_METHODS

SEED_COUNT = int(os.environ.get("ASSIGNKIT_SEEDS", "1"))


def sample_methods(test_name):
    """Parametrize `name` with the methods that `is_case_sampled` selects for this test, and at least one."""
    names = [name for name in ak.list_methods() if is_case_sampled(f"{test_name}:{name}")]
    return pytest.mark.parametrize("name", names or ["tal"])


def assert_backends_equal(name, scene, tolerance=1e-4, **options):
    with use_kernels():
        actual = run_method(name, scene, KERNEL_DEVICE, **options)
    expected = run_method(name, scene, **options)
    assert torch.equal(actual[0].positives.cpu(), expected[0].positives)
    assert_same_run(actual, expected, tolerance)
    return actual[0]


SAMPLED_INDICES = [
    i for i, variant in enumerate(VARIANTS) if not variant[1] or is_case_sampled(format_variant(*variant))
]


@pytest.mark.parametrize(
    "index", SAMPLED_INDICES, ids=[format_variant(*VARIANTS[i]) for i in SAMPLED_INDICES]
)
def test_every_option_matches_oracle(index):
    name, options = VARIANTS[index]
    with use_kernels():
        for seed in range(index, index + SEED_COUNT):
            scene = make_scene(
                **draw_scene_arguments(seed) | {"counts": (2, 0, 4) if INTERPRETER_STRIDE == 1 else (1, 0, 2)}
            )
            assert_like_oracle(name, scene, device=KERNEL_DEVICE, **options)


@sample_methods("min_positives")
def test_min_positives_with_ignore_regions_matches_torch_backend(name):
    for seed in range(SEED_COUNT):
        scene = with_ignore_regions(
            make_scene(seed + 2, predictions="untrained", mask="random", counts=(4, 3))
        )
        assignment = assert_backends_equal(name, replace(scene, progress=0.99), min_positives=3)
        assert not assignment.unassigned.any()


def test_fallback_matching_of_identical_boxes_matches_torch_backend():
    scene = make_scene_from_boxes([[10, 10, 70, 60]] * 12, grid=ak.Grid([(8, 10)], [8]))
    assert assert_backends_equal("tal", scene, min_positives=1).rescued.sum() >= 11


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", ak.list_methods())
@pytest.mark.slow(keep=MAIN_METHODS)
def test_padding_does_not_change_loss_or_gradients(name, backend):
    if backend == "triton" and not is_case_sampled(name, weight=50):
        pytest.skip("set ASSIGNKIT_INTERPRETER_STRIDE=1 to run every case in Triton's interpreter")
    scene = with_ignore_regions(make_scene(1, "single", counts=(3, 0, 2)))
    capacity = ObjectCapacity(object_count=5, region_count=3, pair_count=1024)
    progress = torch.tensor(scene.progress, device=KERNEL_DEVICE)
    with use_kernels() if backend == "triton" else ak.ops.use_backend(backend):
        assignment, values = run_method(
            name, replace(pad_scene(scene, capacity), progress=progress), KERNEL_DEVICE, min_positives=1
        )
    expected = run_method(name, scene, min_positives=1)
    assert_same_values(values, expected[1])
    assert torch.equal(assignment.matched.cpu().clamp(max=0), expected[0].matched.clamp(max=0))
    assert not assignment.unassigned.any()


@sample_methods("batch_without")
def test_batch_without_objects_matches_torch_backend(name):
    scene = make_scene(layout="single", counts=(0, 0))
    assert_backends_equal(name, scene, min_positives=1)
    assert_backends_equal(name, pad_scene(scene), min_positives=1)


@sample_methods("transposed_float16")
def test_transposed_float16_predictions_match_torch_backend(name):
    scene = make_scene(1, "single", counts=(2, 1))
    scene = map_outputs(scene, lambda x: x.half().transpose(0, -1).contiguous().transpose(0, -1))
    assert_backends_equal(name, scene, tolerance=2e-3)


@sample_methods("nan_predictions")
def test_nan_predictions_give_valid_indices_and_a_nan_loss(name):
    scene = map_outputs(make_scene(1, "single", counts=(2, 1)), lambda x: x * torch.nan)
    with use_kernels():
        assignment, (terms, _) = run_method(name, scene, KERNEL_DEVICE, min_positives=1)
    assert -2 <= assignment.matched.min() <= assignment.matched.max() < 3
    assert sum(terms.values()).isnan()


def test_distribution_focal_loss_matches_oracle():
    scene = make_scene(1, "single", counts=(2, 1))
    logits = torch.randn(*scene.shape, 4, 8, generator=torch.Generator().manual_seed(0))
    with use_kernels():
        assert_like_oracle("tal", with_outputs(scene, distributions=logits), device=KERNEL_DEVICE)


@pytest.mark.parametrize("progress", [0.1, 0.9])
def test_tood_selects_its_warmup_by_a_progress_on_the_device(progress):
    scene = replace(make_scene(1, "single", counts=(2, 1)), progress=progress)
    with use_kernels():
        actual = run_method(
            "tood", replace(scene, progress=torch.tensor(progress, device=KERNEL_DEVICE)), KERNEL_DEVICE
        )
    assert_same_run(actual, run_method("tood", scene), 1e-4)
