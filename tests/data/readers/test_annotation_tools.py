"""Datasets as CVAT, Label Studio and Roboflow export them."""

import json

import pytest

from assignkit.cli.check import run_command
from assignkit.data import read_dataset
from tests.data.files import (
    format_object_element,
    get_boxes,
    get_read_error,
    write_coco_records,
    write_patch_image,
    write_text,
    write_voc_elements,
)


def test_cvat_rotations_and_brush_masks_are_read(tmp_path):
    write_patch_image(tmp_path / "images" / "default" / "a.jpg")
    runs = {"counts": [820, 10, 7170], "size": [80, 100]}
    annotations = [
        {"segmentation": [], "iscrowd": 0, "attributes": {"occluded": False, "rotation": 0.0}},
        {"segmentation": [], "iscrowd": 0, "attributes": {"occluded": False, "rotation": 270.0}},
        {"segmentation": runs, "iscrowd": 1, "attributes": {"occluded": False, "track_id": 0}},
        {"segmentation": runs, "iscrowd": 1, "attributes": ["striped"]},
    ]
    image = {"license": 0, "flickr_url": "", "coco_url": "", "date_captured": 0}
    write_coco_records(tmp_path / "annotations" / "instances_default.json", [image], annotations)
    dataset = read_dataset(tmp_path, masks=True)
    split = dataset.split("all")
    assert get_boxes(split)[:2] == [[10, 20, 40, 30], [20, 10, 30, 40]]
    assert (split.ignore.tolist(), split[0].masks[2].area) == ([False, False, False, True], 10)
    assert dataset.counts == {"rotated": 1, "brush_masks": 1}


def test_cvat_rotation_in_voc_gives_enclosing_box(tmp_path):
    write_patch_image(tmp_path / "JPEGImages" / "a.jpg")
    rotation = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    write_voc_elements(
        tmp_path / "Annotations" / "a.xml",
        format_object_element(extra=rotation),
        format_object_element(extra=rotation.replace("90", "0")),
    )
    assert get_boxes(read_dataset(tmp_path).split("all")) == [[20, 10, 30, 40], [10, 20, 40, 30]]


@pytest.mark.parametrize(
    "name",
    [
        "images/cb0618f6-a b.png",
        "..\\..\\label-studio\\label-studio\\media\\upload\\4\\cb0618f6-a b.png",
        "/data/local-files/?d=cb0618f6-a%20b.png",
    ],
)
def test_label_studio_file_names_and_pre_exif_sizes_are_read(tmp_path, name):
    write_patch_image(tmp_path / "images" / "cb0618f6-a b.png", orientation=6)
    fields = {"id": 0, "image_id": 0, "category_id": 0, "segmentation": [], "ignore": 0}
    file = write_coco_records(
        tmp_path / "result.json", [{"id": 0, "file_name": name}], [fields], [{"id": 0, "name": "cat"}]
    )
    write_text(
        file, json.dumps(json.loads(file.read_text()) | {"info": {"contributor": "Label Studio"}}, indent=2)
    )
    dataset = read_dataset(tmp_path)
    assert (get_boxes(dataset.split("all")), dataset.counts) == ([[10, 20, 40, 30]], {"upright": 1})


def test_boxes_that_fit_only_the_upright_image_are_not_rotated(tmp_path):
    write_patch_image(tmp_path / "a.jpg", orientation=6)
    dataset = read_dataset(write_coco_records(tmp_path / "val.json", annotations=[{"bbox": [5, 85, 10, 10]}]))
    assert get_boxes(dataset.split("val")) == [[5, 85, 15, 95]]


def test_roboflow_numbers_as_strings_are_read(tmp_path):
    write_patch_image(tmp_path / "valid" / "a_jpg.rf.704f9d21.jpg")
    image, fields = {"file_name": "a_jpg.rf.704f9d21.jpg"}, {"bbox": [10, 20, "30.00", "10.00"]}
    write_coco_records(tmp_path / "valid" / "_annotations.coco.json", [image], [fields])
    write_text(tmp_path / "README.roboflow.txt", "The dataset includes 1 images.")
    assert get_boxes(read_dataset(tmp_path).split("val")) == [[10, 20, 40, 30]]


@pytest.mark.parametrize(
    ("name", "text"),
    [("annotations.xml", "<annotations><image/></annotations>"), ("project-1.json", '[{"annotations": []}]')],
)
def test_native_tool_format_raises_with_export_hint(tmp_path, name, text):
    write_text(tmp_path / name, text)
    assert "export in COCO, VOC or YOLO format" in get_read_error(tmp_path)


def test_class_names_are_unicode_normalized(tmp_path):
    write_patch_image(tmp_path / "a.jpg")
    spellings = ["caf\u00e9 noir", "cafe\u0301 noir", "caf\u00e9\u00a0noir"]
    assert (
        read_dataset(
            write_voc_elements(tmp_path / "a.xml", *(format_object_element(name=n) for n in spellings))
        ).classes
        == spellings[:1]
    )
    (tmp_path / "a.xml").unlink()
    write_text(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.2")
    write_text(tmp_path / "Classes.TXT", spellings[1])
    assert read_dataset(tmp_path).classes == spellings[:1]


def test_terminal_escapes_in_class_names_are_escaped(tmp_path, capsys):
    write_patch_image(tmp_path / "a.jpg")
    run_command(write_coco_records(tmp_path / "val.json", categories=[{"id": 1, "name": "\x1b[2Jcat"}]))
    assert "\\x1b[2Jcat" in capsys.readouterr().out
