"""A framework's model gives the detections of its own pipeline."""

import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import assignkit as ak
from assignkit.cli import main
from tests.framework_models import create_torchvision_model, create_transformers_model, save_yolo_checkpoint


@pytest.fixture(scope="module")
def image(blocks):
    return blocks / "val" / "33.png"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_yolo_checkpoint(tmp_path_factory.mktemp("yolo"), ["red", "blue"])


def assert_records_equal(records, boxes, scores, labels):
    assert len(records) == len(scores) > 0
    corners = np.array([record["bbox"] for record in records])
    corners[:, 2:] += corners[:, :2]
    assert np.allclose(corners, boxes, atol=0.05)
    assert np.allclose([record["score"] for record in records], scores, atol=1e-4)
    assert [record["category_id"] for record in records] == labels.tolist()


def test_ultralytics_predictions_equal_its_own(checkpoint, image):
    from ultralytics import YOLO

    model = YOLO(checkpoint)
    thread_count = torch.get_num_threads()
    expected = model.predict(image, conf=0.05, verbose=False)[0].boxes
    torch.set_num_threads(thread_count)  # Ultralytics changes it for the whole process.
    for source in (checkpoint, model):
        records = ak.predict(source, image, min_score=0.05, quiet=True)
        assert_records_equal(records, expected.xyxy, expected.conf, expected.cls)
    assert {record["category_name"] for record in records} <= {"red", "blue"}


@pytest.mark.parametrize("kind", ["retinanet", "fcos", "faster-rcnn"])
def test_torchvision_predictions_equal_its_own_and_leave_the_model_unchanged(kind, image):
    model = create_torchvision_model(kind)
    attributes = set(vars(model))
    records = ak.predict(model, image, min_score=0.2, max_detections=20, quiet=True)
    assert model.training and set(vars(model)) == attributes
    with torch.no_grad():
        (expected,) = model.eval()([to_tensor(Image.open(image))])
    assert_records_equal(records, *(expected[key][:20] for key in ("boxes", "scores", "labels")))


def test_transformers_directory_predictions_equal_its_own(tmp_path, image):
    model, processor = create_transformers_model(tmp_path)
    with torch.no_grad():
        outputs = model.eval()(**processor(images=Image.open(image), return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.0, [(96, 128)])
    order = expected["scores"].argsort(descending=True, stable=True)
    boxes = expected["boxes"][order].clamp(min=0).minimum(torch.tensor([128, 96] * 2))
    records = ak.predict(tmp_path, image, min_score=0.0, quiet=True)
    assert_records_equal(records, boxes, expected["scores"][order], expected["labels"][order])


def test_eval_command_takes_a_checkpoint(checkpoint, blocks, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["eval", str(checkpoint), str(blocks), "--json", "--set", "eval_size=64"])
    printed = json.loads(capsys.readouterr().out)
    assert list(printed["per_class"]) == ["red", "blue"] and sum(printed["errors"].values()) > 0


def test_unnamed_labels_take_the_classes_of_the_dataset(blocks, capsys):
    model = create_torchvision_model("retinanet")
    assert list(ak.evaluate(model, blocks).per_class) == ["red", "blue"]
    assert 'Its label 1 is taken to be "red"' in capsys.readouterr().err
    with pytest.raises(ak.InputError, match="classes="):
        ak.evaluate(create_torchvision_model("retinanet", num_classes=5), blocks, quiet=True)
    assert ak.load(model, classes=["none", "blue", "red"]).classes == ("none", "blue", "red")


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


def test_checkpoint_with_code_is_rejected_and_not_run(tmp_path):
    torch.save({"model": CreatesDirectory(tmp_path / "created")}, tmp_path / "model.pt")
    with pytest.raises(ak.InputError, match="not a loadable Ultralytics model"):
        ak.load(tmp_path / "model.pt")
    assert not (tmp_path / "created").exists()


def test_invalid_models_raise_input_error(tmp_path, checkpoint, image):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "state.pt")
    (tmp_path / "data.yaml").write_text("names: [a]")
    (tmp_path / "config.json").write_text("{}")
    for source, message in [
        (tmp_path / "yolo11n.pt", "no such file"),
        (tmp_path / "state.pt", "holds no Ultralytics model"),
        (tmp_path / "data.yaml", "no key 'head'"),
        (tmp_path, "not a loadable transformers detector"),
        (torch.nn.Linear(1, 1), "got Linear"),
    ]:
        with pytest.raises(ak.InputError, match=message):
            ak.load(source)
    with pytest.raises(ak.InputError, match="got batch_size"):
        ak.load(checkpoint, batch_size=2)
    with pytest.raises(ak.InputError, match="tta"):
        ak.predict(checkpoint, image, tta=True)
