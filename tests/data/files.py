"""Writers of small datasets from raw records, for the readers' tests."""

import json

import numpy as np
import pytest
from PIL import Image

from assignkit.data import read_dataset
from assignkit.errors import InputError


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_patch_image(path, size=(100, 80), orientation=None):
    """Write a black image of `size` (width, height), with a white patch at xyxy [10, 20, 40, 30] before EXIF."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image, exif = Image.new("RGB", size), Image.Exif()
    image.paste("white", (10, 20, 40, 30))
    if orientation:
        exif[0x0112] = orientation
    image.save(path, exif=exif)
    return path


def write_coco_records(path, images=({},), annotations=({},), categories=({"id": 1, "name": "cat"},)):
    """Write a COCO file. Each record is a default one, updated with the given fields."""
    image = {"id": 1, "file_name": "a.jpg", "width": 100, "height": 80}
    annotation = {"image_id": 1, "category_id": 1, "bbox": [10, 20, 30, 10]}
    content = {
        "images": [image | fields for fields in images],
        "annotations": [annotation | fields for fields in annotations],
        "categories": list(categories),
    }
    return write_text(path, json.dumps(content, ensure_ascii=False))


def format_object_element(box=(11, 21, 40, 30), name="cat", extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object>{extra}<name>{name}</name><bndbox>{corners}</bndbox></object>"


def write_voc_elements(path, *elements):
    return write_text(path, f"<annotation>{''.join(elements or [format_object_element()])}</annotation>")


def get_boxes(split):
    return np.round(split.boxes.astype(float), 3).tolist()


def get_file_names(dataset):
    return {name: [sample.path.name for sample in split] for name, split in dataset.splits.items()}


def get_read_error(path):
    """Return the message of the `InputError` that reading `path` raises."""
    with pytest.raises(InputError) as caught:
        read_dataset(path)
    return str(caught.value)
