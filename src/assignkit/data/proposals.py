"""Reading proposals from COCO results files, and matching each record to its image."""

import filecmp
import os
from array import array
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from assignkit.data.dataset import Dataset, ProposalTable, Split
from assignkit.data.readers.image_paths import casefold_path, strip_image_suffix
from assignkit.data.readers.records import Id, JsonBox, decode_file, decode_records, normalize_id
from assignkit.data.readers.splits import infer_split
from assignkit.errors import InputError

MAX_PROPOSALS = 2000  # per image


class _Record(msgspec.Struct, gc=False):
    bbox: JsonBox
    image_id: Id | None = None
    file_name: str | None = None
    score: float | None = None


def read_proposals(
    files: Sequence[str | Path], images: Sequence[str], ids: Dataset | None = None
) -> ProposalTable:
    """Read the proposals in `files` for the image paths `images`, matched by each record's `file_name`.

    Args:
        ids: The dataset that resolves the `image_id` of a record without a `file_name`. If None, such a record raises.
    """
    indices_by_image = {image: index for index, image in enumerate(images)}
    rows, image_indices = [np.zeros((0, 5), np.float32)], [np.zeros(0, np.int64)]
    for file in dict.fromkeys(map(Path, files)):
        boxes, keys, key_of_row = _read_proposal_file(file)
        images_by_name = match_image_names(file, [name for name, _ in keys if name], images)
        images_by_id = _match_ids(file, [image_id for name, image_id in keys if not name], ids)
        found = [images_by_name.get(name) if name else images_by_id.get(image_id) for name, image_id in keys]
        rows.append(boxes)
        image_indices.append(
            np.array([indices_by_image.get(image or "", -1) for image in found], np.int64)[key_of_row]
        )
    table, image_index = np.concatenate(rows), np.concatenate(image_indices)
    order = np.lexsort((-table[:, 4], image_index))
    order = order[image_index[order] >= 0]
    counts = np.bincount(image_index[order], minlength=len(images))
    return ProposalTable(table[order], counts.cumsum() - counts, counts.clip(max=MAX_PROPOSALS))


def load_proposals(dataset: Dataset, files: Sequence[str | Path], *, by_id: bool = True) -> Dataset:
    """Return `dataset` with `Split.proposals` from `files`. Unless `by_id`, every record needs a `file_name`."""
    indices_by_image: dict[str, int] = {}
    for split in dataset.splits_with_all.values():
        for image in list_image_paths(split):
            indices_by_image.setdefault(image, len(indices_by_image))
    found = read_proposals(files, list(indices_by_image), dataset if by_id else None)
    return dataset.map_splits(
        lambda split: replace(
            split,
            proposals=found.take(np.array([indices_by_image[path] for path in list_image_paths(split)])),
        )
    )


def list_image_paths(split: Split) -> list[str]:
    """Return the path of each image of `split`."""
    return list(map(os.fsdecode, split.files.tolist()))


def _read_proposal_file(file: Path) -> tuple[np.ndarray, list[tuple[str | None, Id | None]], np.ndarray]:
    """Return (P, 5) xyxy boxes and scores, the distinct (file name, image id) keys, and each row's (P,) key index."""
    text = decode_file(file, msgspec.Raw, "JSON")
    keys: dict[tuple[str | None, Id | None], int] = {}
    errors: list[str] = []
    table, key_of_row = bytearray(), array("q")
    for _, records in decode_records(text, _Record, f"{file}, COCO results", errors):
        boxes = np.array([(*msgspec.structs.astuple(r.bbox), r.score or 0) for r in records]).reshape(-1, 5)
        boxes[:, 2:4] += boxes[:, :2]
        table += np.nan_to_num(boxes.clip(-1e38, 1e38)).astype(np.float32).tobytes()
        pairs = ((r.file_name, None) if r.file_name else (None, r.image_id) for r in records)
        key_of_row.extend(keys.setdefault(pair, len(keys)) for pair in pairs)
    if errors:
        raise InputError(errors[0])
    rows = np.frombuffer(table, np.float32).reshape(-1, 5)
    if len(rows) and 0 < rows[:, :4].max() <= 2:
        raise InputError(f"{file}: the boxes look like fractions of the image, but must be pixels.")
    return rows, list(keys), np.array(key_of_row)


