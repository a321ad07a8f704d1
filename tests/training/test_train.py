import json
import os
import shutil
import signal
import socket
from time import monotonic

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from assignkit.data import read_dataset
from assignkit.data.shapes import draw_dataset
from assignkit.errors import InputError
from assignkit.methods import list_methods
from assignkit.models.dense import DenseDetector
from assignkit.runs.atomic_write import write_atomically
from assignkit.runs.config import Config
from assignkit.runs.run import load
from assignkit.training.train import train
from assignkit.training.train_state import Budget, TrainState
from assignkit.training.train_step import TrainStep
from tests.run_helpers import have_same_weights, read_checkpoint, read_metrics, train_tiny
from tests.slow import MAIN_METHODS
from tests.tiny import TINY

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")


def inject_nan(monkeypatch, calls):
    """Make these training forward passes, counted from 1, produce NaN."""
    forward, previous_calls = DenseDetector.forward, []

    def forward_with_nan(self, images, *rest):
        previous_calls.append(None)
        return forward(self, images * torch.nan if len(previous_calls) in calls else images, *rest)

    monkeypatch.setattr(DenseDetector, "forward", forward_with_nan)


@pytest.fixture(scope="module")
def uninterrupted(shapes, tmp_path_factory):
    return train_tiny(shapes, tmp_path_factory.mktemp("uninterrupted")).run


def test_training_reaches_high_ap_and_writes_run_directory(trained, blocks):
    assert trained.ap50 > 0.9
    assert (trained.epochs, trained.steps, trained.skipped_steps) == (16, 128, 0)
    files = "checkpoint.pt config.yaml metrics.csv metrics.png run.json tensorboard weights.safetensors"
    assert sorted(path.name for path in trained.run.iterdir()) == files.split()
    metadata = json.loads((trained.run / "run.json").read_text())
    assert len(metadata.pop("fingerprint")) == 64
    assert 0 < metadata.pop("min_score") < 1
    assert metadata == {
        "split": None,
        "pixel_format": {"integer_range": None, "float_range": None, "legacy": False},
        "counts": {"train": [32, 64], "val": [8, 16]},
        "split_seed": None,
        "data": str(blocks),
        "format": 2,
        "classes": ["red", "blue"],
        "category_ids": [7, 42],
        "max_detections": 100,
    }
    rows = read_metrics(trained.run)
    assert [int(row["epoch"]) for row in rows] == list(range(1, 17))
    assert max(float(row["ap"]) for row in rows) == pytest.approx(trained.ap, abs=1e-5)
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"])
    assert Image.open(trained.run / "metrics.png").format == "PNG"


def test_tensorboard_matches_metrics_csv(trained):
    events = EventAccumulator(str(trained.run / "tensorboard")).Reload()
    rows = read_metrics(trained.run)
    for name in ("ap", "loss.pos", "assign.positives", "assign.rescued", "assign.stride8"):
        points = events.Scalars(name.replace(".", "/"))
        assert [point.step for point in points] == [int(row["step"]) for row in rows]
        assert [point.value for point in points] == pytest.approx([float(row[name]) for row in rows], 1e-5)


def test_method_parameters_are_trained_and_loaded(trained):
    sigma = load_file(trained.run / "weights.safetensors")["loss.center_prior.sigma"]
    assert (sigma != 1).all()
    run = load(trained.run, "cpu")
    assert torch.equal(run.loss.center_prior.sigma, sigma)
    assert run.method.assigner.min_positives == 1


def test_load_needs_no_network(trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained.run, tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("pretrained: false", "pretrained: true"))
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)
    assert load(run, "cpu").config.network.pretrained


@pytest.mark.slow
def test_saved_config_reproduces_run_and_other_seed_differs(shapes, uninterrupted, tmp_path):
    repeated = train(shapes, tmp_path / "again", config=uninterrupted / "config.yaml", quiet=True).run
    assert have_same_weights(repeated, uninterrupted) and read_metrics(repeated) == read_metrics(
        uninterrupted
    )
    assert not have_same_weights(train_tiny(shapes, tmp_path / "other", seed=1).run, uninterrupted)


@pytest.mark.parametrize("stop_step", [2, 3])  # within an epoch, and on its last step
def test_resume_after_sigint_matches_uninterrupted_run(
    shapes, uninterrupted, tmp_path, monkeypatch, stop_step
):
    step = TrainStep.run

    def run_with_signal(self, batch, index, progress, **options):
        if index == stop_step - 1:
            signal.raise_signal(signal.SIGINT)
        return step(self, batch, index, progress, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainStep, "run", run_with_signal)
        train_tiny(shapes, tmp_path)
    assert read_checkpoint(tmp_path)["state"]["step"] == stop_step
    train(shapes, tmp_path, resume=True, quiet=True)
    assert have_same_weights(tmp_path, uninterrupted) and read_metrics(tmp_path) == read_metrics(
        uninterrupted
    )


def test_resume_of_finished_run_trains_only_with_larger_budget(shapes, uninterrupted, tmp_path):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    assert train(shapes, run, resume=True, quiet=True).steps == 6
    assert have_same_weights(run, uninterrupted) and read_metrics(run) == read_metrics(uninterrupted)
    assert train(shapes, run, resume=True, quiet=True, epochs=3).steps == 9


