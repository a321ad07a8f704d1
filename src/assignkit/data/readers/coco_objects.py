"""The `annotations` of a COCO file, as columns. There may be tens of millions."""

import struct
from array import array
from contextlib import suppress
from functools import cached_property
from math import nan, radians
from zlib import crc32

import msgspec
import numpy as np

from assignkit.data.dataset import Annotations, Kind, Strings
from assignkit.data.readers.diagnostics import Diagnostics
from assignkit.data.readers.layout import ReadContext
from assignkit.data.readers.records import (
    BOX_HINTS,
    Chunks,
    Coordinate,
    Id,
    JsonBox,
    JsonOrientedBox,
    normalize_id,
)
from assignkit.data.readers.source import enclose_polygon, fit_polygon, rotate_box

# One pass with `struct` is several times faster than an array for each field.
_PACK = struct.Struct("=8x4dI2?qd").pack
_KEY = np.dtype([("image", "i4"), ("category", "i4"), ("box", "f8", 4), ("crc", "u4"), ("flags", "?", 2)])
_ROW = np.dtype([("key", _KEY), ("id", "i8"), ("area", "f8")])  # Rows with equal keys are duplicates.
_MAX_TABLE_ID = 2**25


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: JsonBox
    id: Id | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    attributes: msgspec.Raw = msgspec.Raw()
    segmentation: msgspec.Raw = msgspec.Raw()
    obb: msgspec.Raw = msgspec.Raw()


class _CvatAttributes(msgspec.Struct, gc=False):
    occluded: bool
    rotation: float = 0
    is_crowd: bool = False


class IdIndex(dict[Id, int]):
    """The index of each declared id."""

    @cached_property
    def _lookup_table(self) -> np.ndarray:
        """The indices of small integer ids. With many ids, an array is several times faster than a dict."""
        ids = [key for key in self if isinstance(key, int) and 0 <= key < _MAX_TABLE_ID]
        table = np.full(max(ids, default=0) + 1, -1, np.int32)
        table[ids] = [self[key] for key in ids]
        return table

    def find_indices(self, ids: list[Id]) -> np.ndarray:
        """Return the index of each of `ids`, or -1 if it is not declared. The ids 7 and "7" are equal."""
        with suppress(TypeError, OverflowError, IndexError):
            return self._lookup_table[np.asarray(array("I", ids))]  # type: ignore[type-var]
        return np.array([self.get(normalize_id(key), -1) for key in ids], np.int32)


def read_objects(
    context: ReadContext, chunks: Chunks[Annotation], images: IdIndex, categories: IdIndex, location: str
) -> Annotations:
    """Return the distinct boxes grouped by image, in the file's order within each."""
    buffer, segmentations, diagnostics, masks = bytearray(), [], context.diagnostics, context.masks
    outlines: list[tuple[float, ...]] = []
    for indices, records in chunks:
        corners = {}
        for row in [row for row, record in enumerate(records) if record.attributes or record.obb]:
            _apply_cvat_attributes(
                records[row], record_location := f"{location}[{indices[row]}]", diagnostics
            )
            corners[row] = _read_obb(records[row], record_location, context)
        if context.oriented:
            outlines += [corners.get(row) or _find_corners(record) for row, record in enumerate(records)]
        chunk = np.frombuffer(packed := bytearray().join(map(_pack_row, records)), _ROW)["key"]
        image_ids, category_ids = [r.image_id for r in records], [r.category_id for r in records]
        for name, index, ids in (("image", images, image_ids), ("category", categories, category_ids)):
            chunk[name] = index.find_indices(ids)
            for row in (chunk[name] < 0).nonzero()[0].tolist():
                problem = f"the {name}_id {ids[row]!r} is not declared"
                diagnostics.errors.append(f"{location}[{indices[row]}]: {problem}.")
        buffer += packed
        if masks:
            segmentations += [bytes(r.segmentation) if len(r.segmentation) > 4 else b"" for r in records]
    table = np.frombuffer(buffer, _ROW)
    hashes = table["id"][table["id"] != hash(None)]
    hashes.sort()
    diagnostics.add_count("repeated_ids", location, int((hashes[1:] == hashes[:-1]).sum()))
    is_kept = (table["key"]["image"] >= 0) & (table["key"]["category"] >= 0)
    is_kept[duplicates := _find_duplicates(table["key"])] = False
    diagnostics.add_count("duplicate", location, len(duplicates))

    rows = np.flatnonzero(is_kept)
    image_indices = table["key"]["image"][rows].astype(np.int64)
    offsets = np.bincount(image_indices + 1, minlength=max(images.values(), default=-1) + 2).cumsum()
    rows = np.sort(image_indices * len(table) + rows) % max(len(table), 1)  # Faster than a stable sort.
    table = table.take(rows)
    del buffer
    boxes, (is_crowd, is_ignored) = table["key"]["box"].copy(), table["key"]["flags"].T
    for axis in (0, 1):
        boxes[:, axis + 2] += boxes[:, axis]
    kinds = np.where(is_crowd, np.uint8(Kind.CROWD), is_ignored * np.uint8(Kind.DIFFICULT))
    columns = boxes, table["key"]["category"].astype(np.int64), kinds, table["area"].copy()
    runs = Strings.from_iterable(segmentations).take(rows) if masks else None
    return Annotations(
        offsets, *columns, runs, np.reshape(outlines, (-1, 4, 2))[rows] if context.oriented else None
    )


