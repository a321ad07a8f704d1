"""The record of a random validation split, which keeps it fixed when the dataset changes."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from zlib import crc32

import numpy as np

from assignkit.data import Dataset, Split
from assignkit.data.dataset import SPLIT_ALIASES, concatenate_splits
from assignkit.errors import InputError
from assignkit.runs.paths import decode_path
from assignkit.runs.run_directory import RunMetadata, StoredSplit

_CHECKSUM_BYTES = 16_384
_BOX_STEPS = 1000  # Per image side, so that a resized image usually keeps its checksum of boxes.
_IDENTITY_COUNT = 4


def record_split(dataset: Dataset) -> StoredSplit | None:
    """Return the images of the train and val splits if they were split randomly, and otherwise None."""
    if dataset.split_seed is None:
        return None
    files = {name: dataset.split(name).files.tolist() for name in ("train", "val")}
    all_files = {*files["train"], *files["val"]}
    root, name_counts = os.path.commonpath(all_files), Counter(map(os.path.basename, all_files))

    def get_key(file: bytes) -> str:
        name = os.path.basename(file)  # noqa: PTH119 (pathlib takes no bytes)
        return "/".join(_split_path(name if name_counts[name] == 1 else os.path.relpath(file, root)))

    train, val = (
        dict(zip(map(get_key, files[name]), _compute_checksums(dataset.split(name)), strict=True))
        for name in files
    )
    return StoredSplit(train=train, val=val)


def restore_split(dataset: Dataset, metadata: RunMetadata, split_name: str = "val") -> Dataset:
    """Return `dataset` with the run's random validation split, if it is the run's dataset.

    The val split then has the run's validation images that still exist, and the train split has all others. If the
    dataset has since been given a val split of its own, the run's training images are removed from that split.

    Args:
        split_name: The split that the caller will use. For a split other than train or val, `dataset` is unchanged.

    Raises:
        InputError: If the validation split is requested and no image is known to be excluded from training.
    """
    split_name = SPLIT_ALIASES.get(split_name.lower(), split_name)
    if metadata.split_seed is None or split_name not in ("train", "val") or "val" not in dataset.splits:
        return dataset
    if metadata.split is None:
        if split_name == "val":
            _check_split_reproducible(dataset, metadata)
        return dataset
    if dataset.split_seed is None:
        return _exclude_training_images(dataset, metadata.split) if split_name == "val" else dataset

    train, val = dataset.split("train"), dataset.split("val")
    # A dataset of one image uses it as both splits.
    pool = train if train is val else concatenate_splits([train, val])
    stored = metadata.split
    matches, confirmed_keys = _match_images(pool, stored)
    if not confirmed_keys and decode_path(dataset.path) != metadata.data:
        return dataset  # Another dataset.
    val_indices = [matches[key] for key in stored.val if key in matches]
    train_indices = [matches[key] for key in stored.train if key in matches]
    new_indices = np.setdiff1d(np.arange(len(pool)), list(matches.values())).tolist()
    if split_name == "val" and not val_indices:
        raise InputError(
            f"{dataset.path} has none of the run's {len(stored.val)} validation images, such as "
            f"{next(iter(stored.val))}. Restore them, or give the dataset a val split of other images."
        )
    splits = {
        "train": pool.take(np.array(train_indices + new_indices, np.int64)),
        "val": pool.take(np.array(val_indices, np.int64)),
    }
    notes = dataset.notes
    if not np.array_equal(splits["val"].files, val.files):
        notes = [
            *notes,
            f"The split that the run stored is used instead: {len(val_indices)} of its {len(stored.val)} "
            "validation images are present.",
        ]
    return replace(dataset, splits=dataset.splits | splits, notes=notes, split_seed=metadata.split_seed)


def _check_split_reproducible(dataset: Dataset, metadata: RunMetadata) -> None:
    """Reject the dataset of a format 1 run, which stored no split, if splitting it again gives another result."""
    if dataset.split_seed is None or metadata.data is None:
        return
    if dataset.path.name != _split_path(os.fsencode(metadata.data))[-1]:
        return
    expected_count = sum(image_count for image_count, _ in metadata.counts.values())
    actual_count = len(dataset.split("train")) + len(dataset.split("val"))
    if (actual_count, dataset.split_seed) != (expected_count, metadata.split_seed):
        raise InputError(
            f"The run sampled its validation split from {expected_count} images with seed={metadata.split_seed}, "
            f"but {dataset.path} now has {actual_count} images and seed={dataset.split_seed}, so a new sample would "
            "include training images. Restore the dataset, or give it a val split of other images."
        )


def _exclude_training_images(dataset: Dataset, stored: StoredSplit) -> Dataset:
    val = dataset.split("val")
    matches, confirmed_keys = _match_images(val, stored)
    excluded_indices = [matches[key] for key in confirmed_keys if key not in stored.val]
    if not excluded_indices:
        return dataset
    if len(excluded_indices) == len(val):
        raise InputError(
            f"{dataset.path}: the run was trained on all {len(val)} images of the val split, such as {val.get_path(0)}."
        )
    note = (
        f"{len(excluded_indices)} images of the val split are excluded, because the run was trained on them."
    )
    val = val.take(np.setdiff1d(np.arange(len(val)), excluded_indices))
    return replace(dataset, splits=dataset.splits | {"val": val}, notes=[*dataset.notes, note])


def _match_images(split: Split, stored: StoredSplit) -> tuple[dict[str, int], set[str]]:
    """Return the index in `split` of each stored image that it has, and the keys that a checksum confirms.

    An image's key is the longest stored key that its path ends with. Images are matched by key and file checksum, then
    by file checksum, then by stem and box checksum, then by key. This recognizes renamed, renumbered, converted or
    recompressed files.
    """
    checksums = stored.train | stored.val
    depths = sorted({key.count("/") + 1 for key in checksums}, reverse=True)

    def get_key(file: bytes) -> str:
        parts = _split_path(file)
        return next((key for depth in depths if (key := "/".join(parts[-depth:])) in checksums), parts[-1])

    def list_identities(key: str, file_checksum: int, box_checksum: int) -> tuple[object, ...]:
        stem = key.rpartition(".")[0]
        return (
            file_checksum and (key, file_checksum),
            file_checksum,
            box_checksum and (stem, box_checksum),
            key,
        )

    expected = {key: list_identities(key, *values) for key, values in checksums.items()}
    images = zip(map(get_key, split.files.tolist()), _compute_checksums(split), strict=True)
    unmatched = {index: list_identities(key, *values) for index, (key, values) in enumerate(images)}
    matches: dict[str, int] = {}
    for priority in range(_IDENTITY_COUNT):
        confirmed_keys = set(matches)  # The last level, the key alone, confirms nothing.
        counts = Counter(identities[priority] for identities in expected.values())
        keys = {
            identities[priority]: key
            for key, identities in expected.items()
            if identities[priority] and counts[identities[priority]] == 1
        }
        for index, identities in list(unmatched.items()):
            if (key := keys.get(identities[priority])) is not None and key not in matches:
                matches[key] = index
                del unmatched[index]
    return matches, confirmed_keys


def _split_path(file: bytes) -> list[str]:
    return file.decode(errors="backslashreplace").split(os.sep)  # noqa: PTH206


def _compute_checksums(split: Split) -> Iterator[tuple[int, int]]:
    """Yield each image's checksum of its file and of its normalized boxes; 0 for a missing file or no boxes."""
    scales = np.tile(split.sizes[:, ::-1].clip(1), 2)
    offsets: list[int] = split.offsets.tolist()
    hulls = split.objects.hulls
    for index, scale in enumerate(scales):
        start, end = offsets[index : index + 2]
        boxes = hulls[start:end] / scale
        yield (
            _compute_file_checksum(split.get_path(index)),
            crc32((boxes * _BOX_STEPS).round().astype("<i4").tobytes()),
        )


def _compute_file_checksum(path: Path) -> int:
    """Hash the size and the middle of a file, where its pixel data is.

    Return 0 for an unreadable file, because `audit` also runs without the images.
    """
    try:
        with path.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _CHECKSUM_BYTES, 0) // 2)
            return int.from_bytes(
                blake2b(b"%d %s" % (size, file.read(_CHECKSUM_BYTES)), digest_size=6).digest()
            )
    except OSError:
        return 0
