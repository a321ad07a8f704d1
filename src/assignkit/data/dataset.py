"""A dataset in memory: flat arrays with offsets, so that loader workers copy no Python objects.

Shape letters: I images, G objects. Sizes are (H, W). Boxes are in the pixels of the upright image: (G, 4) xyxy,
or (G, 5) cx, cy, w, h and angle if the dataset was read with `oriented=True`.
"""

import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Self

import numpy as np

from assignkit.data.box_geometry import get_hulls, is_oriented
from assignkit.data.masks import Mask
from assignkit.errors import InputError, create_unknown_name_error

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class Kind(IntEnum):
    """The type of an annotation. All but OBJECT are ignore regions, which the protocols treat differently."""

    OBJECT = 0
    CROWD = 1
    DIFFICULT = 2
    INVALID = 3


@dataclass(frozen=True, eq=False)
class Strings:
    """Variable-length byte strings in one buffer. Subsets from `take` share that buffer."""

    buffer: bytearray
    spans: np.ndarray  # (n, 2) start and end

    @classmethod
    def from_iterable(cls, strings: Iterable[bytes]) -> Self:
        buffer, ends = bytearray(), array("q", [0])
        for string in strings:
            buffer += string
            ends.append(len(buffer))
        return cls(buffer, np.column_stack([ends[:-1], ends[1:]]))

    def __getitem__(self, index: int) -> bytes:
        return bytes(self.buffer[slice(*self.spans[index].tolist())])

    def take(self, indices: np.ndarray) -> Self:
        """Return the strings at `indices`."""
        return type(self)(self.buffer, self.spans[indices])


@dataclass(frozen=True, eq=False)
class ProposalTable:
    """The proposals of I images. Image i has `rows[starts[i] : starts[i] + counts[i]]`, by descending score."""

    rows: np.ndarray  # (P, 5) float32: pixel xyxy and score
    starts: np.ndarray  # (I,)
    counts: np.ndarray  # (I,)

    def get_normalized(self, image: int, size: tuple[int, int]) -> np.ndarray:
        """Return the (P, 5) rows of `image`, normalized by its (H, W) `size` and clipped, without zero-area boxes."""
        (height, width), start = size, self.starts[image]
        rows = self.rows[start : start + self.counts[image]] / (width, height, width, height, 1)
        rows[:, :4] = rows[:, :4].clip(0, 1)
        return rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)]

    def take(self, images: np.ndarray) -> "ProposalTable":
        """Return the proposals of the images with the indices `images`."""
        return ProposalTable(self.rows, self.starts[images], self.counts[images])


@dataclass(frozen=True, eq=False)
class Annotations:
    """The boxes of I images. Those of image i are rows `offsets[i]:offsets[i + 1]`."""

    offsets: np.ndarray  # (I + 1,) int64
    boxes: np.ndarray  # (G, 4) or (G, 5)
    labels: np.ndarray  # (G,) int64
    kinds: np.ndarray  # (G,) uint8 values of Kind
    areas: np.ndarray  # (G,) float64: the area that the file states, NaN where it states none
    masks: Strings | None = None  # each box's `Mask.runs`; None unless read with `masks=True`
    # (G, 4, 2) the annotated quadrilaterals; None unless read with `oriented=True`
    corners: np.ndarray | None = None

    @property
    def is_oriented(self) -> bool:
        """Whether `boxes` are (G, 5)."""
        return is_oriented(self.boxes)

    @property
    def hulls(self) -> np.ndarray:
        """(G, 4) the smallest upright box around each box."""
        return get_hulls(self.boxes)

    @property
    def counts(self) -> np.ndarray:
        """(I,) the number of boxes in each image."""
        return np.diff(self.offsets)

    @property
    def image_indices(self) -> np.ndarray:
        """(G,) the index of each box's image."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def has_mask(self) -> np.ndarray:
        """(G,) bool: whether a box has a mask."""
        return np.zeros(len(self.labels), bool) if self.masks is None else np.diff(self.masks.spans)[:, 0] > 0

    def select_rows(self, rows: np.ndarray, counts: np.ndarray) -> Self:
        """Return the annotations at `rows`, in that order. Image i of the result has `counts[i]` of them."""
        offsets = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
        columns = self.boxes.take(rows, 0), self.labels[rows], self.kinds[rows], self.areas[rows]
        corners = None if self.corners is None else self.corners[rows]
        return type(self)(offsets, *columns, self.masks and self.masks.take(rows), corners)

    def take(self, images: np.ndarray) -> Self:
        """Return the annotations of the images with the indices `images`."""
        counts = self.counts[images]
        shifts = self.offsets[images] - (np.cumsum(counts) - counts)
        return self.select_rows(np.repeat(shifts, counts) + np.arange(counts.sum()), counts)


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its n boxes. The arrays are copies, so the caller may modify them."""

    path: Path
    id: int
    size: tuple[int, int]
    boxes: np.ndarray  # (n, 4) or (n, 5) float32
    labels: np.ndarray  # (n,) int64
    kinds: np.ndarray  # (n,) uint8 values of Kind
    masks: list[Mask] | None = None

    @property
    def ignore(self) -> np.ndarray:
        """(n,) bool: crowd, difficult or invalid."""
        return self.kinds != Kind.OBJECT


