"""The detections on a split, and their conversion to COCO results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from assignkit.data import Dataset, Split
from assignkit.data.box_geometry import get_hulls, get_sides
from assignkit.data.masks import Mask, paste_mask
from assignkit.errors import InputError
from assignkit.runs.paths import decode_path

if TYPE_CHECKING:  # Scoring does not import the models.
    from assignkit.models import Detections

_RECORDS_PER_CHUNK = 10_000


@dataclass(frozen=True, eq=False)
class Results:
    """D float64 `rows` of image id, box, score and label, and optionally one mask per row.

    A box is x1, y1, x2, y2 in rows of (D, 7), and cx, cy, w, h and angle in rows of (D, 8).
    """

    rows: np.ndarray
    masks: list[Mask] | None = None

    @classmethod
    def from_detections(cls, detections: "Detections", split: Split, index: int) -> "Results":
        """Convert the detections on image `index` of `split`, which are in its pixels."""
        columns = detections.boxes.numpy(), detections.scores.numpy(), detections.labels.numpy()
        image_id = int(split.ids[index])
        image_ids = np.full(len(detections), image_id, np.float64)
        rows = np.column_stack([image_ids, *columns])
        return cls(rows, paste_masks(detections, tuple(split.sizes[index].tolist())))

    @classmethod
    def cat(cls, parts: Sequence["Results"]) -> "Results":
        masks = [part.masks for part in parts if part.masks is not None]
        rows = np.concatenate([part.rows for part in parts] or [np.zeros((0, 7))])
        return cls(rows, list(chain.from_iterable(masks)) if masks else None)

    def take(self, rows: np.ndarray) -> "Results":
        """Return the detections at the indices `rows`."""
        return Results(self.rows[rows], None if self.masks is None else [self.masks[row] for row in rows])


def paste_masks(detections: "Detections", size: tuple[int, int]) -> list[Mask] | None:
    """Return the masks of one image's detections at the image's (height, width) `size`, or None if there are none."""
    if detections.masks is None:
        return None
    pairs = zip(detections.masks.float().numpy(), detections.boxes.tolist(), strict=True)
    return [Mask.from_pixels(size, *paste_mask(mask, box, size)) for mask, box in pairs]


def check_results(detections: Results | np.ndarray, dataset: Dataset, split: Split | None = None) -> Results:
    """Return `detections` as `Results`. Raise InputError for an invalid box, score, label, or image id of `split`."""
    results = detections if isinstance(detections, Results) else Results(np.asarray(detections, np.float64))
    is_oriented = dataset.is_oriented if split is None else split.is_oriented
    column_count, box_format = (8, "cx, cy, w, h, angle") if is_oriented else (7, "x1, y1, x2, y2")
    rows = results.rows.reshape(0, column_count) if results.rows.shape == (0,) else results.rows
    class_count = len(dataset.classes)
    if rows.ndim != 2 or rows.shape[1] != column_count:
        raise InputError(
            f"Detections must be (D, {column_count}): image id, {box_format}, score, label. Got {rows.shape}. "
            f"The dataset was read with oriented={is_oriented}."
        )
    for is_invalid, problem in (
        (~np.isfinite(rows).all(axis=1), "is not finite"),
        (~np.isin(rows[:, -1], np.arange(class_count)), f"has a label outside 0 to {class_count - 1}"),
        (
            (get_sides(rows[:, 1:-2]) < 0).any(axis=1),
            f"has an inverted box; the format is {box_format if is_oriented else 'xyxy'}",
        ),
    ):
        if is_invalid.any():
            raise InputError(
                f"Detection {is_invalid.argmax()} {problem}: {rows[is_invalid.argmax()].tolist()}."
            )
    if split is not None and len(unknown_ids := rows[~np.isin(rows[:, 0].astype(np.int64), split.ids), 0]):
        raise InputError(f"A detection is on image id {unknown_ids[0]:.16g}, which is not in this split.")
    return Results(rows, results.masks)


def iterate_coco_records(
    dataset: Dataset, results: Results, split: Split | None = None
) -> Iterator[list[dict[str, Any]]]:
    """Yield the records of a COCO results file in chunks, with the image and category ids of `dataset`.

    With `split`, each record also has the `file_name` of its image. An oriented box is a record's `obb`, and its
    upright hull is the `bbox`.
    """
    file_names = (
        {} if split is None else dict(zip(split.ids.tolist(), map(decode_path, split.files), strict=True))
    )
    for start in range(0, len(results.rows), _RECORDS_PER_CHUNK):
        records = []
        rows = results.rows[start : start + _RECORDS_PER_CHUNK]
        for row, (values, hull) in enumerate(
            zip(rows.tolist(), get_hulls(rows[:, 1:-2]).tolist(), strict=True), start
        ):
            (image_id, *box, score, label), (x1, y1, x2, y2) = values, hull
            record = {
                "image_id": dataset.original_ids.get(int(image_id), int(image_id)),
                **({"file_name": file_names[image_id]} if file_names else {}),
                "category_id": dataset.category_ids[int(label)],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                **({"obb": box} if len(box) == 5 else {}),
                "score": score,
            }
            if results.masks is not None:
                record["segmentation"] = results.masks[row].to_coco()
            records.append(record)
        yield records


def encode_json_list(chunks: Iterable[list[dict[str, Any]]], prefix: bytes = b"[") -> Iterator[bytes]:
    """Yield the bytes of one JSON list of all records. `prefix` is the opening bracket with any whitespace."""
    yield prefix
    for index, records in enumerate(filter(None, chunks)):
        yield (b"," if index else b"") + msgspec.json.encode(records)[1:-1]
    yield b"]"
