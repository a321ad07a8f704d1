"""Drawn datasets, each with one planted cause of errors."""

import json

import numpy as np
from PIL import Image, ImageDraw

# For each planted cause: the `Finding.cause` that must come first, and whether it is label assignment.
EXPECTED_FINDINGS = {
    "thin": ("thin_boxes", True),
    "nested": ("nested_objects", True),
    "swapped": ("class", False),
    "displaced": ("localization", False),
}
SETTINGS = {
    "method": "fcos",
    "size": 64,
    "steps": 100,
    "batch_size": 8,
    "eval_every": 0,
    "device": "cpu",
    "precision": "fp32",
    "workers": 0,
    "network.backbone": "test_resnet",
    "network.pretrained": False,
    "network.channels": 32,
    "network.depth": 1,
    "network.strides": [8, 16],
    "optim.warmup_steps": 10,
    "augment.mosaic": 0,
}
_COLORS = ("red", "blue", "lime")
_CORRUPTED_FRACTION = 0.3


def draw_planted_dataset(directory, cause, seed=0, names=("0", "1", "2")):
    """Write a COCO dataset of 64 px images with a shape in each quadrant. Class 2 is the thin or the outer one."""
    generator = np.random.default_rng(seed)
    for split, image_count in {"train": 96, "val": 32}.items():
        (directory / split).mkdir(parents=True)
        images, annotations = [], []
        for image_id in range(image_count):
            image = Image.fromarray(generator.integers(0, 60, (64, 64, 3), np.uint8))
            for origin in ([0, 0], [32, 0], [0, 32], [32, 32]):
                for label, box in _draw_quadrant(image, np.array(origin), cause, generator):
                    annotations.append(
                        {"id": len(annotations), "image_id": image_id, "category_id": label + 1, "bbox": box}
                    )
            image.save(directory / split / f"{image_id}.png")
            images.append({"id": image_id, "file_name": f"{image_id}.png", "width": 64, "height": 64})
        categories = [{"id": label + 1, "name": name} for label, name in enumerate(names)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / split / "_annotations.coco.json").write_text(json.dumps(content))
    return directory


def _draw_quadrant(image, origin, cause, generator):
    """Draw one shape, or two nested ones, and yield their labels and xywh boxes as annotated."""
    label, size = int(generator.integers(3)), generator.integers(14, 21, 2)
    if label == 2 and cause == "thin":
        size = generator.permutation([generator.integers(2, 4), generator.integers(16, 27)])
    elif label == 2 and cause == "nested":
        size = size + 9
    corner = origin + generator.integers(1, 32 - size)
    shapes = [(label, corner, size)]
    if label == 2 and cause == "nested":
        shapes.append((int(generator.integers(2)), corner + 2, size - 4))
    for label, corner, size in shapes:
        ImageDraw.Draw(image).rectangle([*corner, *(corner + size - 1)], fill=_COLORS[label])
        is_corrupted = generator.random() < _CORRUPTED_FRACTION
        if cause == "swapped" and label < 2 and is_corrupted:
            label = 1 - label
        if cause == "displaced" and is_corrupted:
            corner = corner + np.sign(32 - corner - size / 2) * size * 0.3
        yield label, [*corner.tolist(), *size.tolist()]