@dataclass(frozen=True, eq=False)
class Split:
    """A sequence of samples.

    Attributes:
        objects: The training targets: float32 boxes that have an area in the image. Upright ones are clipped to it.
        truth: The ground truth for metrics. For COCO files it has the unmodified boxes, as pycocotools uses them.
    """

    files: np.ndarray  # (I,) bytes: paths in the file system's encoding
    ids: np.ndarray  # (I,) int64
    sizes: np.ndarray  # (I, 2) int64; zeros if neither the annotations nor an image gave the size
    objects: Annotations
    truth: Annotations
    proposals: ProposalTable | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        rows = slice(*self.offsets[index : index + 2])
        size = tuple(self.sizes[index].tolist())
        boxes, labels, kinds = (column[rows].copy() for column in (self.boxes, self.labels, self.kinds))
        runs = self.objects.masks
        masks = None if runs is None else [Mask(size, runs[row]) for row in range(rows.start, rows.stop)]
        return Sample(self.get_path(index), int(self.ids[index]), size, boxes, labels, kinds, masks)

    def get_path(self, index: int) -> Path:
        """Return the path of image `index`."""
        return Path(os.fsdecode(self.files[index]))

    def take(self, images: np.ndarray) -> Self:
        """Return a split of the images with the indices `images`."""
        objects = self.objects.take(images)
        truth = objects if self.truth is self.objects else self.truth.take(images)
        files, ids, sizes = self.files[images], self.ids[images], self.sizes[images]
        return type(self)(files, ids, sizes, objects, truth, self.proposals and self.proposals.take(images))

    def get_normalized_proposals(self, index: int) -> np.ndarray | None:
        """Return the (P, 5) normalized xyxy boxes and scores of image `index`, or None without proposals."""
        if self.proposals is None:
            return None
        return self.proposals.get_normalized(index, tuple(self.sizes[index].tolist()))

    def replace_masks(self, objects: Strings | None, truth: Strings | None) -> Self:
        """Return a copy whose `objects` and `truth` have these run-length encoded masks."""
        return replace(
            self, objects=replace(self.objects, masks=objects), truth=replace(self.truth, masks=truth)
        )

    @property
    def is_oriented(self) -> bool:
        return self.objects.is_oriented

    @property
    def offsets(self) -> np.ndarray:
        return self.objects.offsets

    @property
    def boxes(self) -> np.ndarray:
        return self.objects.boxes

    @property
    def labels(self) -> np.ndarray:
        return self.objects.labels

    @property
    def kinds(self) -> np.ndarray:
        return self.objects.kinds

    @property
    def ignore(self) -> np.ndarray:
        """(G,) bool: crowd, difficult or invalid."""
        return self.kinds != Kind.OBJECT


