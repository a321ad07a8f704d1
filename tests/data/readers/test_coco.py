import json

import numpy as np
import pytest

from assignkit.data import Kind, read_dataset
from tests.data.files import (
    get_boxes,
    get_file_names,
    get_read_error,
    write_coco_records,
    write_patch_image,
    write_text,
)

LARGE_FIELD_SIZE = 250_000  # Bytes. More than the reader decodes in one chunk.


@pytest.fixture
def file(tmp_path):
    write_patch_image(tmp_path / "a.jpg")
    write_patch_image(tmp_path / "b.jpg")
    return tmp_path / "val.json"


def test_official_layout_is_read_without_files_of_other_tasks(tmp_path):
    for split in ("train", "val"):
        write_patch_image(tmp_path / f"{split}2017" / "a.jpg")
        write_coco_records(tmp_path / "annotations" / f"instances_{split}2017.json")
        write_coco_records(
            tmp_path / "annotations" / f"person_keypoints_{split}2017.json", annotations=[{}] * 5
        )
        write_text(
            tmp_path / "annotations" / f"captions_{split}2017.json", '{"images": [], "annotations": []}'
        )
        write_coco_records(
            tmp_path / "annotations" / f"stuff_{split}2017.json", annotations=[{"bbox": [0, 0, 9, 9]}]
        )
    write_text(
        tmp_path / "annotations" / "image_info_test2017.json", '{"images": [{"id": 1}], "categories": []}'
    )
    write_text(tmp_path / "results.json", "[]")
    dataset = read_dataset(tmp_path)
    assert (dataset.format, dataset.notes) == ("coco", [])
    assert dataset.split("valid")[0].path == tmp_path / "val2017" / "a.jpg"
    assert get_boxes(dataset.split("train")) == [[10, 20, 40, 30]]
    single_file = read_dataset(tmp_path / "annotations" / "instances_val2017.json")
    assert get_file_names(single_file) == {"val": ["a.jpg"]}


@pytest.mark.parametrize(
    ("annotations", "image", "name"),
    [
        ("annotations/instances_default.json", "images/default/a.jpg", "a.jpg"),  # CVAT
        ("result.json", "images/a.jpg", "/data/upload/1/a.jpg"),  # Label Studio
        ("export/labels.json", "export/data/a.jpg", "a.jpg"),  # FiftyOne
        ("coco.json", "images/day/a.jpg", "day\\a.jpg"),
        ("coco.json", "photos/A.JPG", "C:\\Users\\x\\old\\a.jpg"),
        ("coco.json", "photos/caf\u00e9.1.jpg", "cafe\u0301.1.jpg"),
    ],
)
def test_images_are_found(tmp_path, annotations, image, name):
    write_patch_image(tmp_path / image)
    write_coco_records(tmp_path / annotations, [{"file_name": name}])
    for path in (tmp_path, tmp_path / annotations):
        assert read_dataset(path).split("all")[0].path == tmp_path / image


def test_roboflow_supercategory_does_not_shift_labels(tmp_path):
    categories = [
        {"id": 0, "name": "cat", "supercategory": "none"},
        {"id": 1, "name": "cat", "supercategory": "cat"},
        {"id": 2, "name": "dog", "supercategory": "cat"},
    ]
    for split in ("train", "valid", "test"):
        write_patch_image(tmp_path / split / "a.jpg")
        write_coco_records(
            tmp_path / split / "_annotations.coco.json", [{}], [{"category_id": 2}], categories
        )
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, dataset.category_ids) == (["cat", "dog"], [1, 2])
    assert [split.labels.tolist() for split in dataset.splits.values()] == [[1]] * 3


@pytest.mark.parametrize("id_type", [int, str, float])
def test_labels_are_ordered_by_category_id(file, id_type):
    categories = [{"id": id_type(number), "name": f"c{number}"} for number in (42, 0, 7)]
    write_coco_records(
        file, [{"id": id_type(1)}], [{"category_id": id_type(number)} for number in (7, 42, 0)], categories
    )
    dataset = read_dataset(file)
    assert (dataset.classes, dataset.category_ids) == (["c0", "c7", "c42"], [0, 7, 42])
    assert dataset.split("val").labels.tolist() == [1, 2, 0]


