"""Recommendations match the model's own method, options and postprocessing."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from msgspec import structs

import assignkit as ak
from assignkit.analysis.audit.candidate_config import ConfigFactory
from assignkit.analysis.audit.recommendations import recommend_remedy
from assignkit.analysis.audit.remedies import Remedy
from assignkit.analysis.experiment_spec import read_entries
from assignkit.analysis.inspect.diagnosis import Finding
from assignkit.analysis.inspect.recommendations import recommend_for_finding
from assignkit.inference.loading import get_assigner_note
from assignkit.options import parse_name_and_options
from tests.framework_models import create_torchvision_model, save_yolo_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_yolo_checkpoint(tmp_path_factory.mktemp("yolo"), ["red", "blue"])


def recommend_for_cause(cause, run):
    finding = Finding(cause=cause, title="", is_assignment=False, errors=1, evidence="")
    return recommend_for_finding(finding, None, run, Path("data"), "val")


def create_remedy(kind, entry, undersupervised):
    counts = {
        "objects": 9,
        "unassigned": 0,
        "undersupervised": undersupervised,
        "positives": 1,
        "quality": 0.5,
    }
    return Remedy(change=entry, kind=kind, entry=entry, predictions="none", **counts)


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("simota", {"radius": 2.5}, "simota:radius=2.5"),
        ("tal", {"loss": "method"}, "tal:loss=method"),
        ("tal", {"topk": 5, "weighting": "ohem"}, "tal:topk=5+ohem"),
    ],
)
def test_compare_command_keeps_the_attached_arguments(checkpoint, method, arguments, expected):
    from ultralytics import YOLO

    model = YOLO(checkpoint)
    spec = ak.attach(model, method, **arguments).method_spec
    entries = shlex.split(recommend_for_cause("low_score", ak.load(model)).command)[-1]
    assert entries == f"{expected},{expected}+epochs=300"  # A YOLO object has the default of 100.
    entry = read_entries(entries)[expected]
    name, options = parse_name_and_options(entry.pop("method"))
    assert ak.attach(model, name, **options, **entry).method_spec == spec


def test_attach_call_keeps_the_attached_arguments(blocks):
    model = create_torchvision_model("retinanet")
    ak.attach(model, "maxiou", high=0.6, weighting="ohem")
    run = ak.load(model)
    config = ConfigFactory(run, ak.read_dataset(blocks).split("val"), 3).create_run_config({})
    entry = f"{config.method},min_positives=1"
    remedies = [create_remedy("none", config.method, 2), create_remedy("min_positives", entry, 0)]
    command = recommend_remedy("unmatched_objects", remedies, config, run, blocks).command
    assert command == "ak.attach(model, 'maxiou:high=0.6,min_positives=1', weighting='ohem')"


@pytest.mark.parametrize("count", [1, 2, 3])
def test_evidence_states_when_the_undersupervised_count_does_not_fall(count):
    run = ak.load(create_torchvision_model("retinanet"))
    remedies = [create_remedy("none", "native", 2), create_remedy("size", "native+size=128", count)]
    evidence = recommend_remedy("thin_boxes", remedies, None, run, Path("data")).evidence
    assert ("from 2 to" in evidence) == (count < 2)
    assert ("does not lower" in evidence) == ("thinner than the finest stride" in evidence) == (count >= 2)


@pytest.mark.parametrize(
    ("cause", "current", "expected"),
    [("duplicate", None, 0.47), ("duplicate", 0.3, 0.2), ("removed_by_nms", 0.9, 0.95)],
)
def test_nms_threshold_is_derived_from_the_current_one(checkpoint, cause, current, expected):
    run = ak.load(checkpoint)
    run = replace(
        run, config=structs.replace(run.config, detect=structs.replace(run.config.detect, nms_iou=current))
    )
    assert recommend_for_cause(cause, run).command.endswith(f"detect.nms_iou={expected}")


def test_nms_threshold_of_a_run_is_that_of_its_method(run):
    assert "from 0.6 to 0.4" in recommend_for_cause("duplicate", ak.load(run)).change


def test_model_without_nms_gets_no_nms_threshold(checkpoint, monkeypatch):
    run = ak.load(checkpoint)
    monkeypatch.setattr(type(run.model.network), "end2end", True)
    recommendation = recommend_for_cause("duplicate", run)
    assert "has no NMS" in recommendation.change and "nms_iou" not in recommendation.command


def test_assumed_assigner_and_recorded_method_are_stated(checkpoint, blocks, tmp_path, capsys):
    assert "records no method" in get_assigner_note(ak.load(checkpoint))
    content = torch.load(checkpoint, weights_only=False)
    content["model"].assignkit_state = {"method": "head=simota(radius=1.5)", "learned": {}}
    torch.save(content, path := tmp_path / "last.pt")
    results = [
        ak.audit(blocks, "native", tmp_path / "audit", run=path, max_images=1),
        ak.inspect(path, None, tmp_path / "inspect", data=blocks, methods="atss", max_images=1),
    ]
    expected = "native assigner, but the checkpoint records training with head=simota(radius=1.5)"
    assert capsys.readouterr().err.count(expected) == 2
    assert all(expected in result.page.read_text() for result in results)
