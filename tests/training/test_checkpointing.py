"""Recovery from kills, interrupts and full disks."""

import json
import os
import shutil
import signal
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from assignkit.errors import InputError
from assignkit.training import trainer
from assignkit.training.train import train
from assignkit.training.train_step import TrainStep
from tests.forks import run_processes
from tests.run_helpers import have_same_weights, read_checkpoint, read_metrics, train_tiny

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")

KILL_COUNT = 20


def train_until_killed(data, output_directory, kill_index):
    """Start or resume a run, and be killed at the `kill_index`-th step, evaluation, write or rename."""
    torch.set_num_threads(1)
    call_indices = count(1)

    def add_kill_point(function, corrupt=lambda *_: None):
        def call(*arguments, **options):
            if next(call_indices) == kill_index:
                corrupt(*arguments)
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    os.fsync = add_kill_point(os.fsync, lambda file: os.ftruncate(file, os.fstat(file).st_size // 2))
    Path.replace, TrainStep.run = add_kill_point(Path.replace), add_kill_point(TrainStep.run)
    trainer.Validator.detect, trainer.plot_history = add_kill_point(trainer.Validator.detect), lambda *_: None
    train_tiny(data, output_directory, epochs=3, resume=(output_directory / "run.json").exists())


def test_resume_after_repeated_kills_matches_uninterrupted_run(shapes, tmp_path):
    uninterrupted, killed = tmp_path / "whole", tmp_path / "killed"
    assert run_processes(train_until_killed, (shapes, uninterrupted, 0)) == [0]
    # The first kills fall within the writing of the settings, and in the first evaluation.
    for kill_index in [1, 2, 4, 10, *np.random.default_rng(0).integers(1, 15, KILL_COUNT - 4).tolist(), 0]:
        (exit_code,) = run_processes(train_until_killed, (shapes, killed, kill_index))
        assert exit_code in (0, -signal.SIGKILL)
        if exit_code == 0:
            assert have_same_weights(killed, uninterrupted) and read_metrics(killed) == read_metrics(
                uninterrupted
            )
            assert len({(run / "weights.safetensors").read_bytes() for run in (killed, uninterrupted)}) == 1
            points = EventAccumulator(str(killed / "tensorboard")).Reload().Scalars("ap")
            assert [point.step for point in points] == [3, 6, 9]
            shutil.rmtree(killed)
    assert not killed.exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["checkpoint.pt", "metrics.csv"])
def test_full_disk_keeps_last_checkpoint(shapes, tmp_path, name):
    def fill_disk(step):
        if step == 4:
            (tmp_path / f"{name}.partial").symlink_to("/dev/full")

    with pytest.raises(InputError, match=f"Cannot write .*{name}: No space left"):
        train_tiny(shapes, tmp_path, on_step=fill_disk)
    assert read_checkpoint(tmp_path)["state"]["step"] in (3, 6)
    assert train(shapes, tmp_path, resume=True, quiet=True).steps == 6
    assert [row["step"] for row in read_metrics(tmp_path)] == ["3", "6"]


def test_sigint_at_end_of_unevaluated_epoch_saves_checkpoint(shapes, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_tiny(
            shapes, tmp_path, eval_every=0, on_step=lambda n: n == 3 and signal.raise_signal(signal.SIGINT)
        )
    assert read_checkpoint(tmp_path)["state"]["step"] == 3


def test_sigint_prints_resume_options(shapes, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        train_tiny(
            shapes, tmp_path / "my run", quiet=False, on_step=lambda _: signal.raise_signal(signal.SIGINT)
        )
    assert f"--out '{tmp_path / 'my run'}' --resume" in capsys.readouterr().err


def test_directory_with_foreign_config_is_not_overwritten(shapes, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="will not be overwritten"):
        train_tiny(shapes, tmp_path)


@pytest.mark.parametrize("split", ["train", "val"])
def test_invalid_label_is_reported_before_first_step(blocks, tmp_path, split):
    file = shutil.copytree(blocks, tmp_path / "data") / split / "_annotations.coco.json"
    content = json.loads(file.read_text())
    content["annotations"][-1]["category_id"] = 99
    file.write_text(json.dumps(content))
    with pytest.raises(InputError, match=rf"{split}.*_annotations\.coco\.json.*99"):
        train_tiny(tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()
