"""Each weighting on the Triton backend, with padded objects, against the torch backend."""

from dataclasses import replace

import pytest
import torch

import assignkit as ak
from assignkit.methods.weightings import swn
from tests.kernels.backend import KERNEL_DEVICE, pad_scene, use_kernels
from tests.kernels.test_static_shapes import CAPACITY, CallRecorder
from tests.methods.comparison import assert_same_values, differentiate_loss
from tests.methods.weightings.test_swn import randomize_weights
from tests.methods.weightings.test_weightings import add_variances
from tests.scenes import make_scene, move_scene, with_ignore_regions


def create_scene():
    return add_variances(
        with_ignore_regions(make_scene(1, "single", predictions="high", mask="padding", counts=(4, 0, 2)))
    )


@pytest.mark.parametrize(
    ("name", "weighting"),
    [
        ("maxiou", "focal:gamma=1"),
        ("fcos", "varifocal"),
        ("maxiou", "kl"),
        ("maxiou", "ohem:batch=12"),
        ("maxiou", "swn:clamp=0.3"),
        ("fcos", "swn:smoothing=by_sign"),
        ("tal", "swn:smoothing=none"),
    ],
)
def test_loss_gradients_and_report_match_torch_backend(name, weighting):
    loss, scene = randomize_weights(ak.create_loss(name, 3, weighting=weighting)), create_scene()
    expected, expected_report = differentiate_loss(loss, scene), loss.report
    with use_kernels():
        actual = differentiate_loss(loss.to(KERNEL_DEVICE), move_scene(pad_scene(scene), KERNEL_DEVICE))
    assert_same_values(actual, expected, 5e-4)
    assert_same_values([{key: loss.report[key] for key in expected_report}], [expected_report], 5e-4)


@pytest.mark.parametrize("sample_count", [4, 40])  # With 4, the torch backend uses rejection sampling.
def test_random_sample_counts_match_torch_backend(sample_count):
    loss, scene = ak.create_loss("maxiou", 3, weighting=f"random:batch={sample_count}"), create_scene()
    expected, unsampled = loss.assign(scene).matched, loss.method(scene).matched.clamp(max=0)
    with use_kernels():
        actual = loss.assign(move_scene(pad_scene(scene), KERNEL_DEVICE)).matched.cpu().clamp(max=0)
    assert torch.equal(actual.sort().values, expected.clamp(max=0).sort().values)
    assert ((actual == unsampled) | (actual == -2)).all()


@pytest.mark.parametrize("overflow_count", [0, 3])
def test_swn_reports_positives_beyond_its_capacity(overflow_count, monkeypatch):
    loss, scene = randomize_weights(ak.create_loss("maxiou", 3, weighting="swn")), create_scene()
    expected = loss.assign(scene).terms["box weight"]
    monkeypatch.setattr(swn, "POSITIVES_PER_OBJECT", 0)
    monkeypatch.setattr(swn, "MIN_CAPACITY", len(expected) - overflow_count)
    with use_kernels():
        actual = loss.to(KERNEL_DEVICE).assign(move_scene(scene, KERNEL_DEVICE)).terms["box weight"].cpu()
    assert loss.report["swn_overflow"] == (actual == 1).sum() == overflow_count
    assert torch.isclose(actual[actual != 1, None], expected, rtol=1e-4).any(1).all()


@pytest.mark.parametrize("weighting", [*ak.list_weightings(), "swn:smoothing=none"])
def test_operator_sequence_does_not_depend_on_objects(weighting, monkeypatch):
    loss = ak.create_loss("fcos", 3, weighting=weighting).to("meta")
    scene = replace(
        move_scene(pad_scene(create_scene(), CAPACITY), "meta"), progress=torch.empty((), device="meta")
    )
    differentiate_loss(loss, scene)  # builds the grid's tables
    recorders = []
    for counts in [(0, 0, 0), (9, 14, 3)]:
        scene.objects.copy_(with_ignore_regions(make_scene(counts=counts)).objects.pad(CAPACITY))
        with CallRecorder(monkeypatch) as recorder:
            differentiate_loss(loss, scene)
        recorders.append(recorder)
    assert recorders[0].calls == recorders[1].calls
    assert recorders[0].devices == {"meta"}
