"""Oversized settings and allocation failures."""

import pytest
import torch

import assignkit as ak
from assignkit.cli import main
from assignkit.errors import report_out_of_memory
from assignkit.models.backbone import Backbone
from assignkit.runs import memory
from tests.small_datasets import SETTINGS, write_coco_dataset
from tests.tiny import flags

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")


def raise_error(error):
    raise error


def wrap_allocation_failure():
    try:
        bytearray(1 << 60)
    except Exception:
        raise ak.InputError("cannot read this image") from None


@pytest.mark.parametrize(
    ("allocate", "expected"),
    [
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "memory"),  # Beyond the address space.
        (wrap_allocation_failure, "memory"),
        (
            lambda: raise_error(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")),
            "GPU memory",
        ),
        (lambda: raise_error(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")), "GPU memory"),
        (lambda: raise_error(RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")), "GPU memory"),
        (lambda: raise_error(RuntimeError("Invalid buffer size: 45.8 GB")), "GPU memory"),
    ],
)
def test_allocation_failure_becomes_one_message(allocate, expected):
    with pytest.raises(ak.InputError, match=rf"^Out of {expected}\. Lower batch_size or size\.$"):
        report_out_of_memory("jobs")(report_out_of_memory("batch_size", "size")(allocate))()


def test_other_errors_are_not_converted():
    with pytest.raises(RuntimeError, match="shape mismatch"):
        report_out_of_memory("size")(raise_error)(RuntimeError("shape mismatch"))


def test_train_can_reuse_directory_after_out_of_memory(tmp_path, monkeypatch, capsys):
    data, output_directory = write_coco_dataset(tmp_path / "data"), tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(Backbone, "forward", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
        main(["train", str(data), "--out", str(output_directory), *flags(steps=1)])
    assert capsys.readouterr().err.splitlines()[-1].startswith("Error: Out of memory. Lower batch_size, size")
    assert ak.train(data, output_directory, steps=1, **SETTINGS | {"batch_size": 2}).steps == 1


@pytest.mark.parametrize(
    "settings",
    [{"size": 16000}, {"size": "64:16000"}, {"eval_size": 16000}, {"size": 16000, "model": "mask-rcnn"}],
)
def test_oversized_input_is_rejected_before_training(shapes, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(memory, "get_memory_limit", lambda _: 8 * 10**9)
    monkeypatch.setattr("assignkit.training.train.Trainer", None)
    with pytest.raises(ak.InputError, match=r"size=16000 with batch_size=4 needs at least .* 8\.0 GB"):
        ak.train(shapes, tmp_path / "run", **SETTINGS | settings)
    assert not (tmp_path / "run").exists()


def test_oversized_audit_is_rejected(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda _: 8 * 10**9)
    with pytest.raises(ak.InputError, match="size=16000 needs at least"):
        ak.audit(shapes, None, tmp_path, size=16000, quiet=True)


def test_measurement_leaves_model_unchanged(trained):
    run = ak.load(trained.run, "cpu")
    state_before = {name: tensor.clone() for name, tensor in run.model.train().state_dict().items()}
    training_bytes, inference_bytes = (
        memory.measure_bytes_per_pixel(run, torch.float32, training=training) for training in (True, False)
    )
    assert training_bytes > inference_bytes > 3 + 3 * 4  # The uint8 image and its float32 copy.
    assert run.model.training
    torch.testing.assert_close(run.model.state_dict(), state_before, rtol=0, atol=0)
