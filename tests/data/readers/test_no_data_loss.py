"""Regression tests for annotations that were dropped or misread."""

import pytest

import assignkit as ak
from tests.data.samples import BOX_C, allow_input_error, format_voc_object, get_samples, write_voc
from tests.small_datasets import (
    BOX_A,
    BOX_B,
    CAT,
    DOG,
    create_samples,
    edit_json,
    format_yolo_row,
    write_coco,
    write_coco_dataset,
    write_text,
    write_yolo,
    write_yolo_dataset,
)

# COCO


def test_coco_files_of_one_split_are_merged(tmp_path):
    first, second = create_samples("a", 4, CAT, DOG), create_samples("b", 3, CAT, ("bird", BOX_C))
    write_coco(tmp_path / "annotations/train_part1.json", tmp_path / "images", first)
    write_coco(tmp_path / "annotations/train_part2.json", tmp_path / "images", second, ("bird", "cat"))
    write_coco(tmp_path / "annotations/val.json", tmp_path / "images", create_samples("v", 2, CAT))
    dataset = ak.read_dataset(tmp_path)
    assert get_samples(dataset, "train") == first | second
    assert sorted(dataset.classes) == ["bird", "cat", "dog"]
    assert len({sample.id for sample in dataset.split("train")}) == 7


def test_all_cvat_task_directories_are_read(tmp_path):
    expected = {}
    for task in "abc":
        samples, directory = create_samples(task, 3, CAT, DOG), tmp_path / f"task_{task}"
        write_coco(directory / "annotations/instances_default.json", directory / "images", samples)
        expected |= samples
    assert get_samples(ak.read_dataset(tmp_path)) == expected


def test_coco_backup_does_not_replace_current_file(tmp_path):
    expected, stale = create_samples("a", 4, CAT), create_samples("a", 4, ("dog", BOX_A), ("dog", BOX_C))
    write_coco(tmp_path / "annotations/instances_train.json", tmp_path / "images", expected)
    write_coco(tmp_path / "annotations/instances_val.json", tmp_path / "images", create_samples("v", 2, CAT))
    write_coco(tmp_path / "backup/instances_train_old.json", tmp_path / "images", stale)
    with allow_input_error(tmp_path, r"instances_train\.json", r"instances_train_old\.json"):
        assert get_samples(ak.read_dataset(tmp_path), "train") == expected


def test_coco_file_name_with_prefix_of_another_task_is_read(tmp_path):
    """The name stuffed_toys_train.json starts with "stuff", but the file holds instance annotations."""
    expected = create_samples("a", 4, CAT, DOG)
    write_coco(tmp_path / "annotations/stuffed_toys_train.json", tmp_path / "images", expected)
    write_coco(tmp_path / "annotations/val.json", tmp_path / "images", create_samples("v", 2, CAT))
    assert get_samples(ak.read_dataset(tmp_path), "train") == expected


def test_split_word_in_dataset_name_does_not_hide_split_suffix(tmp_path):
    train, validation = create_samples("a", 4, CAT, DOG), create_samples("v", 2, CAT)
    write_coco(tmp_path / "annotations/test_strips_train.json", tmp_path / "images", train)
    write_coco(tmp_path / "annotations/test_strips_val.json", tmp_path / "images", validation)
    dataset = ak.read_dataset(tmp_path)
    assert get_samples(dataset, "val") == validation
    assert get_samples(dataset, "train") == train


def test_coco_validation_file_without_categories_is_not_skipped(tmp_path):
    with edit_json(write_coco_dataset(tmp_path) / "val.json") as content:
        del content["categories"]
    with allow_input_error(tmp_path, r"val\.json"):
        assert get_samples(ak.read_dataset(tmp_path), "val") == create_samples("v", 2, CAT, DOG)


def test_coco_image_entries_with_same_file_name_are_merged(tmp_path):
    with edit_json(write_coco_dataset(tmp_path) / "train.json") as content:
        images, annotations = content["images"], content["annotations"]
        content["images"] = [images[row["image_id"] - 1] | {"id": row["id"]} for row in annotations]
        content["annotations"] = [row | {"image_id": row["id"]} for row in annotations]
    assert get_samples(ak.read_dataset(tmp_path), "train") == create_samples("a", 4, CAT, DOG)


