"""Recommendations, and the shell commands in them, with the user's own paths."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from assignkit.analysis.experiment_spec import add_loss_arguments, format_setting
from assignkit.inference.frameworks.base import FrameworkDetector
from assignkit.inference.loading import import_framework
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunDirectory


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    """What to change, the `evidence` for it, and a `command` that applies or tests it, if there is one."""

    change: str
    evidence: str
    command: str | None


def format_command(*arguments: object) -> str:
    """Return `assignkit` with these arguments, quoted for a POSIX shell."""
    return shlex.join(["assignkit", *map(str, arguments)])


def can_retrain(run: Run | None) -> bool:
    """Return whether `compare` can train `run`: a built-in model, or a YOLO detector from a file."""
    if run is None:
        return True
    return run.path is not None and (not isinstance(run.model, FrameworkDetector) or run.model.is_trainable)


def get_loss_arguments(run: Run, entry: str) -> dict[str, str]:
    """Return the `weighting` or `loss` that was attached to a framework's model, if `entry` names its method."""
    if not isinstance(run.model, FrameworkDetector) or re.split("[:+]", entry)[0] != run.method.name:
        return {}
    return run.model.attachment.first_stage.loss_arguments


def format_compare_command(
    data: Path, run: Run | None, extra_settings: Mapping[str, Any], entries: Sequence[str]
) -> str:
    """Return the `compare` command that trains `entries` with the settings of `run`.

    Args:
        data: The dataset.
        run: A model for which `can_retrain` holds, or None for the default settings.
        extra_settings: Further settings for all entries.
        entries: The baseline, then the changed entry.
    """
    arguments: list[object] = ["compare", data.absolute()]
    settings = dict(extra_settings)
    if run is not None and isinstance(run.model, FrameworkDetector):
        arguments += ["--model", run.path]
        hyperparameters = import_framework("ultralytics").get_hyperparameters(run.model.network)
        settings |= {f"yolo.{name}": value for name, value in hyperparameters.items()}
        entries = [add_loss_arguments(entry, get_loss_arguments(run, entry)) for entry in entries]
    elif run is not None and run.path is not None:
        arguments += ["--config", RunDirectory(run.path).config]
    if settings.pop("oriented", False):
        arguments.append("--oriented")
    if "size" in settings:
        arguments += ["--size", settings.pop("size")]
    for key, value in settings.items():
        arguments += ["--set", format_setting(key, value)]
    return format_command(*arguments, "--methods", ",".join(entries))
