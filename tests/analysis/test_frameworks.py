"""`audit`, `inspect` and `compare` on the models of other frameworks."""

import json
import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import assignkit as ak
from assignkit.cli import main
from tests.analysis.datasets import write_annotations
from tests.framework_models import (
    SMALL_YOLO,
    create_torchvision_model,
    create_transformers_model,
    save_yolo_checkpoint,
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noise images with many overlapping, tiny and thin boxes."""
    directory, generator = tmp_path_factory.mktemp("boxes"), np.random.default_rng(0)
    corners = generator.uniform(0, [110, 70], (6, 30, 2))
    ends = np.minimum(corners + np.exp(generator.uniform(0.5, 4, (6, 30, 2))), [128, 88])
    rows = np.concatenate([corners, ends, generator.integers(0, 2, (6, 30, 1))], 2)
    for index in range(6):
        Image.fromarray(generator.integers(0, 255, (88, 128, 3), np.uint8)).save(directory / f"{index}.jpg")
    return write_annotations(directory, rows.tolist(), (128, 88), ("red", "blue"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_yolo_checkpoint(tmp_path_factory.mktemp("yolo"), ["red", "blue"])


def count_ultralytics_positives(checkpoint, sample):
    """Return each object's positives under the unmodified loss, on training's letterbox."""
    from ultralytics.cfg import get_cfg
    from ultralytics.data.augment import LetterBox
    from ultralytics.nn.tasks import load_checkpoint
    from ultralytics.utils.ops import xyxy2xywhn

    network, targets = load_checkpoint(checkpoint)[0], []
    network.args = get_cfg()
    criterion = network.init_criterion()
    criterion.assigner.register_forward_hook(lambda _, __, output: targets.extend(output))
    pixels = to_tensor(LetterBox(96)(image=np.array(Image.open(sample.path))))[None]
    boxes = torch.from_numpy(sample.boxes) * 0.75 + torch.tensor([0, 15, 0, 15])
    labels = torch.from_numpy(sample.labels).float()
    with torch.no_grad():
        criterion(
            network(pixels),
            {"bboxes": xyxy2xywhn(boxes, 96, 96), "cls": labels[:, None], "batch_idx": labels * 0},
        )
    _, _, scores, is_positive, gt_index = targets
    return gt_index[is_positive.bool() & (scores.sum(2) > 0)].bincount(minlength=len(labels)).tolist()


def test_unassigned_objects_equal_those_of_ultralytics(checkpoint, data, tmp_path):
    result = ak.audit(data, "atss", tmp_path, run=checkpoint, quiet=True)
    expected = [count for sample in result.split for count in count_ultralytics_positives(checkpoint, sample)]
    assert list(result.methods) == ["native", "atss"]
    assert (result.positives["native"] == 0).tolist() == [count == 0 for count in expected]
    assert result.methods["native"].unassigned > 0 and list(result.methods["atss"].by_level) == [8, 16, 32]
    words = shlex.split(result.command)
    assert (
        words[:5] == ["assignkit", "compare", str(data), "--model", str(checkpoint)]
        and "yolo.mosaic=0.5" in words
    )


@pytest.mark.parametrize("kind", ["retinanet", "fcos"])
def test_positives_equal_those_of_torchvision(kind, data, tmp_path):
    model, matches = create_torchvision_model(kind), []
    result = ak.audit(data, "atss", tmp_path, run=model, quiet=True)
    model.head.compute_loss = lambda *arguments: matches.extend(arguments[-1])
    for sample in result.split:
        target = {"boxes": torch.from_numpy(sample.boxes), "labels": torch.from_numpy(sample.labels) + 1}
        model([to_tensor(Image.open(sample.path))], [target])
    expected = torch.cat([matched[matched >= 0].bincount(minlength=30) for matched in matches]).tolist()
    assert result.positives["native"].tolist() == expected
    assert result.methods["native"].unassigned == expected.count(0) > 0


def test_attached_method_is_audited_as_the_models_own(data, tmp_path):
    model = create_torchvision_model("retinanet")
    attachment = ak.attach(model, "atss", min_positives=1)
    result = ak.audit(data, "atss", tmp_path, run=model, max_images=2, quiet=True)
    assert list(result.methods) == ["atss"] and result.methods["atss"].unassigned == 0
    assert attachment.scene is None


def test_checkpoint_with_other_classes_is_audited_with_a_new_class_head(data, tmp_path, capsys):
    result = ak.audit(data, "native", tmp_path, run=save_yolo_checkpoint(tmp_path, "xyz"), max_images=1)
    assert list(result.methods["native"].by_class) == ["red", "blue"]
    assert "new class head" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["ultralytics", "faster-rcnn", "transformers"])
def test_inspect_reports_on_each_framework(kind, checkpoint, blocks, tmp_path, open_report):
    if kind == "transformers":
        create_transformers_model(model := tmp_path / "detr")
    else:
        model = checkpoint if kind == "ultralytics" else create_torchvision_model(kind)
    result = ak.inspect(model, None, tmp_path, data=blocks, max_images=2, quiet=True)
    assert result.objects == 4 and result.positives >= 1 and not result.findings[0].is_assignment
    page = open_report(result.page)
    assert page.locator("#panels b").first.inner_text() == "native (trained)"
    sample = ak.read_dataset(blocks).split("val")[7]
    scale, top = {"ultralytics": (0.75, 12), "faster-rcnn": (0.75, 0), "transformers": (2 / 3, 0)}[kind]
    expected = sample.boxes[0] * scale + [0, top, 0, top]
    assert page.evaluate("DATA.images[0].objects[0].box") == pytest.approx(expected, abs=0.3)


@pytest.mark.slow
def test_compare_trains_yolo_with_paired_seeds(checkpoint, blocks, tmp_path, capsys):
    files, thread_count = sorted(blocks.rglob("*")), torch.get_num_threads()
    command = ["compare", str(blocks), "--out", str(tmp_path), "--json"]
    options = [
        "--model",
        str(checkpoint),
        "--methods",
        "native,native,simota",
        "--size",
        "64",
        "--epochs",
        "1",
    ]
    for extra in ([*options, "--seeds", "1", "--set", "yolo.mosaic=0", "--device", "cpu"], ["--resume"]):
        with pytest.raises(SystemExit, match="0"):
            main(command + extra)
    trained, resumed = map(json.loads, capsys.readouterr().out.splitlines())
    assert trained == resumed and not trained["failed"] and sorted(blocks.rglob("*")) == files
    assert torch.get_num_threads() == thread_count
    assert {entry["model"] for entry in trained["methods"].values()} == {"best.pt"}
    weights = {
        name: torch.cat(
            [p.flatten() for p in ak.load(f"{entry['runs'][0]}/weights/last.pt").model.parameters()]
        )
        for name, entry in trained["methods"].items()
    }
    assert weights["native"].equal(weights["native #2"]) and not weights["native"].equal(weights["simota"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"yolo": {"pretrained": "other.pt"}}, "sets yolo.pretrained itself"),
        ({"yolo.mosiac": 0}, "Did you mean 'mosaic'"),
        ({"steps": 5}, "does not read steps"),
        ({"model": "fcos", "yolo.mosaic": 0}, "needs a YOLO model"),
    ],
)
def test_compare_rejects_settings_that_yolo_cannot_take(blocks, tmp_path, settings, message):
    definition = tmp_path / "small.yaml"
    definition.write_text(json.dumps(SMALL_YOLO))
    with pytest.raises(ak.InputError, match=message):
        ak.compare(blocks, "native", tmp_path / "out", **{"model": definition} | settings)
