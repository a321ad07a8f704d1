"""`audit`, `inspect`, `compare` and `plot` on oriented boxes, and on NMS-free runs."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import assignkit as ak
from assignkit.analysis.supervision import compute_pair_quality
from assignkit.cli import main
from tests.analysis.datasets import QUIET_SETTINGS
from tests.data.oriented import list_corners, sample_boxes, write_dota_image
from tests.framework_models import save_yolo_checkpoint


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """128 x 96 images, each with three diagonal bars of 60 x 3 px and three boxes of 30 x 20 px."""
    directory, generator = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    for index, split in enumerate(["train"] * 4 + ["val"] * 2):
        centers, angles = generator.uniform([32, 32], [96, 64], (6, 2)), generator.uniform(0.6, 1, 6)
        boxes = np.column_stack([centers, [[60, 3]] * 3 + [[30, 20]] * 3, angles * ([1, -1] * 3)])
        write_dota_image(directory / split, str(index), boxes)
    return directory


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_yolo_checkpoint(tmp_path_factory.mktemp("yolo"), ["car"], oriented=True)


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_audit_finds_diagonal_bars_that_their_hulls_hide(data, tmp_path, capsys):
    arguments = "audit", data, "--methods", "fcos,simota", "--size", 128, "--out", tmp_path
    upright, oriented = run_command(capsys, *arguments), run_command(capsys, *arguments, "--oriented")
    assert list(upright["methods"]["fcos"]["by_aspect_ratio"]) == ["<2"] and upright["cause"] != "thin_boxes"
    counts = oriented["methods"]["fcos"]
    assert {name: group["objects"] for name, group in counts["by_aspect_ratio"].items()} == {
        "<2": 12,
        "4+": 12,
    }
    assert {name: group["objects"] for name, group in counts["by_size"].items()} == {"8-16": 12, "16-32": 12}
    assert oriented["cause"] == "thin_boxes" and "--oriented" in shlex.split(oriented["command"])


def test_quality_is_the_iou_of_the_box_moved_to_the_anchor_point():
    boxes = torch.from_numpy(sample_boxes(np.random.default_rng(0), 20, 64)).float()
    objects = ak.Objects(boxes, torch.zeros(20).long(), torch.zeros(20).long(), 1)
    scene = ak.Scene(objects, ak.Grid([(8, 8)], [8]), image_size=(64, 64))
    assignment = ak.create_assigner("atss")(scene)
    assigned = boxes[assignment.pairs.owner]
    moved = torch.cat([scene.grid.points[assignment.pairs.prior], assigned[:, 2:]], 1)
    assert len(assigned) > 10
    torch.testing.assert_close(
        compute_pair_quality(assignment), ak.ops.iou(moved, assigned), atol=1e-4, rtol=0
    )
    polygons = [
        patch.get_xy()[:4]
        for patch in ak.plot(assignment, scene, None).axes[0].patches
        if hasattr(patch, "get_xy")
    ]
    assert np.allclose(polygons[0], np.roll(list_corners(assigned[0]), 1, 0), atol=1e-3)


def test_positives_equal_those_of_ultralytics(checkpoint, data, tmp_path):
    from ultralytics.cfg import get_cfg
    from ultralytics.data.augment import LetterBox
    from ultralytics.nn.tasks import load_checkpoint

    result = ak.audit(data, "atss", tmp_path, run=checkpoint, quiet=True)
    network, expected = load_checkpoint(checkpoint)[0], []
    network.args = get_cfg()
    criterion = network.init_criterion()
    criterion.assigner.register_forward_hook(
        lambda _, __, targets: expected.extend(
            targets[4][targets[2].sum(2) > 0].bincount(minlength=6).tolist()
        )
    )
    for sample in result.split:
        pixels = to_tensor(LetterBox(96)(image=np.array(Image.open(sample.path).convert("RGB"))))[None]
        boxes = (torch.from_numpy(sample.boxes) + torch.tensor([0, 16, 0, 0, 0])) / torch.tensor(
            [128] * 4 + [1]
        )
        with torch.no_grad():
            criterion(
                network(pixels), {"bboxes": boxes, "cls": torch.zeros(6, 1), "batch_idx": torch.zeros(6)}
            )
    assert result.positives["native"].tolist() == expected and len(set(expected)) > 3


def test_size_from_the_command_line_applies_to_a_model(checkpoint, data, tmp_path, capsys):
    arguments = "--run", checkpoint, "--size", 64, "--methods", "native", "--max-images", 1, "--out", tmp_path
    result = run_command(capsys, "audit", data, *arguments)
    assert "input size 128" in [remedy["change"] for remedy in result["methods"]["native"]["remedies"]]


def test_ultralytics_predictions_equal_its_own_and_are_scored(checkpoint, data, tmp_path):
    from ultralytics import YOLO

    image, thread_count = data / "val/images/4.png", torch.get_num_threads()
    expected = YOLO(checkpoint).predict(image, conf=0.05, verbose=False)[0].obb
    torch.set_num_threads(thread_count)  # Ultralytics changes it for the whole process.
    records = ak.predict(checkpoint, image, min_score=0.05, quiet=True)
    assert len(records) == len(expected) > 0
    assert ak.ops.iou(torch.tensor([record["obb"] for record in records]), expected.xywhr).min() > 0.99
    assert 0 <= ak.evaluate(checkpoint, data, quiet=True).ap < 0.5


@pytest.mark.parametrize("kind", ["run", "ultralytics"])
def test_inspect_draws_rotated_boxes(kind, checkpoint, data, tmp_path, open_report):
    settings = QUIET_SETTINGS | {"oriented": True, "nms_free": True, "steps": 2, "size": 96, "eval_every": 0}
    model = ak.train(data, tmp_path / "run", **settings).run if kind == "run" else checkpoint
    result = ak.inspect(model, None, tmp_path, data=data, max_images=1, methods="atss", quiet=True)
    assert list(result.methods) == (["dense", "one_to_one"] if kind == "run" else ["one2many"])
    assert list(result.by_aspect_ratio) == ["<2", "4+"]
    page = open_report(result.page)
    page.wait_for_selector("#panels canvas")
    box = ak.read_dataset(data, oriented=True).split("val")[0].boxes[0]
    x, y, *_, angle = expected = box * ([0.75] * 4 + [1]) + [0, 0 if kind == "run" else 12, 0, 0, 0]
    assert page.evaluate("DATA.images[0].objects[0].box") == pytest.approx(expected, abs=0.01)
    points = [[float(x + 18 * np.cos(angle)), float(y + sign * 18 * np.sin(angle))] for sign in (1, -1)]
    script = "points => points.map(point => containsPoint(DATA.images[0].objects[0].box, point, 0))"
    assert page.evaluate(script, points) == [True, False]
    assert (
        page.evaluate("getBox(getPriors(DATA.images[0].views[0], 'positives')[0], 'predicted').length") == 5
    )

    unlabeled = shutil.copy(data / "val/images/4.png", tmp_path / "unlabeled.png")
    assert ak.inspect(model, unlabeled, tmp_path, methods="atss", quiet=True).objects > 0


@pytest.mark.slow
def test_compare_trains_oriented_models(checkpoint, data, tmp_path):
    settings = {"size": 64, "epochs": 1, "seeds": 1, "device": "cpu", "quiet": True}
    yolo = ak.compare(data, "simota", tmp_path / "yolo", model=checkpoint, **settings)
    own = ak.compare(data, "tal", tmp_path / "own", oriented=True, **QUIET_SETTINGS | settings)
    for result in (yolo, own):
        ((trial,),) = result.trials.values()
        assert not result.failed and result.split.is_oriented and trial.read_detections().shape[1] == 8


def test_mixed_kinds_of_box_raise(checkpoint, data, run, tmp_path):
    for call, message in [
        (lambda: ak.audit(data, "maxiou", tmp_path, oriented=True, size=64), "maxiou takes only upright"),
        (lambda: ak.audit(data, "tal", tmp_path, oriented=True, run=run), "predicts upright boxes"),
        (lambda: ak.compare(data, "tal,tal+oriented=true", tmp_path / "out"), "cannot be compared"),
        (
            lambda: ak.compare(data, "tal", tmp_path / "out", model=checkpoint, oriented=False),
            "decides the kind",
        ),
    ]:
        with pytest.raises(ak.InputError, match=message):
            call()
