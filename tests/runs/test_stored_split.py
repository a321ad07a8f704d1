"""What a run records of its dataset: the fingerprint and the random validation split."""

import re
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import assignkit as ak
from assignkit.runs.fingerprint import compute_fingerprint
from assignkit.runs.run_directory import RunDirectory
from assignkit.runs.stored_split import record_split, restore_split
from tests.small_datasets import (
    CAT,
    DOG,
    SETTINGS,
    create_samples,
    edit_json,
    write_coco_dataset,
    write_yolo,
    write_yolo_dataset,
)

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")


def get_stems(dataset, split_name):
    return {sample.path.stem for sample in dataset.split(split_name)}


@pytest.fixture(scope="module")
def random_split_run(tmp_path_factory):
    """Return a run that sampled its validation split with seed 3, and its dataset directory."""
    root = tmp_path_factory.mktemp("drawn")
    write_yolo_dataset(root / "pets", create_samples("a", 20, CAT, DOG))
    return ak.train(root / "pets", root / "run", steps=1, seed=3, **SETTINGS).run, root / "pets"


@pytest.fixture
def moved_data(random_split_run, tmp_path):
    return shutil.copytree(random_split_run[1], tmp_path / "moved")


def test_resume_with_edited_validation_boxes_is_rejected(tmp_path):
    data, output_directory = write_coco_dataset(tmp_path / "data"), tmp_path / "run"
    ak.train(data, output_directory, steps=1, **SETTINGS)
    assert ak.train(data, output_directory, resume=True, steps=2, quiet=True).steps == 2
    with edit_json(data / "val.json") as content:
        for annotation in content["annotations"]:
            annotation["bbox"][0] += 6
    with pytest.raises(ak.InputError):
        ak.train(data, output_directory, resume=True, steps=3, quiet=True)


def test_evaluate_excludes_training_images_after_dataset_grows(tmp_path):
    data, results_path = tmp_path / "pets", tmp_path / "results.json"
    write_yolo_dataset(data, create_samples("a", 20, CAT, DOG))
    training_stems, validation_stems = (get_stems(ak.read_dataset(data), name) for name in ("train", "val"))
    trained = ak.train(data, tmp_path / "pets_run", steps=1, **SETTINGS)
    write_yolo_dataset(data, create_samples("b", 10, CAT, DOG))
    run = ak.load(trained.run, detect={"min_score": 1e-6})  # Every scored image then has a detection.
    ak.evaluate(run, data, save=results_path, quiet=True)
    scored_stems = set(re.findall(r"(\w+)\.jpg", results_path.read_text()))
    assert scored_stems
    assert scored_stems & training_stems == set()
    assert scored_stems == validation_stems


def swap_file_names(content):
    first, second = content["images"][:2]
    first["file_name"], second["file_name"] = second["file_name"], first["file_name"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content["annotations"][0].update(category_id=2),
        lambda content: content["annotations"][0].update(iscrowd=1),
        lambda content: content["annotations"][0].update(bbox=[8.25, 6, 24, 18]),
        lambda content: content["annotations"][0].update(segmentation=[[8, 6, 30, 6, 30, 20]]),
        swap_file_names,
    ],
    ids=["label", "crowd", "box", "mask", "file_name"],
)
def test_fingerprint_detects_edit_that_keeps_counts(tmp_path, edit):
    data = write_coco_dataset(tmp_path)
    fingerprint_before = compute_fingerprint(ak.read_dataset(data, masks=True))
    with edit_json(data / "train.json") as content:
        edit(content)
    assert compute_fingerprint(ak.read_dataset(data, masks=True)) != fingerprint_before


def test_resume_accepts_moved_dataset_and_uses_stored_split(random_split_run, moved_data, tmp_path):
    run_directory = shutil.copytree(random_split_run[0], tmp_path / "run")
    expected = RunDirectory(run_directory).read_settings()[1]
    ak.train(ak.read_dataset(moved_data, seed=9), run_directory, resume=True, steps=2, quiet=True)
    actual = RunDirectory(run_directory).read_settings()[1]
    assert actual == replace(expected, data=str(moved_data), min_score=actual.min_score)
    write_yolo_dataset(moved_data, create_samples("b", 1, CAT))
    with pytest.raises(ak.InputError, match="started on other data"):
        ak.train(moved_data, run_directory, resume=True, steps=3, quiet=True)


@pytest.mark.parametrize("seed", range(5))
def test_restored_split_keeps_remaining_validation_images(random_split_run, moved_data, seed):
    metadata = RunDirectory(random_split_run[0]).read_settings()[1]
    generator = np.random.default_rng(seed)
    removed_stems = {f"a{index}" for index in generator.choice(20, 3, replace=False)}
    for path in [path for path in moved_data.glob("*/*") if path.stem in removed_stems]:
        path.unlink()
    write_yolo_dataset(moved_data, create_samples("b", generator.integers(30), DOG))
    dataset = ak.read_dataset(moved_data, seed=seed)
    restored = restore_split(dataset, metadata)
    expected = get_stems(ak.read_dataset(random_split_run[1], seed=3), "val") - removed_stems
    assert get_stems(restored, "val") == expected
    assert get_stems(restored, "train") == get_stems(dataset, "all") - expected
    for sample in (*restored.split("train"), *restored.split("val")):
        assert sample.labels.tolist() == ([0, 1] if sample.path.stem.startswith("a") else [1])


