"""From a path to a Dataset: detect the format, read it, merge the splits and fit the boxes to the images."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from assignkit.data.box_geometry import has_tilted_box
from assignkit.data.dataset import Dataset, Split
from assignkit.data.readers.diagnostics import Diagnostics
from assignkit.data.readers.format_detection import read_source
from assignkit.data.readers.geometry import (
    can_trust_sizes,
    check_units,
    clip_boxes,
    fit_oriented_boxes,
    fit_to_images,
)
from assignkit.data.readers.merge import merge_subsets
from assignkit.data.readers.segmentation import rasterize_masks
from assignkit.data.readers.splits import sample_validation_split
from assignkit.errors import InputError


def read_dataset(
    path: str | Path, *, seed: int = 0, images: bool = True, masks: bool = False, oriented: bool = False
) -> Dataset:
    """Read a COCO, VOC, YOLO, DOTA, CVAT or WIDER FACE dataset. Its files are never modified.

    Args:
        path: A directory, an annotation file, or a YAML file that names the splits.
        seed: The seed of the random validation split, if the dataset has training images and no such split.
        images: False reads the annotations alone and trusts the sizes they state. YOLO's boxes are
            normalized by the image size, so that format always needs its images.
        masks: Also read COCO's `segmentation` and YOLO's polygons. Training a mask model sets this itself.
        oriented: Return (n, 5) boxes of cx, cy, w, h and angle, with w >= h and the angle in [-pi/2, pi/2). A polygon
            gives the smallest rectangle around it. False gives the upright hulls of oriented labels.

    Raises:
        InputError: For an invalid label, a missing image or an ambiguous layout, naming the files.
    """
    if masks and oriented:
        raise InputError("masks=True needs upright boxes, got oriented=True.")
    diagnostics = Diagnostics()
    dataset = load_dataset(path, diagnostics, seed=seed, images=images, masks=masks, oriented=oriented)
    diagnostics.errors += diagnostics.mask_errors
    diagnostics.raise_errors(limit=1)
    return dataset


def load_masks(dataset: Dataset) -> Dataset:
    """Return the dataset with its masks, which are read from its files unless they are already loaded."""
    if all(split.objects.masks is not None for split in dataset.splits_with_all.values()):
        return dataset
    reloaded = read_dataset(dataset.path, seed=dataset.split_seed or 0, masks=True)

    def attach_masks(split: Split, found: Split) -> Split | None:
        is_same = np.array_equal(found.offsets, split.offsets)
        return split.replace_masks(found.objects.masks, found.truth.masks) if is_same else None

    return _update_splits(dataset, reloaded, attach_masks, "masks=True")


def ensure_box_kind(dataset: Dataset, *, oriented: bool) -> Dataset:
    """Return the dataset with oriented or with upright boxes. If it has the other kind, its files are read again."""
    if dataset.is_oriented == oriented:
        return dataset
    reloaded = read_dataset(dataset.path, seed=dataset.split_seed or 0, oriented=oriented)
    if sorted(reloaded.classes) != sorted(dataset.classes):
        raise InputError(f"{dataset.path}: its classes have changed. Read it with oriented={oriented}.")
    return _update_splits(
        replace(dataset, notes=reloaded.notes, counts=reloaded.counts),
        reloaded.reorder_classes(dataset.classes),
        lambda split, found: replace(split, objects=found.objects, truth=found.truth),
        f"oriented={oriented}",
    )


def ensure_dataset(data: str | Path | Dataset, *, seed: int = 0, oriented: bool) -> Dataset:
    """Return `data` with upright or `oriented` boxes, read from a path with the `seed` of `read_dataset`."""
    if isinstance(data, Dataset):
        return ensure_box_kind(data, oriented=oriented)
    return read_dataset(data, seed=seed, oriented=oriented)


def load_dota_labels(dataset: Dataset) -> Dataset:
    """Return the dataset with the objects of its DOTA files, if it was read from another format beside them.

    Only those files have the difficult flags and the unclipped quadrilaterals of DOTA's protocol. The images, classes
    and ids stay those of `dataset`. A `format` in its config, or DOTA files with other classes, keep its objects.
    """
    if dataset.format == "dota":
        return dataset
    diagnostics, seed = Diagnostics(), dataset.split_seed or 0
    reloaded = load_dataset(
        dataset.path,
        diagnostics,
        seed=seed,
        images=True,
        masks=False,
        oriented=dataset.is_oriented,
        prefers_dota=True,
    )
    if reloaded.format != "dota":
        return dataset
    if diagnostics.errors or not set(reloaded.classes) <= set(dataset.classes):
        reason = (diagnostics.errors or [f"They have other classes: {reloaded.classes}."])[0]
        note = f"The {dataset.format} labels are scored, without the DOTA files' difficult flags. {reason}"
        return replace(dataset, notes=[*dataset.notes, note])
    label_map = np.array([dataset.classes.index(name) for name in reloaded.classes])

    def replace_objects(split: Split, found: Split) -> Split:
        objects = replace(found.objects, labels=label_map[found.objects.labels])
        return replace(split, objects=objects, truth=objects)

    notes = [*reloaded.notes, "The DOTA files are scored, because they have the difficult flags."]
    return _update_splits(replace(dataset, notes=notes), reloaded, replace_objects, "`format: dota`")


def _update_splits(
    dataset: Dataset, reloaded: Dataset, update: Callable[[Split, Split], Split | None], option: str
) -> Dataset:
    """Replace each split by `update(split, the same images in reloaded)`, which returns None if they disagree."""

    def list_keys(split: Split) -> list[tuple[bytes, int]]:
        ids = split.ids * (reloaded.format == dataset.format)  # Formats number their images differently.
        return list(zip(split.files, ids, strict=True))

    def update_split(split: Split) -> Split:
        for source in reloaded.splits_with_all.values():
            indices = {key: index for index, key in enumerate(list_keys(source))}
            images = np.array([indices.get(key, -1) for key in list_keys(split)], int)
            if (images >= 0).all() and (updated := update(split, source.take(images))) is not None:
                return updated
        raise InputError(f"{dataset.path}: the dataset changed after it was read. Read it with {option}.")

    return dataset.map_splits(update_split)


def load_dataset(
    path: str | Path,
    diagnostics: Diagnostics,
    *,
    seed: int,
    images: bool,
    masks: bool,
    oriented: bool = False,
    strict: bool = False,
    prefers_dota: bool = False,
) -> Dataset:
    """Return the valid part of a dataset, and record its errors and warnings in `diagnostics`.

    `strict` checks the stated size of every image, even in a large split. `prefers_dota` selects DOTA's files among
    several formats, unless a config names another. `read_dataset` has the other arguments.
    """
    path = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (resolve() would follow links)
    source = read_source(
        path, diagnostics, images=images, masks=masks, oriented=oriented, prefers_dota=prefers_dota
    )
    splits = merge_subsets(source.subsets, source.classes, diagnostics)
    source.subsets.clear()
    if not splits or not source.classes:
        diagnostics.raise_errors(limit=None if strict else 1)
        raise InputError(f"{path}: this dataset has no {'labelled objects' if splits else 'images'}.")

    for name, split in splits.items():
        if not source.is_normalized:
            check_units(split, diagnostics)
        needs_fit = images and (strict or not can_trust_sizes(split, name, diagnostics))
        needs_fit |= source.is_normalized
        split, transforms = fit_to_images(split, source, diagnostics) if needs_fit else (split, {})
        split = rasterize_masks(split, transforms, diagnostics)
        if (corners := split.objects.corners) is None:
            splits[name] = clip_boxes(split, diagnostics, scores_unclipped=source.format == "coco")
        else:
            splits[name] = fit_oriented_boxes(split, corners, diagnostics)
    if oriented:
        del diagnostics.counts["rotated"]
        if not any(has_tilted_box(split.boxes) for split in splits.values()):
            diagnostics.warnings.append("The labels have no angles, so every oriented box is axis-aligned.")

    all_images = next(iter(splits.values())) if len(splits) == 1 else None
    if needs_validation_split := "train" in splits and "val" not in splits:
        splits |= sample_validation_split(splits["train"], seed, diagnostics)
    splits = {name: splits[name] for name in ("train", "val", "test") if name in splits}
    fields = path, source.format, source.classes, source.category_ids, splits, diagnostics.notes
    return Dataset(
        *fields,
        dict(diagnostics.counts),
        all_images,
        seed if needs_validation_split else None,
        source.original_ids,
    )
