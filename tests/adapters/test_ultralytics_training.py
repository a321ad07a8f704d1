import copy
import csv
import json

import cloudpickle
import pytest
import torch
from PIL import Image
from ultralytics import RTDETR, YOLO
from ultralytics.nn.tasks import torch_safe_load
from ultralytics.utils.tal import TaskAlignedAssigner

import assignkit as ak
from assignkit.adapters import get_attachment
from tests.adapters.frameworks import (
    ULTRALYTICS_HEADS,
    assert_finite_gradients,
    create_batch,
    create_ultralytics_config,
    normalize_boxes,
    register_spy,
    run_example,
)

SETTINGS = {
    "imgsz": 64,
    "batch": 4,
    "nbs": 4,
    "device": "cpu",
    "plots": False,
    "amp": False,
    "warmup_epochs": 0,
}
SETTINGS |= {"mosaic": 0, "deterministic": False}


def write_dataset(directory, name):
    """Write four images with the labels of the task of `name`, and return the path of data.yaml."""
    images, targets = create_batch(counts=(2, 1, 0, 3), size=(64, 64))
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir()
    for index, (image, target) in enumerate(zip(images, targets, strict=True)):
        Image.fromarray((image * 255).byte().permute(1, 2, 0).numpy()).save(directory / f"images/{index}.png")
        columns, corners = normalize_boxes(images, target["boxes"]), target["boxes"] / 64
        if "seg" in name or "obb" in name:
            columns = corners[:, [0, 1, 2, 1, 2, 3, 0, 3]]
        if "pose" in name:
            columns = torch.cat(
                [columns, torch.nn.functional.pad(corners.view(-1, 2, 2), (0, 1), value=2).flatten(1)], 1
            )
        rows = torch.column_stack([target["labels"] % 2, columns]).tolist()
        (directory / f"labels/{index}.txt").write_text(
            "".join(" ".join(map(str, row)) + "\n" for row in rows)
        )
    config = {"path": str(directory), "train": "images", "val": "images", "names": ["a", "b"]}
    (directory / "data.yaml").write_text(
        json.dumps(config | ({"kpt_shape": [2, 3]} if "pose" in name else {}))
    )
    return directory / "data.yaml"


def create_model(directory, name):
    (path := directory / f"tiny-{name}.yaml").write_text(json.dumps(create_ultralytics_config(name)))
    return (RTDETR if name == "rtdetr" else YOLO)(str(path))


def train_until_interrupt(model, directory, name):
    """Train the first of two epochs, and return the arguments that resume the run."""

    def interrupt_training(trainer):
        raise KeyboardInterrupt

    model.add_callback("on_model_save", interrupt_training)
    with pytest.raises(KeyboardInterrupt):
        model.train(
            data=(data := write_dataset(directory, name)), epochs=2, project=directory, val=False, **SETTINGS
        )
    return {"resume": True, "data": data}


def read_results(model):
    with model.trainer.csv.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("has_method", [False, True])
@pytest.mark.parametrize("name", ULTRALYTICS_HEADS)
@pytest.mark.slow(keep="yolo11-True|yolo26-False|rtdetr-True")
def test_model_trains_logs_and_resumes(name, has_method, tmp_path):
    method = ("hungarian:repeat=2" if name == "rtdetr" else "simota") if has_method else None
    ak.attach(model := create_model(tmp_path, name), method)
    arguments = train_until_interrupt(model, tmp_path, name)
    handle = ak.attach(resumed := type(model)(str(model.trainer.last)), method)
    resumed.train(**arguments)
    rows = read_results(resumed)
    assert len(rows) == 2 and handle.objects > 0 and handle.progress == 0.5
    assert float(rows[1]["assign/unassigned"]) == pytest.approx(handle.unassigned / handle.objects, abs=1e-5)
    assert all(float(row["assign/positives"]) > 0 and float(row["assign/rescued"]) == 0 for row in rows)
    for path in (resumed.trainer.last, resumed.trainer.best):
        assert b"assignkit_" not in path.read_bytes() and b"assignkit." not in path.read_bytes()


