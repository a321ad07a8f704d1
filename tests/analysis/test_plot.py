import numpy as np
import pytest
import torch
from matplotlib.patches import Circle
from PIL import Image

import assignkit as ak
from assignkit.analysis.plot_data import extract_positives
from assignkit.data.shapes import draw_dataset
from tests.analysis.datasets import QUIET_SETTINGS


@pytest.fixture
def scene():
    """The second image holds an object between the points, and a large one."""
    grid, generator = ak.Grid([(6, 8), (3, 4)], [8, 16]), torch.Generator().manual_seed(0)
    boxes = torch.tensor([[9.0, 9, 40, 40], [5, 5, 11, 11], [22, 6, 60, 44]])
    objects = ak.Objects(boxes, torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1]), 2)
    predicted = grid.boxes + torch.tensor([-9, -9, 9, 9]) * torch.rand(2, len(grid), 4, generator=generator)
    return ak.Scene(
        objects, grid, ak.Predictions(torch.randn(2, len(grid), 2, generator=generator), predicted), (48, 64)
    )


def test_points_are_positives_and_circles_are_unassigned_objects(scene):
    assignment = ak.create_assigner("fcos")(scene)
    figure = ak.plot({"$\\x$": assignment}, scene, None, index=1)
    (axes,) = figure.axes
    assert sorted(axes.collections[0].get_offsets().tolist()) == sorted(
        scene.grid.points[assignment.matched[1] >= 0].tolist()
    )
    assert [tuple(patch.center) for patch in axes.patches if isinstance(patch, Circle)] == [(8, 8)]
    assert axes.get_xlabel().startswith("1 of 2") and figure._repr_png_().startswith(b"\x89PNG")


def test_image_may_be_array_tensor_batch_or_path(scene, tmp_path):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:24, :, 0] = 255
    Image.fromarray(pixels).resize((128, 96), Image.Resampling.NEAREST).save(tmp_path / "large.png")
    tensor, assignment = torch.tensor(pixels).permute(2, 0, 1), ak.create_assigner("atss")(scene)
    for image in (
        pixels,
        tensor,
        tensor / 255,
        tensor / 60 - 2,
        tensor.expand(2, -1, -1, -1),
        tmp_path / "large.png",
    ):
        drawn = ak.plot(assignment, scene, image).axes[0].images[0].get_array()
        assert (
            drawn.shape == pixels.shape
            and drawn[:22, :, 0].min() > 0.4 > drawn[:22, :, 1].max() > drawn[26:].max()
        )


def test_objects_get_a_map_per_level(scene):
    assignment = ak.create_assigner("autoassign")(scene)
    figure = ak.plot(assignment, objects={"$\\x$": 2, "none": 1}, value="negative weight")
    assert len(figure.axes) == 6 and figure._repr_png_()
    layer, (logit_index, weight) = extract_positives(assignment, 1), assignment.negatives
    assert sorted(layer.values["negative weight"]) == sorted(weight[logit_index >= 120].tolist())
    for options, message in [
        ({"value": "wieght"}, "'weight'"),
        ({"index": 2}, "index"),
        ({"objects": [3]}, "rows"),
    ]:
        with pytest.raises(ak.InputError, match=message):
            ak.plot(assignment, scene, **options)


def test_several_assignments_side_by_side(scene):
    figure = ak.plot({name: ak.create_assigner(name)(scene) for name in ("fcos", "atss")})
    assert [axes.get_title() for axes in figure.axes] == ["fcos", "atss"]


def test_queries_are_drawn_without_a_grid(scene):
    scene = scene.replace(priors=None)
    assignment = ak.create_assigner("hungarian")(scene)
    assert len(ak.plot(assignment, index=1).axes[0].collections[0].get_offsets()) == 2
    assert len(ak.plot(assignment, objects=[0]).axes) == 2


def test_demo_writes_its_images(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "assignkit.analysis.demo.draw_dataset", lambda *a, **k: draw_dataset(*a, train=8, val=8, **k)
    )
    result = ak.demo(tmp_path, epochs=1, **QUIET_SETTINGS)
    assert Image.open(result.detections).size == (1160, 772)
    assert np.asarray(Image.open(result.weight_maps)).std() > 20
    assert ak.evaluate(result.run, result.data).ap == pytest.approx(result.ap)