def _read_obb(record: Annotation, location: str, context: ReadContext) -> tuple[float, ...]:
    """Return the x, y pairs of the corners of a record's `obb`, or nothing if it has no valid one."""
    try:
        box = msgspec.json.decode(record.obb, type=JsonOrientedBox | None) if record.obb else None
    except ValueError as error:
        if context.oriented:  # Otherwise the `bbox` is all that is needed.
            context.diagnostics.errors.append(
                f"{location}: its obb is not valid ({error}).{BOX_HINTS['obb']}"
            )
        return ()
    context.diagnostics.add_count("rotated", location, int(bool(box and box.angle)))
    return _get_corners(box) if box else ()


def _find_corners(record: Annotation) -> tuple[float, ...]:
    """Return the x, y pairs of a quadrilateral around the record's polygons, or else of its `bbox`."""
    with suppress(ValueError):  # The segmentation is absent or run-length encoded.
        parts = msgspec.json.decode(record.segmentation, type=list[list[Coordinate]])
        if polygon := [value for part in parts if len(part) >= 6 and len(part) % 2 == 0 for value in part]:
            return fit_polygon(polygon)
    x, y, width, height = msgspec.structs.astuple(record.bbox)
    return rotate_box((x, y, x + width, y + height), 0)


def _get_corners(box: JsonOrientedBox) -> tuple[float, ...]:
    half_width, half_height = box.width / 2, box.height / 2
    return rotate_box(
        (box.x - half_width, box.y - half_height, box.x + half_width, box.y + half_height), box.angle
    )


def _pack_row(record: Annotation) -> bytes:
    """Return a `_ROW` without its indices. A segmentation of up to 4 bytes, `null` or `[]`, counts as absent."""
    box, key, area = record.bbox, hash(record.id), nan if record.area is None else record.area
    crc = crc32(record.segmentation) if len(record.segmentation) > 4 else 0
    if record.obb:  # Two boxes that cross may have the same hull.
        crc = crc32(record.obb, crc)
    return _PACK(box.x, box.y, box.width, box.height, crc, record.iscrowd, record.ignore, key, area)


def _find_duplicates(keys: np.ndarray) -> np.ndarray:
    """Return the indices of the `keys` that repeat an earlier key. Only keys with a repeated hash are compared."""
    hashes = keys["image"].astype(np.uint64)
    for column in keys["box"].view(np.uint64).T:
        hashes ^= column
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    ordered = np.sort(hashes)
    repeated = np.append(ordered[1:][ordered[1:] == ordered[:-1]], ordered[-1:])
    rows = np.flatnonzero(repeated[repeated.searchsorted(hashes)] == hashes)
    return np.delete(rows, np.unique(keys[rows].view(f"V{_KEY.itemsize}"), return_index=True)[1])


def _apply_cvat_attributes(record: Annotation, location: str, diagnostics: Diagnostics) -> None:
    """CVAT stores a box's rotation beside it, and sets `iscrowd` on every run-length encoded mask."""
    with suppress(ValueError):
        attributes = msgspec.json.decode(record.attributes, type=_CvatAttributes)
        if attributes.rotation:
            x, y, width, height = msgspec.structs.astuple(record.bbox)
            box = JsonOrientedBox(
                x + width / 2, y + height / 2, width, height, radians(attributes.rotation % 360)
            )
            record.obb = msgspec.Raw(msgspec.json.encode(box))
            x1, y1, x2, y2 = enclose_polygon(_get_corners(box))
            record.bbox = JsonBox(x1, y1, x2 - x1, y2 - y1)
        if record.iscrowd and not attributes.is_crowd:
            record.iscrowd = False
            diagnostics.add_count("brush_masks", location)
