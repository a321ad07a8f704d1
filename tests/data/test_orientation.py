"""Vertical flips and quarter turns move pixels, boxes and masks together."""

import numpy as np
import pytest
import torch
from PIL import Image

import assignkit as ak
from assignkit.data.augment import AugmentConfig
from assignkit.data.loader import TrainingBatches
from assignkit.data.masks import Mask
from tests.data.files import write_coco_records

TRIANGLE = [24, 20, 88, 20, 24, 60]


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """One image with a bright right triangle, which differs in each of the eight orientations."""
    directory, mask = tmp_path_factory.mktemp("triangle"), Mask.from_polygons((96, 128), [TRIANGLE])
    Image.fromarray(mask.sample_window(np.array([0, 0, 1, 1]), mask.size)).save(directory / "a.png")
    image, annotation = (
        {"file_name": "a.png", "width": 128, "height": 96},
        {"bbox": [24, 20, 64, 40], "segmentation": [TRIANGLE]},
    )
    return ak.read_dataset(write_coco_records(directory / "a.json", [image], [annotation]), masks=True).split(
        "all"
    )


def iterate_objects(split, **settings):
    """Yield each object's box, its mask, and the bright pixels in its box at the resolution of the mask."""
    config = AugmentConfig(**{"color": 0.0, "scale": (1.0, 1.0)} | settings)
    loader = TrainingBatches(
        split, config, size=(128, 128), batch_size=1, seed=0, cache_bytes=1 << 20, device=torch.device("cpu")
    )
    for _, batch in zip(range(40), loader.iterate_batches(0, lambda _: 0, 0), strict=False):
        for box, mask in zip(batch.objects.boxes.round().int().tolist(), batch.objects.masks, strict=True):
            crop = batch.images[:1, :1, box[1] : box[3], box[0] : box[2]].float()
            yield (
                box,
                mask > 0,
                torch.nn.functional.interpolate(crop, mask.shape, mode="bilinear")[0, 0] > 127,
            )


@pytest.mark.parametrize("mosaic", [0.0, 1.0])
def test_masks_match_pixels_in_every_orientation(split, mosaic):
    objects = list(iterate_objects(split, mosaic=mosaic, vertical_flip=0.5, quarter_turn=0.5))
    assert len(objects) >= 40
    assert all((mask == is_bright).float().mean() > 0.93 for _, mask, is_bright in objects)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {(24, 20, 88, 60)}),
        ({"vertical_flip": 1.0}, {(24, 36, 88, 76)}),
        ({"quarter_turn": 1.0}, {(36, 24, 76, 88), (20, 40, 60, 104)}),
    ],
)
def test_boxes_are_flipped_and_rotated(split, settings, expected):
    assert {tuple(box) for box, *_ in iterate_objects(split, mosaic=0.0, flip=0.0, **settings)} == expected
