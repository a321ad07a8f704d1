"""The errors, warnings and counted repairs of one pass over a dataset."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from assignkit.errors import InputError

CONFIG_HINT = "a data.yaml that names the splits (`train: PATH`, `val: PATH`)"
EXPORT_HINT = "From Roboflow, CVAT or Label Studio, export in COCO, VOC or YOLO format, with the images."
# The keys appear in `Dataset.counts` and in the output of `check --json`, so they must not change.
_DESCRIPTIONS = {
    "clipped": "Boxes clipped to the edge of their image",
    "flat": "Boxes left out because they have no area inside their image",
    "duplicate": "Exact duplicates of another object in the same image, left out",
    "merged_images": "Image entries merged with another entry for the same file",
    "renumbered": "Images given a new id because another file of their split has the same id",
    "repeated_ids": "Annotations that repeat another's id, all kept",
    "placeholder": "Categories left out because they have no boxes and are only the parent of the others",
    "oriented": "Images with an EXIF orientation, whose boxes are taken as drawn on the upright image",
    "turned": "Images with their stated size before the EXIF orientation, whose boxes were rotated with them",
    "upright": "Images with their stated size before the EXIF orientation, whose upright boxes were kept",
    "rotated": "The labels are oriented; `train --oriented` keeps their angles. Boxes replaced by their hull",
    "other_shapes": "CVAT shapes left out because they are not boxes, polygons, ellipses or masks",
    "brush_masks": "Masks from CVAT, which marks them all as `iscrowd`, read as objects",
    "rescaled": "Images that are a scaled copy of their stated size; their boxes were scaled to fit",
    "wrong_size": "Images that do not have their stated size; check their boxes, kept as written",
    "no_label_file": "Images without an annotation file, used as background",
    "no_annotation": "Images left out because they have no annotation file",
    "no_decoder": "Images without an annotation file, left out because their format cannot be read",
    "no_image": "Annotation files left out because they have no image",
    "listed_only": "Names in the split lists that have neither an image nor an annotation file",
    "unlisted": "Annotation files left out because no split lists them",
    "leaked": "Validation or test images that are also training images, which makes scores optimistic",
    "identical": "Images with the same pixels as an image of another split, which makes scores optimistic",
}


class Diagnostics:
    """Collects errors instead of raising them, so that one pass over a dataset finds all of them."""

    def __init__(self) -> None:
        self.errors: list[str] = []
        self.mask_errors: list[str] = []  # Fatal only for callers that use the masks.
        self.warnings: list[str] = []
        self.counts: Counter[str] = Counter()
        self._examples: dict[str, object] = {}

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an InputError of the block, and continue after the block."""
        try:
            yield
        except InputError as error:
            self.errors.append(str(error))

    def add_count(self, key: str, example: object, increment: int = 1) -> None:
        """Count a repair or an omission. The first `example` is shown as its location."""
        if increment:
            self.counts[key] += increment
            self._examples.setdefault(key, example)

    @property
    def notes(self) -> list[str]:
        counted = (f"{_DESCRIPTIONS[k]}: {n} (first: {self._examples[k]})." for k, n in self.counts.items())
        return [*self.warnings, *counted]

    def raise_errors(self, limit: int | None = None) -> None:
        """Raise one InputError that lists the errors, or the first `limit` of them, if there are any."""
        errors = list(dict.fromkeys(self.errors))
        lines = errors[:limit]
        if len(lines) < len(errors):
            lines.append(f"There are {len(errors)} problems in all; `assignkit check` lists them.")
        if lines:
            raise InputError("\n".join(lines))


def format_paths(paths: Iterable[object]) -> str:
    """Join the first five distinct paths for a message."""
    names = list(dict.fromkeys(map(str, paths)))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
