"""DOTA: one text file for each image, with a row of four corners in pixels, a class name and a flag for each object."""

import re
from pathlib import Path

from assignkit.data.dataset import Kind
from assignkit.data.images import is_image
from assignkit.data.readers.layout import DatasetLayout, ReadContext
from assignkit.data.readers.pairing import FileFormat
from assignkit.data.readers.source import (
    Row,
    Source,
    SubsetBuilder,
    enclose_polygon,
    is_tilted,
    normalize_class_name,
    sort_classes,
)
from assignkit.data.readers.text import parse_numbers, quote_truncated, read_head, read_lines
from assignkit.data.readers.yolo.class_names import is_names_file

_HEADER = re.compile(r"[A-Za-z][\w ]*:")  # imagesource:GoogleEarth, gsd:0.14
_START = re.compile(rb"\s*((imagesource|gsd|acquisition dates) *:|([-+\d.eE]+[ \t]+){8}[^-+\d.\s])", re.I)
_NUMBERED_ROW = re.compile(rb"\s*([-+\d.eE]+[ \t]+){8}\S")
_DIRECTORY = re.compile(r"[/\\](labeltxt|annfiles)[^/\\]*[/\\]", re.I)
_KINDS = {"0": Kind.OBJECT, "1": Kind.DIFFICULT, "2": Kind.DIFFICULT}  # 2: a tile's border cuts the object.


def is_dota(file: Path) -> bool:
    """Return whether a file starts with a DOTA header or row.

    An empty file, or a row with a number for a class name, could be YOLO's. It counts only in a DOTA directory.
    """
    head = read_head(file)
    is_ambiguous = not head.strip() or (_NUMBERED_ROW.match(head) and _has_pixels(head))
    return bool(_START.match(head) or (is_ambiguous and has_dota_directory(file)))


def has_dota_directory(path: str | Path) -> bool:
    """Return whether a file is in a directory that has a conventional name for DOTA's labels."""
    return bool(_DIRECTORY.search(str(path)))


def _has_pixels(head: bytes) -> bool:
    """Return whether the numbers after a row's first are too large to be fractions of the image."""
    return max(parse_numbers(head.decode(errors="replace").split(maxsplit=8)[1:8]) or [0]) > 2


DOTA_FILES = FileFormat(
    has_name=lambda path: str(path).lower().endswith(".txt") and not is_names_file(path),
    has_content=is_dota,
    get_image_name=lambda file: file.stem if is_image(file.stem) else "",
    missing_labels=None,
)


def read_dota(context: ReadContext) -> Source:
    """Read the label file of each record. Classes are sorted by name."""
    layout, diagnostics = DatasetLayout(context, DOTA_FILES), context.diagnostics
    builder = SubsetBuilder(diagnostics, oriented=context.oriented)
    labels: dict[str, int] = {}
    for split, origin, image, file, _ in layout.records:
        rows = []
        with diagnostics.collect_errors():
            for number, line in read_lines(Path(file)) if file else ():
                try:
                    rows += [] if _HEADER.match(line) else [_parse_row(line, labels)]
                except ValueError as error:
                    diagnostics.errors.append(f"{file}, line {number}: {error}, in {quote_truncated(line)}.")
        diagnostics.add_count("rotated", file, sum(is_tilted(row.corners) for row in rows))
        builder.add_image(split, origin, image, rows)
    return sort_classes("dota", builder, labels)


def _parse_row(line: str, labels: dict[str, int]) -> Row:
    """Return the object of a line, and add its class name to `labels` if it is new."""
    words = line.split()
    corners, name_words = parse_numbers(words[:8]), words[8:]
    if not corners or not name_words:
        raise ValueError(
            "expected x1 y1 x2 y2 x3 y3 x4 y4 in pixels, a class name and an optional difficult flag"
        )
    flag = name_words.pop() if len(name_words) > 1 and parse_numbers(name_words[-1:]) else "0"
    if flag not in _KINDS:
        raise ValueError(f"the difficult flag must be 0, 1 or 2, got {flag}")
    if len(name_words) > 1 and parse_numbers(name_words[:1]):
        raise ValueError("expected 8 coordinates before the class name, got more")
    label = labels.setdefault(normalize_class_name(" ".join(name_words)), len(labels))
    return Row(enclose_polygon(corners), label, _KINDS[flag], corners=tuple(corners))
