"""Logging to Weights & Biases and MLflow, through the trackers of accelerate."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from accelerate.tracking import GeneralTracker, MLflowTracker, WandBTracker

from assignkit.errors import InputError
from assignkit.runs.config import Config
from assignkit.runs.settings import convert_to_settings

_PROJECT = "assignkit"


class Trackers:
    """The trackers of one run. Their environment variables select the server and the credentials.

    Args:
        run_ids: The id of the run in each tracker, which is continued. The ids of new runs are added in place.
        warn: Receives the error of a tracker that fails during training. Training continues.
    """

    def __init__(
        self, config: Config, directory: Path, run_ids: dict[str, str], warn: Callable[[str], None]
    ) -> None:
        self._config, self._directory, self._run_ids, self._warn = config, directory.absolute(), run_ids, warn
        self._trackers: dict[str, GeneralTracker] = {}

    def start(self) -> None:
        """Start or continue the run in each tracker of `config.trackers`, and log the settings of a new one."""
        for name in dict.fromkeys(self._config.trackers):
            run_id = self._run_ids.get(name)
            try:
                tracker = self._create_tracker(name, run_id)
                tracker.start()
                self._trackers[name] = tracker
                if run_id is None:  # MLflow rejects a changed setting, such as the budget of a resumed run.
                    tracker.store_init_configuration(convert_to_settings(self._config))
            except Exception as error:  # Each client has its own error types.
                raise InputError(f"Cannot start the tracker {name}: {error}") from error
            self._run_ids[name] = tracker.tracker.id if name == "wandb" else tracker.tracker.info.run_id

    def log(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Log rows of the history, each at its step."""
        for row in rows:
            metrics = {name.replace(".", "/", 1): value for name, value in row.items() if name != "step"}
            if "loss" in metrics:  # MLflow's file store cannot have both "loss" and "loss/TERM".
                metrics["loss/total"] = metrics.pop("loss")
            for name, tracker in self._trackers.items():
                # Without `commit`, wandb buffers a row until the next row is logged.
                options = {"commit": True} if name == "wandb" else {}
                with self._report_failure(name):
                    tracker.log(metrics, int(row["step"]), **options)

    def close(self) -> None:
        for name, tracker in self._trackers.items():
            with self._report_failure(name):
                tracker.finish()

    def _create_tracker(self, name: str, run_id: str | None) -> GeneralTracker:
        if name == "mlflow":
            return MLflowTracker(_PROJECT, run_id=run_id, run_name=self._directory.name)
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        return WandBTracker(project, id=run_id, resume=run_id and "allow", name=self._directory.name)

    @contextmanager
    def _report_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"The tracker {name} failed, but metrics.csv is complete: {error}")
