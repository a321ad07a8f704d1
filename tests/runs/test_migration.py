"""Runs and comparisons in format 1."""

import json
import shutil
import unicodedata
from pathlib import Path

import msgspec
import pytest
import yaml

import assignkit as ak
from assignkit.runs import settings
from assignkit.runs.migration import migrate_config
from assignkit.runs.run_directory import RunDirectory
from assignkit.training.defaults import resolve_config
from tests.run_helpers import read_metrics
from tests.small_datasets import edit_json

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")


@pytest.fixture
def format_1(tmp_path):
    """Return a run that commit b463b93 stopped at step 41 of 44, and its dataset. Never regenerate the archive."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path / "run", tmp_path / "data"


def test_format_1_run_detects_same_boxes_and_resumes(format_1, tmp_path):
    run, data = format_1
    image = ak.read_dataset(data).split("val").get_path(0)
    records = ak.predict(ak.load(run, "cpu"), image, min_score=0, max_detections=3, quiet=True)
    for record, expected in zip(records, json.loads((tmp_path / "detections.json").read_text()), strict=True):
        assert record["category_name"] == expected["category_name"]
        assert record["bbox"] == pytest.approx(expected["bbox"], abs=0.05)
        assert record["score"] == pytest.approx(expected["score"], abs=1e-4)
    assert json.loads((run / "run.json").read_text())["format"] == 1
    config_before = RunDirectory(run).read_settings()[0]

    assert ak.train(data, run, resume=True, quiet=True).steps == 44
    assert [int(row["step"]) for row in read_metrics(run)] == list(range(2, 45, 2))
    config, metadata = RunDirectory(run).read_settings()
    assert config == config_before
    assert json.loads((run / "run.json").read_text())["format"] == 2
    assert metadata.fingerprint is not None and metadata.min_score is None


def test_format_1_run_resumes_with_unnormalized_class_names(format_1):
    run, data = format_1
    for path in (data / "annotations").iterdir():
        with edit_json(path) as content:
            content["categories"][0]["name"] = "caf\u00e9"
            for category in content["categories"]:
                category["id"] = 6 - category["id"]
            for annotation in content["annotations"]:
                annotation["category_id"] = 6 - annotation["category_id"]
    with edit_json(run / "run.json") as content:
        content["classes"][0] = unicodedata.normalize("NFD", "caf\u00e9")
    assert ak.train(data, run, resume=True, quiet=True).steps == 44
    assert ak.load(run, "cpu").classes == ("caf\u00e9", "crescent", "bar", "dot", "disc")


def test_format_1_run_resumes_although_it_counted_duplicates(format_1):
    run, data = format_1
    with edit_json(data / "annotations/instances_train.json") as content:
        content["annotations"].append(content["annotations"][0] | {"id": 999})
    with edit_json(run / "run.json") as content:
        content["counts"]["train"][1] += 1
    assert ak.train(data, run, resume=True, quiet=True).steps == 44
    assert ak.load(run, "cpu").metadata.counts["train"] == (4, 24)


def test_format_1_run_rejects_other_object_count(format_1):
    run, data = format_1
    with edit_json(data / "annotations/instances_train.json") as content:
        content["annotations"].pop()
    with pytest.raises(ak.InputError, match="started on other data"):
        ak.train(data, run, resume=True, quiet=True)


def test_saved_config_does_not_depend_on_defaults(format_1):
    run, _ = format_1
    migrated = migrate_config(yaml.safe_load((run / "config.yaml").read_text()))
    assert migrate_config(migrated) == migrated
    settings.resolve_saved(migrated)
    del migrated["optim"]["beta2"]
    with pytest.raises(ak.InputError, match=r"Missing settings: optim\.beta2"):
        settings.resolve_saved(migrated)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"method": "mal"}, {}),
        ({"method": "mal:variant=released,topk=7"}, {}),
        ({"method": "mal:variant=released"}, {"method": "mal:variant=released,topk=50"}),
        ({"model": "efficient-detr"}, {}),
        ({"model": "deformable-detr"}, {"detr.reference_lr": 1.0}),
        ({"model": "efficient-detr", "detr.reference_source": "learned"}, {"detr.reference_lr": 1.0}),
        ({"backbone": "convmixer_768_32"}, {"network.align_patches": False}),
        ({"backbone": "vit_tiny_patch16_224"}, {}),
        ({"backbone": "vit_small_patch14_dinov2"}, {"network.align_patches": False}),
    ],
)
def test_migration_changes_only_settings_whose_default_changed(given, expected):
    given = settings.merge_settings(None, given)
    saved = msgspec.to_builtins(resolve_config(given))
    del saved["network"]["align_patches"], saved["detr"]["reference_lr"], saved["detr"]["offset_lr"]
    assert settings.resolve_saved(migrate_config(saved)) == resolve_config(given | expected)


def test_format_2_config_without_added_settings_is_read(trained, tmp_path):
    path = shutil.copytree(trained.run, tmp_path / "run") / "config.yaml"
    config = yaml.safe_load(path.read_text())
    del config["weights"], config["early_stopping"], config["trackers"], config["augment"]["quarter_turn"]
    path.write_text(yaml.safe_dump(config))
    assert RunDirectory(path.parent).read_settings() == RunDirectory(trained.run).read_settings()
