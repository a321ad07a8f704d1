"""Writers of minimal datasets, and settings that train on them quickly."""

import json
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
from PIL import Image

from tests.tiny import TINY

WIDTH, HEIGHT = 64, 48
BOX_A, BOX_B = (8, 6, 32, 24), (36, 24, 56, 42)  # pixel xyxy
CAT, DOG = ("cat", BOX_A), ("dog", BOX_B)
SETTINGS = TINY | {"quiet": True}


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding=encoding)


def create_pixels(background, foreground, dtype=np.uint8):
    """Return a (HEIGHT, WIDTH) array with `foreground` inside BOX_A and `background` elsewhere."""
    pixels = np.full((HEIGHT, WIDTH), background, dtype)
    pixels[BOX_A[1] : BOX_A[3], BOX_A[0] : BOX_A[2]] = foreground
    return pixels


def write_image(path):
    """Write an image whose noise is seeded by `path.name`, so that different names have different content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(path.name.encode())).integers(30, size=(HEIGHT, WIDTH), dtype=np.uint8)
    Image.fromarray(create_pixels(40, 220) + noise).convert("RGB").save(path)


def create_samples(prefix, image_count, *objects):
    """Return {image stem: [(class name, box), ...]} with the same `objects` in every image."""
    return {f"{prefix}{index}": sorted(objects) for index in range(image_count)}


def write_coco(path, image_directory, samples, classes=("cat", "dog")):
    """Write `samples` as a COCO file and its images. Image and category ids count from 1."""
    images, annotations = [], []
    for image_id, (stem, objects) in enumerate(samples.items(), 1):
        write_image(image_directory / f"{stem}.jpg")
        images.append({"id": image_id, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT})
        for name, (x1, y1, x2, y2) in objects:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": classes.index(name) + 1}
            annotations.append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0})
    categories = [{"id": index, "name": name} for index, name in enumerate(classes, 1)]
    write_text(path, json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def write_coco_dataset(root):
    write_coco(root / "train.json", root / "images", create_samples("a", 4, CAT, DOG))
    write_coco(root / "val.json", root / "images", create_samples("v", 2, CAT, DOG))
    return root


@contextmanager
def edit_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def format_yolo_row(class_id, box):
    x1, y1, x2, y2 = box
    return f"{class_id} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} {(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}"


def write_yolo(image_directory, label_directory, samples, classes=("cat", "dog")):
    for stem, objects in samples.items():
        write_image(image_directory / f"{stem}.jpg")
        rows = [format_yolo_row(classes.index(name), box) for name, box in objects]
        write_text(label_directory / f"{stem}.txt", "\n".join(rows) + "\n")


def write_yolo_dataset(root, samples):
    write_yolo(root / "images", root / "labels", samples)
    write_text(root / "classes.txt", "cat\ndog\n")


def run_command(*arguments):
    command = [sys.executable, "-m", "assignkit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
