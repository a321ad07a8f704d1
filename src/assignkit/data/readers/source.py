"""The raw annotations that every reader returns, before they are checked against the images."""

import math
import os
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from assignkit.data.box_geometry import fit_rectangles, get_corners
from assignkit.data.dataset import Annotations, Kind, Split, Strings
from assignkit.data.readers.diagnostics import Diagnostics

MAX_IMAGE_SIDE = 2**24  # float32 represents every integer up to this.
MAX_RADIANS = 7  # A full turn, with a margin. An angle beyond it must be in degrees.

Box = tuple[float, float, float, float]


class Row(NamedTuple):
    """A raw annotation. `polygon` is its mask, and `corners` its oriented box, each as x, y pairs."""

    box: Box
    label: int
    kind: Kind = Kind.OBJECT
    polygon: tuple[float, ...] = ()
    corners: tuple[float, ...] = ()


class ImageSubset(NamedTuple):
    """The images that one file or directory, `origin`, contributes to a split. None is an unknown split."""

    split: str | None
    origin: Path
    images: Split


@dataclass(frozen=True)
class Source:
    """A dataset with raw annotations."""

    format: str
    classes: list[str]
    category_ids: list[int]
    subsets: list[ImageSubset]
    is_normalized: bool = False  # Whether boxes are fractions of the image and not pixels.
    is_upright: bool = False  # Whether boxes are drawn on the upright image, whatever its stated size.
    original_ids: dict[int, int | str] = field(default_factory=dict)


def enclose_polygon(polygon: Sequence[float]) -> Box:
    """Return the upright box around the x, y pairs of `polygon`."""
    xs, ys = polygon[::2], polygon[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def rotate_box(box: Box, radians: float) -> tuple[float, ...]:
    """Return the x, y pairs of the corners of `box`, rotated about its center clockwise on screen."""
    x1, y1, x2, y2 = box
    center, rotation = complex(x1 + x2, y1 + y2) / 2, complex(math.cos(radians), math.sin(radians))
    corners = (complex(x, y) for x, y in ((x1, y1), (x2, y1), (x2, y2), (x1, y2)))
    rotated = (center + (corner - center) * rotation for corner in corners)
    return tuple(value for corner in rotated for value in (corner.real, corner.imag))


def is_tilted(corners: Sequence[float]) -> bool:
    """Return whether a quadrilateral's x, y pairs are other points than the corners of an upright box."""
    return len(set(corners[::2])) > 2 or len(set(corners[1::2])) > 2


def fit_polygon(polygon: Sequence[float], scale: tuple[float, float] = (1, 1)) -> tuple[float, ...]:
    """Return a quadrilateral for the x, y pairs of `polygon`: itself, or else the smallest rectangle around it.

    Args:
        scale: The factors that convert x and y to pixels, where the rectangle is fitted.
    """
    if len(polygon) == 8:
        return tuple(polygon)
    from scipy.spatial import ConvexHull, QhullError  # The import takes longer than reading most datasets.

    points = np.reshape(polygon, (-1, 2)) * scale
    try:
        points = points[ConvexHull(points).vertices]
    except QhullError:  # The polygon has no area.
        return tuple(polygon[:2]) * 4
    return tuple((get_corners(fit_rectangles(points[None])) / scale).ravel().tolist())


def parse_size(height: float | None, width: float | None) -> tuple[int, int]:
    """Return the (H, W) that annotations state, or zeros if it is not a valid image size."""
    if height and width and 0 < height < MAX_IMAGE_SIDE and 0 < width < MAX_IMAGE_SIDE:
        return int(height), int(width)
    return 0, 0


def normalize_class_name(name: str) -> str:
    """Return the NFC form of `name`, with plain spaces for no-break spaces."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def make_names_unique(names: list[str], ids: Iterable[int]) -> list[str]:
    """Normalize class names, and append the class id to each name that several classes share."""
    names = list(map(normalize_class_name, names))
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({key})" for name, key in zip(names, ids, strict=True)]


def create_split(files: Iterable[str], ids: Sequence[int], sizes: object, boxes: Annotations) -> Split:
    """Create a split of raw `boxes`. A row of zeros in `sizes` means that the annotations state no size."""
    packed = np.array([os.fsencode(file) for file in files], dtype=np.bytes_)
    return Split(packed, np.array(ids, np.int64), np.array(sizes, np.int64).reshape(-1, 2), boxes, boxes)


def sort_classes(format_name: str, builder: "SubsetBuilder", labels: dict[str, int]) -> Source:
    """Return the source of a format with a class name for each object. `labels` maps it to its label in `builder`."""
    classes = sorted(labels)
    subsets = builder.build_subsets([classes.index(name) for name in labels])
    return Source(format_name, classes, list(range(1, len(classes) + 1)), subsets)


class SubsetBuilder:
    """Collects images one at a time, for the formats without image ids. Ids count from 1 over all splits."""

    def __init__(self, diagnostics: Diagnostics, *, masks: bool = False, oriented: bool = False) -> None:
        self._diagnostics, self._masks, self._polygons = diagnostics, masks, list[bytes]()
        self._oriented, self._corners = oriented, array("d")
        self._files, self._sizes = list[str](), list[tuple[int, int]]()
        self._members: dict[tuple[str | None, Path], list[int]] = {}
        self._offsets, self._boxes, self._labels, self._kinds = [0], array("d"), array("q"), array("B")

    def add_image(
        self, split: str | None, origin: Path, file: str, rows: list[Row], size: tuple[int, int] = (0, 0)
    ) -> None:
        """Add an image with its distinct `rows` to the subset (`split`, `origin`)."""
        unique_rows = dict.fromkeys(rows)
        self._diagnostics.add_count("duplicate", file, len(rows) - len(unique_rows))
        for box, label, kind, polygon, corners in unique_rows:
            self._boxes.extend(box)
            self._labels.append(label)
            self._kinds.append(kind)
            if self._oriented:
                self._corners.extend(corners or rotate_box(box, 0))
            if self._masks:
                self._polygons.append(str(list(polygon)).encode() if polygon else b"")
        self._offsets.append(len(self._labels))
        self._members.setdefault((split, origin), []).append(len(self._files))
        self._files.append(file)
        self._sizes.append(size)

    def build_subsets(self, label_map: Sequence[int]) -> list[ImageSubset]:
        """Return the subsets, with each label replaced by its entry in `label_map`."""
        offsets, kinds = np.array(self._offsets, np.int64), np.array(self._kinds, np.uint8)
        labels = np.array(label_map, np.int64)[np.array(self._labels, np.int64)]
        areas, masks = (
            np.full(len(labels), np.nan),
            Strings.from_iterable(self._polygons) if self._masks else None,
        )
        corners = np.array(self._corners).reshape(-1, 4, 2) if self._oriented else None
        boxes = Annotations(
            offsets, np.array(self._boxes).reshape(-1, 4), labels, kinds, areas, masks, corners
        )
        images = create_split(self._files, range(1, len(self._files) + 1), self._sizes, boxes)
        return [ImageSubset(*key, images.take(np.array(indices))) for key, indices in self._members.items()]
