"""Reading a COCO results file, and matching its records to the images and classes of a dataset."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from assignkit.data import Dataset, Split
from assignkit.data.proposals import list_image_paths, match_image_names
from assignkit.data.readers.image_paths import strip_image_suffix
from assignkit.data.readers.records import (
    Coordinate,
    Id,
    JsonBox,
    JsonOrientedBox,
    decode_file,
    decode_records,
    normalize_id,
)
from assignkit.data.readers.source import normalize_class_name
from assignkit.errors import InputError
from assignkit.evaluation.overlaps import rank_in_groups
from assignkit.evaluation.results import Results


class _Record(msgspec.Struct, gc=False):
    score: Coordinate
    bbox: JsonBox | None = None
    obb: JsonOrientedBox | None = None
    image_id: Id | None = None
    file_name: str | None = None
    category_id: int | None = None
    category_name: str | None = None


class Records(NamedTuple):
    """The content of a results `file`.

    Attributes:
        rows: As `Results.rows`, with an index into `images` as the image id and one into `categories` as the label.
        images: The distinct (file name, image id) keys. A record with a file name has no id.
        categories: The distinct category names, or ids for records without a name.
    """

    file: Path
    rows: np.ndarray
    images: list[tuple[str | None, Id | None]]
    categories: list[str | int | None]

    @property
    def is_oriented(self) -> bool:
        return self.rows.shape[1] == 8


def is_results_file(source: object) -> bool:
    """Return whether `source`, which could also be a model or its path, is the path of a results file."""
    return (
        isinstance(source, str | Path)
        and Path(source).suffix.lower() == ".json"
        and not Path(source).is_dir()
    )


def read_records(file: Path) -> Records:
    """Read a results file. Its boxes are oriented if its first record has an `obb`; then every record needs one."""
    location, errors, table, is_oriented = f"{file}, COCO results", list[str](), bytearray(), None
    images: dict[tuple[str | None, Id | None], int] = {}
    categories: dict[str | int | None, int] = {}
    for indices, records in decode_records(decode_file(file, msgspec.Raw, "JSON"), _Record, location, errors):
        rows = []
        for index, record in zip(indices, records, strict=True):
            is_oriented = record.obb is not None if is_oriented is None else is_oriented
            if (box := record.obb or record.bbox) is None or (record.obb is not None) != is_oriented:
                raise InputError(
                    f"{location}[{index}]: every record needs a bbox, and either all or none an obb."
                )
            image = images.setdefault(
                (record.file_name, None if record.file_name else record.image_id), len(images)
            )
            category = categories.setdefault(record.category_name or record.category_id, len(categories))
            rows.append((image, *msgspec.structs.astuple(box), record.score, category))
        table += np.array(rows, np.float64).tobytes()
    if errors:
        raise InputError(errors[0])
    all_rows = np.frombuffer(table).reshape(-1, 8 if is_oriented else 7)
    if not is_oriented:
        all_rows[:, 3:5] += all_rows[:, 1:3]
    return Records(file, all_rows, list(images), list(categories))


def match_records(records: Records, dataset: Dataset, split: Split, max_detections: int) -> Results:
    """Return the `max_detections` best records of each image and class, with the ids and labels of `split`.

    Raises:
        InputError: If a record's image is not in `split`, or its category is not in `dataset`.
    """
    rows = records.rows[np.argsort(-records.rows[:, -2], kind="stable")]
    image_indices = _match_images(records, dataset, split)[rows[:, 0].astype(np.int64)]
    labels = _match_categories(records, dataset)[rows[:, -1].astype(np.int64)]
    rows[:, 0], rows[:, -1] = split.ids[image_indices], labels
    return Results(rows[rank_in_groups(image_indices * len(dataset.classes) + labels) < max_detections])


def _match_images(records: Records, dataset: Dataset, split: Split) -> np.ndarray:
    """Return the index in `split` of each of `records.images`."""
    paths = list_image_paths(split)
    named_paths = match_image_names(records.file, [name for name, _ in records.images if name], paths)
    indices_by_path = {path: index for index, path in enumerate(paths)}
    indices: dict[object, int] = {(name, None): indices_by_path[path] for name, path in named_paths.items()}
    ids = [dataset.original_ids.get(image_id, image_id) for image_id in split.ids.tolist()]
    indices_by_id = {normalize_id(image_id): index for index, image_id in enumerate(ids)}
    stated_ids = {image_id: normalize_id(image_id) for _, image_id in records.images if image_id is not None}
    if dataset.format != "coco":  # For formats without ids, other programs use the file's stem.
        stems = {normalize_id(strip_image_suffix(Path(path).name)): index for index, path in enumerate(paths)}
        if len(stems) == len(paths) and stems.keys() >= set(stated_ids.values()):
            indices_by_id = stems
    indices |= {
        (None, key): indices_by_id[value] for key, value in stated_ids.items() if value in indices_by_id
    }
    for name, image_id in (key for key in records.images if key not in indices):
        image = f"file_name {name!r}" if name else f"image_id {image_id!r}"
        raise InputError(
            f"{records.file}: the {image} is not in this split of {dataset.path}. Check --split."
        )
    return np.array([indices[key] for key in records.images], np.int64)


def _match_categories(records: Records, dataset: Dataset) -> np.ndarray:
    """Return the label in `dataset` of each of `records.categories`."""
    labels: dict[object, int] = {name: label for label, name in enumerate(dataset.classes)}
    labels |= {category_id: label for label, category_id in enumerate(dataset.category_ids)}
    keys = [normalize_class_name(key) if isinstance(key, str) else key for key in records.categories]
    for key in (key for key in keys if key not in labels):
        expected = dict(zip(dataset.category_ids, dataset.classes, strict=True))
        raise InputError(f"{records.file}: the category {key!r} is not one of {dataset.path}: {expected}.")
    return np.array([labels[key] for key in keys], np.int64)
