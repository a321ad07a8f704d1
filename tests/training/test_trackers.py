"""Weights & Biases in offline mode, and MLflow on a local directory."""

import sys

import pytest

import assignkit as ak
from tests.run_helpers import read_metrics, train_tiny

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")


@pytest.fixture(autouse=True)
def use_local_storage(tmp_path, monkeypatch):
    environment = {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **dict.fromkeys(
            ["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path)
        ),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


def test_mlflow_run_has_settings_and_metrics_across_resume(shapes, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    train_tiny(shapes, tmp_path / "run", trackers="mlflow")
    ak.train(shapes, tmp_path / "run", resume=True, epochs=3, quiet=True)
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("assignkit").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["method"]) == (
        "run",
        "FINISHED",
        "autoassign",
    )
    points, rows = client.get_metric_history(run.info.run_id, "loss/pos"), read_metrics(tmp_path / "run")
    assert [point.step for point in points] == [3, 6, 9]
    assert [point.value for point in points] == pytest.approx([float(row["loss.pos"]) for row in rows], 1e-5)


def test_wandb_run_has_settings_and_metrics(shapes, tmp_path):
    wandb = pytest.importorskip("wandb")

    def record_run(step):
        if step == 4:
            runs.append(
                (wandb.run.config["method"], wandb.run.summary["loss/pos"], wandb.run.summary["_step"])
            )

    runs = []
    train_tiny(shapes, tmp_path / "run", trackers=["wandb"], on_step=record_run)
    wandb.teardown()
    (log_path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert runs == [
        ("autoassign", pytest.approx(float(read_metrics(tmp_path / "run")[0]["loss.pos"]), 1e-5), 3)
    ]
    assert wandb.run is None and b"loss/pos" in log_path.read_bytes()


def test_tracker_failure_does_not_stop_training(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pytest.importorskip("mlflow"), "log_metrics", None)
    assert train_tiny(shapes, tmp_path / "run", trackers="mlflow", quiet=False).steps == 6
    assert "The tracker mlflow failed" in capsys.readouterr().err


def test_missing_tracker_package_names_extra(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ak.InputError, match=r"pip install '\.\[wandb\]'"):
        train_tiny(shapes, tmp_path / "run", trackers="wandb")
    assert not (tmp_path / "run").exists()