def test_resume_requires_the_same_method_and_restores_learned_state(tmp_path):
    first = ak.attach(model := create_model(tmp_path, "yolo26"), "autoassign")
    arguments, last = train_until_interrupt(model, tmp_path, "yolo26"), model.trainer.last
    cloudpickle.loads(
        cloudpickle.dumps((type(model.trainer), get_attachment(model), model.callbacks["on_resume"]))
    )
    sigma = first.loss.center_prior.sigma
    assert sigma.shape == (2, 2) and (sigma != 1).any()

    assert torch_safe_load(last, safe_only=True)[0]["epoch"] == 0  # It references no class of assignkit.
    with pytest.raises(RuntimeError, match="call_assignkit_attach_with_one2many_autoassign"):
        YOLO(last).train(**arguments)
    for method in (None, "simota", "autoassign:prior=fixed"):
        ak.attach(other := YOLO(last), method)
        with pytest.raises(ak.InputError, match="was trained with one2many=autoassign"):
            other.train(**arguments)

    second, seen = ak.attach(resumed := YOLO(last), "autoassign"), []
    resumed.add_callback(
        "on_train_batch_start", lambda _: seen.append(second.loss.center_prior.sigma.clone())
    )
    resumed.train(**arguments)
    assert torch.equal(seen[0], sigma) and not torch.equal(second.loss.center_prior.sigma, sigma)
    assert resumed.trainer.model.criterion.native.updates == 2


def test_run_without_a_method_takes_one_only_on_request(tmp_path):
    arguments = train_until_interrupt(model := create_model(tmp_path, "yolo11"), tmp_path, "yolo11")
    handle = ak.attach(resumed := YOLO(model.trainer.last), "simota")
    with pytest.raises(ak.InputError, match="trained with no method"):
        resumed.train(**arguments)
    handle.allow_method_change = True
    resumed.train(**arguments)
    assert handle.objects > 0 and all(None not in row for row in read_results(resumed))


def test_learned_state_of_the_previous_release_is_resumed(tmp_path):
    arguments = train_until_interrupt(model := create_model(tmp_path, "yolo11"), tmp_path, "yolo11")
    handle = ak.attach(resumed := YOLO(model.trainer.last), "autoassign")
    state = copy.deepcopy(handle.state_dict())
    state["one2many"]["loss"]["center_prior.sigma"].fill_(3)
    torch.save(state, model.trainer.wdir / "assignkit.pt")
    resumed.train(**arguments)
    assert (handle.loss.center_prior.sigma - 3).abs().max() < 0.01


def test_training_and_validation_call_the_method(tmp_path):
    model, calls = create_model(tmp_path, "yolo11"), []
    for mode in ("train", "val"):
        model.add_callback(
            f"on_{mode}_batch_end", lambda _, mode=mode: calls.append((mode, len(scenes), handle.progress))
        )
    with register_spy("simota") as scenes:
        handle = ak.attach(model, "spy")
        model.add_callback("on_train_start", lambda _: scenes.clear())
        model.train(data=write_dataset(tmp_path, "yolo11"), epochs=2, project=tmp_path, **SETTINGS)
    assert calls[:4] == [("train", 1, 0.0), ("val", 2, 0.0), ("train", 3, 0.5), ("val", 4, 0.5)]
    assert get_attachment(model.model) is handle
    with pytest.raises(ak.InputError, match="Detach first"):
        model.tune()
    ak.detach(model)
    assert "assignkit" not in repr(model.callbacks)
    assert type(model.trainer.model.criterion.assigner) is TaskAlignedAssigner


def test_feature_transform_with_compile_raises_before_the_first_step(tmp_path):
    ak.attach(model := create_model(tmp_path, "yolo11"), "mal")
    with pytest.raises(ak.InputError, match="without compile"):
        model.train(data=write_dataset(tmp_path, "yolo11"), project=tmp_path, compile=True, **SETTINGS)


def test_method_on_the_network_of_a_yolo_object_applies_to_a_custom_loop_and_to_train(tmp_path):
    replaced = ak.attach(model := create_model(tmp_path, "yolo11"), "atss")
    handle = ak.attach(model.model, "simota")
    assert_finite_gradients(model.model.train(), create_batch(counts=(4, 0), size=(64, 64)))
    assert handle.objects == 4
    model.train(data=write_dataset(tmp_path, "yolo11"), epochs=1, project=tmp_path, val=False, **SETTINGS)
    assert handle.objects > 4 and replaced.objects == 0 and "assign/positives" in read_results(model)[0]
    assert get_attachment(model.model) is handle and get_attachment(model) is None
    with pytest.raises(ak.InputError, match="Detach first"):
        model.tune()
    ak.detach(model)
    assert get_attachment(model.model) is None


def test_deep_copy_of_a_yolo_object_is_attached_independently(tmp_path):
    ak.attach(model := create_model(tmp_path, "yolo11"), "atss")
    copied = copy.deepcopy(model)
    ak.detach(model)
    assert type(copied) is YOLO and "assignkit" in repr(copied.callbacks)
    assert copied.model.init_criterion().handle is get_attachment(copied)


def test_documented_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(write_dataset(tmp_path, "yolo11").parent)
    monkeypatch.setattr("ultralytics.engine.trainer.get_save_dir", lambda *_, **__: tmp_path / "run")
    assert run_example("ultralytics")["handle"].objects > 0
