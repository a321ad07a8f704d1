"""Reading annotation files, with errors that name them."""

import codecs
import math
import re
from contextlib import suppress
from mmap import ACCESS_COPY, mmap
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

from assignkit.errors import InputError

_MAX_MEGABYTES = {".json": 16_000, ".xml": 16, ".yaml": 2, ".yml": 2}
_DEFAULT_MAX_MEGABYTES = 500
LARGE_FILE_SIZE = 10**8  # bytes
_HEAD_SIZE = 1 << 16
_MAX_ENTITY_FILE = 80_000  # bytes


def read_head(file: Path) -> bytes:
    """Return enough of a file's start to detect its format, even in UTF-16; nothing if it cannot be read."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(_HEAD_SIZE).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
    return b""


def view_bytes(file: Path, max_megabytes: int | None = None) -> memoryview:
    """Return a file's content without a UTF-8 byte-order mark. A large file is memory-mapped, not copied.

    Args:
        max_megabytes: The limit of the file's size. None: the limit for its suffix.
    """
    if not file.is_file():
        raise InputError(f"{file}: no such file.")
    size = file.stat().st_size
    limit = max_megabytes or _MAX_MEGABYTES.get(file.suffix.lower(), _DEFAULT_MAX_MEGABYTES)
    if size > limit * 10**6:
        raise InputError(f"{file}: {size / 1e6:,.1f} MB exceeds the limit of {limit:,} MB for such a file.")
    try:
        with file.open("rb") as stream:
            is_large = size > LARGE_FILE_SIZE
            view = memoryview(mmap(stream.fileno(), 0, access=ACCESS_COPY) if is_large else stream.read())
    except OSError as error:
        raise InputError(f"{file}: cannot read this file ({error.strerror}).") from None
    return view[3:] if view[:3] == codecs.BOM_UTF8 else view


def read_text(file: Path) -> str:
    """Return the text of a UTF-8 `file`."""
    try:
        return str(view_bytes(file), "utf-8")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def read_lines(file: Path) -> list[tuple[int, str]]:
    """Return (line number, stripped text) for each line of `file` that is not blank."""
    lines = enumerate(read_text(file).splitlines(), start=1)
    return [(number, text) for number, line in lines if (text := line.strip())]


def read_xml(file: Path, max_megabytes: int | None = None) -> Element:
    """Return the tree of a file, with its tags in lower case and without namespaces. See `view_bytes`."""
    content = bytes(view_bytes(file, max_megabytes)).lstrip()
    # The parser stops an expansion that is past both 8 MB and 100 times the file's size.
    if len(content) > _MAX_ENTITY_FILE and b"<!ENTITY" in content.replace(b"\0", b""):
        raise InputError(f"{file}: it declares entities and exceeds the limit of {_MAX_ENTITY_FILE:,} bytes.")
    # The parser cannot decode multi-byte encodings, such as GB2312, itself.
    encoding = re.match(rb"""<\?xml[^>]*encoding=["'](?!utf-?16|utf-?32)([\w-]+)""", content, re.I)
    try:
        tree = fromstring(content.decode(encoding[1].decode()) if encoding else content)
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"{file}: truncated, or not valid XML ({error}).") from None
    for element in tree.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return tree


def parse_numbers(words: list[str]) -> list[float] | None:
    """Return `words` as floats, or None if any is not a finite number."""
    with suppress(ValueError):
        if all(map(math.isfinite, numbers := [float(word) for word in words])):
            return numbers
    return None


def quote_truncated(text: str) -> str:
    """Return the `repr` of `text` for an error message, truncated to 160 characters."""
    return repr(text if len(text) <= 160 else f"{text[:160]}...")