def test_coco_ignore_flag_marks_ignore_region(tmp_path):
    with edit_json(write_coco_dataset(tmp_path) / "train.json") as content:
        content["annotations"][1]["ignore"] = 1
    sample = ak.read_dataset(tmp_path).split("train")[0]
    assert sample.boxes[sample.ignore].tolist() == [list(BOX_B)]
    assert sample.boxes[~sample.ignore].tolist() == [list(BOX_A)]


# YOLO


def test_yolo_class_directory_named_train_does_not_exclude_other_classes(tmp_path):
    classes, expected = ("car", "bus", "train"), {}
    for name in classes:
        samples = create_samples(name[0], 3, (name, BOX_A))
        write_yolo(tmp_path / "images" / name, tmp_path / "labels" / name, samples, classes)
        expected |= samples
    write_text(tmp_path / "classes.txt", "\n".join(classes))
    with allow_input_error(tmp_path, r"\b(car|bus)\b"):
        assert get_samples(ak.read_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    ("label_prefix", "image_prefix"), [("img", "IMG"), ("caf\u00e9", "cafe\u0301")], ids=["case", "unicode"]
)
def test_yolo_label_matches_image_with_equivalent_stem(tmp_path, label_prefix, image_prefix):
    expected = create_samples(label_prefix, 4, CAT)
    write_yolo_dataset(tmp_path, expected)
    (tmp_path / f"images/{label_prefix}0.jpg").rename(tmp_path / f"images/{image_prefix}0.jpg")
    assert get_samples(ak.read_dataset(tmp_path)) == expected


def test_yolo_keypoint_rows_without_kpt_shape_are_not_read_as_polygons(tmp_path):
    expected = create_samples("a", 6, DOG)
    write_yolo_dataset(tmp_path, expected)
    for stem in expected:
        last_x = 0.89 if stem == "a3" else 0.8  # BOX_B ends at x = 0.875.
        row = f"{format_yolo_row(1, BOX_B)} 0.62 0.58 0.7 0.8 {last_x} 0.66\n"
        write_text(tmp_path / f"labels/{stem}.txt", row)
    with allow_input_error(tmp_path, r"a\d\.txt"):
        assert get_samples(ak.read_dataset(tmp_path)) == expected


def write_darknet_dataset(root, validation_list):
    write_yolo(root / "obj", root / "obj", create_samples("p", 6, CAT, DOG))
    write_text(root / "train.txt", "".join(f"data/obj/p{index}.jpg\n" for index in range(4)))
    write_text(root / validation_list, "data/obj/p4.jpg\ndata/obj/p5.jpg\n")
    write_text(root / "pets.names", "cat\ndog\n")
    config = f"classes = 2\ntrain = data/train.txt\nvalid = data/{validation_list}\nnames = data/pets.names\n"
    write_text(root / "pets.data", config)
    return root / "pets.data"


def test_darknet_names_entry_is_followed(tmp_path):
    config_path = write_darknet_dataset(tmp_path / "data", "valid.txt")
    write_text(tmp_path / "data/coco.names", "person\nbicycle\ncar\n")
    assert list(ak.read_dataset(config_path).classes) == ["cat", "dog"]


def test_darknet_valid_entry_is_followed(tmp_path):
    dataset = ak.read_dataset(write_darknet_dataset(tmp_path / "data", "test.txt"))
    assert sorted(get_samples(dataset, "val")) == ["p4", "p5"]
    assert sorted(get_samples(dataset, "train")) == ["p0", "p1", "p2", "p3"]


def test_yaml_that_lists_image_files_is_read(tmp_path):
    write_yolo(tmp_path / "images", tmp_path / "labels", create_samples("p", 3, CAT))
    config = "train:\n  - images/p0.jpg\n  - images/p1.jpg\nval:\n  - images/p2.jpg\nnames: [cat, dog]\n"
    write_text(tmp_path / "data.yaml", config)
    dataset = ak.read_dataset(tmp_path / "data.yaml")
    assert get_samples(dataset, "train") == {"p0": [CAT], "p1": [CAT]}
    assert get_samples(dataset, "val") == {"p2": [CAT]}


def test_exact_duplicate_annotations_are_dropped(tmp_path):
    """A repeated (class, box) in one image is one object, in any annotation format."""
    write_yolo_dataset(tmp_path, create_samples("a", 4, CAT, CAT, DOG, DOG))
    assert get_samples(ak.read_dataset(tmp_path)) == create_samples("a", 4, CAT, DOG)


# VOC


def test_voc_objects_inside_wrapper_element_are_read(tmp_path):
    body = format_voc_object(*CAT) + format_voc_object(*DOG)
    write_voc(tmp_path, "a0", body)
    write_voc(tmp_path, "a1", f"<objects>{body}</objects>")
    assert get_samples(ak.read_dataset(tmp_path)) == create_samples("a", 2, CAT, DOG)


