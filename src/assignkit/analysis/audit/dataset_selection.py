"""Selecting the images and objects to audit, from a dataset with images or from annotations alone."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from assignkit.analysis.model_inputs import remove_ignore_regions
from assignkit.analysis.sampling import select_evenly
from assignkit.data import Dataset, Split, read_dataset
from assignkit.data.images import is_image, list_files
from assignkit.data.readers.image_paths import get_image_root
from assignkit.errors import InputError

SAMPLE_OBJECT_COUNT = 2000
MAX_EXAMINED_PER_IMAGE = 250
_EXTRA_IMAGE_COUNT = 8


def read_annotations(data: str | Path, seed: int, *, assume_sizes: bool, oriented: bool) -> Dataset:
    """Read the dataset. If only its images are missing or invalid, read its annotations and add a warning."""
    path, read = Path(data).expanduser().absolute(), partial(read_dataset, data, seed=seed, oriented=oriented)
    if assume_sizes and path.is_file() and not any(map(is_image, list_files(get_image_root(path.parent)))):
        return read(images=False)  # A search for each image would double the time.
    try:
        return read()
    except InputError as error:
        dataset = read(images=False)
        note = f"Only the annotations are read, because of this error: {str(error).splitlines()[0]}"
        return replace(dataset, notes=[note, *dataset.notes])


def get_default_split_name(dataset: Dataset) -> str:
    """Return the split with the training images: "all" if the validation split was drawn from it."""
    return "all" if dataset.split_seed is not None and dataset.all_images else next(iter(dataset.splits))


def select_images(dataset: Dataset, split_name: str, image_size: tuple[int, int] | None) -> Split:
    """Return the images of a split that have objects, without ignore regions, each with a size."""
    split = remove_ignore_regions(dataset.split(split_name))
    if not len(split.labels):
        raise InputError(f"{dataset.path}: the {split_name} split has no objects to audit.")
    split = fill_missing_sizes(split.take(np.flatnonzero(split.objects.counts)), image_size)
    if (lacks_size := split.sizes.min(1) == 0).any():
        raise InputError(
            f"{dataset.path} does not state the size of {split.get_path(int(lacks_size.argmax())).name}, and its "
            "images are missing. Assume a size with --image-size, such as 1024x768."
        )
    return split


def fill_missing_sizes(split: Split, assumed_size: tuple[int, int] | None) -> Split:
    """Return `split` with `assumed_size` for images without a size, enlarged to contain their boxes."""
    if assumed_size is None:
        return split
    sizes = np.tile(np.array(assumed_size, np.int64), (len(split), 1))
    np.maximum.at(
        sizes, split.objects.image_indices, np.ceil(split.objects.hulls[:, [3, 2]]).astype(np.int64)
    )
    return replace(split, sizes=np.where(split.sizes.all(1, keepdims=True), split.sizes, sizes))


def is_small(split: Split) -> bool:
    """Return whether conflicts, worst cases and remedies are computed on all of `split`."""
    return len(split.labels) <= 2 * SAMPLE_OBJECT_COUNT


def sample_images(split: Split) -> np.ndarray:
    """Return all image indices of a small split, or else a sample with about `SAMPLE_OBJECT_COUNT` objects."""
    image_count = len(split) if is_small(split) else -(-len(split) * SAMPLE_OBJECT_COUNT // len(split.labels))
    return select_evenly(len(split), image_count)


def add_images_with_unassigned(
    images: np.ndarray, split: Split, positives: Iterable[np.ndarray]
) -> np.ndarray:
    """Return `images`, with a few more for each method whose unassigned objects are all in other images.

    Args:
        images: Indices into `split`.
        split: The audited images.
        positives: (G,) the positive count of each object, for each method.
    """
    image_indices = split.objects.image_indices
    for positive_counts in positives:
        affected_images = np.unique(image_indices[positive_counts == 0])
        if not np.isin(affected_images, images).any():
            images = np.union1d(
                images, affected_images[select_evenly(len(affected_images), _EXTRA_IMAGE_COUNT)]
            )
    return images


def sample_objects(split: Split) -> np.ndarray:
    """Return a (G,) mask of evenly spaced objects, at most `MAX_EXAMINED_PER_IMAGE` of each image."""
    mask = np.zeros(len(split.labels), bool)
    for offset, object_count in zip(split.offsets.tolist(), split.objects.counts.tolist(), strict=False):
        mask[offset + select_evenly(object_count, MAX_EXAMINED_PER_IMAGE)] = True
    return mask


def get_object_rows(split: Split, images: np.ndarray) -> np.ndarray:
    """Return the rows in `split` of the objects of `split.take(images)`, for sorted `images`."""
    return np.flatnonzero(np.isin(split.objects.image_indices, images))
