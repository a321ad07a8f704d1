"""The conversion of an image's samples to 8-bit RGB. It is chosen once per dataset and stored in the run."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct
from PIL import Image

from assignkit.data.decoding import has_high_bit_depth, open_image, read_samples
from assignkit.errors import InputError

Range = tuple[float, float]
_BACKGROUNDS = (128, 255, 0)  # gray values behind transparent pixels, in order of preference
_MIN_BACKGROUND_CONTRAST = 40
_MAX_HIDDEN_FRACTION = 0.1  # of the visible pixels may have a contrast below `_MIN_BACKGROUND_CONTRAST`
_NOMINAL_MAXIMA = {"integer": (255, 65535), "float": (1, 255)}
_NO_DATA_VALUES = (-9999, -32767, -32768, -(2**31), 2**31, 2**32)  # and int32's limits, rounded to float32
_NO_DATA_MAGNITUDE = 9e19  # GIS programs and climate models mark missing samples with 1e20 or more.
_FILL_VALUES = (0, 65535, -999, -99999)  # Padding or saturation in some images, and ordinary data in others.
_MAX_FILL_EXPANSION = 8  # The maximum factor by which `_FILL_VALUES` may widen a range.
_GDAL_NO_DATA_TAG = 42113
_OUTLIER_MARGIN = 0.25
_MAX_SAMPLED_FILES = 1000
_MAX_SAMPLED_PIXELS = 300_000_000


class PixelFormat(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How samples of more than 8 bits are scaled.

    Args:
        integer_range: The values that map to 0 and 255 in images with 16-bit or 32-bit integer samples.
            None if the training set has no such image: each one is then scaled by its own range.
        float_range: The same for float samples.
        legacy: Read images as runs of format 1 were trained on them: the high byte of 16 bits, floats from 0
            to 1 or 255, no alpha channel, and only the first page.
    """

    integer_range: Range | None = None
    float_range: Range | None = None
    legacy: bool = False


DEFAULT_PIXEL_FORMAT = PixelFormat()


def choose_pixel_format(files: Sequence[bytes | str | Path] | np.ndarray) -> PixelFormat:
    """Return the format whose ranges cover a fixed random sample of `files`."""
    ranges: dict[str, list[Range]] = {"integer": [], "float": []}
    pixel_count = 0
    for index in np.random.default_rng(0).permutation(len(files))[:_MAX_SAMPLED_FILES].tolist():
        path = os.fsdecode(files[index])
        with suppress(InputError), open_image(path) as image:  # The loader reports unreadable files.
            if has_high_bit_depth(image) and pixel_count < _MAX_SAMPLED_PIXELS:
                pixel_count += image.width * image.height
                values, _ = _read_values(image, path)
                if (value_range := _measure_range(values)) is not None:
                    ranges[_get_sample_type(image)].append(value_range)
    integer_range, float_range = (
        _merge_ranges(each, sample_type) if each else None for sample_type, each in ranges.items()
    )
    return PixelFormat(integer_range=integer_range, float_range=float_range)


def describe_pixel_format(pixel_format: PixelFormat) -> dict[str, Range | int | None]:
    """Return the ranges and the usual background of transparent pixels, for the metadata of an export."""
    if pixel_format.legacy:  # Rounding in this integer range gives the high byte.
        return {"integer_range": (127.5, 127.5 + 255 * 256), "float_range": (0, 1), "background": None}
    return {
        "integer_range": pixel_format.integer_range,
        "float_range": pixel_format.float_range,
        "background": _BACKGROUNDS[0],
    }


