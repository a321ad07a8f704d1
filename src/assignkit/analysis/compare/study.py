"""The directory of a comparison: its plan, and a run directory for each entry and seed."""

import hashlib
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from assignkit.analysis.compare.configs import EntryConfig
from assignkit.analysis.compare.yolo_config import YoloConfig
from assignkit.data import Dataset
from assignkit.errors import InputError
from assignkit.runs.atomic_write import write_atomically
from assignkit.runs.config import Config
from assignkit.runs.fingerprint import check_same_data
from assignkit.runs.migration import FORMAT, migrate_config
from assignkit.runs.run_directory import RunDirectory

PLAN_FILE_NAME = "compare.json"
_EXECUTION_FIELDS = ("seed", "device", "workers", "cache_mb")


class Timing(msgspec.Struct, frozen=True):
    """The seconds that a run of one entry takes to start and end, for a step, and for its validation."""

    overhead: float
    step: float
    validation: float

    def estimate_seconds(self, step_count: int) -> float:
        return self.overhead + step_count * self.step + self.validation


class StoredEntry(msgspec.Struct, frozen=True):
    """The `name` and the settings of the runs in one subdirectory."""

    name: str
    config: dict[str, Any]


class Plan(msgspec.Struct, kw_only=True):
    """The content of compare.json.

    Attributes:
        format: The run format that `entries` is written in. Plans in format 1 lack the key.
        data: A digest of the annotations.
        entries: The settings of each entry's first seed, before `steps` limits their budget.
        minutes: The time budget for all runs together, if there is one.
        steps: The steps per run that fit in that budget.
        timings: The measured timing of each configuration, by `compute_config_key`.
        directories: The entry in each subdirectory, by directory name, including entries that were since replaced.
    """

    format: int = FORMAT
    data: str = ""
    entries: dict[str, dict[str, Any]] = {}
    seeds: int = 3
    minutes: float | None = None
    steps: int | None = None
    timings: dict[str, Timing] = msgspec.field(default_factory=dict, name="paces")
    directories: dict[str, StoredEntry] = {}


@dataclass(frozen=True, eq=False)
class Trial:
    """One entry on one seed. `path` is a run directory that also holds the validation detections."""

    name: str
    config: EntryConfig
    path: Path

    @property
    def _detections_path(self) -> Path:
        return self.path / "detections.npy"

    @property
    def is_finished(self) -> bool:
        directory = RunDirectory(self.path)
        is_complete = directory.weights.exists() and not directory.checkpoint.exists()
        return self._detections_path.exists() and (is_complete or isinstance(self.config, YoloConfig))

    def write_detections(self, rows: np.ndarray) -> None:
        buffer = io.BytesIO()
        np.save(buffer, rows)
        write_atomically(self._detections_path, buffer.getbuffer())

    def read_detections(self) -> np.ndarray:
        try:
            return np.load(self._detections_path)
        except (OSError, ValueError, EOFError):
            raise InputError(
                f"{self._detections_path} is corrupt. Delete its directory to repeat the run."
            ) from None


