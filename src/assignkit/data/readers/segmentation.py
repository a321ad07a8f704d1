"""Converting an annotation's segmentation, polygons or RLE, to a mask on the upright image."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from assignkit.data.dataset import Split, Strings
from assignkit.data.decoding import MAX_PIXELS, is_scaled_copy
from assignkit.data.images import EXIF_TRANSPOSES, read_header
from assignkit.data.masks import Mask
from assignkit.data.readers.diagnostics import Diagnostics
from assignkit.data.readers.geometry import Transform, Transforms, transform_points
from assignkit.data.readers.text import quote_truncated

_FULL_IMAGE = np.array([0, 0, 1, 1])
_MAX_COORDINATE = 4  # In units of the image's long side. Rasterization time is linear in edge length.


class _Runs(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


_DECODER = msgspec.json.Decoder(_Runs | list[list[float] | float] | None, strict=False)


def rasterize_masks(split: Split, transforms: Transforms, diagnostics: Diagnostics) -> Split:
    """Return `split` with the JSON in its `masks` converted to RLE, after applying each image's `transforms`."""
    segmentations = split.objects.masks
    if segmentations is None or not segmentations.buffer:
        return split
    runs = [b""] * len(split.labels)
    for row, image in enumerate(split.objects.image_indices.tolist()):
        path, size = split.get_path(image), tuple(split.sizes[image].tolist())
        try:
            if (text := segmentations[row]) and all(size):
                runs[row] = _rasterize_mask(text, size, transforms.get(image), path).runs
        except ValueError as error:
            problem = (
                f"its segmentation {quote_truncated(text.decode(errors='replace'))} is not valid ({error})"
            )
            diagnostics.mask_errors.append(f"{path}, object {row - split.offsets[image] + 1}: {problem}.")
    objects = replace(split.objects, masks=Strings.from_iterable(runs))
    return replace(split, objects=objects, truth=objects)


def _rasterize_mask(text: bytes, size: tuple[int, int], transform: Transform | None, image: Path) -> Mask:
    segmentation = _DECODER.decode(text)
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"its image has more than {MAX_PIXELS:,} pixels")
    if isinstance(segmentation, _Runs):
        mask = _decode_runs(segmentation)
        return mask if mask.size == size else _fit_mask(mask, size, image)
    parts, polygons = segmentation or [], []
    for part in parts if all(isinstance(part, list) for part in parts) else [parts]:
        points = np.array(part, float)
        if len(points) % 2:
            raise ValueError("a polygon must be pairs of x and y")
        if len(points) >= 6:
            points = transform_points(transform, points) if transform else points
            if not np.abs(points).max() <= _MAX_COORDINATE * max(size):
                raise ValueError(f"a corner lies far outside the image of {size[1]}x{size[0]}")
            polygons.append(points.tolist())
    return Mask.from_polygons(size, polygons)


def _decode_runs(runs: _Runs) -> Mask:
    (height, width), counts = runs.size, runs.counts
    if min(runs.size) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"its size must be a height and a width of up to {MAX_PIXELS:,} pixels")
    lengths = (
        Mask(runs.size, counts.encode()).decode_lengths().tolist() if isinstance(counts, str) else counts
    )
    if sum(lengths) != height * width or min(lengths) < 0:
        raise ValueError(f"its runs do not add up to its size of {width}x{height}")
    return Mask.from_lengths(runs.size, lengths)


def _fit_mask(mask: Mask, size: tuple[int, int], image: Path) -> Mask:
    """Return `mask` for an image of `size`, if it was encoded before the EXIF rotation or at another scale."""
    orientation = read_header(image)[2] if image.is_file() else 1
    if orientation >= 5 and mask.size == size[::-1]:
        stored = Image.fromarray(mask.sample_window(_FULL_IMAGE, mask.size).astype(np.uint8))
        pixels = np.asarray(stored.transpose(EXIF_TRANSPOSES[orientation]), bool)
    elif is_scaled_copy(mask.size, *size):
        pixels = mask.sample_window(_FULL_IMAGE, size)
    else:
        raise ValueError(f"it is {mask.size[1]}x{mask.size[0]}, but the image is {size[1]}x{size[0]}")
    return Mask.from_pixels(size, pixels)
