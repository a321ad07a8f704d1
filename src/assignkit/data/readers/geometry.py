"""Converting annotated boxes to the pixels of the actual images: size, EXIF orientation and clipping."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from assignkit.data.box_geometry import clip_polygons, compute_areas, fit_rectangles, get_corners
from assignkit.data.dataset import Annotations, Split
from assignkit.data.decoding import is_scaled_copy
from assignkit.data.images import read_header
from assignkit.data.readers.diagnostics import Diagnostics
from assignkit.data.readers.source import MAX_IMAGE_SIDE, Source
from assignkit.errors import InputError

MIN_TRUSTED_IMAGE_COUNT = 20_000
SPOT_CHECK_COUNT = 2_000
_CHUNK_SIZE = 8192  # The number of boxes that fit in the CPU cache.
_ROUNDING = 1e-5  # The fraction of the image side by which rounded coordinates may exceed the image.
_MIN_SIDE = 1e-6  # Pixels. Rounding gives collinear corners a smaller short side.

Transform = Callable[[np.ndarray], np.ndarray]  # (n, 4) annotated boxes -> in pixels of the upright image
Transforms = dict[int, Transform]  # By image index, for the images whose boxes change.


def can_trust_sizes(split: Split, name: str, diagnostics: Diagnostics) -> bool:
    """Return whether a split is too large to open every image, states every size, and passes spot checks."""
    if len(split) < MIN_TRUSTED_IMAGE_COUNT or not split.sizes.all():
        return False
    with suppress(InputError):
        indices = np.linspace(0, len(split) - 1, SPOT_CHECK_COUNT).astype(int)
        if all(read_header(split.get_path(index)) == (*split.sizes[index], 1) for index in indices):
            diagnostics.warnings.append(f"Image sizes in {name} are taken as stated: spot checks agreed.")
            return True
    return False


def check_units(split: Split, diagnostics: Diagnostics) -> None:
    """Record an error if all the boxes of an image, which should be pixels, look like fractions of it."""
    if not (split.boxes[:, 2] <= 2).any():
        return
    boxes, image_indices = split.boxes, split.objects.image_indices
    sides = boxes[:, 2:] - boxes[:, :2]
    # A fractional corner and a fractional size add up to 2 at most.
    small = (boxes[:, 2:] <= 2).all(axis=1) & (sides <= 1.1).all(axis=1)
    rows = np.flatnonzero(small & (sides > 0).all(axis=1))
    rows = rows[(boxes[rows] % 1).any(axis=1) & ~np.isin(image_indices[rows], image_indices[~small])]
    for row in rows[np.unique(image_indices[rows], return_index=True)[1]]:
        problem = f"its boxes, such as {boxes[row].round(4).tolist()}, look like fractions of the image"
        diagnostics.errors.append(
            f"{split.get_path(image_indices[row])}: {problem}. Multiply them by its size."
        )


def fit_to_images(split: Split, source: Source, diagnostics: Diagnostics) -> tuple[Split, Transforms]:
    """Return the split with each image's true size and boxes in its upright pixels, and the transforms applied."""
    transforms: Transforms = {}
    sizes, boxes, areas = split.sizes.copy(), split.objects.boxes.copy(), split.objects.areas.copy()
    corners = None if split.objects.corners is None else split.objects.corners.copy()
    for index, stated in enumerate(split.sizes.tolist()):
        path, rows = split.get_path(index), slice(*split.offsets[index : index + 2])
        with diagnostics.collect_errors():
            height, width, orientation = read_header(path)
            sizes[index] = height, width
            example = f"{path}, stated {stated[1]}x{stated[0]}, found {width}x{height}"
            if source.is_normalized:
                transforms[index] = partial(np.multiply, (width, height, width, height))
            if not all(stated) or stated == [height, width]:
                if orientation != 1:
                    diagnostics.add_count("oriented", path)
            elif orientation >= 5 and stated == [width, height]:
                extent = boxes[rows, 2:].max(axis=0, initial=0) - 1
                fits_only_upright = (extent <= (width, height)).all() and (extent > (height, width)).any()
                if source.is_upright or fits_only_upright:
                    diagnostics.add_count("upright", example)
                else:
                    transforms[index] = partial(_rotate_upright, orientation, height, width)
                    diagnostics.add_count("turned", example)
            elif is_scaled_copy(stated, height, width):
                scale = np.array([width / stated[1], height / stated[0]])
                transforms[index] = partial(np.multiply, np.tile(scale, 2))
                areas[rows] *= scale.prod()
                diagnostics.add_count("rescaled", example)
            else:
                diagnostics.add_count("wrong_size", example)
            if index in transforms:
                boxes[rows] = transforms[index](boxes[rows])
                if corners is not None:
                    corners[rows] = transform_points(transforms[index], corners[rows])
    fitted = replace(split.objects, boxes=boxes, areas=areas, corners=corners)
    return replace(split, sizes=sizes, objects=fitted, truth=fitted), transforms


