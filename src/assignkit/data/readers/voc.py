"""Pascal VOC, and roLabelImg's extension of it: one XML file for each image."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from assignkit.data.dataset import Kind
from assignkit.data.readers.cvat import is_cvat
from assignkit.data.readers.diagnostics import EXPORT_HINT
from assignkit.data.readers.layout import DatasetLayout, ReadContext
from assignkit.data.readers.pairing import FileFormat
from assignkit.data.readers.source import (
    MAX_RADIANS,
    Box,
    Row,
    Source,
    SubsetBuilder,
    enclose_polygon,
    normalize_class_name,
    parse_size,
    rotate_box,
    sort_classes,
)
from assignkit.data.readers.text import parse_numbers, read_head, read_xml
from assignkit.errors import InputError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ORIENTED_FIELDS = ("cx", "cy", "w", "h", "angle")
_BOX_TAGS = {"bndbox", "robndbox"}
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_VOC_TAG = re.compile(rb"<(\w+:|!DOCTYPE )?(annotations?|bndbox)[\s>/]", re.I)

VOC_FILES = FileFormat(
    has_name=lambda path: str(path).lower().endswith(".xml"),
    # An `<annotations>` that is not CVAT's matches too, so that it is reported and not skipped.
    has_content=lambda file: bool(_VOC_TAG.search(read_head(file))) and not is_cvat(file),
    get_image_name=lambda file: _get_text(_parse_xml(file), "filename").replace("\\", "/"),
    missing_labels=None,
)


def read_voc(context: ReadContext) -> Source:
    """Read the XML file of each record. Classes are sorted by name."""
    layout, diagnostics = DatasetLayout(context, VOC_FILES), context.diagnostics
    builder, labels = SubsetBuilder(diagnostics, oriented=context.oriented), dict[str, int]()
    for split, origin, image, file, _ in sorted(layout.records, key=lambda r: r.annotation or r.image):
        with diagnostics.collect_errors():
            tree, rows = _parse_xml(Path(file)) if file else Element("annotation"), list[Row]()
            for number, (element, boxes) in enumerate(_find_objects(tree), start=1):
                with diagnostics.collect_errors():
                    rows += _read_object(element, boxes, labels, f"{file}, object {number}", context)
            size = parse_numbers([_get_text(tree, f"size/{side}") for side in ("height", "width")]) or [0, 0]
            builder.add_image(split, origin, image, rows, parse_size(*size))
    return sort_classes("voc", builder, labels)


def _parse_xml(file: Path) -> Element:
    tree = read_xml(file)
    if tree.tag != "annotation":
        raise InputError(f"{file}: the root element is <{tree.tag}>, not <annotation>. {EXPORT_HINT}")
    return tree


def _find_objects(tree: Element) -> list[tuple[Element, list[Element]]]:
    """Return each object, at any depth, with its boxes. Boxes inside a <part> element are skipped."""
    objects: dict[Element, list[Element]] = {}
    pending = [(tree, tree)]
    while pending:
        element, owner = pending.pop()
        # A named element with a box is an object whatever its tag; an <object> around such elements is not.
        tags = {child.tag for child in element} | (element.attrib.keys() & {"xmin"})
        is_wrapper = (
            element.tag == "object" and "name" not in tags and any(e.tag in _BOX_TAGS for e in element.iter())
        )
        if element.tag in _BOX_TAGS or (owner is tree and "xmin" in tags and element.tag != "object"):
            objects.setdefault(owner, []).append(element)
        elif ("name" in tags and tags & _BOX_TAGS) or (element.tag == "object" and tags and not is_wrapper):
            objects[owner := element] = []
        pending += [(child, owner) for child in reversed(element) if child.tag != "part"]
    return list(objects.items())


def _read_object(
    element: Element, boxes: list[Element], labels: dict[str, int], location: str, context: ReadContext
) -> Iterator[Row]:
    names = [normalize_class_name(_get_text(name, ".")) for name in element.findall("name")]
    if not names or not all(names):
        raise InputError(f"{location}: it has no <name>.")
    diagnostics = context.diagnostics
    if {box.tag for box in boxes} == _BOX_TAGS:  # Some tools write an object as both kinds of box.
        diagnostics.add_count("rotated", location)
        boxes = [box for box in boxes if (box.tag == "robndbox") == context.oriented]
    if not boxes or len(names) not in (1, len(boxes)):
        raise InputError(f"{location}: expected a <bndbox> for each <name>, got {len(boxes)} for {names}.")
    if (difficult := _get_text(element, "difficult")).lower() not in _FLAGS:
        raise InputError(f"{location}: <difficult> must be 0 or 1, got {difficult!r}.")
    kind = Kind.DIFFICULT if _FLAGS[difficult.lower()] else Kind.OBJECT
    rotation = parse_numbers([_get_text(element, "attributes/*[name='rotation']/value")])  # CVAT's degrees
    for name, box_element in zip(names * len(boxes), boxes, strict=False):
        if box_element.tag == "robndbox":
            box, radians = _read_oriented_box(box_element, location)
        else:
            box, radians = _read_box(box_element, location), math.radians(rotation[0]) if rotation else 0
        row = Row(box, labels.setdefault(name, len(labels)), kind)
        if radians:
            diagnostics.add_count("rotated", location)
            corners = rotate_box(box, radians)
            row = row._replace(box=enclose_polygon(corners), corners=corners)
        yield row


def _read_oriented_box(element: Element, location: str) -> tuple[Box, float]:
    """Return roLabelImg's box before its rotation, and the angle in radians."""
    words = [_get_text(element, name) for name in _ORIENTED_FIELDS]
    numbers = parse_numbers(words)
    if numbers and min(numbers[2:4]) >= 0 and abs(numbers[4]) <= MAX_RADIANS:
        x, y, width, height, radians = numbers
        return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), radians
    written = ", ".join(f"{name}={word!r}" for name, word in zip(_ORIENTED_FIELDS, words, strict=True))
    expected = "five numbers: a center, a size that is not negative, and an angle in radians"
    raise InputError(f"{location}: <robndbox> must have {expected}. Got {written}.")


def _read_box(element: Element, location: str) -> Box:
    words = [" ".join(_get_text(child, ".") for child in element.findall(corner)) for corner in _CORNERS]
    numbers = parse_numbers(words)
    if numbers and numbers[0] <= numbers[2] and numbers[1] <= numbers[3]:
        # VOC coordinates are 1-based, but many tools write 0-based values, so a minimum of 0 stays 0.
        x1, y1 = (value - 1 if value < 0 else max(value - 1, 0) for value in numbers[:2])
        return x1, y1, numbers[2], numbers[3]
    written = ", ".join(f"{corner}={word!r}" for corner, word in zip(_CORNERS, words, strict=True))
    problem = "the box is inverted" if numbers else "the box is not four numbers"
    raise InputError(f"{location}: {problem} ({written}); the format is two corners, minimum first.")


def _get_text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()
