"""Conversion of PIL images, NumPy arrays and tensors to the upright 8-bit RGB that a model takes."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from assignkit.data.pixel_format import PixelFormat, convert_to_rgb
from assignkit.errors import InputError

type MemoryImage = Image.Image | np.ndarray | Tensor

_CHANNEL_COUNTS = (1, 3, 4)
_ROUNDING_MARGIN = 0.01  # A resized float image may exceed 1 by a rounding error.


def convert_image(image: MemoryImage, pixel_format: PixelFormat) -> Image.Image:
    """Return `image` as upright 8-bit RGB, without modifying it.

    Args:
        image: A PIL image, or gray, RGB or RGBA pixels of shape (H, W), (H, W, C) or (C, H, W).
        pixel_format: The scaling of samples with more than 8 bits.
    """
    if isinstance(image, Image.Image):
        if not image.width or not image.height:
            raise InputError(f"An image must not be empty, got the size {image.size}.")
        try:
            return convert_to_rgb(ImageOps.exif_transpose(image), "image", pixel_format)
        except (OSError, ValueError) as error:  # Pillow decodes a file only now.
            raise InputError(f"Cannot decode this PIL image: {error}") from None
    pixels = _convert_to_channels_last(image)
    if pixels.dtype != np.uint8:
        pixels = _convert_to_uint8(pixels, pixel_format)
    gray_or_color = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    return convert_to_rgb(Image.fromarray(gray_or_color), "image", pixel_format)


def _convert_to_channels_last(image: np.ndarray | Tensor) -> np.ndarray:
    """Return (H, W, C) pixels. If both layouts fit, a tensor is (C, H, W) and an array is (H, W, C)."""
    if isinstance(image, Tensor):
        pixels = image.detach().to("cpu", torch.float32 if image.is_floating_point() else None).numpy()
    else:
        pixels = image
    if pixels.size and pixels.dtype.kind in "uif":
        if pixels.ndim == 2:
            return pixels[..., None]
        for axis in ((0, 2) if isinstance(image, Tensor) else (2, 0)) if pixels.ndim == 3 else ():
            if pixels.shape[axis] in _CHANNEL_COUNTS:
                return np.moveaxis(pixels, axis, 2)
    raise InputError(
        "An image must be a non-empty numeric array of shape (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4 "
        f"channels, got {pixels.dtype} of shape {pixels.shape}."
    )


def _convert_to_uint8(pixels: np.ndarray, pixel_format: PixelFormat) -> np.ndarray:
    is_float = pixels.dtype.kind == "f"
    low, high = pixels.min(), pixels.max()
    if (
        pixel_format.float_range if is_float else pixel_format.integer_range
    ) is None and pixels.dtype != np.uint16:
        if low >= -_ROUNDING_MARGIN and high <= 255 * (1 + _ROUNDING_MARGIN):
            scale = 255 if is_float and high <= 1 + _ROUNDING_MARGIN else 1
            return (pixels.astype(np.float32) * scale).round().clip(0, 255).astype(np.uint8)
        if pixels.shape[2] > 1:
            raise InputError(
                f"A color image must have values from 0 to 1 or from 0 to 255, got {low:.4g} to {high:.4g}. "
                "Do not normalize it: the model does that."
            )
    # Pillow supports over 8 bits only for one channel, so the channels are scaled side by side in one gray image.
    plane = np.concatenate(np.moveaxis(pixels[..., :3], 2, 0), 1).astype(np.float32 if is_float else np.int32)
    scaled = np.asarray(convert_to_rgb(Image.fromarray(plane), "image", pixel_format).getchannel(0))
    return np.stack(np.split(scaled, min(3, pixels.shape[2]), 1), 2)
