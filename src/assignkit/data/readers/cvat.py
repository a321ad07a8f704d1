"""CVAT for images: one XML file, with an `<image>` element for each image and a child element for each shape."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from assignkit.data.dataset import Kind
from assignkit.data.readers.layout import ReadContext, assign_files
from assignkit.data.readers.source import (
    Box,
    Row,
    Source,
    SubsetBuilder,
    enclose_polygon,
    fit_polygon,
    normalize_class_name,
    parse_size,
    rotate_box,
    sort_classes,
)
from assignkit.data.readers.splits import infer_split
from assignkit.data.readers.text import parse_numbers, quote_truncated, read_head, read_xml
from assignkit.errors import InputError

_START = re.compile(rb"<annotations>\s*(<version>|<meta>|<image\s|<track\s)", re.I)
_MAX_MEGABYTES = 500
_SHAPE_FIELDS = {
    "box": ("xtl", "ytl", "xbr", "ybr"),
    "ellipse": ("cx", "cy", "rx", "ry"),
    "mask": ("left", "top", "width", "height"),
    "polygon": ("points",),
}
_IGNORE_ATTRIBUTES = {"difficult": Kind.DIFFICULT, "is_crowd": Kind.CROWD}


def is_cvat(file: Path) -> bool:
    """Return whether `file` is CVAT's own XML."""
    return file.suffix.lower() == ".xml" and bool(_START.search(read_head(file)))


def read_cvat(context: ReadContext) -> Source:
    """Read the files of a dataset. An image has the split of its file, or else of its `subset`."""
    diagnostics, labels = context.diagnostics, dict[str, int]()
    builder = SubsetBuilder(diagnostics, masks=context.masks, oriented=context.oriented)
    for file, file_split, stated_directories in assign_files(context):
        tree = read_xml(file, _MAX_MEGABYTES)
        if tree.find("track") is not None:
            raise InputError(f'{file}: it has video tracks. Export it as "CVAT for images", with the images.')
        for element in tree.iterfind("image"):
            name, subset, rows = element.get("name", ""), element.get("subset", ""), []
            location, split = f"{file}, image {name!r}", file_split or infer_split([subset])
            for number, shape in enumerate(element, start=1):
                with diagnostics.collect_errors():
                    if shape.tag in _SHAPE_FIELDS:
                        rows.append(_read_shape(shape, labels, f"{location}, shape {number}", context))
                    elif shape.tag != "tag":
                        diagnostics.add_count("other_shapes", f"<{shape.tag}> in {location}")
            directories = [
                *stated_directories,
                file.parent / "images" / subset,
                file.parent / "images",
                file.parent,
            ]
            size = parse_numbers([element.get("height", ""), element.get("width", "")]) or [0, 0]
            with diagnostics.collect_errors():
                image = context.finder.find_image(name, directories, split, str(file))
                builder.add_image(split, file, image, rows, parse_size(*size))
    return sort_classes("cvat", builder, labels)


def _read_shape(shape: Element, labels: dict[str, int], location: str, context: ReadContext) -> Row:
    """Return the object of a shape, and add its class name to `labels` if it is new."""
    if not (name := normalize_class_name(shape.get("label", "").strip())):
        raise InputError(f"{location}: it has no label.")
    fields = {field: shape.get(field, "") for field in _SHAPE_FIELDS[shape.tag]}
    words = re.split("[,;]", fields["points"]) if shape.tag == "polygon" else list(fields.values())
    *values, degrees = parse_numbers([*words, shape.get("rotation", "0")]) or [0]
    flags = (each.get("name", "") for each in shape if (each.text or "").strip().lower() in ("true", "1"))
    kind = next(filter(None, map(_IGNORE_ATTRIBUTES.get, flags)), Kind.OBJECT)
    label = labels.setdefault(name, len(labels))
    if shape.tag == "polygon" and len(values) >= 6 and len(values) % 2 == 0:
        corners = fit_polygon(values) if context.oriented else ()
        return Row(enclose_polygon(values), label, kind, tuple(values), corners)
    if shape.tag == "polygon" or not values or (box := _convert_to_box(shape.tag, values)) is None:
        written = quote_truncated(
            " ".join(f"{key}={shape.get(key)}" for key in (*fields, "rotation") if key in shape.attrib)
        )
        expected = (
            "three or more x,y pairs"
            if shape.tag == "polygon"
            else f"numbers for {', '.join(fields)} and a size that is not negative"
        )
        raise InputError(f"{location}: a <{shape.tag}> needs {expected}, got {written}.")
    if not degrees:
        return Row(box, label, kind)
    context.diagnostics.add_count("rotated", location)
    corners = rotate_box(box, math.radians(degrees))
    return Row(enclose_polygon(corners), label, kind, corners=corners)


def _convert_to_box(tag: str, values: list[float]) -> Box | None:
    """Return the box of a shape's `_SHAPE_FIELDS` before its rotation, or None if it is inverted."""
    x1, y1, x2, y2 = values
    if tag == "ellipse":
        x1, y1, x2, y2 = x1 - x2, y1 - y2, x1 + x2, y1 + y2
    elif tag == "mask":
        x2, y2 = x1 + x2, y1 + y2
    return (x1, y1, x2, y2) if x1 <= x2 and y1 <= y2 else None
