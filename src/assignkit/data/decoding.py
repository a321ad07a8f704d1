"""Low-level image decoding: EXIF orientation, page count, and samples at full bit depth."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError, features

from assignkit.errors import InputError

MAX_PIXELS = 178_956_970  # Pillow's own limit
# An allowlist, which excludes the decoders that start another program, such as the EPS decoder.
_DECODERS = ["JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "JPEG2000", "PPM"]
if "avif" in features.modules:  # From Pillow 11.2 on.
    _DECODERS.append("AVIF")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_MAX_HEADER_BYTES = 1 << 20
_TIFF_PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType
_16_BIT_COLOR = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # raw modes of which Pillow keeps the high byte


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """Open an image lazily. Any error inside the block becomes an `InputError` that names `path`."""
    try:
        with _open_ignoring_corrupt_exif(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InputError(
            f"{path}: not an image, or one in a format that cannot be read, such as HEIC or a TIFF with "
            "float64 samples, several float bands or over four bands. Convert it to JPEG or PNG."
        ) from None
    except Image.DecompressionBombError:
        raise InputError(f"{path}: exceeds the limit of {MAX_PIXELS:,} pixels. Cut it into tiles.") from None
    except Exception as error:  # Each decoder has its own error types for a corrupt file.
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read this image ({reason}). Replace or remove it.") from None


def _open_ignoring_corrupt_exif(path: str | Path) -> Image.Image:
    """Open an image. If Pillow rejects the file, retry without its EXIF data.

    Pillow rejects a JPEG with a corrupt resolution in its EXIF segment, and a PNG with a wrong CRC in a chunk.
    """
    try:
        return Image.open(path, formats=_DECODERS)
    except UnidentifiedImageError:
        with Path(path).open("rb") as file:
            header = file.read(_MAX_HEADER_BYTES)
            if header.startswith(_JPEG_SIGNATURE) and (start := header.find(b"Exif\0\0")) > 0:
                # The segment has a marker and a length, which counts its own 2 bytes.
                end = start - 2 + int.from_bytes(header[start - 2 : start])
                exif = header[start:end]
            elif header.startswith(_PNG_SIGNATURE) and (start := header.find(b"eXIf")) > 0:
                exif_end = start + 4 + int.from_bytes(header[start - 4 : start])
                exif, end = header[start + 4 : exif_end], exif_end + 4
            else:
                raise
            file.seek(end)
            image = Image.open(io.BytesIO(header[: start - 4] + file.read()), formats=_DECODERS)
    image.info["exif"] = exif  # Its orientation may still be readable.
    return image


def read_orientation(image: Image.Image, path: str | Path) -> int:
    """Return the EXIF orientation, 1 to 8, without decoding pixels. It is 1 if the EXIF data is corrupt."""
    try:
        if image.format == "PNG" and "exif" not in image.info and (exif := _read_png_exif(path)):
            image.info["exif"] = exif
        # The base method reads only the header; PNG's override would decode all the pixels first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # The EXIF parser has many error types and no common base.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _read_png_exif(path: str | Path) -> bytes | None:
    """Return the eXIf chunk. It may follow the pixel data, where `Image.open` stops reading."""
    with Path(path).open("rb", buffering=0) as file:
        file.seek(len(_PNG_SIGNATURE))
        while len(header := file.read(8)) == 8:
            length, chunk_type = struct.unpack(">I4s", header)
            if chunk_type == b"eXIf":
                return file.read(length)
            if chunk_type == b"IEND":
                break
            file.seek(length + 4, os.SEEK_CUR)  # the data and its CRC
    return None


def check_single_page(image: Image.Image, path: str | Path) -> None:
    """Raise if reading only the first page or frame would drop content.

    The previews, masks and pyramid levels of a TIFF repeat its first page. So do the further images that
    cameras put into a JPEG.
    """
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    page_count = _count_tiff_pages(image) if image.format == "TIFF" else getattr(image, "n_frames", 1)
    if page_count > 1:
        raise InputError(
            f"{path}: has {page_count} pages or frames, expected 1. Save each as its own image, or merge "
            "them into one gray or RGB image."
        )


def _count_tiff_pages(image: Image.Image) -> int:
    size, page_count = (image.height, image.width), 0
    for page in ImageSequence.Iterator(image):
        subfile_type = getattr(page, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0)
        is_pyramid_level = 2 * page.width <= size[1] + 1 and is_scaled_copy(size, page.height, page.width)
        page_count += not (subfile_type & _TIFF_PREVIEW_OR_MASK or is_pyramid_level)
    image.seek(0)
    return page_count


def is_scaled_copy(size: tuple[int, int], height: int, width: int) -> bool:
    """Return whether (`height`, `width`) has the aspect ratio of `size`, to within a pixel of the smaller."""
    return abs(size[0] * width - size[1] * height) <= max(*size, height, width)


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether an image that is not loaded yet stores more than 8 bits per sample."""
    return image.mode[0] in "IF" or _match_16_bit_color(image) is not None


def read_samples(image: Image.Image, path: str | Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Decode an image with `has_high_bit_depth`. Return its (H, W, 1 or 3) samples and any 8-bit alpha."""
    match = _match_16_bit_color(image)
    if match is None:
        return np.asarray(image)[..., None], None
    # Pillow has no 16-bit color modes. Decoding the file again with the opposite byte order gives the low bytes.
    bands, byte_order = match.groups()
    high_bytes = np.asarray(image)
    with open_image(path) as reopened:
        is_gray = bands == "LA"  # Its four bytes per pixel are read as they are: the second is the low one.
        raw_mode = "RGBA" if is_gray else f"{bands};16{'L' if byte_order == 'B' else 'B'}"
        _set_raw_mode(reopened, raw_mode)
        low_bytes = np.asarray(reopened)[..., slice(1, 2) if is_gray else slice(3)]
    samples = high_bytes[..., : low_bytes.shape[2]].astype(np.uint16) << 8 | low_bytes
    return samples, high_bytes[..., 3] if image.mode == "RGBA" else None


def _match_16_bit_color(image: Any) -> re.Match[str] | None:
    if not getattr(image, "tile", None):  # An image that is not from a file has no tiles.
        return None
    arguments = image.tile[0].args
    return _16_BIT_COLOR.fullmatch(str(arguments[0] if isinstance(arguments, tuple) else arguments))


def _set_raw_mode(image: Any, raw_mode: str) -> None:
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
