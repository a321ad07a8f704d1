"""The groups by which reports break objects down: class, size, aspect ratio and crowding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from assignkit.data import Split
from assignkit.data.box_geometry import get_sides
from assignkit.evaluation.overlaps import find_overlaps

SIZE_EDGES = (0, 8, 16, 32, 96, 100_000)  # sqrt(width * height), in input pixels
SIZE_NAMES = ("<8", "8-16", "16-32", "32-96", "96+")
ASPECT_RATIO_NAMES = ("<2", "2-4", "4+")  # long side over short side
CROWDING_NAMES = ("isolated", "overlapping", "nested")
NESTED = CROWDING_NAMES.index("nested")

_ASPECT_RATIO_EDGES = (2, 4)
_OVERLAPPING_COVERAGE, _NESTED_COVERAGE = 0.1, 0.9  # intersection over the smaller area


class Grouping(NamedTuple):
    """A partition of boxes: the `names` of the groups, and (G,) each box's index into them."""

    names: Sequence[str]
    indices: np.ndarray

    def iterate_groups(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the box indices of each group that is not empty."""
        order = self.indices.argsort(kind="stable")
        groups, starts = np.unique(self.indices[order], return_index=True)
        yield from zip((self.names[group] for group in groups), np.split(order, starts[1:]), strict=False)

    def select(self, index: np.ndarray) -> "Grouping":
        """Return the grouping of the boxes that `index` selects."""
        return Grouping(self.names, self.indices[index])


def compute_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return (G,) the square root of the area of upright or oriented boxes."""
    sides = get_sides(boxes)
    return np.sqrt(sides.prod(1))


def compute_short_sides(boxes: np.ndarray) -> np.ndarray:
    """Return (G,) the shorter side of upright or oriented boxes."""
    return np.minimum(*get_sides(boxes).T)


def group_by_size(boxes: np.ndarray) -> Grouping:
    """Group upright or oriented boxes in input pixels by `SIZE_EDGES`."""
    return Grouping(SIZE_NAMES, np.searchsorted(SIZE_EDGES[1:-1], compute_sizes(boxes), "right"))


def group_by_aspect_ratio(boxes: np.ndarray) -> Grouping:
    """Group upright or oriented boxes by the ratio of the long side to the short side."""
    sides = get_sides(boxes)
    short_side, long_side = np.sort(sides, 1).T
    ratios = long_side / short_side.clip(1e-6)
    return Grouping(ASPECT_RATIO_NAMES, np.searchsorted(_ASPECT_RATIO_EDGES, ratios, "right"))


def group_by_crowding(split: Split) -> Grouping:
    """Group the objects of `split` by their largest intersection with another, over the smaller of the two areas."""
    images = split.objects.image_indices
    pairs = find_overlaps(split.boxes, images, split.boxes, images, _OVERLAPPING_COVERAGE)
    is_other = (pairs.box_index != pairs.gt_index) & ~split.ignore[pairs.gt_index]
    is_nested = np.maximum(pairs.box_coverage, pairs.gt_coverage) >= _NESTED_COVERAGE
    indices = np.zeros(len(split.labels), np.int64)
    indices[pairs.box_index[is_other]] = CROWDING_NAMES.index("overlapping")
    indices[pairs.box_index[is_other & is_nested]] = NESTED
    return Grouping(CROWDING_NAMES, indices)


def group_boxes(
    input_boxes: np.ndarray, labels: np.ndarray, classes: Sequence[str], crowding: Grouping
) -> dict[str, Grouping]:
    """Return the groupings "class", "size", "aspect_ratio" and "crowding" of G boxes in input pixels."""
    return {
        "class": Grouping(classes, labels),
        "size": group_by_size(input_boxes),
        "aspect_ratio": group_by_aspect_ratio(input_boxes),
        "crowding": crowding,
    }