def test_files_that_number_categories_differently_are_matched_by_name(file):
    write_coco_records(
        file.with_name("train.json"), categories=[{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    )
    write_coco_records(
        file, [{"file_name": "b.jpg"}], categories=[{"id": 1, "name": "dog"}, {"id": 2, "name": "eel"}]
    )
    dataset = read_dataset(file.parent)
    assert (dataset.classes, dataset.category_ids) == (["cat", "dog", "eel"], [1, 2, 3])
    assert dataset.split("val").labels.tolist() == [1]
    assert "matched by name" in dataset.notes[0]


def test_combined_file_beside_split_files_does_not_duplicate_images(file):
    write_coco_records(file.with_name("annotations.json"), [{}, {"id": 2, "file_name": "b.jpg"}])
    write_coco_records(file)
    assert get_file_names(read_dataset(file.parent)) == {"train": ["b.jpg"], "val": ["a.jpg"]}
    write_coco_records(file.with_name("train.json"), [{"file_name": "b.jpg"}], [])
    assert get_file_names(read_dataset(file.parent)) == {"train": ["b.jpg"], "val": ["a.jpg"]}
    write_coco_records(file.with_name("train.json"), [{"file_name": "b.jpg"}])
    assert "annotations.json annotate" in get_read_error(file.parent)


def test_optional_fields_may_be_null(file):
    write_coco_records(
        file, [{"width": None}], [{"area": None, "iscrowd": None}, {"area": 7.5, "iscrowd": 1.0}]
    )
    split = read_dataset(file).split("val")
    assert split[0].size == (80, 100)
    assert split.kinds.tolist() == [Kind.OBJECT, Kind.CROWD]
    assert split[0].ignore.tolist() == [False, True]
    np.testing.assert_equal(split.truth.areas, [np.nan, 7.5])


def test_boxes_keep_their_images_and_order_across_chunks(file):
    padding = {"note": "x" * LARGE_FIELD_SIZE}
    annotations = [{"id": n // 2, "image_id": 2 - n % 2, "bbox": [n, 0, 1, 1]} | padding for n in range(5)]
    dataset = read_dataset(write_coco_records(file, [{}, {"id": 2, "file_name": "b.jpg"}], annotations))
    assert [sample.boxes[:, 0].tolist() for sample in dataset.split("val")] == [[1, 3], [0, 2, 4]]
    assert dataset.counts == {"repeated_ids": 2}


def test_training_boxes_are_clipped_and_ground_truth_is_not(file):
    dataset = read_dataset(
        write_coco_records(file, annotations=[{"bbox": [90, -5, 20, 20]}, {"bbox": [10, 10, 0, 20]}])
    )
    assert get_boxes(dataset.split("val")) == [[90, 0, 100, 15]]
    assert dataset.split("val").truth.boxes.tolist() == [[90, -5, 110, 15], [10, 10, 10, 30]]
    assert dataset.counts == {"clipped": 1, "flat": 1}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"category_id": 9}, "category_id 9"),
        ({"image_id": "x"}, "image_id 'x'"),
        ({"bbox": [30, 20, -5, 10]}, "[30,20,-5,10]}'. A bbox is [x, y, width, height]"),
        ({"bbox": [1, 2, 3, 4, 45]}, "[1,2,3,4,45]"),
        ({"bbox": [1, 2, 3, "nan"]}, "finite"),
        ({"bbox": None, "segmentation": [[1, 2, 3, 4, 5, 6]]}, '"bbox":null'),
    ],
)
def test_invalid_annotation_raises_with_its_index(file, fields, expected_text):
    message = get_read_error(write_coco_records(file, annotations=[{}, fields]))
    assert message.startswith(f"{file}, annotations[1]") and expected_text in message


@pytest.mark.parametrize("image_id", [-3, 2**25, 2**70, "x", "7"])
def test_annotations_find_their_image_by_any_kind_of_id(file, image_id):
    images = [{}, {"id": image_id, "file_name": "b.jpg"}]
    split = read_dataset(write_coco_records(file, images, [{"image_id": image_id}])).split("val")
    assert split.objects.counts.tolist() == [0, 1]


@pytest.mark.parametrize("nested_count", [1, LARGE_FIELD_SIZE // 60, LARGE_FIELD_SIZE // 10])
def test_nested_record_does_not_end_a_chunk(file, nested_count):
    annotations = [{"bbox": [n, 0, 1, 1], "parts": [{"image_id": 9}] * n * nested_count} for n in range(5)]
    assert read_dataset(write_coco_records(file, annotations=annotations)).split("val").boxes[
        :, 0
    ].tolist() == [*range(5)]


def test_duplicate_image_id_raises(file):
    assert "images[1]: the image id 1 is used twice" in get_read_error(
        write_coco_records(file, [{}, {"file_name": "b.jpg"}])
    )


def test_missing_or_ambiguous_image_raises(file):
    message = get_read_error(write_coco_records(file, [{"file_name": "c.jpg"}]))
    assert "images[0]: the image 'c.jpg' is missing" in message and str(file.parent / "c.jpg") in message
    assert read_dataset(file, images=False).split("val")[0].size == (80, 100)
    first, second = (
        write_patch_image(file.parent / "x" / "c.jpg"),
        write_patch_image(file.parent / "y" / "c.jpg"),
    )
    assert f"any of {first}, {second}" in get_read_error(file)
    assert (
        read_dataset(write_coco_records(file, [{"file_name": "D:\\y\\c.jpg"}])).split("val")[0].path == second
    )


@pytest.mark.parametrize(
    ("name", "directory", "other"), [("c.jpg", "val", "train"), ("day/c.jpg", "day", "night")]
)
def test_file_with_same_basename_does_not_replace_missing_image(file, name, directory, other):
    write_patch_image(file.parent / directory / "d.jpg")
    write_patch_image(file.parent / other / "c.jpg")
    assert "is missing" in get_read_error(write_coco_records(file, [{"file_name": name}]))


def test_truncated_file_raises(file):
    text = write_coco_records(file).read_text()
    for length in (0, 5, len(text) // 2, len(text) - 1):
        write_text(file, text[:length])
        assert get_read_error(file.parent).startswith(f"{file}: truncated")


def test_bom_and_crlf_are_accepted(file):
    content = json.loads(write_coco_records(file, categories=[{"id": 1, "name": "猫"}]).read_bytes())
    write_text(file, "\ufeff" + json.dumps(content, indent=1, ensure_ascii=False).replace("\n", "\r\n"))
    assert read_dataset(file.parent).classes == ["猫"]
