"""The lock on a run directory."""

import os
import signal
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch.distributed as dist

import assignkit as ak
from assignkit.cli import main
from assignkit.runs.output_directory import lock_output_directory
from assignkit.training import trainer
from tests.forks import FORK_CONTEXT, join_process_group, run_processes
from tests.small_datasets import SETTINGS, write_coco_dataset

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")

RUN_FILES = ("config.yaml", "run.json", "weights.safetensors", "metrics.csv", "checkpoint.pt")


def read_run_files(directory):
    return {name: (directory / name).read_bytes() for name in RUN_FILES if (directory / name).exists()}


def resume_with_command(data, output_directory, stderr_path):
    with stderr_path.open("w") as stderr, redirect_stderr(stderr):
        main(["train", str(data), "--out", str(output_directory), "--resume"])


def test_second_training_on_active_run_directory_is_rejected(tmp_path):
    data, output_directory = write_coco_dataset(tmp_path / "data"), tmp_path / "run"
    attempts = []

    def start_second_training(step):
        if step == 2:
            files_before = read_run_files(output_directory)
            (exit_code,) = run_processes(resume_with_command, (data, output_directory, tmp_path / "stderr"))
            attempts.append((exit_code, read_run_files(output_directory) == files_before))

    trained = ak.train(data, output_directory, steps=2, on_step=start_second_training, **SETTINGS)
    ((exit_code, is_unchanged),) = attempts
    assert exit_code == 2
    assert "is in use" in (tmp_path / "stderr").read_text()
    assert is_unchanged, "the rejected training modified files in output_directory"
    assert trained.steps == 2
    assert ak.train(data, output_directory, resume=True, steps=3, quiet=True).steps == 3


@pytest.mark.parametrize("command", ["train", "demo", "compare"])
def test_locked_empty_directory_is_rejected(tmp_path, command):
    data, output_directory = write_coco_dataset(tmp_path / "data"), tmp_path / "out"
    arguments = {"train": [data], "demo": [], "compare": [data, "fcos"]}[command]
    with lock_output_directory(output_directory, command), pytest.raises(ak.InputError, match="is in use"):
        getattr(ak, command)(*arguments, out=output_directory, **SETTINGS)
    assert not output_directory.exists()


def test_default_directory_is_reserved_before_any_file_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_coco_dataset(tmp_path / "data")
    with lock_output_directory(None, "train") as reserved_directory:
        trained = ak.train(data, steps=1, **SETTINGS)
    assert (reserved_directory, trained.run) == (Path("runs/train-1"), Path("runs/train-2"))


def test_unwritable_path_raises_input_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").write_text("user data")
    for path in (None, "runs", "runs/nested"):
        with pytest.raises(ak.InputError, match="runs"), lock_output_directory(path, "train"):
            pass
    assert Path("runs").read_text() == "user data"


def lock_fork_and_kill(directory, connection):
    with lock_output_directory(directory, "train"):
        if os.fork() == 0:  # A loader worker that outlives its parent.
            connection.send("forked")
            connection.recv()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_killed_process_leaves_no_stale_lock(tmp_path):
    connection, child_connection = FORK_CONTEXT.Pipe()
    process = FORK_CONTEXT.Process(target=lock_fork_and_kill, args=(tmp_path, child_connection))
    process.start()
    assert connection.poll(200) and connection.recv() == "forked"
    process.join()
    try:
        assert process.exitcode == -signal.SIGKILL
        with lock_output_directory(tmp_path, "train") as directory:
            assert directory == tmp_path
    finally:
        connection.send("exit")


def train_as_rank(rank, root):
    os.chdir(root)
    join_process_group(rank, root)
    trainer.plot_history = lambda *_: None
    with pytest.raises(ak.InputError, match="is in use"):
        ak.train("data", "locked", steps=1, **SETTINGS)
    assert ak.train("data", steps=1, **SETTINGS).run == Path("runs/train-1")
    dist.destroy_process_group()


def test_processes_of_one_launch_share_directory_and_error(tmp_path):
    write_coco_dataset(tmp_path / "data")
    with lock_output_directory(tmp_path / "locked", "train"):
        assert run_processes(train_as_rank, (0, tmp_path), (1, tmp_path)) == [0, 0]
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["train-1"]