def transform_points(transform: Transform, points: np.ndarray) -> np.ndarray:
    """Apply `transform` to (..., 2) `points`."""
    return transform(np.tile(points.reshape(-1, 2), 2))[:, :2].reshape(points.shape)


def fit_oriented_boxes(split: Split, corners: np.ndarray, diagnostics: Diagnostics) -> Split:
    """Replace the boxes by the smallest rectangles around `corners`, and leave out those without area in the image.

    They are not clipped, because a clipped rectangle is no longer a rectangle.
    """
    corners, image_indices = corners.clip(-MAX_IMAGE_SIDE, MAX_IMAGE_SIDE), split.objects.image_indices
    boxes = fit_rectangles(corners).astype(np.float32)
    limits = np.where(split.sizes > 0, split.sizes, MAX_IMAGE_SIDE)[image_indices, ::-1]
    has_area = boxes[:, 3] > _MIN_SIDE
    outside = np.flatnonzero(((boxes[:, :2] <= 0) | (boxes[:, :2] >= limits)).any(1))  # by their centers
    has_area[outside] &= compute_areas(clip_polygons(get_corners(boxes[outside]) / limits[outside, None])) > 0
    # A stated area is that of a mask or of the hull, whereas a detection's area is that of its box.
    objects = replace(split.objects, boxes=boxes, areas=np.full(len(boxes), np.nan), corners=corners)
    objects = _drop_degenerate(split, objects, has_area, diagnostics)
    return replace(split, objects=objects, truth=objects)


def clip_boxes(split: Split, diagnostics: Diagnostics, *, scores_unclipped: bool) -> Split:
    """Clip boxes to their images, where the size is known, and leave out those with zero area."""
    original = split.objects
    limits = np.where(split.sizes > 0, split.sizes, MAX_IMAGE_SIDE).astype(np.float32)
    boxes = np.empty(original.boxes.shape, np.float32)
    outside, image_indices = np.zeros(len(boxes), bool), original.image_indices
    limits, tolerance = np.tile(limits[:, ::-1], 2), _ROUNDING * split.sizes.max(axis=1)
    for rows in (slice(start, start + _CHUNK_SIZE) for start in range(0, len(boxes), _CHUNK_SIZE)):
        chunk_limits = limits.take(image_indices[rows], 0)
        boxes[rows] = inside = original.boxes[rows].clip(0, chunk_limits)
        outside[rows] = (
            reduce(np.maximum, np.abs(original.boxes[rows] - inside).T) > tolerance[image_indices[rows]]
        )
    has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    if (is_clipped := outside & has_area).any():
        diagnostics.add_count(
            "clipped", split.get_path(image_indices[is_clipped.argmax()]), int(is_clipped.sum())
        )
    objects = _drop_degenerate(split, replace(original, boxes=boxes), has_area, diagnostics)
    return replace(split, objects=objects, truth=original if scores_unclipped else objects)


def _drop_degenerate(
    split: Split, objects: Annotations, has_area: np.ndarray, diagnostics: Diagnostics
) -> Annotations:
    """Return the `objects` of `split` where (G,) `has_area` is True, and count the others."""
    if has_area.all():
        return objects
    image_indices = objects.image_indices
    diagnostics.add_count("flat", split.get_path(image_indices[has_area.argmin()]), int((~has_area).sum()))
    counts = np.bincount(image_indices[has_area], minlength=len(split))
    return objects.select_rows(np.flatnonzero(has_area), counts)


def _rotate_upright(orientation: int, height: int, width: int, boxes: np.ndarray) -> np.ndarray:
    """Transform (n, 4) `boxes` on the stored pixels of `orientation` 5 to 8 to the upright `height` x `width` image."""
    y1, x1, y2, x2 = boxes.T
    if orientation in (6, 7):
        x1, x2 = width - x2, width - x1
    if orientation in (7, 8):
        y1, y2 = height - y2, height - y1
    return np.stack([x1, y1, x2, y2], axis=1)
