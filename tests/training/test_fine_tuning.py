"""Training from the weights of an earlier run, and early stopping."""

import shutil

import pytest
import torch
from msgspec import structs

import assignkit as ak
from assignkit.cli import main
from assignkit.engine.metrics import coco_metrics
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunDirectory
from assignkit.runs.settings import merge_settings
from assignkit.training.defaults import resolve_config
from assignkit.training.fine_tuning import load_initial_weights
from tests.run_helpers import create_untrained_run, read_metrics, train_tiny
from tests.small_datasets import edit_json

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")


def save_random_run(directory, settings):
    run = create_untrained_run(settings)
    for parameter in run.create_module_dict().parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    RunDirectory(directory).write_settings(run.config, run.metadata)
    RunDirectory(directory).write_weights(run.create_module_dict().state_dict())
    return run


def create_fine_tuned_run(source, directory, classes, **settings):
    config = resolve_config(merge_settings(None, {"weights": directory, **settings}))
    run = Run.create(config, structs.replace(source.metadata, classes=classes), download=False)
    return run, load_initial_weights(run)


def compute_logits(run):
    """Return the class logits of the last stage, on fixed proposals in an R-CNN."""
    images = torch.randint(256, (1, 3, 64, 64), generator=torch.Generator().manual_seed(0)).byte()
    objects = ak.Objects(torch.tensor([[8.0, 8, 40, 50]]), torch.tensor([1]), torch.tensor([0]), 1)
    torch.manual_seed(0)
    *_, scene = run.model.eval()(images, torch.tensor([[64, 64]]), objects, 0.5).values()
    return scene.predictions.logits


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "maxiou"},
        {"method": "maxiou", "network.meta_anchor": True},
        {"model": "faster-rcnn", "rcnn.class_boxes": True},
        {"model": "detr"},
    ],
    ids=["fcos", "retinanet", "meta_anchor", "faster-rcnn", "detr"],
)
def test_classes_keep_their_logits_by_name(tmp_path, settings):
    source = save_random_run(tmp_path, settings)
    run, summary = create_fine_tuned_run(source, tmp_path, ("b", "new", "a"))
    actual, expected = compute_logits(run), compute_logits(source)
    columns = [2, 0, 3][: expected.shape[-1]]  # A softmax has the background last.
    torch.testing.assert_close(actual[..., columns], expected, atol=1e-4, rtol=0)
    assert not any(torch.allclose(actual[..., 1], column) for column in expected.unbind(-1))
    tensor_count = len(run.create_module_dict().state_dict())
    assert f"Loaded {tensor_count} of {tensor_count}" in summary and "by name: 2; new: 1" in summary


def test_method_state_and_class_boxes_follow_their_class(tmp_path):
    for index, (settings, name, row_count) in enumerate(
        [
            ({}, "loss.center_prior.sigma", 1),
            ({"model": "mask-rcnn", "rcnn.class_boxes": True}, "model.box_head.outputs.deltas.weight", 4),
        ]
    ):
        source = save_random_run(tmp_path / str(index), settings)
        run, _ = create_fine_tuned_run(source, tmp_path / str(index), ("b",))
        actual, expected = (x.create_module_dict().state_dict()[name] for x in (run, source))
        assert torch.equal(actual, expected[row_count:])


@pytest.mark.parametrize(
    ("source_model", "settings", "expected_model"),
    [
        ("fcos", {"method": "tal"}, "fcos"),
        ("fcos", {"method": "maxiou"}, "retinanet"),
        ("fcos", {"model": "faster-rcnn"}, "faster-rcnn"),
        ("faster-rcnn", {"method": "atss"}, "faster-rcnn"),
        ("detr", {"method": "simota"}, "fcos"),
    ],
)
def test_backbone_is_loaded_with_another_method_or_model(tmp_path, source_model, settings, expected_model):
    source = save_random_run(tmp_path, {"model": source_model})
    run, _ = create_fine_tuned_run(source, tmp_path, ("a", "b"), **settings)
    assert run.config.model == expected_model
    assert torch.equal(next(run.model.backbone.parameters()), next(source.model.backbone.parameters()))


def test_command_starts_at_ap_of_earlier_run_and_resumes_without_it(trained, blocks, tmp_path):
    source, data = (
        shutil.copytree(trained.run, tmp_path / "source"),
        shutil.copytree(blocks, tmp_path / "data"),
    )
    for path in data.glob("*/*.json"):
        with edit_json(path) as content:
            content["categories"].insert(0, {"id": 1, "name": "green"})
    arguments = ["--weights", source, "--size", 64, "--set", "steps=1", "--set", "optim.lr=1e-6"]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, ["train", data, "--out", tmp_path / "run", *arguments])))
    assert float(read_metrics(tmp_path / "run")[0]["ap50"]) > 0.9
    shutil.rmtree(source)
    assert ak.train(data, tmp_path / "run", resume=True, steps=2, quiet=True).steps == 2


def test_invalid_weights_are_rejected_before_any_file_is_written(trained, blocks, tmp_path):
    with pytest.raises(ak.InputError, match="not a run directory"):
        ak.train(blocks, tmp_path / "run", weights=tmp_path / "missing")
    with pytest.raises(ak.InputError, match="backbone is resnet18, but the weights"):
        ak.train(blocks, tmp_path / "run", weights=trained.run, backbone="resnet18")
    with pytest.raises(ak.InputError, match="The backbone of the preset large is"):
        ak.train(blocks, tmp_path / "run", weights=trained.run, preset="large")
    assert not list(tmp_path.iterdir())


def test_early_stopping_counts_validations_after_best_ap(shapes, tmp_path, monkeypatch):
    aps = iter([0, 0, 0, 0.3, 0.2, 0.5, 0.4, 0.5, 0.1])
    monkeypatch.setattr(
        "assignkit.training.trainer.coco_metrics",
        lambda *arguments: structs.replace(coco_metrics(*arguments), ap=next(aps)),
    )
    result = train_tiny(shapes, tmp_path, epochs=20, batch_size=12, early_stopping=2)
    assert (result.epochs, result.ap) == (8, 0.5)
    assert ak.train(shapes, tmp_path, resume=True, quiet=True).epochs == 8
    assert ak.train(shapes, tmp_path, resume=True, early_stopping=3, quiet=True).epochs == 9
