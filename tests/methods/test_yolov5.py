"""YOLOv5 on cases that are small enough to check by hand. The oracle and contract suites cover the rest."""

import math
from dataclasses import replace

import pytest
import torch

import assignkit as ak
from assignkit.models.box_coder import DeltaBoxCoder
from assignkit.models.config import NetworkConfig
from tests.methods.comparison import assert_like_oracle, run_method
from tests.scenes import make_scene, make_scene_from_boxes, with_outputs

HEAD = ak.create_method("yolov5").head
GRID = ak.Grid([(16, 20)], [8])  # one anchor of 32 x 32 pixels per cell


def create_scene(*centers, size=(32, 32), **arguments):
    """Return a scene of objects with these (x, y) centers in cells, and of `size` in pixels."""
    width, height = size
    boxes = [
        [8 * x - width / 2, 8 * y - height / 2, 8 * x + width / 2, 8 * y + height / 2] for x, y in centers
    ]
    return make_scene_from_boxes(boxes, grid=GRID, **arguments)


def get_cells(assignment):
    return sorted((prior % 20, prior // 20) for prior in assignment.pairs.prior.tolist())


@pytest.mark.parametrize(
    ("center", "expected"),
    [
        ((5.25, 7.75), [(4, 7), (5, 7), (5, 8)]),
        ((5.75, 7.25), [(5, 6), (5, 7), (6, 7)]),
        ((5.5, 7.5), [(5, 7)]),
        ((5, 7.5), [(4, 7), (5, 7)]),
        ((1, 0.25), [(1, 0)]),
        ((19.75, 15.75), [(19, 15)]),
    ],
)
def test_selects_center_cell_and_nearest_neighbors(center, expected):
    assert get_cells(ak.create_assigner("yolov5")(create_scene(center))) == expected


@pytest.mark.parametrize(("width", "expected"), [(8, 0), (8.5, 1), (127, 1), (128, 0)])
def test_anchor_matches_below_ratio_four(width, expected):
    assert (
        ak.create_assigner("yolov5")(create_scene((9.5, 7.5), size=(width, 32))).positives.item() == expected
    )


def test_center_on_cell_edge_counts_own_cell_twice_in_loss():
    scene = create_scene((5, 7.5))
    _, (_, gradients) = run_method(
        "yolov5", with_outputs(scene, logits=torch.zeros_like(scene.predictions.logits))
    )
    left, own = gradients["logits"][0, 7 * 20 + 4 : 7 * 20 + 6, 0].tolist()
    assert own == pytest.approx(2 * left)
    assert left == pytest.approx(-0.5 * 3 * 0.5 / 80 / 3)  # (p - 1) * 3 / L * 0.5 / 80 / pair count


def test_shared_prior_has_box_loss_for_each_object_and_objectness_target_of_last():
    boxes = [[28.0, 44, 60, 76], [36, 52, 52, 68]]  # concentric, with an IoU of 1/4
    scene = make_scene_from_boxes(boxes, grid=GRID)
    scene = with_outputs(
        scene, boxes=torch.tensor(boxes[0]).expand(1, 320, 4), objectness=torch.zeros(1, 320)
    )
    assignment, (terms, gradients) = run_method("yolov5", scene)
    assert get_cells(assignment) == [(5, 7), (5, 7)]
    scale = 3 * 4 * (160 / 640) ** 2
    assert terms["bbox"] == pytest.approx(3 * 0.05 * 0.75 / 2)
    assert terms["objectness"] == pytest.approx(scale * math.log(2))
    assert gradients["objectness"][0, 7 * 20 + 5] == pytest.approx(scale * (0.5 - 0.25) / 320)


@pytest.mark.parametrize("train_single_class", [False, True])
def test_single_class_has_class_loss_only_on_request(train_single_class):
    scene = create_scene((5.25, 7.75))
    scene = with_outputs(scene, logits=scene.predictions.logits[..., :1])
    assert_like_oracle("yolov5", scene, train_single_class=train_single_class)
    assert (
        run_method("yolov5", scene, train_single_class=train_single_class)[1][0]["cls"] > 0
    ) == train_single_class


@pytest.mark.parametrize("seed", range(3))
def test_default_anchors_match_oracle(seed):
    scene = make_scene(seed, "anchors", "integer")
    grid = ak.Grid(
        scene.priors.shapes, scene.priors.strides, anchors=HEAD.anchors.boxes([8, 16, 32]).repeat(1, 2, 1)
    )
    assert_like_oracle("yolov5", replace(scene, priors=grid))


def test_default_anchors_scale_to_other_strides():
    boxes = HEAD.anchors.boxes([4, 8, 16, 32, 64])
    sizes = boxes[..., 2:] - boxes[..., :2]
    assert sizes[:, 0].tolist() == [[5, 6.5], [10, 13], [30, 61], [116, 90], [232, 180]]
    assert sizes[:, 2].tolist() == [[16.5, 11.5], [33, 23], [59, 119], [373, 326], [746, 652]]


def test_network_anchor_options_replace_default_anchors():
    boxes = DeltaBoxCoder(NetworkConfig(anchor_scale=2, anchor_ratios=(1,)), HEAD).anchors.boxes([8])
    assert boxes.tolist() == [[[-8, -8, 8, 8]]]


def test_loss_without_objectness_raises():
    with pytest.raises(ak.InputError, match=r"Predictions\.objectness"):
        ak.create_loss("yolov5", 3)(with_outputs(make_scene(), objectness=None))