def test_every_bndbox_of_voc_object_is_read(tmp_path):
    expected = create_samples("a", 2, CAT, ("cat", BOX_B), ("cat", BOX_C))
    for stem in expected:
        write_voc(tmp_path, stem, format_voc_object("cat", BOX_A, BOX_B, BOX_C))
    assert get_samples(ak.read_dataset(tmp_path)) == expected


def test_vott_per_class_split_lists_are_used(tmp_path):
    splits = {"train": {"p0": CAT, "p1": DOG, "p2": CAT, "p3": DOG}, "val": {"p4": CAT, "p5": DOG}}
    for split_name, objects in splits.items():
        for stem, annotation in objects.items():
            write_voc(tmp_path, stem, format_voc_object(*annotation))
        for class_name in ("cat", "dog"):
            rows = [f"{stem}.jpg {1 if name == class_name else -1}\n" for stem, (name, _) in objects.items()]
            write_text(tmp_path / f"ImageSets/Main/{class_name}_{split_name}.txt", "".join(rows))
    dataset = ak.read_dataset(tmp_path)
    for split_name, objects in splits.items():
        assert sorted(get_samples(dataset, split_name)) == list(objects)


def test_paddle_split_lists_are_used(tmp_path):
    splits = {"train": ["p0", "p1", "p2", "p3"], "valid": ["p4", "p5"]}
    for split_name, stems in splits.items():
        for stem in stems:
            write_voc(tmp_path, stem, format_voc_object(*CAT), ("images", "annotations"))
        rows = [f"./images/{stem}.jpg ./annotations/{stem}.xml\n" for stem in stems]
        write_text(tmp_path / f"{split_name}.txt", "".join(rows))
    write_text(tmp_path / "label_list.txt", "cat\n")
    dataset = ak.read_dataset(tmp_path)
    for split_name, stems in splits.items():
        assert sorted(get_samples(dataset, split_name)) == stems


def test_voc_multibyte_encoding_is_read_or_named_in_error(tmp_path):
    expected = create_samples("a", 2, ("猫", BOX_A))
    for stem in expected:
        write_voc(tmp_path, stem, format_voc_object("猫", BOX_A), encoding="gb2312")
    with allow_input_error(tmp_path, r"a\d\.xml", "gb2312"):
        assert get_samples(ak.read_dataset(tmp_path)) == expected


def test_outlier_class_id_without_class_names_raises(tmp_path):
    """Class id 99999 must not define 100,000 classes, for which `train` would allocate gigabytes."""
    write_yolo(tmp_path / "images", tmp_path / "labels", create_samples("a", 8, CAT, DOG))
    write_text(tmp_path / "labels/a0.txt", format_yolo_row(99999, BOX_A))
    with pytest.raises(ak.InputError, match=r"a0\.txt|99,?999"):
        ak.check(tmp_path)


@pytest.mark.parametrize("annotation_format", ["voc", "yolo"])
def test_config_entry_with_second_format_is_not_dropped(tmp_path, annotation_format):
    expected = create_samples("a", 4, CAT)
    write_coco(tmp_path / "train.json", tmp_path / "images", expected)
    write_voc(tmp_path / "extra", "b0", format_voc_object("cat", BOX_A))
    if annotation_format == "yolo":
        (tmp_path / "extra/Annotations/b0.xml").unlink()
        write_text(tmp_path / "extra/JPEGImages/b0.txt", format_yolo_row(0, BOX_A))
    write_text(tmp_path / "data.yaml", "train: [train.json, extra]\n")
    with pytest.raises(ak.InputError, match=r"b0\.(xml|txt): its image is in no coco file.*`format: coco`"):
        ak.read_dataset(tmp_path)
    write_text(tmp_path / "data.yaml", "train: [train.json, extra]\nformat: coco\n")
    assert get_samples(ak.read_dataset(tmp_path)) == expected


def test_config_entry_accepts_second_format_of_same_images(tmp_path):
    expected = create_samples("a", 4, CAT)
    write_coco(tmp_path / "train.json", tmp_path / "images", expected)
    write_text(tmp_path / "labels/a0.txt", format_yolo_row(0, BOX_A))
    write_text(tmp_path / "data.yaml", "train: [train.json, images]\n")
    assert get_samples(ak.read_dataset(tmp_path)) == expected