def match_image_names(file: Path, names: list[str], images: Sequence[str]) -> dict[str, str]:
    """Map each of `names` to the image with the longest common path suffix. Names without a match are omitted."""
    matched = {name: name for name in set(names).intersection(images)}
    unmatched = [
        {path: casefold_path(path) for path in paths if path not in matched} for paths in (names, images)
    ]
    for depth in range(max(map(len, unmatched[0].values()), default=0), 0, -1):
        groups: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}
        for side, paths in enumerate(unmatched):
            for path, parts in paths.items():
                if len(parts) >= depth:
                    groups.setdefault(parts[-depth:], ([], []))[side].append(path)
        for name_group, image_group in groups.values():
            pairs = (
                (name, image)
                for name in name_group
                for image in image_group
                if _is_possible_match(name, image)
            )
            if (pair := next(pairs, None)) is None:
                continue
            if other := next(pairs, None):
                raise InputError(
                    f"{file}: {pair[0]!r} could be {pair[1]}, and {other[0]!r} could be {other[1]}. "
                    "Write each file_name with enough parent directories to make it unique."
                )
            matched[pair[0]] = pair[1]
            del unmatched[0][pair[0]], unmatched[1][pair[1]]
    return matched


def _is_possible_match(name: str, image: str) -> bool:
    """Return whether `name` could refer to `image`: by content if it is a file, and otherwise by its directories."""
    try:
        return filecmp.cmp(name, image, shallow=False)
    except (OSError, ValueError):
        stated, actual = (
            casefold_path(name.removeprefix("./"))[-3:-1],
            casefold_path(Path(image).absolute())[-3:-1],
        )
        return stated[-1:] in ((), actual[-1:]) and infer_split(stated) in (None, infer_split(actual))


def _match_ids(file: Path, image_ids: list[Id | None], dataset: Dataset | None) -> dict[Id | None, str]:
    """Return the image of each id, from the split in the name of `file`, and otherwise from the whole dataset."""
    if not image_ids:
        return {}
    if dataset is None:
        raise InputError(
            f"{file}: its records have no file_name, and an image_id is valid only in its own dataset. "
            "Give --proposals that were made for these images; predict and eval --save write such files."
        )
    file_split = infer_split([file.stem])
    if dataset.split_seed is not None and file_split in ("train", "val", "trainval"):
        names = ["train", "val"]  # Both splits were sampled from one annotation file.
    else:
        names = [name for name in dataset.splits if file_split in (None, "trainval", name)]
    if not names:
        return {}
    images = _group_images_by_id(dataset, names)
    matched = {}
    for image_id in image_ids:
        candidates = [] if image_id is None else sorted(images.get(normalize_id(image_id), ()))
        if not candidates:
            raise InputError(
                f"{file}: the image_id {image_id!r} is not in {dataset.path} ({', '.join(names)})."
            )
        if len(candidates) > 1:
            raise InputError(
                f"{file}: the image_id {image_id!r} could be {candidates[0]} or {candidates[1]}. "
                "Give each record a file_name, or name each file after its split, as in proposals_train.json."
            )
        matched[image_id] = candidates[0]
    return matched


def _group_images_by_id(dataset: Dataset, splits: list[str]) -> dict[Id, set[str]]:
    """Return the images of `splits` that each id could refer to."""
    images: dict[Id, set[str]] = {}
    for split in map(dataset.split, splits):
        for image_id, path in zip(split.ids.tolist(), list_image_paths(split), strict=True):
            images.setdefault(normalize_id(dataset.original_ids.get(image_id, image_id)), set()).add(path)
            if dataset.format != "coco":  # For formats without ids, other programs use the file's stem.
                images.setdefault(normalize_id(strip_image_suffix(Path(path).name)), set()).add(path)
    return images
