"""Tiled detection, with a stand-in model that finds rectangles exactly, including their truncated parts."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from scipy import ndimage

import assignkit as ak
from assignkit.cli import main
from assignkit.inference.tiling import compute_tiles
from assignkit.models import Detections
from tests.data.files import write_coco_records
from tests.run_helpers import create_untrained_run


class ComponentDetector(torch.nn.Module):
    """Detects each bright connected component, with a score that depends on its position in the input."""

    needs_proposals = is_oriented = False

    def __init__(self, learns_masks=False):
        super().__init__()
        self.weight, self.learns_masks = torch.nn.Parameter(torch.zeros(1)), learns_masks

    def detect(self, images, image_size, config, max_detections, proposals=None):
        return [self.detect_image(is_bright) for is_bright in images[:, 0] > 200]

    def detect_image(self, is_bright):
        regions = ndimage.find_objects(ndimage.label(is_bright.numpy())[0])
        boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in regions]).float().view(-1, 4)
        masks = torch.zeros(len(boxes), 28, 28)
        for mask, region in zip(masks, regions, strict=True):
            mask[:] = torch.nn.functional.interpolate(is_bright[region][None, None].float(), (28, 28))[0, 0]
        scores, labels = 0.7 + 0.2 * boxes.sum(1).sin(), torch.zeros(len(boxes), dtype=torch.int64)
        return Detections(boxes, scores, labels, masks if self.learns_masks else None)


@pytest.fixture(scope="module")
def run():
    return replace(create_untrained_run(), model=ComponentDetector())


def draw_rectangles(seed):
    """Return an image with separate rectangles, some larger than a tile, and their sorted xywh boxes."""
    rng = np.random.default_rng(seed)
    pixels, boxes = np.zeros(rng.integers(40, 330, 2), np.uint8), []
    for max_side in [150] * 2 + [50] * 10 + [12] * 60:
        (y, x), (height, width) = rng.integers(pixels.shape), rng.integers(2, max_side, 2)
        if not pixels[max(0, y - 1) : y + height + 1, max(0, x - 1) : x + width + 1].any():
            region = pixels[y : y + height, x : x + width]
            region[:] = 255
            boxes.append([int(x), int(y), *region.shape[::-1]])
    return pixels, sorted(boxes)


@pytest.mark.parametrize("seed", range(12))
def test_each_object_is_reported_once_with_its_whole_box(run, seed):
    pixels, expected = draw_rectangles(seed)
    assert sorted(record["bbox"] for record in ak.predict(run, pixels, tile=64)) == expected


@pytest.mark.parametrize("seed", range(20))
def test_tiles_overlap_and_their_cores_partition_the_image(seed):
    height, width, tile_size = np.random.default_rng(seed).integers([1, 1, 32], [900, 900, 300]).tolist()
    tiles = compute_tiles((height, width), tile_size)
    crops, cores = (np.array([getattr(tile, name) for tile in tiles]) for name in ("crop", "core"))
    assert (crops[:, 2:] - crops[:, :2] == np.minimum(tile_size, [width, height])).all()
    assert (cores[:, 2:] - cores[:, :2]).prod(1).sum() == height * width
    is_image_border = crops == [0, 0, width, height]
    assert (is_image_border | ((cores - crops) * [1, 1, -1, -1] >= tile_size / 8 - 0.5)).all()


def test_masks_are_merged_across_tiles(run):
    y, x = np.ogrid[:200, :200]
    disc = (x - 90) ** 2 + (y - 100) ** 2 < 50**2
    (record,) = ak.predict(replace(run, model=ComponentDetector(True)), disc * np.uint8(255), tile=64)
    mask = coco_mask.decode(record["segmentation"])
    assert record["bbox"] == [41, 51, 99, 99] and (mask & disc).sum() / (mask | disc).sum() > 0.93


def test_max_detections_applies_to_whole_image_only_if_given(run):
    pixels = np.zeros((240, 240), np.uint8)
    pixels[::12, ::12] = 255
    assert len(ak.predict(run, pixels, tile=64)) == 400
    assert len(ak.predict(run, pixels, tile=64, max_detections=30)) == 30


def test_evaluate_finds_small_objects_only_with_tiles(run, tmp_path):
    pixels, boxes = draw_rectangles(0)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    image = {"file_name": "a.png", "height": pixels.shape[0], "width": pixels.shape[1]}
    data = write_coco_records(
        tmp_path / "val.json", [image], [{"bbox": box} for box in boxes], [{"id": 1, "name": "a"}]
    )
    assert ak.evaluate(run, data, tile=64, quiet=True).ap == pytest.approx(1)
    assert ak.evaluate(run, data, quiet=True).ap < 0.5


def test_command_detects_at_full_resolution(trained, blocks, tmp_path, capsys):
    """An image that fits in one tile is detected at its own size."""
    mosaic = Image.new("RGB", (192, 48))
    for index in range(3):
        mosaic.paste(Image.open(blocks / "val" / f"{33 + index}.png").reduce(2), (64 * index, 0))
    mosaic.save(tmp_path / "a.png")
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "predict",
                str(trained.run),
                str(tmp_path),
                "--tile",
                "192",
                "--out",
                str(tmp_path / "out"),
                "--json",
            ]
        )
    expected = ak.predict(ak.load(trained.run, eval_size=192), mosaic)
    assert (
        [record["bbox"] for record in json.loads(capsys.readouterr().out)["detections"]]
        == [record["bbox"] for record in expected]
        != []
    )


@pytest.mark.parametrize("tile", [0, 31, 64.5, "64"])
def test_invalid_tile_size_is_rejected(run, tile, tmp_path):
    with pytest.raises(ak.InputError, match="tile must be an integer of at least 32"):
        ak.predict(run, np.zeros((8, 8), np.uint8), tmp_path / "out", tile=tile)
    assert not (tmp_path / "out").exists()