def test_inspect_and_audit_use_stored_split(random_split_run, moved_data, tmp_path):
    expected = get_stems(ak.read_dataset(moved_data, seed=3), "val")
    write_yolo_dataset(moved_data, create_samples("b", 20, CAT))
    audit = ak.audit(moved_data, "fcos", tmp_path / "audit", run=random_split_run[0], split="val", quiet=True)
    assert {sample.path.stem for sample in audit.split} == expected
    inspection = ak.inspect(
        random_split_run[0], None, tmp_path / "inspect", methods="fcos", data=moved_data, quiet=True
    )
    assert (inspection.images, inspection.objects) == (len(expected), 2 * len(expected))


def test_missing_validation_images_raise_input_error(random_split_run, moved_data):
    for sample in ak.read_dataset(moved_data, seed=3).split("val"):
        sample.path.unlink()
        (moved_data / "labels" / f"{sample.path.stem}.txt").unlink()
    with pytest.raises(ak.InputError, match="none of the run's 4 validation images"):
        ak.evaluate(random_split_run[0], moved_data, quiet=True)


def test_other_dataset_with_same_file_names_keeps_its_own_split(random_split_run, moved_data):
    write_yolo_dataset(moved_data, create_samples("a", 40, CAT))
    for path in (moved_data / "images").iterdir():
        path.write_bytes(path.read_bytes() + b"other content")
    dataset = ak.read_dataset(moved_data)
    assert restore_split(dataset, RunDirectory(random_split_run[0]).read_settings()[1]) is dataset


@pytest.mark.parametrize(
    ("suffix", "prefix", "shift"),
    [(".jpg", "a", 0), (".png", "a", 0), (None, "x", 0), (None, "a", 7)],
    ids=["recompressed", "converted", "renamed", "renumbered"],
)
def test_stored_split_is_restored_after_files_change(random_split_run, tmp_path, suffix, prefix, shift):
    write_yolo_dataset(tmp_path, create_samples("b", 10, CAT))
    stems = {f"a{index}": f"{prefix}{(index + shift) % 20}" for index in range(20)}
    for old_stem, stem in stems.items():
        shutil.copy(random_split_run[1] / f"labels/{old_stem}.txt", tmp_path / f"labels/{stem}.txt")
        if suffix:
            with Image.open(random_split_run[1] / f"images/{old_stem}.jpg") as image:
                image.save(tmp_path / f"images/{stem}{suffix}", quality=40)
        else:
            shutil.copy(random_split_run[1] / f"images/{old_stem}.jpg", tmp_path / f"images/{stem}.jpg")
    restored = restore_split(ak.read_dataset(tmp_path), RunDirectory(random_split_run[0]).read_settings()[1])
    expected = {stems[stem] for stem in get_stems(ak.read_dataset(random_split_run[1], seed=3), "val")}
    assert get_stems(restored, "val") == expected


def test_training_images_are_excluded_from_later_validation_split(random_split_run, tmp_path):
    for split_name, samples in {
        "train": create_samples("b", 2, CAT),
        "val": create_samples("a", 20, CAT),
    }.items():
        write_yolo(tmp_path / "images" / split_name, tmp_path / "labels" / split_name, samples)
    restored = restore_split(ak.read_dataset(tmp_path), RunDirectory(random_split_run[0]).read_settings()[1])
    assert get_stems(restored, "val") == get_stems(ak.read_dataset(random_split_run[1], seed=3), "val")


def test_images_with_same_base_name_are_distinguished(random_split_run, tmp_path):
    for directory in ("x", "y", "z"):
        write_yolo(
            tmp_path / "images" / directory, tmp_path / "labels" / directory, create_samples("a", 4, CAT)
        )
    dataset = ak.read_dataset(tmp_path)
    metadata = replace(RunDirectory(random_split_run[0]).read_settings()[1], split=record_split(dataset))
    write_yolo(tmp_path / "images/w", tmp_path / "labels/w", create_samples("a", 9, CAT))
    restored = restore_split(ak.read_dataset(tmp_path), metadata)
    assert restored.split("val").files.tolist() == dataset.split("val").files.tolist()


def test_format_1_run_does_not_resample_split_of_grown_dataset(random_split_run, tmp_path):
    run_directory = shutil.copytree(random_split_run[0], tmp_path / "run")
    data = shutil.copytree(random_split_run[1], tmp_path / "pets")
    with edit_json(run_directory / "run.json") as content:
        content["format"] = 1
        del content["fingerprint"], content["split"]
    assert ak.evaluate(run_directory, data, quiet=True) == ak.evaluate(random_split_run[0], data, quiet=True)
    write_yolo_dataset(data, create_samples("b", 10, CAT))
    with pytest.raises(ak.InputError, match=r"from 20 images.*now has 30"):
        ak.evaluate(run_directory, data, quiet=True)
