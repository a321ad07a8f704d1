"""WIDER FACE: one text file for each split. A record is an image's name, a count, and a row for each face."""

from itertools import pairwise
from pathlib import Path

from assignkit.data.dataset import Kind
from assignkit.data.images import is_image
from assignkit.data.readers.layout import ReadContext, assign_files
from assignkit.data.readers.source import Row, Source, SubsetBuilder
from assignkit.data.readers.text import parse_numbers, quote_truncated, read_head, read_lines
from assignkit.errors import InputError

_INVALID = 7  # Columns: x, y, width, height, blur, expression, illumination, invalid, occlusion, pose.


def is_wider(file: Path) -> bool:
    """Return whether a file has WIDER FACE's name, or is text that starts with an image's name and a count."""
    head = read_head(file)[:1000].decode(errors="replace") if file.suffix.lower() == ".txt" else ""
    lines = [text for line in head.splitlines() if (text := line.strip())]
    return "bbx_gt.txt" in file.name or (len(lines) > 1 and is_image(lines[0]) and lines[1].isdecimal())


def read_wider(context: ReadContext) -> Source:
    """Read the files of a dataset. Faces flagged invalid become ignore regions."""
    builder = SubsetBuilder(diagnostics := context.diagnostics, oriented=context.oriented)
    for file, split, stated in assign_files(context):
        official = file.parent.parent / f"WIDER_{split}/images"
        directories = [*stated, official, file.parent / "images", file.parent]
        lines = read_lines(file)
        starts = [index for index, (_, line) in enumerate(lines) if index == 0 or is_image(line)]
        for start, end in pairwise([*starts, len(lines)]):
            location, name, rows, image = f"{file}, line {lines[start][0]}", lines[start][1], [], None
            with diagnostics.collect_errors():
                image = context.finder.find_image(name, directories, split, location)
            for number, line in lines[start + 2 : end]:
                with diagnostics.collect_errors():
                    rows.append(_parse_face(line, f"{file}, line {number}"))
            count, row_count = lines[start + 1][1] if end > start + 1 else "", end - start - 2
            if count == "0" and len(rows) == 1 and not any(rows[0].box):
                rows = []
            elif count.lstrip("0") != str(row_count).lstrip("0") or not count:
                problem = f"{name!r} must be followed by its number of rows, {max(row_count, 0)}"
                diagnostics.errors.append(f"{location}: {problem}, got {quote_truncated(count)}.")
            if image:
                builder.add_image(split, file, image, rows)
    return Source("wider", ["face"], [1], builder.build_subsets([0]))


def _parse_face(line: str, location: str) -> Row:
    numbers = parse_numbers(line.split())
    if not numbers or len(numbers) not in (4, 10):
        raise InputError(
            f"{location}: expected x, y, width, height and six attributes, got {quote_truncated(line)}."
        )
    x, y, width, height = numbers[:4]
    is_invalid = len(numbers) > _INVALID and numbers[_INVALID]
    # The official files hold faces of negative size. Like those of zero area, they are left out later.
    return Row((x, y, x + width, y + height), 0, Kind.INVALID if is_invalid else Kind.OBJECT)
