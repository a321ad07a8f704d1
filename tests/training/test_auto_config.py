"""The default input size and finest stride depend on the object sizes."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import assignkit as ak
from assignkit.training.auto_config import resolve_for_split
from assignkit.training.defaults import resolve_config

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")


def create_dataset(directory, long_side, sides):
    """Eight images, each with a square of every one of these sides."""
    images = [
        {"id": i, "file_name": f"{i}.png", "width": long_side, "height": long_side // 2} for i in range(8)
    ]
    for image in images:
        Image.new("RGB", (image["width"], image["height"])).save(directory / image["file_name"])
    boxes = [
        {"image_id": i, "category_id": 1, "bbox": [1, 1, side, side]} for i in range(8) for side in sides
    ]
    content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "square"}]}
    (directory / "labels.json").write_text(json.dumps(content))
    return ak.read_dataset(directory / "labels.json")


@pytest.mark.parametrize(
    ("long_side", "sides", "settings", "size", "finest_stride", "message_count"),
    [
        (1000, [200, 400], {}, 320, 8, 2),
        (1000, [52, 400], {}, 640, 8, 2),
        (500, [12, 100], {}, 512, 4, 2),  # limited by the image size
        (500, [12, 100], {"model": "retinanet"}, 512, 8, 2),  # small objects suffice only where it is cheap
        (500, [12, 100], {"size": 640}, 640, 8, 1),
        (1000, [6, 100], {}, 1024, 4, 2),
        (1000, [20, 100], {"size": 320}, 320, 4, 1),
        (1000, [6, 100], {"network.strides": [8, 16]}, 1024, 8, 1),
        (1000, [6, 100], {"preset": "paper"}, 800, 8, 0),
    ],
)
def test_input_size_and_finest_stride_depend_on_object_sizes(
    tmp_path, long_side, sides, settings, size, finest_stride, message_count
):
    config, notes = resolve_for_split(settings, create_dataset(tmp_path, long_side, sides).split("train"))
    assert (config.size, config.network.strides[0], len(notes)) == (
        (size, size),
        finest_stride,
        message_count,
    )


def test_train_prints_and_stores_chosen_settings(tmp_path, capsys):
    data, network = (
        create_dataset(tmp_path, 200, [3, 40]),
        {"backbone": "test_resnet", "pretrained": False, "channels": 8},
    )
    ak.train(data, tmp_path / "run", steps=1, network=network)
    stderr = " ".join(capsys.readouterr().err.split())
    assert "Chose an input of 320 px" in stderr
    assert "Chose 4 as the finest stride: 50%" in stderr
    assert ak.train(data, tmp_path / "run", steps=2, resume=True, quiet=True).steps == 2
    assert ak.load(tmp_path / "run").config.network.strides == (4, 8, 16, 32)


@pytest.mark.parametrize(
    ("settings", "device", "image_count", "memory_gib", "process_count", "batch_size", "lr"),
    [
        ({}, "cpu", 448, 80, 1, 4, 4e-3),
        ({}, "cuda", 448, 80, 1, 16, 8e-3),
        ({}, "cuda", 8, 80, 1, 4, 4e-3),
        ({}, "cuda", 100_000, 80, 1, 32, 8e-3),
        ({}, "cuda", 100_000, 4, 1, 8, 5.7e-3),
        ({}, "cuda", 100_000, 80, 3, 96, 8e-3),
        ({}, "cuda", 8, 80, 3, 6, 4.9e-3),
        ({"optim.lr": 1e-3}, "cuda", 448, 80, 1, 16, 1e-3),
        ({"batch_size": 2}, "cuda", 448, 80, 1, 2, 4e-3),
        ({"network.backbone": "resnet50"}, "cuda", 448, 80, 1, 4, 4e-3),
        ({"preset": "paper"}, "cuda", 100_000, 80, 1, 16, 0.01),
    ],
)
def test_batch_size_and_lr_follow_the_device(
    tmp_path, monkeypatch, settings, device, image_count, memory_gib, process_count, batch_size, lr
):
    properties = SimpleNamespace(total_memory=memory_gib << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    split = create_dataset(tmp_path, 1000, [52, 400]).split("train")
    split = split.take(np.arange(image_count) % len(split))
    config, notes = resolve_for_split(settings, split, torch.device(device), process_count)
    assert (config.batch_size, config.optim.lr) == (batch_size, lr)
    assert any("batch_size" in note for note in notes) == (batch_size != resolve_config(settings).batch_size)
