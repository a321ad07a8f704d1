"""Session fixtures: two small datasets and a trained run."""

import json
import os
import pickle
from functools import partial

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image, ImageDraw

import assignkit as ak
from tests.tiny import TINY


def create_once(tmp_path_factory, name, create):
    """Return `create(directory)`. Only the first worker of pytest-xdist that needs the result computes it."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    result_path = directory.with_suffix(".pickle")
    with FileLock(directory.with_suffix(".lock")):
        if not result_path.exists():
            directory.mkdir()
            result_path.write_bytes(pickle.dumps(create(directory)))
    return pickle.loads(result_path.read_bytes())


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A dataset with three steps per epoch."""
    from assignkit.data.shapes import draw_dataset

    return draw_dataset(tmp_path_factory.mktemp("shapes"), train=12, val=4, size=64)


def write_blocks(directory):
    rng = np.random.default_rng(0)
    for split, ids in {"train": range(1, 33), "val": range(33, 41)}.items():
        (directory / split).mkdir()
        images, annotations = [], []
        for image_id in ids:
            image = Image.new("RGB", (128, 96), "black")
            for category, color, left in [(7, "red", 0), (42, "blue", 64)]:
                w, h, x, y = (
                    rng.integers([28, 28, 0, 0], [44, 56, 20, 40]) + np.array([0, 0, left, 0])
                ).tolist()
                ImageDraw.Draw(image).rectangle((x, y, x + w - 1, y + h - 1), fill=color)
                record = {"image_id": image_id, "category_id": category, "bbox": [x, y, w, h]}
                annotations.append({"id": 100 * image_id + category, **record})
            image.save(directory / split / f"{image_id}.png")
            images.append({"id": image_id, "file_name": f"{image_id}.png", "width": 128, "height": 96})
        categories = [{"id": 7, "name": "red"}, {"id": 42, "name": "blue"}]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / split / "_annotations.coco.json").write_text(json.dumps(content))
    return directory


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    """A red block on the left and a blue one on the right, in wide images of twice the input's size."""
    return create_once(tmp_path_factory, "blocks", write_blocks)


@pytest.fixture(scope="session")
def trained(blocks, tmp_path_factory):
    """A run that detects the blocks."""
    return create_once(tmp_path_factory, "trained", partial(ak.train, blocks, epochs=16, quiet=True, **TINY))


@pytest.fixture
def skip_metrics_plot(monkeypatch):
    """Plotting takes longer than a tiny run."""
    monkeypatch.setattr("assignkit.training.trainer.plot_history", lambda *_: None)
