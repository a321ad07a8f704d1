"""The manual's example method runs on the Triton backend and can be captured, with no further code."""

import pytest

import assignkit as ak
from assignkit.methods.registry import METHODS
from tests.kernels.backend import KERNEL_DEVICE, pad_scene, use_kernels
from tests.manual import first_example
from tests.methods.comparison import assert_same_values, differentiate_loss, run_method
from tests.methods.recording import record_operators
from tests.scenes import make_scene, move_scene, with_ignore_regions


@pytest.fixture(autouse=True)
def register_example(monkeypatch):
    monkeypatch.setattr(METHODS, "entries", dict(METHODS.entries))
    exec(first_example("toolkit.md"), {})


def test_example_matches_torch_backend():
    scene = with_ignore_regions(make_scene(1, "single", counts=(3, 0, 2)))
    with use_kernels():
        _, actual = run_method("best-guess", scene, KERNEL_DEVICE, min_positives=1)
    assert_same_values(actual, run_method("best-guess", scene, min_positives=1)[1])


def test_example_runs_on_padded_objects_without_synchronization():
    loss, scene = (
        ak.create_loss("best-guess", 3, min_positives=1),
        move_scene(pad_scene(make_scene()), "meta"),
    )
    operators, synchronizations = record_operators(lambda: differentiate_loss(loss, scene))
    assert loss.has_static_shapes
    assert operators
    assert not synchronizations
