"""The JSON records that COCO's annotation and results files share, decoded in chunks."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

import msgspec

from assignkit.data.readers.source import MAX_RADIANS
from assignkit.data.readers.text import quote_truncated, view_bytes
from assignkit.errors import InputError

_CHUNK_SIZE = 100_000  # Bytes decoded at a time, so that the Python objects stay in the CPU cache.
_POLYGONS = re.compile(r'"segmentation":[-+.,eE\d\[\]]*')  # Too long for an error message.
BOX_HINTS = {
    "bbox": " A bbox is [x, y, width, height]: finite, and not of negative size.",
    "obb": " An obb is [center x, center y, width, height, angle in radians].",
}

Id = int | str
# The bounds exclude NaN, and values that overflow float32.
Coordinate = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]
_Length = Annotated[float, msgspec.Meta(ge=0, lt=1e30)]
type Chunks[T] = Iterator[tuple[Sequence[int], list[T]]]  # The indices and the records of each chunk.


class JsonBox(msgspec.Struct, gc=False, array_like=True, forbid_unknown_fields=True):
    """A `bbox`: its top left corner and its size."""

    x: Coordinate
    y: Coordinate
    width: _Length
    height: _Length


class JsonOrientedBox(JsonBox, gc=False):
    """An `obb`: its center, its size, and an angle in radians, clockwise on screen."""

    angle: Annotated[float, msgspec.Meta(ge=-MAX_RADIANS, le=MAX_RADIANS)]


def decode_file[T](file: Path, content_type: type[T], description: str) -> T:
    """Return a JSON file's content. `description` names `content_type` in error messages."""
    content = view_bytes(file)
    try:
        return msgspec.json.decode(content, type=content_type, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{file}: not {description} ({error}).") from None
    except (ValueError, RecursionError) as error:
        position = ""
        if byte := re.search(r"\(byte (\d+)\)", str(error)):
            line = bytes(content[: int(byte[1])]).count(b"\n") + 1
            position = f", on line {line}, at {str(content[int(byte[1]) :][:12], errors='replace')!r}"
        raise InputError(f"{file}: truncated, or not valid JSON in UTF-8 ({error}{position}).") from None


def decode_records[T](raw: msgspec.Raw, record_type: type[T], location: str, errors: list[str]) -> Chunks[T]:
    """Yield the valid records of a JSON list. Invalid ones go to `errors`."""
    if (text := memoryview(raw))[:1] != b"[":
        raise InputError(
            f"{location}: expected a list, got {quote_truncated(str(text[:200], errors='replace'))}."
        )
    list_type: Any = GenericAlias(list, record_type)
    # Chunks end before a record's first key. If that match is inside a record, decoding fails and the chunk grows.
    first_key = re.match(rb'\[\s*\{\s*("\w{1,100}")', text)
    boundaries = re.compile(rb",\s*\{\s*" + re.escape(first_key[1] if first_key else b""))
    start, size, count = 1, _CHUNK_SIZE, 0
    while start < len(text):
        end = boundary.start() if (boundary := boundaries.search(text, start + size)) else len(text) - 1
        chunk = b"[%s]" % text[start:end]
        try:
            items = msgspec.json.decode(chunk, type=list_type, strict=False)
            yield range(count, count + len(items)), items
        except ValueError:
            try:
                items = msgspec.json.decode(chunk, type=list[msgspec.Raw])
            except ValueError:
                size = 2 * len(chunk)
                continue
            for index, item in enumerate(items, count):
                try:
                    yield [index], [msgspec.json.decode(item, type=record_type, strict=False)]
                except ValueError as error:
                    shown = quote_truncated(_POLYGONS.sub("", "".join(str(item, errors="replace").split())))
                    hint = next((hint for key, hint in BOX_HINTS.items() if key in str(error)), "")
                    errors.append(f"{location}[{index}]: {error}, in {shown}.{hint}")
        start, size, count = end + 1, _CHUNK_SIZE, count + len(items)


def normalize_id(value: Id) -> Id:
    """Return a decimal string such as "7" as an integer, and any other id unchanged."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 100 else value
