"""Every augmentation moves oriented boxes with their pixels."""

from itertools import islice

import numpy as np
import pytest
import shapely
import torch

import assignkit as ak
from assignkit.data.augment import PADDING, AugmentConfig
from assignkit.data.box_geometry import get_corners
from assignkit.data.loader import TrainingBatches
from assignkit.data.targets import Targets, convert_to_pixels, crop_targets
from tests.data.files import write_coco_records, write_patch_image
from tests.data.oriented import compute_polygon_iou, sample_boxes, to_polygon, write_dota_image

BOXES = [[36, 30, 50, 16, 0.5], [92, 64, 44, 20, -1.0]]
ALL_TRANSFORMS = {"vertical_flip": 0.5, "quarter_turn": 0.5, "rotation": 180.0, "rotation_probability": 0.8}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bars")
    write_dota_image(directory, "a", BOXES)
    return directory


def draw_batches(split, count, device="cpu", **settings):
    config = AugmentConfig(**{"color": 0.0} | settings)
    loader = TrainingBatches(
        split, config, size=(128, 128), batch_size=1, seed=0, cache_bytes=1 << 20, device=torch.device(device)
    )
    return islice(loader.iterate_batches(0, lambda _: 0), count)


def cover_pixels(boxes, shape):
    y, x = np.indices(shape) + 0.5
    return shapely.contains_xy(shapely.union_all(list(map(to_polygon, boxes))), x, y)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{}, {"vertical_flip": 0.5, "quarter_turn": 0.5}, ALL_TRANSFORMS])
def test_boxes_of_a_whole_image_cover_exactly_its_bright_pixels(directory, settings, device):
    split = ak.read_dataset(directory, oriented=True).split("all")
    for batch in draw_batches(split, 12, device, mosaic=0.0, scale=(0.5, 1.0), **settings):
        (height, width), boxes = batch.image_size[0].tolist(), batch.objects.boxes.numpy()
        is_bright = batch.images[0, 0, :height, :width].cpu().numpy() > 127
        is_covered = cover_pixels(boxes, (height, width))
        assert len(boxes) == 2
        assert (is_bright & is_covered).sum() / (is_bright | is_covered).sum() > 0.95


@pytest.mark.parametrize("device", DEVICES)
def test_boxes_in_mosaics_lie_on_bright_pixels(directory, device):
    split, fractions = ak.read_dataset(directory, oriented=True).split("all"), []
    for batch in draw_batches(split, 20, device, **ALL_TRANSFORMS):
        is_bright, boxes = batch.images[0, 0].cpu().numpy() > 127, batch.objects.boxes.numpy()
        np.testing.assert_allclose(boxes[:, :2], boxes[:, :2].clip(0, is_bright.shape[::-1]), atol=1e-4)
        assert (boxes[:, 2] >= boxes[:, 3]).all()
        fractions += [
            (is_bright & cover_pixels([box], is_bright.shape)).sum() / box[2:4].prod() for box in boxes
        ]
    # A cut object fills at least half of its box, but for the rounding to pixels and a second cut.
    assert len(fractions) > 40
    assert min(fractions) > 0.4
    assert np.median(fractions) > 0.85


def test_rotation_draws_any_angle_and_pads_the_corners(directory):
    split = ak.read_dataset(directory, oriented=True).split("all")
    settings = {
        "mosaic": 0.0,
        "flip": 0.0,
        "scale": (1.0, 1.0),
        "rotation": 20.0,
        "rotation_probability": 1.0,
    }
    batches = list(draw_batches(split, 12, **settings))
    angles = np.degrees([batch.objects.boxes[0, 4].item() - BOXES[0][4] for batch in batches])
    assert -20 < angles.min() < -5
    assert 5 < angles.max() < 20
    assert batches[angles.argmax()].images[0, :, 0, 0].tolist() == [PADDING] * 3


def test_rotated_upright_box_is_the_hull_of_its_pixels(tmp_path):
    write_patch_image(tmp_path / "a.png", (64, 48))
    file = write_coco_records(tmp_path / "a.json", [{"file_name": "a.png", "width": 64, "height": 48}])
    settings = {"mosaic": 0.0, "scale": (1.0, 1.0), "rotation": 180.0, "rotation_probability": 1.0}
    for batch in draw_batches(ak.read_dataset(file).split("all"), 8, **settings):
        y, x = np.nonzero(batch.images[0, 0].numpy() > 127)
        np.testing.assert_allclose(
            batch.objects.boxes[0], [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=2
        )
    with pytest.raises(ak.InputError, match=r"augment\.rotation must be 0 .* masks, got 180"):
        draw_batches(ak.read_dataset(file, masks=True).split("all"), 1, **settings)


def test_cut_box_keeps_its_angle_and_shrinks_to_its_visible_part():
    boxes, window = sample_boxes(np.random.default_rng(0), 300), shapely.box(50, 40, 150, 120)
    targets = Targets(get_corners(boxes).reshape(-1, 8) / 200, np.arange(300), np.arange(300) % 5 == 0)
    (cropped,) = crop_targets([targets], np.array([[[0.25, 0.2], [0.5, 0.4]]]))
    visible = shapely.intersection(list(map(to_polygon, boxes)), window)
    fractions = shapely.area(visible) / boxes[:, 2:4].prod(1)
    assert cropped.labels.tolist() == np.flatnonzero(fractions > np.where(targets.ignore, 0, 0.25)).tolist()
    for box, row in zip(convert_to_pixels([cropped], [(80, 100)]), cropped.labels, strict=True):
        upright = shapely.affinity.rotate(visible[row], -boxes[row, 4], (0, 0), use_radians=True).envelope
        expected = shapely.affinity.rotate(upright, boxes[row, 4], (0, 0), use_radians=True)
        assert compute_polygon_iou(to_polygon(box + np.array([50, 40, 0, 0, 0])), expected) > 0.999


def test_images_without_objects_give_empty_oriented_targets(tmp_path):
    write_dota_image(tmp_path, "a", BOXES)
    write_dota_image(tmp_path, "b", [])
    split = ak.read_dataset(tmp_path, oriented=True).split("all").take(np.array([1]))
    assert [batch.objects.boxes.shape for batch in draw_batches(split, 2, **ALL_TRANSFORMS)] == [(0, 5)] * 2
