"""Splits and class names that the user's files state, and annotations that must not be skipped."""

import pytest

import assignkit as ak
from tests.data.files import get_read_error
from tests.data.readers.test_layout import EXTRA, TRAIN, VAL, assert_splits, write_format
from tests.data.samples import format_voc_object, get_samples, write_voc
from tests.small_datasets import (
    BOX_A,
    CAT,
    create_samples,
    write_coco,
    write_image,
    write_text,
    write_yolo,
    write_yolo_dataset,
)


def write_list(path, stems, line="images/{}.jpg"):
    write_text(path, "\n".join(map(line.format, stems)))


@pytest.mark.parametrize(
    ("train", "val", "config"),
    [
        ("train.txt", "val.txt", None),
        ("x.txt", "y.txt", "train: x.txt\nval: y.txt"),
        ("x.txt", "y.txt", "train: [all.json, x.txt]\nval: [all.json, y.txt]"),
    ],
)
def test_lists_divide_one_coco_file(tmp_path, train, val, config):
    write_coco(tmp_path / "all.json", tmp_path / "images", TRAIN | VAL)
    write_list(tmp_path / train, TRAIN)
    write_list(tmp_path / val, VAL)
    if config:
        write_text(tmp_path / "data.yaml", config)
    assert assert_splits(tmp_path).split_seed is None


@pytest.mark.parametrize(
    "config",
    ["train: day\nval: night", "val: night/y.json", "train: annotations/x.json\nval: night\nformat: COCO"],
)
def test_config_entries_select_coco_images(tmp_path, config):
    write_coco(tmp_path / "annotations/x.json", tmp_path / "day", TRAIN)
    write_coco(tmp_path / "night/y.json", tmp_path / "night", VAL)
    write_text(tmp_path / "data.yaml", config)
    assert_splits(tmp_path)


def test_coco_files_in_directory_entry_and_of_omitted_split_are_read(tmp_path):
    for name, samples in (("day.json", TRAIN), ("extra/x.json", EXTRA), ("val.json", VAL)):
        write_coco(tmp_path / name, tmp_path / "images", samples)
    write_text(tmp_path / "data.yaml", "train: [day.json, extra]")
    assert_splits(tmp_path, TRAIN | EXTRA)
    assert_splits(tmp_path / "data.yaml", TRAIN | EXTRA)


def test_entry_without_coco_annotations_raises(tmp_path):
    write_coco(tmp_path / "train.json", tmp_path / "images", TRAIN)
    write_format("voc", tmp_path / "holdout", tmp_path / "holdout", VAL)
    write_text(tmp_path / "data.yaml", "train: train.json\nval: holdout")
    assert get_read_error(tmp_path).startswith(f"{tmp_path}/holdout: no annotation file")


@pytest.mark.parametrize("prefix", ["labels", "stuff", "person_keypoints"])
def test_coco_file_with_other_images_than_its_instances_file_is_read(tmp_path, prefix):
    for name, samples in (("instances_train", TRAIN), (f"{prefix}_train", EXTRA), ("instances_val", VAL)):
        write_coco(tmp_path / f"{name}.json", tmp_path / "images", samples)
    assert_splits(tmp_path, TRAIN | EXTRA)


@pytest.mark.parametrize("content", ["[{}]", '{"annotations": []}'])
def test_instances_file_of_another_structure_raises(tmp_path, content):
    write_coco(tmp_path / "instances_train2017.json", tmp_path / "images", TRAIN)
    write_text(tmp_path / "instances_val2017.json", content)
    assert "instances_val2017.json: not a COCO annotation file" in get_read_error(tmp_path)


def test_training_parameters_are_not_a_dataset_config(tmp_path):
    write_yolo_dataset(tmp_path, TRAIN)
    write_text(tmp_path / "params.yaml", "train:\n  # The peak rate.\n  lr: 0.1")
    assert get_samples(ak.read_dataset(tmp_path)) == TRAIN


def test_nested_configs_name_the_classes_if_the_outer_one_does_not(tmp_path):
    for name, samples, classes in (("a", TRAIN, ["cat", "dog"]), ("b", VAL, ["dog", "cat"])):
        write_yolo(tmp_path / name / "images", tmp_path / name / "labels", samples, classes)
        write_text(tmp_path / name / "data.yaml", f"train: images\nnames: {classes}")
    write_text(tmp_path / "data.yaml", "train: a\nval: b")
    assert_splits(tmp_path)


@pytest.mark.parametrize(
    ("name", "stems", "line"),
    [
        ("val.txt", ["deleted", *VAL], "{}"),
        ("val.txt", VAL, "labels/{}.xml"),
        ("val.txt", VAL, "images/{0}.jpg,labels/{0}.xml"),
        ("val.lst", VAL, "{}"),
    ],
)
def test_validation_list_is_recognized(tmp_path, name, stems, line):
    write_format("voc", tmp_path / "images", tmp_path / "labels", TRAIN | VAL)
    write_list(tmp_path / "train.txt", TRAIN)
    write_list(tmp_path / name, stems, line)
    assert_splits(tmp_path)


@pytest.mark.parametrize(
    ("image", "sidecar", "content"),
    [
        ("night/images/x.jpg", "night/notes.md", ""),
        ("day/images/x.jpg", "day/images/x.json", '{"shapes": []}'),
    ],
)
def test_yolo_image_that_may_have_objects_raises(tmp_path, image, sidecar, content):
    write_yolo_dataset(tmp_path / "day", TRAIN)
    write_image(tmp_path / image)
    write_text(tmp_path / sidecar, content)
    assert get_read_error(tmp_path).startswith(str(tmp_path / image))


def test_image_with_voc_file_is_not_yolo_background(tmp_path):
    write_yolo(tmp_path / "images", tmp_path / "images", TRAIN)
    write_format("voc", tmp_path / "images", tmp_path / "images", EXTRA)
    write_text(tmp_path / "data.yaml", "train: images\nnames: [cat, dog]")
    assert "b0.xml" in get_read_error(tmp_path / "data.yaml")


@pytest.mark.parametrize(
    "body",
    [
        '<object name="cat" xmin="1" ymin="1" xmax="9" ymax="9"/>',
        format_voc_object(*CAT).replace("object", "item").replace("bndbox", "box"),
    ],
)
def test_voc_box_in_unknown_form_raises(tmp_path, body):
    write_voc(tmp_path, "a0", format_voc_object(*CAT) + body)
    assert "a0.xml, object 2" in get_read_error(tmp_path)


def test_voc_encoding_alias_utf8_is_read(tmp_path):
    write_voc(tmp_path, "a0", format_voc_object("猫", BOX_A), encoding="utf8")
    assert get_samples(ak.read_dataset(tmp_path), "all") == create_samples("a", 1, ("猫", BOX_A))
