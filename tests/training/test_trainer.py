"""The training loop with replayed steps, and stop signals."""

import os
import signal
from copy import deepcopy

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from assignkit.engine.metrics import coco_metrics
from assignkit.runs.run_directory import RunDirectory
from assignkit.training.train import train
from assignkit.training.validation import Validator
from tests.run_helpers import (
    have_same_weights,
    read_checkpoint,
    read_metrics,
)
from tests.tiny import TINY
from tests.training.graph_emulation import emulate_graphs

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")

SETTINGS = TINY | {"epochs": 3, "quiet": True}


def create_signal_callback(stop_step, number):
    return lambda step: step == stop_step and os.kill(os.getpid(), number)


@pytest.mark.parametrize("uses_graphs", [False, True])
@pytest.mark.slow(keep="True")
def test_resume_after_sigterm_matches_uninterrupted_run(shapes, tmp_path, monkeypatch, uses_graphs):
    if uses_graphs:
        emulate_graphs(monkeypatch)
    handler, resumed = signal.getsignal(signal.SIGTERM), tmp_path / "resumed"
    expected = train(shapes, tmp_path / "uninterrupted", **SETTINGS).run
    with pytest.raises(SystemExit) as stopped:
        train(shapes, resumed, on_step=create_signal_callback(5, signal.SIGTERM), **SETTINGS)
    assert stopped.value.code == 128 + signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) == handler
    assert read_checkpoint(resumed)["state"]["step"] == 5
    train(shapes, resumed, resume=True, quiet=True)
    assert have_same_weights(resumed, expected)
    assert read_metrics(resumed) == read_metrics(expected)


def test_best_weights_of_unsaved_epoch_survive_crash_after_checkpoint(shapes, tmp_path, monkeypatch):
    def record_weights(validator, run):
        weights.append(deepcopy(run.create_module_dict().state_dict()))
        return detect(validator, run)

    def compute_scores(*arguments):
        return replace(coco_metrics(*arguments), ap=[0.1, 0.9, 0.2][len(weights) - 1])

    def crash_after_last_checkpoint(directory, checkpoint):
        write_checkpoint(directory, checkpoint)
        if checkpoint["state"]["step"] == 9:
            assert "best_weights" in checkpoint, "precondition: the second epoch wrote no checkpoint"
            raise RuntimeError("crash")

    weights, detect, write_checkpoint = [], Validator.detect, RunDirectory.write_checkpoint
    emulate_graphs(monkeypatch)
    monkeypatch.setattr(
        "assignkit.training.trainer.monotonic", lambda: 0.0
    )  # No checkpoint interval elapses.
    monkeypatch.setattr("assignkit.training.trainer.coco_metrics", compute_scores)
    monkeypatch.setattr(Validator, "detect", record_weights)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="crash"):
        patch.setattr(RunDirectory, "write_checkpoint", crash_after_last_checkpoint)
        train(shapes, tmp_path, **SETTINGS)
    assert train(shapes, tmp_path, resume=True, quiet=True).ap == 0.9
    torch.testing.assert_close(load_file(tmp_path / "weights.safetensors"), weights[1], rtol=0, atol=0)
