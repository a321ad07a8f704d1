"""Validating every label and image of a dataset, and counting its contents."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path

import msgspec
import numpy as np

from assignkit.data.box_geometry import has_tilted_box
from assignkit.data.dataset import Dataset, Split
from assignkit.data.images import read_image
from assignkit.data.readers import load_dataset
from assignkit.data.readers.diagnostics import Diagnostics
from assignkit.errors import InputError


class SplitReport(msgspec.Struct, frozen=True):
    """The counts of one split. `objects` and `per_class` include the `ignored` boxes.

    `most_objects` is the maximum number of boxes in one image.
    """

    images: int
    objects: int
    ignored: int
    empty_images: int
    most_objects: int
    per_class: dict[str, int]


class Report(msgspec.Struct, frozen=True):
    """The result of `check`.

    Attributes:
        objects: The number of boxes kept, including the `ignored` boxes (crowd, difficult, invalid).
        masks: The number of boxes that have a mask.
        oriented: Whether any box has an angle, even if the boxes were read as upright ones.
        first_box: Upright or oriented, in pixels, from the first split that has a box, in the order train, val, test.
        clipped: The number of boxes clipped to their image.
        left_out: The number of boxes dropped because they have zero area.
        counts: The number of repaired or dropped items of each kind. `notes` describes each kind.
        identical_images: Each group of image files with the same pixels that spans several splits.
    """

    path: str
    format: str
    classes: list[str]
    images: int
    objects: int
    ignored: int
    masks: int
    oriented: bool
    per_class: dict[str, int]
    splits: dict[str, SplitReport]
    first_box: list[float] | None
    clipped: int
    left_out: int
    counts: dict[str, int]
    identical_images: list[list[str]]
    notes: list[str]


def check(data: str | Path, *, seed: int = 0, oriented: bool = False) -> Report:
    """Read every label and decode every image of a dataset, and return its counts and warnings.

    Args:
        data: A dataset directory, an annotation file, or a YAML file that names the splits.
        seed: The seed of the random validation split, if the dataset has none.
        oriented: Read oriented boxes, as `train --oriented` does.

    Raises:
        InputError: If anything is invalid. The message has one line per problem.
    """
    diagnostics = Diagnostics()
    try:
        dataset = load_dataset(
            data, diagnostics, seed=seed, images=True, masks=not oriented, oriented=oriented, strict=True
        )
    except InputError as error:
        raise InputError("\n".join(dict.fromkeys([*diagnostics.errors, *str(error).splitlines()]))) from None
    images = ((name, split.get_path(i)) for name, split in dataset.splits.items() for i in range(len(split)))
    candidates = _find_identical_images(images, 64, diagnostics)  # A reduced JPEG decodes much faster.
    groups = _find_identical_images(chain.from_iterable(candidates), None, diagnostics)
    identical_images = [list(dict.fromkeys(str(path) for _, path in group)) for group in groups]
    diagnostics.raise_errors()
    for group in identical_images:
        diagnostics.add_count("identical", " = ".join(group[:3]), len(group) - 1)

    splits = {name: _summarize_split(split, dataset.classes) for name, split in dataset.splits.items()}
    parts = [dataset.all_images] if dataset.all_images else list(dataset.splits.values())
    totals = [_summarize_split(part, dataset.classes) for part in parts]
    return Report(
        path=str(dataset.path),
        format=dataset.format,
        classes=dataset.classes,
        images=sum(part.images for part in totals),
        objects=sum(part.objects for part in totals),
        ignored=sum(part.ignored for part in totals),
        masks=sum(int(part.objects.has_mask.sum()) for part in parts),
        oriented=bool(diagnostics.counts["rotated"]) or any(has_tilted_box(part.boxes) for part in parts),
        per_class={name: sum(part.per_class[name] for part in totals) for name in dataset.classes},
        splits=splits,
        first_box=next((s.boxes[0].tolist() for s in dataset.splits.values() if len(s.boxes)), None),
        clipped=diagnostics.counts["clipped"],
        left_out=diagnostics.counts["flat"],
        counts=dict(diagnostics.counts),
        identical_images=identical_images,
        notes=diagnostics.notes + _list_training_blockers(dataset, diagnostics.mask_errors),
    )


def _find_identical_images(
    images: Iterable[tuple[str, Path]], min_long_side: int | None, diagnostics: Diagnostics
) -> list[list[tuple[str, Path]]]:
    """Decode each (split name, path), and return the groups with equal pixels that span splits and files."""

    def hash_pixels(path: Path) -> bytes:
        image = read_image(path, min_long_side)
        return hashlib.sha256(str(image.size).encode() + image.tobytes()).digest()

    groups: dict[bytes, list[tuple[str, Path]]] = {}
    with ThreadPoolExecutor(4) as pool:
        for batch in batched(images, 256):
            for image, future in [(image, pool.submit(hash_pixels, image[1])) for image in batch]:
                with diagnostics.collect_errors():
                    groups.setdefault(future.result(), []).append(image)
    # One file that two splits list is counted as "leaked" by the reader.
    return [
        group for group in groups.values() if all(len(set(column)) > 1 for column in zip(*group, strict=True))
    ]


def _list_training_blockers(dataset: Dataset, mask_errors: list[str]) -> list[str]:
    """Return a warning for each problem that does not prevent reading, but raises in training."""
    return [f"Training a mask model will fail on {error}" for error in mask_errors] + [
        f"The {name} split has no objects, and training needs some. Check that its labels are present."
        for name, split in dataset.splits.items()
        if name != "test" and split.ignore.all()
    ]


def _summarize_split(split: Split, classes: list[str]) -> SplitReport:
    per_class = np.bincount(split.labels, minlength=len(classes)).tolist()
    return SplitReport(
        images=len(split),
        objects=len(split.boxes),
        ignored=int(split.ignore.sum()),
        empty_images=int((split.objects.counts == 0).sum()),
        most_objects=int(split.objects.counts.max()),
        per_class=dict(zip(classes, per_class, strict=True)),
    )
