"""The two kinds of job in a comparison: timing an entry, and training it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import msgspec
import numpy as np
from msgspec import structs

from assignkit.analysis.compare.configs import EntryConfig
from assignkit.analysis.compare.study import Timing, Trial
from assignkit.analysis.compare.yolo_config import YoloConfig
from assignkit.analysis.sampling import select_evenly
from assignkit.data import Dataset, Split
from assignkit.engine.metrics import coco_metrics
from assignkit.runs.device import select_device
from assignkit.runs.run_directory import RunDirectory
from assignkit.training.train import train

TIMED_STEPS = 8
# On CUDA, the first step of each image shape compiles kernels and captures a graph, which takes seconds.
_TIMED_CUDA_STEPS = 64
_TIMED_VALIDATION_IMAGES = 16


def count_steps(config: EntryConfig, dataset: Dataset) -> int:
    """Return the number of training steps of a run."""
    image_count = len(dataset.split("train"))
    if isinstance(config, YoloConfig):
        return config.epochs * -(-image_count // config.batch_size)
    epoch_steps = config.epochs and config.epochs * max(1, image_count // config.batch_size)
    return min(filter(None, (config.steps, epoch_steps)))


def limit_steps(config: EntryConfig, dataset: Dataset, max_steps: int) -> EntryConfig:
    """Return `config` with at most `max_steps` steps. A YOLO model trains whole epochs, and at least one."""
    step_count = count_steps(config, dataset)
    if isinstance(config, YoloConfig):
        return structs.replace(
            config, epochs=max(1, config.epochs * min(max_steps, step_count) // step_count)
        )
    return structs.replace(config, epochs=None, steps=min(max_steps, step_count))


def shorten_for_timing(config: EntryConfig) -> EntryConfig:
    """Return `config` with the budget that `time_entry` trains for."""
    if isinstance(config, YoloConfig):
        return structs.replace(config, epochs=1)
    is_cuda = select_device(config.device).type == "cuda"
    return structs.replace(config, epochs=None, steps=_TIMED_CUDA_STEPS if is_cuda else TIMED_STEPS)


def time_entry(dataset: Dataset, config: EntryConfig) -> Timing:
    """Train the result of `shorten_for_timing` and validate on a few images, in a temporary directory."""
    train_split, val_split = dataset.split("train"), dataset.split("val")
    # A run that caches its images decodes each only once, so a sample is representative.
    if isinstance(config, YoloConfig) or 3 * len(train_split) * config.size[1] ** 2 <= config.cache_mb << 20:
        train_split = _sample_images(train_split, TIMED_STEPS * config.batch_size)
    sample = replace(
        dataset, splits={"train": train_split, "val": _sample_images(val_split, _TIMED_VALIDATION_IMAGES)}
    )
    if not isinstance(config, YoloConfig) and config.proposals:  # Their files are checked against all images.
        sample = dataset
    timestamps = [monotonic()]

    def record_time(_: object) -> None:
        timestamps.append(monotonic())

    with TemporaryDirectory() as directory:
        _train(sample, config, Path(directory, "run"), record_time, record_time)
    *steps, validation = np.diff(timestamps).tolist()
    step = float(np.quantile(steps[1:] or steps, 0.3))  # The first steps also fill caches.
    overhead = max(0.0, monotonic() - timestamps[0] - len(steps) * step - validation)
    return Timing(overhead, step, validation * len(val_split) / len(sample.split("val")))


def run_trial(dataset: Dataset, trial: Trial, on_step: Callable[[int], None] | None = None) -> float:
    """Train `trial`, from its checkpoint if it was interrupted, and return the validation AP."""
    ap = _train(dataset, trial.config, trial.path, on_step, trial.write_detections)
    RunDirectory(trial.path).checkpoint.unlink(
        missing_ok=True
    )  # It is several times the size of the weights.
    return ap


def _train(
    dataset: Dataset,
    config: EntryConfig,
    directory: Path,
    on_step: Callable[[int], None] | None,
    on_detections: Callable[[np.ndarray], None],
) -> float:
    if isinstance(config, YoloConfig):
        from assignkit.analysis.compare.yolo_training import train_yolo  # Ultralytics is optional.

        detections = train_yolo(dataset, config, directory, on_step or (lambda _: None))
        on_detections(detections)
        return coco_metrics(dataset, "val", detections).ap or 0.0
    return train(
        dataset,
        directory,
        resume=RunDirectory(directory).metadata.exists(),
        quiet=True,
        on_step=on_step,
        on_detections=on_detections,
        **msgspec.to_builtins(config),
    ).ap


def _sample_images(split: Split, max_count: int) -> Split:
    """Return evenly spaced images that have objects."""
    indices = np.unique(split.objects.image_indices[~split.ignore])
    return split.take(indices[select_evenly(len(indices), max_count)])
