"""Selecting the images of an inspection, with their objects."""

import filecmp
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.console import Console

from assignkit.analysis.model_inputs import relabel_split
from assignkit.analysis.sampling import select_evenly
from assignkit.data import Annotations, Dataset, Split, read_dataset
from assignkit.data.box_geometry import get_sides
from assignkit.data.images import read_header
from assignkit.data.readers import ensure_box_kind
from assignkit.errors import InputError
from assignkit.runs.dataset_requirements import prepare_dataset
from assignkit.runs.run import Run
from assignkit.runs.stored_split import restore_split


def read_run_dataset(run: Run, data: str | Path | Dataset | None, *, is_required: bool) -> Dataset | None:
    """Return `data`, or else the dataset that `run` was trained on, if that still exists."""
    recorded = run.metadata.data
    data = recorded if data is None and recorded and Path(recorded).exists() else data
    if data is None and is_required:
        problem = (
            f"The run's dataset is no longer at {recorded}" if recorded else "The model records no dataset"
        )
        raise InputError(f"{problem}. Give it with --data, or name an IMAGE.")
    model, seed = run.model, run.metadata.split_seed or 0
    if isinstance(data, str | Path):
        return read_dataset(data, seed=seed, masks=model.learns_masks, oriented=model.is_oriented)
    return None if data is None else ensure_box_kind(data, oriented=model.is_oriented)


def select_split_images(
    run: Run, dataset: Dataset, split_name: str, max_images: int, console: Console
) -> Split:
    """Return evenly spaced images of a split, with the labels of `run`."""
    dataset = restore_split(dataset, run.metadata, split_name)
    images = prepare_dataset(run, dataset, [split_name], None, console).split(split_name)
    return relabel_split(run, dataset, images.take(select_evenly(len(images), max_images)))


def select_image(run: Run, dataset: Dataset | None, image: Path, console: Console) -> tuple[Split, bool]:
    """Return a split of the one `image`, and whether it is in `dataset` and therefore annotated."""
    if dataset is not None and (location := _locate_image(dataset, image)):
        split_name, index = location
        images = prepare_dataset(run, dataset, [split_name], None, console).split(split_name)
        return relabel_split(run, dataset, images.take(np.array([index]))), True
    files, sizes = np.array([os.fsencode(image.absolute())]), np.array([read_header(image)[:2]])
    console.print(f"{image} is not in the dataset, so the model's detections are used as its objects.")
    empty = _create_annotations(np.zeros((0, 7 + run.model.is_oriented)))
    splits = {"val": Split(files, np.zeros(1, np.int64), sizes, empty, empty)}
    single = Dataset(image, "image", list(run.classes), list(run.metadata.category_ids), splits)
    if run.model.needs_proposals:
        single = prepare_dataset(run, single, ["val"], None, console)
    return single.split("val"), False


def annotate_with_detections(split: Split, detections: np.ndarray) -> Split:
    """Return the one-image `split` with these (D, 7) or (D, 8) `detections` as its objects."""
    objects = _create_annotations(detections[(get_sides(detections[:, 1:-2]) > 0).all(1)])
    return replace(split, objects=objects, truth=objects)


def _create_annotations(detections: np.ndarray) -> Annotations:
    count = len(detections)
    boxes, labels = detections[:, 1:-2].astype(np.float32), detections[:, -1].astype(np.int64)
    return Annotations(np.array([0, count]), boxes, labels, np.zeros(count, np.uint8), np.full(count, np.nan))


def _locate_image(dataset: Dataset, image: Path) -> tuple[str, int] | None:
    """Return the split and index of that file or of a copy. A path that does not exist is matched as a name."""
    suffix = os.fsencode(os.sep + (image.name if image.exists() else str(image)))
    locations = {
        split.get_path(index): (name, index)
        for name, split in dataset.splits.items()
        for index, file in enumerate(split.files.tolist())
        if file.endswith(suffix)
    }
    if image.exists():
        return next((locations[path] for path in locations if filecmp.cmp(path, image, shallow=False)), None)
    if len(locations) != 1:
        matches = ", ".join(map(str, list(locations)[:5]))
        raise InputError(f"{image}: {f'it could be any of {matches}' if locations else 'no such file'}.")
    return next(iter(locations.values()))