def concatenate_splits(splits: Sequence[Split]) -> Split:
    """Return one split with the images of `splits`, in order. Proposals are not carried over."""
    if len(splits) == 1:
        return splits[0]

    def concatenate(items: Sequence[Split | Annotations], *fields: str) -> list[np.ndarray]:
        return [np.concatenate([getattr(item, name) for item in items]) for name in fields]

    def concatenate_annotations(parts: list[Annotations]) -> Annotations:
        counts, boxes, labels, kinds, areas = concatenate(
            parts, "counts", "boxes", "labels", "kinds", "areas"
        )
        masks = (part.masks[row] if part.masks else b"" for part in parts for row in range(len(part.labels)))
        offsets = np.concatenate([[0], counts.cumsum()])
        corners = None if parts[0].corners is None else concatenate(parts, "corners")[0]
        return Annotations(
            offsets, boxes, labels, kinds, areas, parts[0].masks and Strings.from_iterable(masks), corners
        )

    objects = truth = concatenate_annotations([split.objects for split in splits])
    if any(split.truth is not split.objects for split in splits):
        truth = concatenate_annotations([split.truth for split in splits])
    files, ids, sizes = concatenate(splits, "files", "ids", "sizes")
    return Split(files, ids, sizes, objects, truth)


@dataclass(frozen=True, eq=False)
class Dataset:
    """The result of `read_dataset`.

    Attributes:
        classes: The class name of each label.
        category_ids: The COCO category id of each label, for results files.
        splits: The existing splits by name, in the order "train", "val", "test".
        notes: Warnings for the user, one sentence each.
        counts: The number of repaired or dropped items of each kind, such as "clipped" and "flat" (zero area).
        all_images: Every image, if the files define a single split. `split("all")` returns it.
        split_seed: The seed of the random validation split, or None if the dataset has its own.
        original_ids: The id in the annotation file of each image whose id had to be replaced by an integer.
    """

    path: Path
    format: str
    classes: list[str]
    category_ids: list[int]
    splits: dict[str, Split]
    notes: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    all_images: Split | None = None
    split_seed: int | None = None
    original_ids: dict[int, int | str] = field(default_factory=dict)

    @property
    def is_oriented(self) -> bool:
        """Whether the dataset was read with `oriented=True`."""
        return any(split.is_oriented for split in self.splits.values())

    @property
    def splits_with_all(self) -> dict[str, Split]:
        """`splits`, plus "all" if `all_images` is set."""
        return self.splits if self.all_images is None else self.splits | {"all": self.all_images}

    def map_splits(self, function: Callable[[Split], Split]) -> Self:
        """Return a copy with `function` applied to each split and to `all_images`."""
        splits = {name: function(split) for name, split in self.splits.items()}
        return replace(
            self, splits=splits, all_images=None if self.all_images is None else function(self.all_images)
        )

    def reorder_classes(self, classes: Sequence[str]) -> Self:
        """Return a copy whose labels index `classes`, a permutation of `self.classes`."""
        label_map = np.array([classes.index(name) for name in self.classes])

        def relabel_split(split: Split) -> Split:
            objects, truth = (
                replace(each, labels=label_map[each.labels]) for each in (split.objects, split.truth)
            )
            return replace(split, objects=objects, truth=truth)

        ids = [self.category_ids[label] for label in label_map.argsort()]
        return replace(self.map_splits(relabel_split), classes=list(classes), category_ids=ids)

    def split(self, name: str) -> Split:
        """Return the split `name`: "train", "val", "test", "all", or an alias such as "valid"."""
        available = self.splits_with_all
        key = SPLIT_ALIASES.get(name.lower(), name.lower())
        if key not in available:
            raise InputError(f"{self.path}: {create_unknown_name_error('split', name, available)}")
        return available[key]