class Study:
    """A new directory, or one that holds a comparison.

    Each combination of an entry's name and settings has its own subdirectory, so no run is ever overwritten.

    Attributes:
        configs: The decoded config of each of `plan.entries`, by name.
    """

    def __init__(self, directory: Path) -> None:
        self.path, self._plan_path = directory, directory / PLAN_FILE_NAME
        try:
            self.plan = _read_plan(self._plan_path) if self._plan_path.exists() else Plan()
            self.configs = {name: _decode_config(config) for name, config in self.plan.entries.items()}
            self._directories = {
                compute_config_key(entry.name, _decode_config(entry.config)): Path(name).name
                for name, entry in self.plan.directories.items()
            }
        except (OSError, KeyError, TypeError, AttributeError, msgspec.DecodeError) as error:
            raise InputError(f"{self._plan_path} is corrupt, or not from a comparison: {error}") from None

    def set_entries(self, configs: dict[str, EntryConfig], minutes: float | None) -> None:
        """Replace the plan's entries with `configs`, and its time budget with `minutes`.

        `plan.steps` is kept if `minutes` and at least one entry are unchanged, so that finished runs are reused.
        """
        before, after = ({compute_config_key(*item) for item in x.items()} for x in (self.configs, configs))
        if minutes != self.plan.minutes or before.isdisjoint(after):
            self.plan.steps = None
        self.configs, self.plan.entries, self.plan.minutes = configs, msgspec.to_builtins(configs), minutes

    def bind_dataset(self, dataset: Dataset) -> None:
        """Record the digest of `dataset`, and raise InputError if the directory belongs to another dataset."""
        digest = hashlib.sha256(repr(dataset.classes).encode())
        for split in map(dataset.split, ("train", "val")):
            for column in (split.ids, split.sizes, split.offsets, split.boxes, split.labels, split.kinds):
                digest.update(column.tobytes())
        if self.plan.data not in ("", digest.hexdigest()) and not self._differs_by_duplicates(dataset):
            raise InputError(
                f"{self.path} holds a comparison on other data, or on another split of it. Choose another --out."
            )
        self.plan.data, self.plan.format = digest.hexdigest(), FORMAT

    def _differs_by_duplicates(self, dataset: Dataset) -> bool:
        """Return whether dropped duplicates explain a format 1 digest, judging by the counts in one of the runs."""
        run_directory = next((path.parent for path in self.path.glob("*/seed-*/run.json")), None)
        if self.plan.format != 1 or run_directory is None or not dataset.counts.get("duplicate"):
            return False
        check_same_data(dataset, RunDirectory(run_directory).read_settings()[1])
        return True

    def save(self) -> None:
        write_atomically(self._plan_path, msgspec.json.format(msgspec.json.encode(self.plan)))

    def create_trials(self, name: str, config: EntryConfig) -> list[Trial]:
        """Return an entry's trial for each seed, and record their directory in the plan."""
        key = compute_config_key(name, config)
        directory = self._directories.setdefault(key, f"{_create_slug(name)}-{key}")
        self.plan.directories[directory] = StoredEntry(name, msgspec.to_builtins(config))
        seeds = [(config.seed + index) % 2**32 for index in range(self.plan.seeds)]
        return [
            Trial(name, replace(config, seed=seed), self.path / directory / f"seed-{seed}") for seed in seeds
        ]


def compute_config_key(name: str, config: EntryConfig) -> str:
    """Return a short hash that is equal for configs that differ only in their seed or in where they run."""
    fields = {
        key: value for key, value in msgspec.to_builtins(config).items() if key not in _EXECUTION_FIELDS
    }
    return hashlib.sha256(msgspec.json.encode([name, fields])).hexdigest()[:8]


def _create_slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9=]+", "-", name).strip("-")[:60]


def _decode_config(fields: dict[str, Any]) -> EntryConfig:
    return msgspec.convert(fields, YoloConfig) if "yolo" in fields else msgspec.convert(fields, Config)


def _read_plan(path: Path) -> Plan:
    content: dict[str, Any] = {"format": 1} | msgspec.json.decode(path.read_bytes(), type=dict)
    if content["format"] not in (1, FORMAT):
        raise InputError(
            f"{path} is in format {content['format']}, and this assignkit reads formats 1 to {FORMAT}."
        )
    if content["format"] == 1:
        content["entries"] = {name: migrate_config(config) for name, config in content["entries"].items()}
    plan = msgspec.convert(content, Plan)
    if (
        "directories" not in content
    ):  # Migrate a plan that was written before that key, from its runs' own settings.
        names = {_create_slug(name): name for name in plan.entries}
        for run in sorted(path.parent.glob("*/seed-*")):
            with suppress(InputError):
                stem, config = run.parent.name.rpartition("-")[0], RunDirectory(run).read_settings()[0]
                plan.directories[run.parent.name] = StoredEntry(
                    names.get(stem, stem), msgspec.to_builtins(config)
                )
    return plan
