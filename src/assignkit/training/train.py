"""`train`: trains a detector on a dataset and writes a run directory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from rich.console import Console

from assignkit.console import create_console
from assignkit.data import Dataset
from assignkit.data.pixel_format import choose_pixel_format
from assignkit.data.readers import ensure_dataset
from assignkit.errors import InputError, report_out_of_memory, require_extra
from assignkit.inference.limits import DEFAULT_MIN_SCORE, compute_max_detections
from assignkit.runs.config import Config
from assignkit.runs.dataset_requirements import prepare_for_training
from assignkit.runs.device import create_accelerator
from assignkit.runs.fingerprint import check_same_data, compute_fingerprint, count_images_and_objects
from assignkit.runs.memory import check_training_memory
from assignkit.runs.output_directory import lock_output_directory
from assignkit.runs.paths import decode_path
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunDirectory, RunMetadata
from assignkit.runs.settings import merge_settings, resolve_resumed
from assignkit.runs.stored_split import record_split, restore_split
from assignkit.training.auto_config import resolve_for_split
from assignkit.training.defaults import resolve_config
from assignkit.training.fine_tuning import load_initial_weights
from assignkit.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """The summary of a finished run.

    Attributes:
        run: The run directory.
        ap: The COCO AP of the saved weights on the validation split, from 0 to 1.
        ap50: The AP at IoU 0.5.
        mask_ap: The mask AP, and `mask_ap50` likewise. None unless the model predicts masks.
        max_detections: The limit on detections per image in that evaluation.
        skipped_steps: The number of steps whose loss or gradient was not finite.
        data_wait: The fraction of the training time spent waiting for batches.
    """

    run: Path
    ap: float
    ap50: float
    mask_ap: float | None = None
    mask_ap50: float | None = None
    max_detections: int
    epochs: float
    steps: int
    skipped_steps: int
    seconds: float
    data_wait: float


@report_out_of_memory("batch_size", "size", "eval_size", "cache_mb", "network.channels")
def train(
    data: str | Path | Dataset,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    resume: bool = False,
    quiet: bool = False,
    started: float | None = None,
    on_step: Callable[[int], None] | None = None,
    on_detections: Callable[[np.ndarray], None] | None = None,
    **settings: Any,
) -> TrainResult:
    """Train a detector on the train split of `data`, and save the weights with the best AP on its val split.

    Args:
        data: A dataset, or its directory or annotation file.
        out: The run directory, which must be new or empty. None: the first unused runs/train-N.
        config: A YAML file of settings.
        resume: Continue the run in `out` from its checkpoint.
        quiet: Print nothing.
        started: The `time.monotonic()` from which a budget in minutes counts. None: now.
        on_step: Called after each step with the number of steps done.
        on_detections: Called at each validation, before its results are saved, with (D, 7) rows of
            image id, x1, y1, x2, y2, score and label.
        settings: Fields of `Config`, which override the file: `method="atss"`, `optim={"lr": 1e-3}`.

    Returns:
        The run directory, the validation AP of the saved weights, and the length of the run.
    """
    started = monotonic() if started is None else started
    user_settings = merge_settings(config, settings)
    if resume and out is None:
        raise InputError("To resume, pass the run directory as --out.")
    requested_config = (
        resolve_resumed(RunDirectory(out).read_settings()[0], user_settings)
        if out is not None and resume
        else resolve_config(user_settings)
    )
    for tracker_name in requested_config.trackers:
        require_extra(tracker_name, tracker_name)
    accelerator = create_accelerator(requested_config.device)
    console = create_console(quiet=quiet or not accelerator.is_main_process)
    with _lock_run_directory(out, accelerator, resume=resume) as path:
        directory = RunDirectory(path)
        run, dataset = (
            _resume_run(directory, data, user_settings, console)
            if resume
            else _create_run(data, user_settings, accelerator, console)
        )
        check_training_memory(run, dataset, accelerator.device, accelerator.num_processes)
        trainer = Trainer(run, dataset, directory, accelerator, console, started, on_step, on_detections)
        accelerator.wait_for_everyone()  # Every process must have read the files before they are replaced.
        if trainer.state.step and trainer.budget.compute_progress(trainer.state.step) >= 1:
            console.print("The budget is already used up. To continue, raise --epochs or --minutes.")
        elif accelerator.is_main_process:
            directory.write_settings(run.config, run.metadata)
        precision = str(trainer.train_step.dtype).removeprefix("torch.")
        console.print(
            f"{_format_summary(run.config, dataset)}, on {accelerator.device.type} in {precision}, "
            f"into {directory.path}"
        )
        try:
            trainer.fit()
        except Exception:
            if accelerator.is_main_process and not resume and not directory.checkpoint.exists():
                directory.remove_settings()  # Nothing can be resumed, and a corrected command can reuse `out`.
            raise
        accelerator.wait_for_everyone()

    state = trainer.state
    return TrainResult(
        run=directory.path,
        ap=state.best_row["ap"],
        ap50=state.best_row["ap50"],
        mask_ap=state.best_row.get("mask_ap"),
        mask_ap50=state.best_row.get("mask_ap50"),
        max_detections=compute_max_detections(dataset.split("val")),
        epochs=state.history[-1]["epoch"],
        steps=state.step,
        skipped_steps=state.skipped_steps,
        seconds=trainer.budget.elapsed_seconds,
        data_wait=state.data_wait_seconds / (state.seconds - state.setup_seconds),
    )


@contextmanager
def _lock_run_directory(out: str | Path | None, accelerator: Accelerator, *, resume: bool) -> Iterator[Path]:
    """Lock the directory in the main process, and give its path or the error to all processes of the launch."""
    with ExitStack() as stack:
        outcome: Path | InputError | None = None
        if accelerator.is_main_process:
            try:
                outcome = stack.enter_context(lock_output_directory(out, "train", resume=resume))
            except InputError as error:
                outcome = error
        (shared_outcome,) = broadcast_object_list([outcome])
        if isinstance(shared_outcome, InputError):
            raise shared_outcome
        yield shared_outcome


def _create_run(
    data: str | Path | Dataset, settings: dict[str, Any], accelerator: Accelerator, console: Console
) -> tuple[Run, Dataset]:
    """Return an untrained run, and its dataset prepared for training."""
    config = resolve_config(settings)
    dataset = ensure_dataset(data, seed=config.seed, oriented=config.oriented)
    _print_messages(dataset.notes, console)
    _check_splits(dataset)
    config, notes = resolve_for_split(
        settings, dataset.split("train"), accelerator.device, accelerator.num_processes
    )
    _print_messages(notes, console)
    metadata = RunMetadata(
        classes=tuple(dataset.classes),
        category_ids=tuple(dataset.category_ids),
        max_detections=max(compute_max_detections(dataset.split(name)) for name in ("train", "val")),
        counts={},
        min_score=DEFAULT_MIN_SCORE,
        pixel_format=choose_pixel_format(dataset.split("train").files),
        split_seed=dataset.split_seed,
    )
    run = _initialize_run(config, metadata, console)
    dataset = prepare_for_training(run, dataset, console)
    return _record_data(run, dataset), dataset


def _resume_run(
    directory: RunDirectory, data: str | Path | Dataset, settings: dict[str, Any], console: Console
) -> tuple[Run, Dataset]:
    """Return the run in `directory` without its weights, and its dataset, verified and prepared for training."""
    saved_config, metadata = directory.read_settings()
    config = resolve_resumed(saved_config, settings)
    if directory.weights.exists() and not directory.checkpoint.exists():
        raise InputError(
            f"{directory.checkpoint} is missing, so the run cannot be resumed. Its weights are unchanged."
        )
    dataset = ensure_dataset(data, seed=metadata.split_seed or 0, oriented=config.oriented)
    _check_splits(dataset)
    if sorted(metadata.classes) != sorted(dataset.classes):
        raise InputError(
            f"{directory.metadata} has the classes {list(metadata.classes)}, but the dataset has {dataset.classes}."
        )
    if list(metadata.classes) != dataset.classes:
        dataset = dataset.reorder_classes(metadata.classes)
    dataset = restore_split(dataset, metadata, "train")
    _print_messages(dataset.notes, console)
    if directory.checkpoint.exists():
        torch.manual_seed(config.seed)
        run = Run.create(config, metadata, download=False)
    else:
        run = _initialize_run(config, metadata, console)
    dataset = prepare_for_training(run, dataset, console)
    check_same_data(dataset, metadata)
    return _record_data(run, dataset), dataset


def _initialize_run(config: Config, metadata: RunMetadata, console: Console) -> Run:
    """Return a run with its weights before the first step."""
    torch.manual_seed(config.seed)
    run = Run.create(config, metadata, download=config.weights is None)
    if config.weights is not None:
        console.print(load_initial_weights(run))
    return run


def _record_data(run: Run, dataset: Dataset) -> Run:
    """Return `run` with metadata that identifies `dataset`."""
    counts = count_images_and_objects(dataset)
    metadata = msgspec.structs.replace(
        run.metadata,
        counts={name: counts[name] for name in ("train", "val")},
        split_seed=dataset.split_seed,
        data=decode_path(dataset.path),
        fingerprint=compute_fingerprint(dataset),
        split=record_split(dataset),
    )
    return replace(run, metadata=metadata)


def _check_splits(dataset: Dataset) -> None:
    for name in ("train", "val"):
        if name not in dataset.splits:
            raise InputError(
                f"{dataset.path} has no {name} split, only {', '.join(dataset.splits)}. "
                "Give the dataset's directory, or an annotation file that is not named after val or test."
            )
        if dataset.split(name).ignore.all():
            raise InputError(
                f"{dataset.path}: the {name} split has no objects, but training requires at least one."
            )


def _print_messages(notes: Iterable[str], console: Console) -> None:
    for note in notes:
        console.print(note)


def _format_summary(config: Config, dataset: Dataset) -> str:
    size = ":".join(map(str, dict.fromkeys(config.size)))
    variants = ", oriented" * config.oriented + ", NMS-free" * config.nms_free
    return (
        f"Training {config.method} ({config.model}, {config.network.backbone}{variants}) "
        f"on {len(dataset.split('train'))} images at {size} px"
    )
