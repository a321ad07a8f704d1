import pytest
import torch

from assignkit.structures import Anchors, Head
from tests.models.dense_models import build_dense_model, create_network_config, run_forward

RETINANET_ANCHORS = Anchors(scale=4, octaves=3, ratios=(0.5, 1, 2), stds=(1, 1, 1, 1))


@pytest.mark.parametrize("name", ["fcos", "retinanet"])
@pytest.mark.parametrize("anchors", [None, RETINANET_ANCHORS])
@pytest.mark.parametrize("branch", [None, "objectness", "quality"])
def test_outputs_follow_the_head_specification(name, anchors, branch):
    model = build_dense_model(
        name, Head(offset=0.0, anchors=anchors, branch=branch, class_prior=0.02, branch_prior=0.3)
    )
    scene = run_forward(model)
    predictions, grid = scene.predicted, scene.grid
    assert predictions.logits.shape == (2, (96 + 24 + 6) * (9 if anchors else 1), 3)
    assert grid.points[0].tolist() == [0, 0]
    assert predictions.logits.sigmoid().median().item() == pytest.approx(0.02, rel=0.15)
    assert [key for key in ("objectness", "quality") if getattr(predictions, key) is not None] == [
        branch
    ] * bool(branch)
    assert branch is None or getattr(predictions, branch).sigmoid().median().item() == pytest.approx(
        0.3, rel=0.15
    )
    assert (predictions.deltas is not None) == (name == "retinanet")
    sides = grid.boxes[:, 2:] - grid.boxes[:, :2] if anchors else 4 * grid.prior_strides
    assert (
        (predictions.boxes[..., 2:] - predictions.boxes[..., :2]) / sides
    ).median().item() == pytest.approx(1, rel=0.15)
    outputs = [predictions.logits, predictions.boxes, *([getattr(predictions, branch)] if branch else [])]
    sum(output.sum() for output in outputs).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_priors_are_ordered_by_level_row_column_and_anchor():
    model = build_dense_model("retinanet", Head(anchors=RETINANET_ANCHORS), depth=0)
    levels = [torch.zeros(1, create_network_config().channels, *shape) for shape in [(4, 6), (2, 3), (1, 2)]]
    levels[1][0, 0, 1, 2] = 1
    with torch.no_grad():
        model.head.outputs["logits"].weight.zero_()[4 * 3 + 1, 0] = 100  # anchor 4, class 1
    assert (model.predict(levels)[1].logits > 0).nonzero().tolist() == [[0, (24 + 5) * 9 + 4, 1]]


@pytest.mark.parametrize("extra_from", ["pyramid", "backbone"])
def test_level_shapes_round_up_for_odd_image_sizes(extra_from):
    grid = run_forward(
        build_dense_model(strides=(4, 8, 16, 32, 64, 128), extra_from=extra_from), 70, 131
    ).grid
    assert grid.shapes == ((18, 33), (9, 17), (5, 9), (3, 5), (2, 3), (1, 2))


def test_boxes_are_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        predictions = run_forward(build_dense_model()).predicted
    assert (predictions.logits.dtype, predictions.boxes.dtype) == (torch.bfloat16, torch.float32)
