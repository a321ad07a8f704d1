"""YOLO: one text file for each image, with a row of normalized values for each box or polygon."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from assignkit.data.images import is_image, read_header
from assignkit.data.readers.diagnostics import EXPORT_HINT, Diagnostics, format_paths
from assignkit.data.readers.dota import has_dota_directory, is_dota
from assignkit.data.readers.image_paths import ImageFinder, get_parent
from assignkit.data.readers.layout import DatasetLayout, ReadContext
from assignkit.data.readers.pairing import FileFormat
from assignkit.data.readers.source import Row, Source, SubsetBuilder, enclose_polygon, fit_polygon, is_tilted
from assignkit.data.readers.text import parse_numbers, quote_truncated, read_head, read_lines
from assignkit.data.readers.yolo.class_names import ClassNames, is_names_file
from assignkit.errors import InputError

_MAX_NORMALIZED = 2.0
_SAMPLED_FILES = 500
_LONG_ROW_TASKS = ("pose", "segment", "obb")
_ROW = re.compile(rb"\s*[\d.]+([ \t,;]+[-+\d.eE]+){4,}\s*(\r|\n|$)")
_VISIBLE = 2  # The visibility flag of a keypoint. A normalized polygon coordinate is never this large.

YOLO_FILES = FileFormat(
    has_name=lambda path: (
        str(path).lower().endswith(".txt")
        and not is_names_file(path)
        and not (has_dota_directory(path) and is_dota(Path(path)))
    ),
    has_content=lambda file: bool(_ROW.match(read_head(file))),
    get_image_name=lambda file: file.stem if is_image(file.stem) else "",  # a.jpg.txt
    missing_labels="background",
)


def read_yolo(context: ReadContext) -> Source:
    """Read the label file of each record."""
    layout = DatasetLayout(replace(context, finder=ImageFinder(context.finder.root)), YOLO_FILES)
    records, diagnostics = layout.records, context.diagnostics
    builder = SubsetBuilder(diagnostics, masks=context.masks, oriented=context.oriented)
    classes, tilted_files, has_other_polygons = ClassNames(layout.pairs.other_files), [], False
    if not any(record.annotation for record in records) and not diagnostics.errors:
        directories = format_paths(Path(record.image).parent for record in records) or layout.root
        locations = f"beside the images in {directories}, and in a `labels` directory that mirrors `images`"
        raise InputError(f"{layout.root}: found no labels. Looked for .txt files {locations}. {EXPORT_HINT}")
    files = [record.annotation for record in records if record.config.options.task not in _LONG_ROW_TASKS]
    has_flags = _detect_keypoints(list(filter(None, files)), diagnostics)
    keys: dict[tuple[Path, int], int] = {}  # A provisional label for each id under each list of names.
    for split, origin, image, file, config in records:
        rows = []
        with diagnostics.collect_errors():
            for number, line in read_lines(Path(file)) if file else ():
                name_list = classes.find_list(config, get_parent(str(file)))
                try:
                    row = _parse_row(line, len(name_list.names), config.options.task == "pose", has_flags)
                except ValueError as error:
                    diagnostics.errors.append(f"{file}, line {number}: {error}, in {quote_truncated(line)}.")
                    continue
                if row.label not in name_list.locations:
                    name_list.locations[row.label] = f"{file}, line {number}"
                rows.append(row._replace(label=keys.setdefault((name_list.file, row.label), len(keys))))
            if context.oriented:
                rows = _add_corners(rows, Path(image))
        polygons = [row.polygon for row in rows if row.polygon]
        tilted_files += [file for polygon in polygons if len(polygon) == 8 and is_tilted(polygon)]
        has_other_polygons |= config.options.task == "segment" or any(len(each) != 8 for each in polygons)
        builder.add_image(split, origin, image, rows)
    if tilted_files and not has_other_polygons:  # Otherwise the quadrilaterals are masks.
        diagnostics.add_count("rotated", tilted_files[0], len(tilted_files))
    names, labels = classes.merge_lists(diagnostics)
    subsets = builder.build_subsets([labels[key] for key in keys])
    return Source("yolo", names, list(range(len(names))), subsets, is_normalized=True)


def _add_corners(rows: list[Row], image: Path) -> list[Row]:
    """Return `rows` with a normalized quadrilateral for each polygon."""
    needs_size = any(len(row.polygon) not in (0, 8) for row in rows)
    height, width = read_header(image)[:2] if needs_size else (1, 1)
    return [
        row._replace(corners=fit_polygon(row.polygon, (width, height))) if row.polygon else row
        for row in rows
    ]


def _detect_keypoints(files: list[str], diagnostics: Diagnostics) -> bool:
    """Return whether long rows have keypoint flags. Records an error if they could be keypoints or polygons."""
    rows = []
    for file in files[:: len(files) // _SAMPLED_FILES + 1]:
        with suppress(InputError):
            parsed = (parse_numbers(line.split()) for _, line in read_lines(Path(file)))
            rows += [(file, row) for row in parsed if row and len(row) > 6]
    if any(_VISIBLE in _get_flags(row) for _, row in rows):
        diagnostics.warnings.append("The rows have keypoints with visibility flags; only boxes are used.")
        return True
    if len({len(row) for _, row in rows}) == 1 and np.mean([_fits_keypoints(row) for _, row in rows]) > 0.75:
        problem = f"{rows[0][0]}: rows of {len(rows[0][1])} numbers could be polygons or boxes with keypoints"
        diagnostics.errors.append(f"{problem}. Write `task: segment` or `task: pose` in a data.yaml.")
    return False


def _get_flags(row: list[float]) -> set[float]:
    """Return the flags of a row that could be a class, a box and keypoints of x, y and visibility."""
    flags = set(row[7::3])
    return flags if len(row) % 3 == 2 and flags <= {0, 1, _VISIBLE} else set()


@np.errstate(all="ignore")
def _fits_keypoints(row: list[float]) -> bool:
    """Return whether a row is plausible as a box with keypoints, and is not evidently a polygon."""
    if _get_flags(row) or len(row) % 2 == 0:
        return bool(_get_flags(row))
    points = np.reshape(row[1:], (-1, 2))
    center, size, keypoints = points[0], points[1], points[2:][points[2:].any(axis=1)]
    edges = np.roll(vertices := points @ (1, 1j), -1) - vertices
    # A convex polygon turns by 360 degrees in all; any other by more.
    is_convex = len(points) > 4 and np.abs(np.angle(np.roll(edges, -1) * edges.conj())).sum() < 2.05 * np.pi
    is_parallelogram = len(points) == 4 and abs(edges[0] + edges[2]) < 0.007
    is_in_box = (np.abs(keypoints - center) <= 0.6 * size).all(axis=1)
    is_in_image = (np.abs(center - 0.5) + size / 2 <= 0.52).all()
    return bool(is_in_image and 2 * is_in_box.sum() >= len(keypoints) and not (is_convex or is_parallelogram))


def _parse_row(line: str, class_count: int, has_keypoints: bool, has_flags: bool) -> Row:
    if not (numbers := parse_numbers(line.split())):
        raise ValueError("expected numbers with spaces between them and a point for decimals")
    flags = _get_flags(numbers)
    label, *values = numbers[:5] if has_keypoints or _VISIBLE in flags or (flags and has_flags) else numbers
    if len(values) == 5:
        raise ValueError("six columns are ambiguous; remove the confidence, track id or angle")
    if len(values) < 4 or len(values) % 2:
        raise ValueError("expected a class and a box or a polygon (keypoints need `task: pose` in data.yaml)")
    if not (label.is_integer() and 0 <= label < (class_count or math.inf)):
        limit = f" to {class_count - 1}" if class_count else ""
        raise ValueError(f"the class {label:g} is not a whole number from 0{limit}")
    if max(map(abs, values)) > _MAX_NORMALIZED:
        raise ValueError("the values look like pixels, but must be fractions of the image from 0 to 1")
    if len(values) > 4:
        return Row(enclose_polygon(values), int(label), polygon=tuple(values))
    x, y, width, height = values
    if width < 0 or height < 0:
        raise ValueError("the box has a negative size; the format is class, center x and y, width, height")
    return Row((x - width / 2, y - height / 2, x + width / 2, y + height / 2), int(label))
