"""Writing VOC files, and comparing a dataset with the samples that were written."""

import re
import unicodedata
from contextlib import contextmanager

import assignkit as ak
from tests.small_datasets import HEIGHT, WIDTH, write_image, write_text

BOX_C = (4, 30, 20, 42)


def format_voc_object(name, *boxes):
    template = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    elements = "".join(template.format(x1 + 1, y1 + 1, x2, y2) for x1, y1, x2, y2 in boxes)
    return f"<object><name>{name}</name>{elements}</object>"


def write_voc(root, stem, body, directories=("JPEGImages", "Annotations"), encoding="utf-8"):
    write_image(root / directories[0] / f"{stem}.jpg")
    header = f"<filename>{stem}.jpg</filename><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    text = f'<?xml version="1.0" encoding="{encoding}"?><annotation>{header}{body}</annotation>'
    write_text(root / directories[1] / f"{stem}.xml", text, encoding)


def get_samples(dataset, *split_names):
    """Return the splits (default: train and val) in the form of `create_samples`, with lowercase NFC stems."""
    samples = {}
    for split_name in split_names or ("train", "val"):
        for sample in dataset.split(split_name):
            stem = unicodedata.normalize("NFC", sample.path.stem).lower()
            assert stem not in samples, f"image {stem!r} occurs more than once"
            rows = zip(sample.labels, sample.boxes.tolist(), strict=True)
            samples[stem] = sorted((dataset.classes[label], tuple(map(round, box))) for label, box in rows)
    return samples


@contextmanager
def allow_input_error(root, *patterns):
    """Suppress an InputError whose message, with the path `root` removed, matches all regex `patterns`."""
    try:
        yield
    except ak.InputError as error:
        message = str(error).replace(str(root), "")
        for pattern in patterns:
            assert re.search(pattern, message, re.IGNORECASE), f"expected {pattern!r} in {message!r}"