def test_invalid_output_or_resume_is_rejected(shapes, blocks, uninterrupted, tmp_path):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    with pytest.raises(InputError, match=r"will not be overwritten.*--resume"):
        train_tiny(shapes, run)
    with pytest.raises(InputError, match="Cannot resume with seed=5"):
        train(shapes, run, resume=True, seed=5)
    with pytest.raises(InputError, match=r"run\.json has the classes \['ring'"):
        train(blocks, run, resume=True)
    with pytest.raises(InputError, match="not a run directory"):
        train(shapes, tmp_path / "nothing", resume=True)
    with pytest.raises(InputError, match="Unknown backbone"):
        train_tiny(shapes, tmp_path / "new", **{"network.backbone": "resnet19"})
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["checkpoint.pt", "weights.safetensors", "run.json"])
def test_truncated_file_is_named_in_error(shapes, uninterrupted, tmp_path, name):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    os.truncate(run / name, (run / name).stat().st_size // 2)
    with pytest.raises(InputError, match=f"{name} is corrupt"):
        train(shapes, run, resume=True) if name == "checkpoint.pt" else load(run)


def test_callbacks_receive_steps_and_detections(shapes, tmp_path):
    steps, detections = [], []
    train_tiny(shapes, tmp_path, on_step=steps.append, on_detections=detections.append)
    assert steps == [1, 2, 3, 4, 5, 6]
    assert [rows.shape[1] for rows in detections] == [7, 7]


@pytest.mark.parametrize(("every", "evaluated"), [(0, ["8"]), (2, ["6", "8"])])
def test_step_budget_with_eval_every(shapes, tmp_path, every, evaluated):
    train(shapes, tmp_path, steps=8, eval_every=every, quiet=True, **TINY)
    assert [row["step"] for row in read_metrics(tmp_path) if row["ap"]] == evaluated


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="is in format 3"):
        load(tmp_path)


def test_failed_write_keeps_previous_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_non_finite_step_is_skipped_and_reported(shapes, tmp_path, monkeypatch, capsys):
    inject_nan(monkeypatch, {2})
    result = train(shapes, tmp_path, epochs=1, **TINY)
    assert (result.steps, result.skipped_steps) == (3, 1)
    assert "Skipped step 2" in capsys.readouterr().err
    weights = read_checkpoint(tmp_path)["objective"]
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_consecutive_non_finite_steps_stop_training(shapes, tmp_path, monkeypatch):
    inject_nan(monkeypatch, range(100))
    with pytest.raises(InputError, match="not finite in 25 consecutive steps"):
        train_tiny(shapes, tmp_path, epochs=9, eval_every=0)


def test_time_budget_progress_follows_clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("assignkit.training.train_state.monotonic", lambda: now[0])
    state = TrainState(
        step=5, seconds=20.0, setup_seconds=10.0, evaluation_seconds=[10.0]
    )  # resumed 20 s into the run
    budget = Budget(Config(epochs=None, minutes=2), state, 10, 100, start_time=1000.0)
    now[0] += 40
    assert budget.compute_progress(5) == pytest.approx(0.5)  # 50 of the 120 - 10 - 10 s
    assert not budget.is_evaluation_due()
    now[0] += 51
    assert budget.compute_progress(5) == 1
    assert Budget(Config(epochs=1, minutes=2), state, 10, 100, now[0]).compute_progress(8) == 0.8


def test_expired_time_budget_gives_loadable_run(shapes, tmp_path):
    result = train(shapes, tmp_path, minutes=0.1, started=monotonic() - 60, quiet=True, **TINY)
    assert result.steps == 1
    assert load(tmp_path, "cpu").config.epochs is None


@pytest.mark.parametrize("method", list_methods())
@pytest.mark.slow(keep=MAIN_METHODS)
def test_every_method_trains_and_skips_non_finite_step(shapes, tmp_path, monkeypatch, method):
    inject_nan(monkeypatch, {2})
    assert train_tiny(shapes, tmp_path, method=method, epochs=1).skipped_steps == 1
    assert load(tmp_path, "cpu").method.name == method
    assert any(name.endswith(".positives") and float(x) > 0 for name, x in read_metrics(tmp_path)[0].items())


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "paper", "max_size": 96},
        {"preset": "paper", "max_size": 96, "model": "retinanet"},
        {"precision": "bf16", "size": "64:96", "optim.name": "adamw"},
    ],
)
def test_other_presets_and_precisions_train(shapes, tmp_path, settings):
    result = train_tiny(shapes, tmp_path, epochs=1, **settings)
    assert (result.steps, result.skipped_steps) == (3, 0)


def test_rejected_resume_changes_no_file(shapes, uninterrupted, tmp_path, capsys):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    before = {
        file.name: file.read_bytes() for file in run.iterdir() if file.suffix in (".yaml", ".safetensors")
    }
    train(shapes, run, resume=True, epochs=1)
    assert "already used up" in capsys.readouterr().err
    with pytest.raises(InputError, match="started on other data"):
        train(draw_dataset(tmp_path / "other", train=9, val=4, size=64), run, resume=True, epochs=9)
    (run / "checkpoint.pt").unlink()
    with pytest.raises(InputError, match=r"checkpoint\.pt is missing"):
        train(shapes, run, resume=True, epochs=9)
    assert before == {name: (run / name).read_bytes() for name in before}


def test_unreadable_validation_image_loses_no_step(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    image = read_dataset(data).split("val")[0].path
    content = image.read_bytes()
    image.write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(InputError, match=image.name):
        train(data, tmp_path / "run", epochs=1, quiet=True, **TINY)
    assert read_checkpoint(tmp_path / "run")["state"]["step"] == 3
    image.write_bytes(content)
    assert train(data, tmp_path / "run", resume=True, quiet=True).steps == 3


def test_batch_size_one_trains_with_1x1_pyramid_level(shapes, tmp_path):
    settings = TINY | {"batch_size": 1, "network.strides": [16, 32, 64], "seed": np.int64(1)}
    assert train(shapes, tmp_path, epochs=1, quiet=True, **settings).skipped_steps == 0
