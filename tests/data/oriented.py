"""Oriented boxes for tests: random ones, Shapely's polygons of them, and label files."""

import numpy as np
import shapely
from PIL import Image, ImageDraw
from shapely import affinity

from tests.data.files import write_text


def sample_boxes(rng, count, extent=200, sides=(4, 60)):
    """Return (count, 5) oriented boxes with any angle and side order."""
    columns = rng.uniform(0, extent, (count, 2)), rng.uniform(*sides, (count, 2)), rng.uniform(-4, 4, count)
    return np.column_stack(columns)


def to_polygon(box):
    x, y, width, height, angle = map(float, box)
    upright = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return affinity.rotate(upright, angle, (x, y), use_radians=True)


def list_corners(box):
    return shapely.get_coordinates(to_polygon(box))[:4]


def compute_polygon_iou(first, second):
    intersection = shapely.intersection(first, second, grid_size=1e-9).area
    return intersection / (first.area + second.area - intersection)


def format_dota_row(box, name="car", flag=0):
    return " ".join([*(f"{value:.4f}" for value in list_corners(box).ravel()), name, str(flag)])


def write_dota_image(directory, stem, boxes, size=(128, 96)):
    """Write a black image of `size` (width, height) with white `boxes`, and its DOTA file."""
    image = Image.new("L", (size[0] * 4, size[1] * 4))
    for box in boxes:
        ImageDraw.Draw(image).polygon((list_corners(box) * 4 - 0.5).ravel().tolist(), 255)
    (directory / "images").mkdir(parents=True, exist_ok=True)
    image.reduce(4).save(directory / f"images/{stem}.png")
    write_text(directory / f"labelTxt/{stem}.txt", "\n".join(map(format_dota_row, boxes)))
