"""Finding and decoding images. The format is detected from a file's content, not from its suffix."""

import math
import os
from pathlib import Path

from PIL import Image

from assignkit.data.decoding import (
    check_single_page,
    is_scaled_copy,
    open_image,
    read_orientation,
)
from assignkit.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat, convert_to_rgb
from assignkit.errors import InputError

_SUPPORTED_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm"),
)
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl")  # Listed so that such images are reported and not skipped.
EXIF_TRANSPOSES = {  # The transpose that applies each EXIF orientation to the stored pixels.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_image(name: str) -> bool:
    """Return whether the file `name` has an image suffix."""
    return name.lower().endswith(_SUPPORTED_SUFFIXES + _UNSUPPORTED_SUFFIXES)


def lacks_decoder(name: str) -> bool:
    """Return whether the file `name` has the suffix of an unsupported image format."""
    return name.lower().endswith(_UNSUPPORTED_SUFFIXES)


def list_files(directory: Path) -> list[str]:
    """Return every file under `directory`, sorted. Follows symlinks except cycles, and skips hidden names."""
    files: list[str] = []
    pending = [(str(directory), frozenset[str]())]
    while pending:
        current, ancestors = pending.pop()
        real_path = os.path.realpath(current)
        if real_path in ancestors or not os.access(current, os.R_OK):
            continue
        with os.scandir(current) as entries:
            for entry in entries:
                if entry.name.startswith((".", "__MACOSX")):
                    continue
                if entry.is_dir():
                    pending.append((entry.path, ancestors | {real_path}))
                else:
                    files.append(entry.path)
    return sorted(files)


def list_images(directory: Path) -> list[str]:
    """Return every image under `directory`, sorted, except unsupported files that have a converted copy."""
    images = list(filter(is_image, list_files(directory)))
    if not any(map(lacks_decoder, images)):
        return images
    converted = {image.rpartition(".")[0] for image in images if not lacks_decoder(image)}
    return [image for image in images if not (lacks_decoder(image) and image.rpartition(".")[0] in converted)]


def find_images(path: str | Path) -> list[Path]:
    """Return `[path]` for a file, or the sorted images under a directory. Raises `InputError` if there are none."""
    path = Path(path)
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: no such file or directory.")
    images = [Path(file) for file in list_files(path) if is_image(file)]
    if not images:
        raise InputError(
            f"{path}: no images in this directory (looked for {', '.join(_SUPPORTED_SUFFIXES)})."
        )
    return images


def read_header(path: str | Path) -> tuple[int, int, int]:
    """Return the upright height and width of an image and its EXIF orientation (1 to 8), without decoding it."""
    with open_image(path) as image:
        orientation = read_orientation(image, path)
        return *_get_upright_size(image, orientation), orientation


def read_image(
    path: str | Path,
    min_long_side: int | None = None,
    *,
    pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT,
    expected_size: tuple[int, int] | None = None,
) -> Image.Image:
    """Return an upright 8-bit RGB image.

    Args:
        min_long_side: Lets a JPEG be decoded at a half, a quarter or an eighth of its size, which is faster,
            provided that its longer side keeps at least this many pixels.
        expected_size: The (height, width) that its annotations refer to. Callers normalize boxes by that
            size, so a scaled copy is accepted. Any other size raises `InputError`.
    """
    with open_image(path) as stored:
        orientation = read_orientation(stored, path)
        if not pixel_format.legacy:
            check_single_page(stored, path)
        if expected_size is not None:
            _check_size(path, _get_upright_size(stored, orientation), expected_size, orientation)
        if min_long_side is not None:
            scale = min_long_side / max(stored.size)
            stored.draft(None, (math.ceil(stored.width * scale), math.ceil(stored.height * scale)))
        transpose = None if stored.format == "TIFF" else EXIF_TRANSPOSES.get(orientation)
        image = convert_to_rgb(stored, path, pixel_format)
    return image if transpose is None else image.transpose(transpose)


def read_resized(
    path: str | Path, size: tuple[int, int], pixel_format: PixelFormat, expected_size: tuple[int, int]
) -> Image.Image:
    """Return `read_image` resized to `size` (height, width), with antialiasing."""
    image = read_image(path, max(size), pixel_format=pixel_format, expected_size=expected_size)
    return image.resize(size[::-1], Image.Resampling.BILINEAR)


def _get_upright_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    # Pillow transposes a TIFF itself, and reports its upright size.
    return image.size if orientation >= 5 and image.format != "TIFF" else (image.height, image.width)


def _check_size(
    path: str | Path, size: tuple[int, int], expected_size: tuple[int, int], orientation: int
) -> None:
    if not is_scaled_copy(expected_size, *size):
        rotation = f" after its EXIF orientation {orientation} is applied" if orientation >= 5 else ""
        raise InputError(
            f"{path}: the image is {size[1]}x{size[0]}{rotation}, but its annotations state "
            f"{expected_size[1]}x{expected_size[0]}, so its boxes would be misplaced. Correct its size and its "
            "boxes in the annotations, or restore the original image."
        )
