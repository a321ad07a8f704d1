"""Resizing, TTA, tiling and drawing of oriented detections, with a stand-in model that fits boxes to bright regions."""

from dataclasses import replace
from math import pi

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import ConvexHull

import assignkit as ak
from assignkit.data.box_geometry import UNIT_SQUARE, fit_rectangles, get_corners, get_hulls
from assignkit.inference.visualization import draw_detections
from assignkit.models import Detections
from tests.run_helpers import create_untrained_run


class ComponentDetector(torch.nn.Module):
    """Detects the smallest rectangle around each bright connected component."""

    needs_proposals = learns_masks = False
    is_oriented = True

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def detect(self, images, image_size, config, max_detections, proposals=None):
        return [self.detect_image(is_bright.numpy()) for is_bright in images[:, 0] > 127]

    def detect_image(self, is_bright):
        components, count = ndimage.label(is_bright, np.ones((3, 3)))
        boxes = torch.zeros(count, 5)
        for index in range(count):
            points = (np.argwhere(components == index + 1)[:, None, ::-1] + UNIT_SQUARE).reshape(-1, 2)
            boxes[index] = torch.from_numpy(fit_rectangles(points[None, ConvexHull(points).vertices])[0])
        return Detections(boxes, 0.7 + 0.2 * boxes.sum(1).sin(), torch.zeros(count, dtype=torch.int64))


@pytest.fixture(scope="module")
def run():
    return replace(create_untrained_run({"oriented": True, "eval_size": 200}), model=ComponentDetector())


def draw_boxes(boxes, size):
    image = Image.new("RGB", size)
    for corners in get_corners(boxes):
        ImageDraw.Draw(image).polygon(corners.ravel().tolist(), fill="white")
    return image


def assert_detected_once(records, boxes, min_iou):
    overlap = ak.ops.iou(torch.tensor(boxes).float()[:, None], torch.tensor([x["obb"] for x in records]))
    assert len(records) == len(boxes) and overlap.amax(1).min() > min_iou


@pytest.mark.parametrize("tta", [False, True])
def test_records_have_the_oriented_box_and_its_hull_in_image_pixels(run, tta):
    boxes = np.array([[150, 100, 160, 60, 0.5], [450, 230, 180, 70, -1.2]])
    records = ak.predict(run, draw_boxes(boxes, (601, 377)), tta=tta)
    assert_detected_once(records, boxes, 0.85)
    for record in records:
        (x, y, width, height), obb = record["bbox"], np.array([record["obb"]])
        assert get_hulls(obb)[0] == pytest.approx([x, y, x + width, y + height], abs=0.03)
        assert obb[0, 2] >= obb[0, 3] and -pi / 2 <= obb[0, 4] < pi / 2


@pytest.mark.parametrize("angle", [-1.2, -pi / 4, 0.1, 0.7])
def test_tiling_reports_each_of_adjacent_parallel_objects_once(run, angle):
    """Their hulls overlap, and the last is longer than a tile."""
    along, across = np.array([np.cos(angle), np.sin(angle)]), np.array([-np.sin(angle), np.cos(angle)])
    rows = [
        [*(200 + 22 * i * across + 70 * j * along), 50, 14, angle] for i in range(-5, 3) for j in (-1, 0, 1)
    ]
    boxes = np.array([*rows, [*(200 + 90 * across), 240, 16, angle]])
    assert_detected_once(ak.predict(run, draw_boxes(boxes, (400, 400)), tile=128), boxes, 0.7)


def test_drawing_follows_the_sides_and_not_the_hull():
    detections = Detections(torch.tensor([[100, 100, 113, 57, pi / 4]]), torch.ones(1), torch.zeros(1).long())
    is_drawn = np.asarray(draw_detections(Image.new("RGB", (200, 200)), detections, ["a"])).any(2)
    for x, y in [(60, 60), (140, 140), (80, 120), (120, 80)]:
        assert is_drawn[y - 1 : y + 2, x - 1 : x + 2].any()
    assert not is_drawn[135:, :65].any() and not is_drawn[90:110, 90:110].any()
