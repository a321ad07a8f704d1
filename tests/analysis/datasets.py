"""Datasets and settings for the tests of audit, inspect and compare."""

import json

from tests.data.files import write_coco_records
from tests.tiny import TINY

QUIET_SETTINGS = TINY | {"quiet": True}
MARKUP = "</script><script>window.broken=1</script><img src=x onerror=window.broken=1> $\\x$ {{7*7}}"


def write_annotations(directory, images, size=(128, 96), classes=("a", "b")):
    """Write a COCO file without images, from each image's rows of x1, y1, x2, y2 and label."""
    return write_coco_records(
        directory / "boxes.json",
        [{"id": i, "file_name": f"{i}.jpg", "width": size[0], "height": size[1]} for i in range(len(images))],
        [
            {"image_id": i, "category_id": int(label) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for i, rows in enumerate(images)
            for x1, y1, x2, y2, label in rows
        ],
        [{"id": label + 1, "name": name} for label, name in enumerate(classes)],
    )


def add_markup_names(directory):
    """Give the demo set's dots and all its validation files names that contain HTML and scripts."""
    for file in directory.glob("annotations/*.json"):
        content = json.loads(file.read_text().replace('"dot"', json.dumps(MARKUP)))
        for image in content["images"] if "val" in file.name else ():
            name = f'"><script>$x$ {image["file_name"]}'
            (directory / "val" / image["file_name"]).rename(directory / "val" / name)
            image["file_name"] = name
        file.write_text(json.dumps(content))
    return directory
