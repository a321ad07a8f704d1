"""Training one entry of a comparison with Ultralytics' own trainer."""

import io
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import yaml
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import OBBModel
from ultralytics.utils import DEFAULT_CFG_DICT, LOGGER

from assignkit.adapters import attach
from assignkit.analysis.compare.yolo_config import YoloConfig
from assignkit.analysis.model_inputs import remove_ignore_regions
from assignkit.data import Dataset
from assignkit.data.box_geometry import get_corners
from assignkit.errors import InputError, create_unknown_name_error
from assignkit.evaluation.split_detection import detect_split
from assignkit.inference.frameworks.base import NATIVE
from assignkit.inference.frameworks.ultralytics import (
    TRAINABLE_TASKS,
    create_network,
    get_input_size,
    load_network,
)
from assignkit.inference.limits import compute_max_detections
from assignkit.inference.loading import load
from assignkit.options import parse_name_and_options
from assignkit.runs.device import select_device

# These would break the pairing, move the output, or load a file without the restricted loader.
_RESERVED_ARGUMENTS = {
    *("model", "data", "task", "mode", "cfg", "resume", "pretrained", "distill_model"),
    *("seed", "device", "time", "patience", "project", "name", "exist_ok", "save", "single_cls", "classes"),
}


def read_model_settings(model: str | Path) -> dict[str, Any]:
    """Return the `size` that the detector in the file `model` was trained at, and whether it is `oriented`."""
    with _silence_ultralytics():
        network = load_network(Path(model))
    if type(network) not in TRAINABLE_TASKS:
        raise InputError(
            f"compare trains YOLO models for upright or oriented boxes, but {model} is a {type(network).__name__}."
        )
    return {"size": get_input_size(network), "oriented": isinstance(network, OBBModel)}


def check_config(config: YoloConfig) -> None:
    """Raise InputError if the trainer does not take the arguments of `config`."""
    for name in config.yolo.keys() - (DEFAULT_CFG_DICT.keys() - _RESERVED_ARGUMENTS):
        if name in _RESERVED_ARGUMENTS:
            raise InputError(f"compare sets yolo.{name} itself.")
        raise create_unknown_name_error(
            "Ultralytics argument", name, DEFAULT_CFG_DICT.keys() - _RESERVED_ARGUMENTS
        )
    try:
        get_cfg(overrides=dict(config.yolo))
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None


def train_yolo(
    dataset: Dataset, config: YoloConfig, directory: Path, on_step: Callable[[int], None]
) -> np.ndarray:
    """Train from the start into `directory`, and return the rows of the validation detections of the last weights."""
    device, steps = select_device(config.device), count(1)
    shutil.rmtree(directory, ignore_errors=True)  # Resuming would open last.pt with the unrestricted loader.
    arguments: dict[str, Any] = {"val": False, "plots": False, "verbose": False} | config.yolo
    arguments |= {} if config.workers is None else {"workers": config.workers}
    with TemporaryDirectory() as temporary, _silence_ultralytics():
        model = YOLO(_write_initial_model(Path(config.model), Path(temporary)))
        _attach_method(model, config)
        # Ultralytics takes every core when it selects the CPU, which parallel runs and later code must not inherit.
        thread_count = torch.get_num_threads()
        for event in ("on_pretrain_routine_start", "on_val_start"):
            model.add_callback(event, lambda _: torch.set_num_threads(thread_count))
        model.add_callback("on_train_batch_end", lambda _: on_step(next(steps)))
        model.train(
            data=write_yolo_dataset(dataset, Path(temporary), model.model.yaml.get("channels", 3)),
            imgsz=config.size,
            epochs=config.epochs,
            batch=config.batch_size,
            seed=config.seed,
            device=device,
            patience=0,
            project=str(directory.parent.absolute()),
            name=directory.name,
            exist_ok=True,
            **arguments,
        )
        run, split = load(directory / "weights" / "last.pt", config.device), dataset.split("val")
        return detect_split(run, split, compute_max_detections(split)).rows


def _attach_method(model: Any, config: YoloConfig) -> None:
    name, method_options = parse_name_and_options(config.method)
    options: dict[str, Any] = method_options | ({"weighting": config.weighting} if config.weighting else {})
    if name != NATIVE or options:
        attach(model, None if name == NATIVE else name, **options)


def _write_initial_model(path: Path, directory: Path) -> Path:
    """Return a file that `YOLO` may open: a definition, or a new checkpoint with only the tensors of `path`."""
    if path.suffix != ".pt":
        return path
    trained = load_network(path)
    network = create_network(type(trained), trained.yaml)
    network.load(trained, verbose=False)
    network.names = {label: str(trained.names.get(label, label)) for label in range(network.model[-1].nc)}
    torch.save(
        {"model": network, "train_args": {"task": TRAINABLE_TASKS[type(trained)]}}, directory / "initial.pt"
    )
    return directory / "initial.pt"


def write_yolo_dataset(dataset: Dataset, directory: Path, channel_count: int = 3) -> str:
    """Write the train and val splits in YOLO's format, with links to the images, and return the path of data.yaml."""
    for name in ("train", "val"):
        split = remove_ignore_regions(dataset.split(name))
        for kind in ("images", "labels"):
            (directory / kind / name).mkdir(parents=True)
        for index in range(len(split)):
            sample = split[index]
            corners = get_corners(sample.boxes) / sample.size[::-1]
            if split.is_oriented:  # Ultralytics skips an image that has a corner outside it.
                table = [sample.labels, corners.clip(0, 1).reshape(-1, 8)]
            else:
                table = [sample.labels, corners.mean(1), corners[:, 2] - corners[:, 0]]
            np.savetxt(directory / "labels" / name / f"{index:08}.txt", np.column_stack(table), "%.7g")
            (directory / "images" / name / f"{index:08}{sample.path.suffix}").symlink_to(
                sample.path.absolute()
            )
    content = {
        "path": str(directory),
        "train": "images/train",
        "val": "images/val",
        "channels": channel_count,
    }
    (directory / "data.yaml").write_text(
        yaml.safe_dump(content | {"names": dict(enumerate(dataset.classes))})
    )
    return str(directory / "data.yaml")


@contextmanager
def _silence_ultralytics() -> Iterator[None]:
    """Suppress Ultralytics' output, because it logs to stdout, which is reserved for results."""
    level = LOGGER.level
    LOGGER.setLevel(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        LOGGER.setLevel(level)
