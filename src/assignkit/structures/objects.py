"""The ground truth of a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import accumulate, compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.structures.compile_utils import create_handle, run_eagerly
from assignkit.structures.oriented import compute_hulls, is_oriented
from assignkit.structures.priors import Grid
from assignkit.structures.validation import check_boxes, check_shape, parse_positive_integers

MIN_OBJECT_CAPACITY = 16
MIN_PAIR_CAPACITY = 1024
MAX_ANGLE = 25.0  # radians, about four turns. A larger angle is taken for degrees, and refused.
HULL_MARGIN = 0.02  # pixels around an oriented box's hull, above the rounding error of its corners


class ObjectCapacity(NamedTuple):
    """The static sizes of padded objects. They determine all shapes in a method with static shapes.

    Attributes:
        object_count: Rows for objects that can be assigned.
        region_count: Rows for ignore regions.
        pair_count: Slots for the (object, prior) pairs whose point is inside the box.
    """

    object_count: int
    region_count: int
    pair_count: int


class Objects:
    """The G objects of a batch of B images, as flat rows in any order.

    The constructor copies the columns and validates them on the CPU, with one device synchronization. The next
    method call validates them again if they were modified in place.

    Args:
        boxes: (G, 4) pixel xyxy; or (G, 5) oriented boxes: cx, cy, w, h in pixels, and an angle in radians,
            clockwise on screen. Stored in float32.
        labels: (G,) class indices from 0.
        image: (G,) index of each object's image.
        batch_size: B. It cannot be inferred, because an image may have no object.
        ignore: (G,) True for a region whose priors are neither positive nor background. Its label is
            not read.
        masks: (G, S, S) each object's mask, cropped to its box and resized: uint8 from 0 to 255, bool, or a float
            from 0 to 1.

    Attributes:
        num_flat: The number of degenerate boxes, with zero width or height. No method assigns them.
        counts: For each image, the number of objects that are neither degenerate nor an ignore region.
        assignable_rows: Those objects' rows, sorted by image; None if that is every row, in order.
        ignore_rows: The rows of the ignore regions; None if there are none.
        offsets: (B + 1,) the cumulative `counts`: each image's range within `assignable_rows`.
        capacity: The sizes given to `pad`; None for objects without padding.
        valid_mask: (G,) False for padding rows; None for objects without padding.
        handle: For padded objects, the reference to them that a compiled loss takes as an input.
        was_modified: Whether `revalidate` has found an edit since construction.
    """

    @run_eagerly
    def __init__(
        self,
        boxes: Tensor,
        labels: Tensor,
        image: Tensor,
        batch_size: int,
        ignore: Tensor | None = None,
        masks: Tensor | None = None,
    ) -> None:
        check_boxes("Objects.boxes", boxes, "G")
        columns = {"labels": labels, "image": image} | ({} if ignore is None else {"ignore": ignore})
        for name, column in columns.items():
            check_shape(f"Objects.{name}", column, boxes.shape[0])
            if column.is_floating_point() and len(column):
                raise InputError(f"Objects.{name} must have an integer dtype, got {column.dtype}.")
        with torch.inference_mode(False):  # Inference tensors have no version counter.
            self.boxes = boxes.detach().as_subclass(Tensor).to(torch.float32, copy=True)
            self.labels = labels.to(boxes.device, torch.int64, copy=True)
            self.image = image.to(boxes.device, torch.int64, copy=True)
            self.ignore = None if ignore is None else ignore.to(boxes.device, torch.bool, copy=True)
        if masks is not None:
            check_shape("Objects.masks", masks, len(boxes), "S", "S")
        self.masks = None if masks is None else masks.to(boxes.device)
        self.batch_size: int = parse_positive_integers("Objects.batch_size", batch_size)
        self.capacity: ObjectCapacity | None = None
        self.valid_mask: Tensor | None = None
        self.handle: Tensor | None = None
        self.was_modified = False
        self._validate_fields()

    @property
    def is_oriented(self) -> bool:
        """Whether `boxes` is (G, 5)."""
        return is_oriented(self.boxes)

    @property
    def hulls(self) -> Tensor:
        """(G, 4) pixel xyxy, the smallest upright box around each object."""
        return compute_hulls(self.boxes)

    @cached_property
    def columns(self) -> Tensor:
        """(4, G) or (5, G) the transposed boxes, with each coordinate contiguous."""
        return self.boxes.T.contiguous()

    @cached_property
    def corners(self) -> Tensor:
        """(4, G) the transposed hulls, with each coordinate contiguous."""
        return self.hulls.T.contiguous() if self.is_oriented else self.columns

    @cached_property
    def centers(self) -> Tensor:
        """(G, 2) x, y of the box centers, in pixels."""
        return (self.columns[:2] if self.is_oriented else torch.add(*self.columns.chunk(2)).mul_(0.5)).T

    def _copy_to_numpy(self) -> list[np.ndarray]:
        """Return `boxes`, `labels`, `image` and, if given, `ignore`, with at most one device synchronization."""
        columns = [self.labels, self.image] + ([] if self.ignore is None else [self.ignore])
        if self.boxes.is_cpu:
            return [column.numpy() for column in (self.boxes, *columns)]
        table = torch.column_stack([self.boxes.contiguous().view(torch.int32), *columns]).cpu().numpy()
        width = self.boxes.shape[1]
        return [table[:, :width].astype(np.int32).view(np.float32), *table[:, width:].T]

    def _validate_fields(self) -> None:
        """Validate the values, and cache counts and sizes on the CPU so that reading them needs no synchronization."""
        boxes, labels, image, *ignore = self._copy_to_numpy()
        self.num_flat = 0
        self.assignable_rows: Tensor | None = None
        self.ignore_rows: Tensor | None = None
        has_regions = any(map(np.count_nonzero, ignore))
        if has_regions or self.is_oriented or not _is_valid_and_sorted(boxes, labels, image, self.batch_size):
            is_region = ignore[0] > 0 if ignore else np.zeros(len(boxes), bool)
            rows = self._partition_rows(boxes, labels, image, is_region)
            boxes, labels, image = boxes[rows], labels[~is_region], image[rows]
        self.max_label = int(labels.max(initial=-1))
        self.counts: list[int] = np.bincount(image, minlength=self.batch_size).tolist()
        self.offsets = torch.tensor([0, *accumulate(self.counts)], device=self.boxes.device)
        if self.is_oriented:
            boxes = compute_hulls(torch.from_numpy(boxes)).numpy() + np.array([0, 0, 4, 4]) * HULL_MARGIN
        self._box_sizes: np.ndarray = boxes[:, 2:] - boxes[:, :2]
        self._versions = self._get_versions()

    def _get_versions(self) -> list[tuple[int, int]]:
        columns = self.boxes, self.labels, self.image, self.ignore
        return [(id(x), 0 if x.is_inference() else x._version) for x in columns if x is not None]

    def _clear_cache(self) -> None:
        for name in ("columns", "corners", "centers"):
            vars(self).pop(name, None)

    def revalidate(self) -> None:
        """Validate the columns again if they were modified or replaced."""
        if self.capacity is not None:  # A captured graph must derive these again on each replay.
            self._clear_cache()
        if self._versions == self._get_versions():
            return
        if self.capacity is not None:
            raise InputError(
                "Padded Objects were modified in place. Pad the new objects and pass them to copy_."
            )
        validated = Objects(self.boxes, self.labels, self.image, self.batch_size, self.ignore, self.masks)
        for name in ("boxes", "labels", "image", "ignore"):  # The caller may modify the same tensors again.
            current, copied = getattr(self, name), getattr(validated, name)
            if current is not None and current.dtype == copied.dtype and not current.is_inference():
                setattr(validated, name, current)
        self._clear_cache()
        self.__setstate__(vars(validated) | {"was_modified": True})

    def __getstate__(self) -> dict[str, Any]:
        self.revalidate()
        return vars(self) | {"handle": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._versions = self._get_versions()
        self.handle = None if self.capacity is None else create_handle(self)

    def _replace(self, **attributes: Any) -> Objects:
        replaced = copy(self)
        replaced._clear_cache()
        replaced.__setstate__(attributes)
        return replaced

    def _partition_rows(
        self, boxes: np.ndarray, labels: np.ndarray, image: np.ndarray, is_region: np.ndarray
    ) -> np.ndarray:
        """Raise for an invalid row, set `num_flat` and both row attributes, and return the assignable rows."""
        last_image = self.batch_size - 1
        if self.is_oriented:
            sizes, hint = boxes[:, 2:4], "An oriented box is (cx, cy, w, h, angle)"
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                sizes = boxes[:, 2:] - boxes[:, :2]
            hint = "The box format is (x1, y1, x2, y2), not (x, y, w, h)"
        for is_invalid, reason in [
            (~np.isfinite(boxes).all(1), "its box is not finite"),
            ((sizes < 0).any(1), f"its box is inverted. {hint}"),
            (
                (abs(boxes[:, 4:]) > MAX_ANGLE).any(1),
                "its angle is too large. Angles are in radians, not degrees",
            ),
            (
                (image < 0) | (image > last_image),
                f"its image index is outside the batch's range 0 to {last_image}",
            ),
            ((labels < 0) & ~is_region, "its label is negative; labels start at 0"),
        ]:
            if np.count_nonzero(is_invalid):
                i = is_invalid.argmax()
                raise InputError(
                    f"Object {i} (image {image[i]}, label {labels[i]}, box {boxes[i].tolist()}): {reason}."
                )
        is_degenerate = (sizes == 0).any(1) & ~is_region
        (rows,) = (~(is_degenerate | is_region)).nonzero()
        rows = rows[image[rows].argsort(kind="stable")]
        self.num_flat = int(np.count_nonzero(is_degenerate))
        if len(rows) < len(boxes) or (rows[1:] < rows[:-1]).any():
            self.assignable_rows = torch.as_tensor(rows, device=self.boxes.device)
        if is_region.any():
            self.ignore_rows = torch.as_tensor(np.flatnonzero(is_region), device=self.boxes.device)
        return rows

    @classmethod
    @run_eagerly
    def from_list(cls, targets: Sequence[Mapping[str, Tensor]]) -> Objects:
        """Build the objects of a batch from torchvision's targets.

        Args:
            targets: One mapping per image, with "boxes" as in the constructor, "labels" (G,) and optionally
                "iscrowd" (G,), which marks ignore regions.
        """
        if not targets or not all(isinstance(target, Mapping) for target in targets):
            raise InputError("Objects.from_list needs one mapping for each image, with 'boxes' and 'labels'.")
        counts = [_count_objects(target, i) for i, target in enumerate(targets)]
        nonempty = list(compress(targets, counts))
        if not nonempty:
            boxes = targets[0]["boxes"].reshape(0, 5 if is_oriented(targets[0]["boxes"]) else 4)
            nonempty = [{"boxes": boxes, "labels": boxes.new_empty(0, dtype=torch.int64)}]
        if len({t["boxes"].shape[1] for t in nonempty}) > 1:
            raise InputError("The targets mix upright boxes of 4 values and oriented boxes of 5 values.")
        boxes, labels = (torch.cat([t[key] for t in nonempty]) for key in ("boxes", "labels"))
        if any("iscrowd" in t for t in nonempty):
            is_crowd = torch.cat([t.get("iscrowd", torch.zeros_like(t["labels"])).bool() for t in nonempty])
        else:
            is_crowd = torch.zeros_like(labels, dtype=torch.bool)
        image = torch.from_numpy(np.arange(len(targets)).repeat(counts))
        return cls(boxes, labels, image, len(targets), is_crowd)

    def __len__(self) -> int:
        return self.boxes.shape[0]

    def __repr__(self) -> str:
        return f"Objects({len(self)} in {self.batch_size} images, on {self.boxes.device})"

    def take(self, rows: Tensor) -> Objects:
        """Return the objects at the indices `rows`, without validation or ignore regions.

        `counts` and `offsets` are unchanged, so they describe the result only if `rows` is `assignable_rows`.
        """
        columns = {name: getattr(self, name) for name in ("boxes", "labels", "image", "masks", "valid_mask")}
        selected = {name: column[rows] for name, column in columns.items() if column is not None}
        return self._replace(**selected, ignore=None, assignable_rows=None, ignore_rows=None, num_flat=0)

    def take_ignore_regions(self) -> Objects:
        """Return the rows of `ignore_rows`, which must not be None, sorted by image.

        `offsets` describes the result. As in `take`, `counts` is unchanged and does not.
        """
        assert self.ignore_rows is not None
        image, order = self.image[self.ignore_rows].sort(stable=True)
        offsets = torch.searchsorted(image, torch.arange(self.batch_size + 1, device=image.device))
        return self.take(self.ignore_rows[order])._replace(offsets=offsets)

    @run_eagerly
    def to_class_agnostic(self) -> Objects:
        """Return the same objects with all labels set to 0."""
        return self._replace(labels=torch.zeros_like(self.labels), max_label=min(0, self.max_label))

    def check_labels(self, num_classes: int) -> None:
        """Raise `InputError` if a label is not one of `num_classes` classes."""
        if self.max_label >= num_classes:
            raise InputError(
                f"Label {self.max_label} is out of range: with {num_classes} classes, labels run from 0 to "
                f"{num_classes - 1}. There is no background class."
            )

    @run_eagerly
    def to(self, device: torch.device | str, non_blocking: bool = False) -> Objects:
        """Return the same objects on `device`, without validating them again."""
        self.revalidate()
        with torch.inference_mode(False):
            return self._replace(
                **{name: x.to(device, non_blocking=non_blocking) for name, x in self._get_tensors().items()}
            )

    def _get_tensors(self) -> dict[str, Tensor]:
        columns = "boxes", "labels", "image", "ignore", "masks", "valid_mask"
        names = *columns, "assignable_rows", "ignore_rows", "offsets"
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    @run_eagerly
    def get_capacity(self, grid: Grid | None = None) -> ObjectCapacity:
        """Return powers of two that hold these objects and their pairs on `grid`, without a synchronization.

        The result is at least `self.capacity`. Without `grid`, no pairs are counted.
        """
        self.revalidate()
        pair_count = 0
        if grid is not None:
            # An open interval of length w contains at most floor(w / stride) + 1 points.
            cell_counts = np.floor(self._box_sizes[:, None, ::-1] / grid.strides + 1.001)
            pair_count = int(np.minimum(cell_counts, grid.shapes).prod(2).sum()) * grid.priors_per_cell
            pair_count = _round_up(max(pair_count, MIN_PAIR_CAPACITY))
        if self.capacity is not None:
            return self.capacity._replace(pair_count=max(pair_count, self.capacity.pair_count))
        region_count = (
            0 if self.ignore_rows is None else _round_up(max(len(self.ignore_rows), MIN_OBJECT_CAPACITY))
        )
        return ObjectCapacity(_round_up(max(sum(self.counts), MIN_OBJECT_CAPACITY)), region_count, pair_count)

    @run_eagerly
    def pad(self, capacity: ObjectCapacity) -> Objects:
        """Return these objects with static shapes: first the objects sorted by image, then the ignore regions.

        Each of the two blocks is padded to its size in `capacity`. Degenerate boxes are dropped.
        """
        self.revalidate()
        device = self.boxes.device
        rows = (
            torch.arange(len(self), device=device) if self.assignable_rows is None else self.assignable_rows
        )
        regions = rows[:0] if self.ignore_rows is None else self.ignore_rows
        object_count, region_count, _ = capacity
        if self.capacity is not None or len(rows) > object_count or len(regions) > region_count:
            raise InputError(
                f"pad needs unpadded Objects that fit {capacity}, got {len(rows)} objects and "
                f"{len(regions)} ignore regions with capacity={self.capacity}."
            )
        index = torch.arange(object_count + region_count, device=device)
        source = torch.cat([rows, regions])
        target = torch.cat([index[: len(rows)], index[object_count : object_count + len(regions)]])

        def pad_column(column: Tensor, value: int = 0) -> Tensor:
            return column.new_full((len(index), *column.shape[1:]), value).index_copy_(
                0, target, column[source]
            )

        return self._replace(
            boxes=pad_column(self.boxes),
            labels=pad_column(self.labels),
            image=pad_column(self.image, self.batch_size - 1),
            masks=None if self.masks is None else pad_column(self.masks),
            valid_mask=pad_column(torch.ones_like(self.labels, dtype=torch.bool)),
            ignore=index >= object_count,
            assignable_rows=index[:object_count].clone() if region_count else None,
            ignore_rows=index[object_count:].clone() if region_count else None,
            offsets=self.offsets.clone(),
            capacity=capacity,
        )

    @run_eagerly
    def copy_(self, source: Objects) -> Objects:
        """Overwrite these padded objects with `source` of the same capacity, in place and without a synchronization."""
        if self.capacity is None or (source.capacity, source.batch_size) != (self.capacity, self.batch_size):
            raise InputError(
                f"copy_ needs padded Objects with capacity={self.capacity} and batch_size={self.batch_size}, "
                f"got {source.capacity} and {source.batch_size}."
            )
        source.revalidate()
        tensors = self._get_tensors()
        for name, tensor in tensors.items():
            values = getattr(source, name)
            tensor.copy_(
                values.pin_memory() if tensor.is_cuda and values.is_cpu else values, non_blocking=True
            )
        self._clear_cache()
        self.__setstate__(vars(source) | tensors)
        return self


def _round_up(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def _count_objects(target: Mapping[str, Tensor], image: int) -> int:
    """Return the number of objects in the target of `image`. Raise `InputError` if its shapes are inconsistent."""
    if getattr(target.get("boxes"), "shape", None) == (0,):
        return 0
    check_boxes(f"targets[{image}]['boxes']", target.get("boxes"), "G")
    if (name := getattr(getattr(target["boxes"], "format", None), "name", "")).endswith("R"):
        raise InputError(
            f"targets[{image}]['boxes'] has torchvision's format {name}, whose angle is counterclockwise and in "
            "degrees. Convert it to CXCYWHR, multiply the angle by -pi / 180, and pass a plain tensor."
        )
    count = target["boxes"].shape[0]
    for key in ["labels", *target.keys() & {"iscrowd"}]:
        check_shape(f"targets[{image}][{key!r}]", target.get(key), count)
    return count


def _is_valid_and_sorted(boxes: np.ndarray, labels: np.ndarray, image: np.ndarray, batch_size: int) -> bool:
    """Return whether all rows are valid, non-degenerate and sorted by image. This is the fast path of validation."""
    if not len(boxes):
        return True
    low, high, previous_image, next_image = boxes[:, :2], boxes[:, 2:], image[:-1], image[1:]
    is_finite, has_extent, is_unsorted = np.isfinite(boxes), high > low, next_image < previous_image
    return bool(
        np.count_nonzero(is_finite) + np.count_nonzero(has_extent) == 6 * len(boxes)
        and not np.count_nonzero(labels < 0)
        and not np.count_nonzero(is_unsorted)
        and 0 <= int(image[0]) <= int(image[-1]) < batch_size
    )
