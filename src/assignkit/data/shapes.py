"""The synthetic demo dataset. Its boxes are mostly background, so the choice of positive priors matters.

A ring is empty at its center, a crescent is off-center in its box, a thin diagonal bar covers little of its box,
and a dot may contain no anchor point. The disc is the easy case, for comparison.
"""

import colorsys
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from assignkit.data.masks import Mask
from assignkit.errors import InputError

# The range of each shape's radius, as a fraction of the image's side.
_RADII = {
    "ring": (0.08, 0.2),
    "crescent": (0.09, 0.2),
    "bar": (0.11, 0.24),
    "dot": (0.018, 0.028),
    "disc": (0.06, 0.13),
}
CLASSES = list(_RADII)
_MIN_IMAGE_SIZE = 64


def draw_dataset(
    folder: str | Path, *, train: int = 400, val: int = 60, size: int = 192, seed: int = 0
) -> Path:
    """Write a synthetic dataset in COCO format, with masks, and return its directory.

    Args:
        folder: The output directory.
        train: The number of training images.
        val: The number of validation images.
        size: The side of each square image, in pixels.
    """
    if size < _MIN_IMAGE_SIZE or min(train, val) < 1:
        raise InputError(
            f"The demo set needs a size of at least {_MIN_IMAGE_SIZE} and an image in each split, "
            f"got size={size}, train={train}, val={val}."
        )
    directory = Path(folder)
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, start=1)]
    for split, ids in (("train", range(1, train + 1)), ("val", range(train + 1, train + val + 1))):
        for name in (split, "annotations"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        images, annotations = [], list[dict[str, object]]()
        for image_id in ids:
            image, objects = _draw_image(np.random.default_rng([seed % 2**64, image_id]), size)
            name = f"{image_id:05d}.jpg"
            image.save(directory / split / name, quality=95, subsampling=0)
            images.append({"id": image_id, "file_name": name, "width": size, "height": size})
            for record in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": image_id, **record})
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / "annotations" / f"instances_{split}.json").write_bytes(msgspec.json.encode(content))
    return directory


def _draw_image(rng: np.random.Generator, size: int) -> tuple[Image.Image, list[dict[str, object]]]:
    """Return an image and its COCO annotations. The shapes do not touch, but their boxes may overlap."""
    canvas = _draw_background(rng, size)
    is_occupied = np.zeros((size, size), bool)
    objects: list[dict[str, object]] = []
    labels = rng.integers(len(CLASSES), size=rng.integers(5, 10))
    for label in sorted(labels.tolist(), key=lambda label: -_RADII[CLASSES[label]][1]):
        distance = _compute_signed_distance(CLASSES[label], rng.uniform(*_RADII[CLASSES[label]]) * size, rng)
        side = len(distance)
        for top, left in rng.integers(size - side + 1, size=(12, 2)).tolist():
            window = np.s_[top : top + side, left : left + side]
            if (is_occupied[window] & (distance < 3)).any():
                continue
            mask = distance < 0
            is_occupied[window] |= mask
            alpha = (0.5 - distance).clip(0, 1)[..., None]
            color = _convert_hsv_to_rgb(rng.random(), rng.uniform(0.4, 0.8), rng.uniform(0.9, 1))
            canvas[window] += alpha * (color - canvas[window])
            ys, xs = np.nonzero(mask)
            box = [left + xs.min(), top + ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1]
            objects.append(
                {
                    "category_id": label + 1,
                    "bbox": list(map(int, box)),
                    "area": len(xs),
                    "iscrowd": 0,
                    "segmentation": Mask.from_pixels((size, size), mask, left, top).to_coco(),
                }
            )
            break
    return Image.fromarray(canvas.clip(0, 255).astype(np.uint8)), objects


def _compute_signed_distance(shape: str, radius: float, rng: np.random.Generator) -> np.ndarray:
    """Return a square patch of pixel distances to the edge of a randomly rotated `shape`, negative inside it."""
    half = int(radius) + 4
    y, x = np.mgrid[-half : half + 1, -half : half + 1]
    diagonal = rng.choice([-1, 1]) * rng.uniform(0.45, np.pi / 2 - 0.45)
    angle = diagonal if shape == "bar" else rng.uniform(0, 2 * np.pi)
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    disc = np.hypot(x, y) - radius
    stroke = max(radius * rng.uniform(0.06, 0.1), 1.2)
    match shape:
        case "ring":
            return np.abs(disc + 1.3 * stroke) - 1.3 * stroke
        case "crescent":
            cutout = np.hypot(along - radius * rng.uniform(0.3, 0.45), across) - 0.88 * radius
            return np.maximum(disc, -cutout)
        case "bar":
            beyond_end = np.abs(along) - radius + stroke
            return np.hypot(beyond_end.clip(0), across) - stroke
    return disc


def _draw_background(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return a (size, size, 3) float image: a dark gradient of similar hues, with Gaussian noise."""
    hue = rng.uniform(0.45, 0.95)
    grid_colors = [
        _convert_hsv_to_rgb(hue + rng.normal(0, 0.06), rng.uniform(0.4, 0.7), rng.uniform(0.14, 0.4))
        for _ in range(9)
    ]
    coarse = Image.fromarray(np.array(grid_colors, np.uint8).reshape(3, 3, 3))
    gradient = np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))
    return gradient + rng.normal(0, 2, (size, size, 1))


def _convert_hsv_to_rgb(hue: float, saturation: float, value: float) -> np.ndarray:
    return 255 * np.array(colorsys.hsv_to_rgb(hue % 1, saturation, value))
