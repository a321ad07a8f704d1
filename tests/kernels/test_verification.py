"""The first use of a method's kernels is compared with the torch backend."""

import pytest
import torch

import assignkit as ak
from assignkit.methods import verification
from assignkit.ops import backend
from assignkit.ops.backends.triton import reductions
from tests.kernels.backend import KERNEL_DEVICE

pytest.importorskip("triton")
VARIANT = verification.SceneVariant((torch.float16, torch.float32, torch.float16, None), is_padded=True)


@pytest.fixture(autouse=True)
def disabled_device_types(monkeypatch):
    monkeypatch.setattr(verification, "_verified", set())
    monkeypatch.setattr(backend, "_disabled_device_types", device_types := set())
    return device_types


def verify_method(name, *, with_loss):
    assigner = ak.create_assigner(name, min_positives=int(with_loss))
    verification.verify_kernels(
        assigner, VARIANT, torch.device(KERNEL_DEVICE), ak.Loss if with_loss else None
    )


@pytest.mark.parametrize("name", ["autoassign"])
def test_correct_kernels_stay_enabled(name, disabled_device_types, caplog):
    scene = verification.create_sample_scene(VARIANT, torch.device("cpu"))
    assert sum(ak.create_loss(name, 3)(scene).values()).isfinite()
    verify_method(name, with_loss=True)
    assert not disabled_device_types, caplog.text


@pytest.mark.parametrize(("fault", "reason"), [("error", "ptxas failed"), ("wrong result", "differs by")])
def test_faulty_kernel_is_logged_and_disabled(fault, reason, disabled_device_types, monkeypatch, caplog):
    launch_kernel = reductions.launch_kernel

    def launch_faulty_kernel(name, *arguments, **options):
        if fault == "error":
            raise RuntimeError("ptxas failed")
        if name != "reassign_kernel":
            launch_kernel(name, *arguments, **options)

    monkeypatch.setattr(reductions, "launch_kernel", launch_faulty_kernel)
    verify_method("tal", with_loss=False)
    assert disabled_device_types == {KERNEL_DEVICE}
    assert reason in caplog.text