def convert_to_rgb(image: Image.Image, path: str | Path, pixel_format: PixelFormat) -> Image.Image:
    """Decode the opened `image` to 8-bit RGB."""
    if pixel_format.legacy:
        image = _convert_legacy(image)
    else:
        if has_high_bit_depth(image):
            image = _scale_to_8_bits(image, path, pixel_format)
        if image.has_transparency_data:
            image = _composite_on_background(image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _get_sample_type(image: Image.Image) -> str:
    return "float" if image.mode == "F" else "integer"


def _read_values(image: Image.Image, path: str | Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `read_samples` in float32, with NaN in place of the values that mark missing data."""
    declared = getattr(image, "tag_v2", {}).get(_GDAL_NO_DATA_TAG, "nan")
    samples, alpha = read_samples(image, path)
    values = samples.astype(np.float32)
    no_data = np.array([*_NO_DATA_VALUES, float(declared)])
    values[np.isin(values, no_data) | (np.abs(values) >= _NO_DATA_MAGNITUDE)] = np.nan
    return values, alpha


def _measure_range(values: np.ndarray) -> Range | None:
    """Return the range of (H, W, C) `values` without isolated outliers; None if all are NaN.

    A hot or dead pixel must not compress the range, but a small object must stay inside it. Percentiles
    cannot tell them apart, so the range is that of the values which a whole 2x2 block reaches, plus a margin.
    A region of one of `_FILL_VALUES` far from the other values is an outlier too.
    """
    low, high = _get_extrema(values, values)
    if np.isnan(low):
        return None
    block_low, block_high = _get_block_extrema(values)
    if (is_fill := np.isin(values, _FILL_VALUES)).any():
        data_low, data_high = _get_block_extrema(np.where(is_fill, np.nan, values))
        if 0 < _MAX_FILL_EXPANSION * (data_high - data_low) < block_high - block_low:
            block_low, block_high = data_low, data_high
    if not block_high > block_low:
        return low, high
    margin = _OUTLIER_MARGIN * (block_high - block_low)
    return max(low, block_low - margin), min(high, block_high + margin)


def _get_block_extrema(values: np.ndarray) -> Range:
    return _get_extrema(_reduce_blocks(np.maximum, values), _reduce_blocks(np.minimum, values))


def _reduce_blocks(function: Callable[..., np.ndarray], values: np.ndarray) -> np.ndarray:
    """Reduce each 2 x 2 block of `values` with the binary `function`."""
    rows = function(values[1:], values[:-1])
    return function(rows[:, 1:], rows[:, :-1])


def _get_extrema(for_minimum: np.ndarray, for_maximum: np.ndarray) -> Range:
    """Return the minimum of `for_minimum` and the maximum of `for_maximum` without NaN; NaN if no value remains."""
    return (
        float(np.fmin.reduce(for_minimum, None, initial=np.nan)),
        float(np.fmax.reduce(for_maximum, None, initial=np.nan)),
    )


def _merge_ranges(ranges: Sequence[Range], sample_type: str) -> Range:
    """Return the union of `ranges`, or the nominal range of `sample_type` if the union fills half of that."""
    low, high = min(each[0] for each in ranges), max(each[1] for each in ranges)
    for maximum in _NOMINAL_MAXIMA[sample_type]:
        if low >= 0 and high <= maximum and (low == high or 2 * (high - low) >= maximum):
            return 0.0, float(maximum)
    return (low, high) if high > low else (low - abs(low), high + abs(high))


def _scale_to_8_bits(image: Image.Image, path: str | Path, pixel_format: PixelFormat) -> Image.Image:
    sample_type = _get_sample_type(image)
    values, alpha = _read_values(image, path)
    value_range = pixel_format.float_range if sample_type == "float" else pixel_format.integer_range
    low, high = _get_extrema(values, values)
    # An image that lies entirely outside the dataset's range would be blank.
    if value_range is None or (low < high and (low >= value_range[1] or high <= value_range[0])):
        value_range = _merge_ranges([_measure_range(values) or (0, 0)], sample_type)
    scaled = (values - value_range[0]) * (255 / (value_range[1] - value_range[0]))
    pixels = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
    result = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if alpha is not None:
        result.putalpha(Image.fromarray(alpha))
    return result


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite an RGBA `image` on the first of `_BACKGROUNDS` that leaves its visible pixels distinguishable.

    Alpha is relative to its maximum, and a constant alpha is ignored: some programs write 0 or 1 for opaque.
    """
    pixels = np.asarray(image)
    alpha = pixels[..., 3]
    if alpha.min() == alpha.max():
        return image
    opacity = (alpha * np.float32(255 / alpha.max())).round().astype(np.uint8)
    visible = pixels[opacity > 127]
    red, green, blue = visible[:: 1 + len(visible) // 100_000, :3].T.astype(np.int16)
    hidden_fractions = [
        np.mean(np.max([abs(red - gray), abs(green - gray), abs(blue - gray)], 0) < _MIN_BACKGROUND_CONTRAST)
        for gray in _BACKGROUNDS
    ]
    gray = _BACKGROUNDS[np.maximum(hidden_fractions, _MAX_HIDDEN_FRACTION).argmin()]
    background = Image.new("RGB", image.size, (gray,) * 3)
    background.paste(image.convert("RGB"), mask=Image.fromarray(opacity))
    return background


def _convert_legacy(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        return Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image  # Pillow warns on transparent P to RGB.
