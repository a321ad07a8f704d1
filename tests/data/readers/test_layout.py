"""Every annotation file, image and object is used, or is named in an error whose suggested fix works."""

import random
import shutil
from pathlib import Path

import pytest

import assignkit as ak
from assignkit.data.readers.splits import infer_splits
from tests.data.files import get_read_error
from tests.data.samples import BOX_C, format_voc_object, get_samples, write_voc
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
    write_image,
    write_text,
    write_yolo,
    write_yolo_dataset,
)

TRAIN, VAL = create_samples("a", 3, CAT, DOG), create_samples("v", 2, DOG)
EXTRA = create_samples("b", 2, CAT)


def write_format(name, image_directory, annotation_directory, samples):
    """Write `samples` in one format, and return the path that a config names for them."""
    if name == "coco":
        write_coco(annotation_directory / "instances_default.json", image_directory, samples)
        return annotation_directory / "instances_default.json"
    if name == "yolo":
        write_yolo(image_directory, annotation_directory, samples)
        write_text(annotation_directory / "classes.txt", "cat\ndog")
    for stem, objects in samples.items() if name == "voc" else ():
        body = "".join(format_voc_object(*each) for each in objects)
        write_voc(Path(), stem, body, (image_directory, annotation_directory))
    return image_directory


def assert_splits(path, train=TRAIN, val=VAL):
    dataset = ak.read_dataset(path)
    assert (get_samples(dataset, "train"), get_samples(dataset, "val")) == (train, val)
    return dataset


FORMATS = pytest.mark.parametrize("name", ["coco", "voc", "yolo"])
PER_IMAGE_FORMATS = pytest.mark.parametrize("name", ["voc", "yolo"])
LAYOUTS = [
    ("{split}", "{split}"),
    ("{split}/images", "{split}/labels"),
    ("images/{split}", "annotations/{split}"),
    ("{split}/data", "{split}/labels"),
    ("test_strips/{split}/JPEGImages", "test_strips/{split}/Annotations"),
    ("{split}_images", "{split}_labels"),
    ("{split}/photos", "{split}/anns"),
]


@pytest.mark.parametrize("seed", range(42))
def test_random_dataset_round_trips_in_every_layout(tmp_path, seed):
    rng, name, layout = random.Random(seed), ("coco", "voc", "yolo")[seed % 3], LAYOUTS[seed % 7]
    expected = {}
    for split in ("train", "val", "test"):
        stems = [f"{split[:2]}{index}{rng.choice(['', ' 1', '.v2', '_é'])}" for index in range(3)]
        objects = [CAT, DOG, ("cat", BOX_C)]
        expected[split] = {stem: sorted(rng.sample(objects, rng.randint(0, 3))) for stem in stems[1:]}
        expected[split][stems[0]] = [CAT]
        word = rng.choice(
            {"train": ["train", "Training"], "val": ["val2017", "valid"], "test": ["test"]}[split]
        )
        write_format(name, *(tmp_path / each.format(split=word) for each in layout), expected[split])
    dataset = ak.read_dataset(tmp_path)
    assert {split: get_samples(dataset, split) for split in expected} == expected


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("train_cars_train.json train_cars_val.json", "train val"),
        ("train_test_strips.json val_test_strips.json", "train val"),
        ("speed_test_train_v2.json speed_test_val_v2.json speed_test_test_v2.json", "train val test"),
        ("train/speed_test.json valid/speed_test.json", "train val"),
        ("train_test_split/TrainSet train_test_split/valset", "train val"),
        ("train_part1.json train_part2.json", "train train"),
        ("val_a.json val_b.json", "val val"),
    ],
)
def test_split_word_in_every_name_is_part_of_the_title(paths, expected):
    paths = [Path("/data", path) for path in paths.split()]
    splits = infer_splits(paths, Path("/data"))
    assert [splits[path] for path in paths] == expected.split()


@FORMATS
def test_task_directories_with_equal_file_names_are_all_read(tmp_path, name):
    for task, objects in (("a", CAT), ("b", DOG)):
        samples = create_samples("frame", 2, objects)
        write_format(name, tmp_path / task / "images", tmp_path / task / "annotations", samples)
    split = ak.read_dataset(tmp_path).split("all")
    assert [(sample.path.parts[-3], *sample.labels) for sample in split] == [("a", 0)] * 2 + [("b", 1)] * 2
    assert len(set(split.ids)) == 4


@pytest.mark.parametrize("config", ["obj.data", "data.yaml"])
def test_yolo_task_directories_with_own_configs_are_merged(tmp_path, config):
    for task, samples, classes in (("a", TRAIN, ("cat", "dog")), ("b", EXTRA, ("dog", "cat"))):
        write_yolo(tmp_path / task / "obj_train_data", tmp_path / task / "obj_train_data", samples, classes)
        write_text(tmp_path / task / "obj.names", "\n".join(classes))
        write_text(tmp_path / task / "train.txt", "".join(f"data/obj_train_data/{s}.jpg\n" for s in samples))
        separator = ":" if config == "data.yaml" else " ="
        write_text(
            tmp_path / task / config, f"train{separator} data/train.txt\nnames{separator} data/obj.names"
        )
    assert get_samples(ak.read_dataset(tmp_path)) == TRAIN | EXTRA


@FORMATS
@pytest.mark.parametrize("other", ["extra", "train_old", "backup/train", "train copy"])
def test_ambiguous_directory_is_named_and_config_resolves_it(tmp_path, name, other):
    train, val, extra = (
        write_format(name, tmp_path / directory, tmp_path / directory, samples)
        for directory, samples in (("train", TRAIN), ("val", VAL), (other, EXTRA))
    )
    assert str(tmp_path / other) in get_read_error(tmp_path) and "data.yaml" in get_read_error(tmp_path)
    for entry, expected in ((train, TRAIN), ([train, extra], TRAIN | EXTRA)):
        paths = [str(path.relative_to(tmp_path)) for path in (entry if isinstance(entry, list) else [entry])]
        write_text(tmp_path / "data.yaml", f"train: {paths}\nval: {val.relative_to(tmp_path)}")
        assert_splits(tmp_path, expected)
        assert_splits(tmp_path / "data.yaml", expected)


@FORMATS
@pytest.mark.parametrize("config_directory", [".", "configs"])
def test_config_takes_precedence_over_directory_names(tmp_path, name, config_directory):
    train = write_format(name, tmp_path / "test/images", tmp_path / "test/labels", TRAIN)
    val = write_format(name, tmp_path / "train/images", tmp_path / "train/labels", VAL)
    write_text(config := tmp_path / config_directory / "splits.yml", f"train: {train}\nval: {val}")
    for path in (config, tmp_path):
        assert list(assert_splits(path).splits) == ["train", "val"]


def test_config_names_wider_files_and_image_directories(tmp_path):
    for stem in ("x", "y"):
        write_image(tmp_path / f"camera_{stem}/a.jpg")
        write_text(tmp_path / f"{stem}.txt", "a.jpg\n1\n1 1 9 9\n")
    assert "could be any of" in get_read_error(tmp_path)
    write_text(tmp_path / "data.yaml", "train: [x.txt, camera_x]\nval: [y.txt, camera_y]")
    dataset = ak.read_dataset(tmp_path)
    assert [split.get_path(0).parent.name for split in dataset.splits.values()] == ["camera_x", "camera_y"]


def test_class_directory_named_train_inside_a_split_raises_until_configured(tmp_path):
    for directory, samples in (("train/car", TRAIN), ("val/car", VAL), ("val/train", EXTRA)):
        write_format("yolo", tmp_path / directory, tmp_path / directory, samples)
    assert "val/train: its split is ambiguous" in get_read_error(tmp_path)
    write_text(tmp_path / "data.yaml", "train: train\nval: val")
    assert_splits(tmp_path, val=VAL | EXTRA)


def test_cvat_subset_with_custom_name_raises(tmp_path):
    for subset, samples in (("train", TRAIN), ("night", EXTRA)):
        write_format("yolo", tmp_path / "images" / subset, tmp_path / "labels" / subset, samples)
        write_text(tmp_path / f"{subset}.txt", "".join(f"data/images/{subset}/{s}.jpg\n" for s in samples))
    write_text(tmp_path / "data.yaml", "train: train.txt\nnight: night.txt\nnames: [cat, dog]")
    assert get_read_error(tmp_path).startswith(f"{tmp_path}/night.txt")


def test_voc_lists_of_numeric_stems_apply_without_images(tmp_path):
    train, val = create_samples("00", 3, CAT), create_samples("01", 2, DOG)
    write_format("voc", tmp_path / "JPEGImages", tmp_path / "Annotations", train | val)
    for split, samples in (("train", train), ("val", val)):
        write_text(tmp_path / f"{split}.txt", "\n".join(samples))
    assert_splits(tmp_path, train, val)
    (tmp_path / "ImageSets").mkdir()
    for split in ("train", "val"):
        (tmp_path / f"{split}.txt").rename(tmp_path / f"ImageSets/{split}.txt")
    assert_splits(tmp_path / "Annotations", train, val)
    shutil.rmtree(tmp_path / "JPEGImages")
    assert get_samples(ak.read_dataset(tmp_path, images=False), "val") == val
    assert "the image '000' is missing" in get_read_error(tmp_path)


def test_class_directory_named_valid_is_not_taken_for_a_split(tmp_path):
    for name in (classes := ("invalid", "valid")):
        write_yolo(tmp_path / name, tmp_path / name, create_samples(name, 2, (name, BOX_A)), classes)
    write_text(tmp_path / "classes.txt", "\n".join(classes))
    assert "is taken for the val split" in get_read_error(tmp_path)


def test_coco_backup_with_deleted_images_raises(tmp_path):
    write_coco(tmp_path / "annotations/train.json", tmp_path / "images", TRAIN)
    write_coco(tmp_path / "backup/train_old.json", tmp_path / "images", TRAIN | EXTRA)
    assert "train.json and" in get_read_error(tmp_path) and "train_old.json" in get_read_error(tmp_path)


def test_split_file_of_another_structure_beside_coco_files_raises(tmp_path):
    write_text(write_coco_dataset(tmp_path) / "val.json", '[{"image": "v0.jpg", "annotations": []}]')
    assert "val.json: not a COCO annotation file" in get_read_error(tmp_path)


def test_cross_validation_folds_are_not_merged(tmp_path):
    for fold, (train, val) in enumerate([(TRAIN, VAL), (VAL, TRAIN)]):
        write_coco(tmp_path / f"train_{fold}.json", tmp_path / "images", train)
        write_coco(tmp_path / f"val_{fold}.json", tmp_path / "images", val)
    assert f"train_1.json and {tmp_path}/val_0.json put" in get_read_error(tmp_path)


def test_coco_files_that_overlap_must_agree(tmp_path):
    write_coco(tmp_path / "train_a.json", tmp_path / "images", TRAIN)
    write_coco(tmp_path / "train_b.json", tmp_path / "images", TRAIN | EXTRA, ("dog", "cat"))
    write_coco(tmp_path / "val.json", tmp_path / "images", VAL)
    assert_splits(tmp_path, TRAIN | EXTRA)
    write_coco(tmp_path / "train_b.json", tmp_path / "images", create_samples("a", 1, CAT))
    assert f"train_a.json and {tmp_path}/train_b.json annotate" in get_read_error(tmp_path)


@pytest.mark.parametrize("prefix", ["panoptic_studio", "person_keypoints", "captions_demo", "stuff"])
def test_coco_file_with_boxes_is_read_whatever_its_prefix(tmp_path, prefix):
    write_coco(tmp_path / f"{prefix}_train.json", tmp_path / "images", TRAIN)
    write_coco(tmp_path / "val.json", tmp_path / "images", VAL)
    assert_splits(tmp_path)


@pytest.mark.parametrize("key", ["images", "annotations", "categories"])
def test_coco_file_without_a_required_key_raises(tmp_path, key):
    with edit_json(write_coco_dataset(tmp_path) / "val.json") as content:
        content["annotation"] = content.pop(key)
    assert "val.json" in get_read_error(tmp_path)


@FORMATS
def test_duplicates_are_counted_and_other_classes_on_the_same_box_are_kept(tmp_path, name):
    write_format(name, tmp_path, tmp_path, create_samples("a", 2, CAT, CAT, ("dog", BOX_A)))
    dataset = ak.read_dataset(tmp_path)
    assert get_samples(dataset) == create_samples("a", 2, CAT, ("dog", BOX_A))
    assert dataset.counts == {"duplicate": 2}


def test_objects_with_one_box_and_different_masks_are_kept(tmp_path):
    write_coco(tmp_path / "val.json", tmp_path, create_samples("a", 1, CAT, CAT))
    with edit_json(tmp_path / "val.json") as content:
        for annotation, corner in zip(content["annotations"], ([32, 6], [8, 24]), strict=True):
            annotation["segmentation"] = [[8, 6, 32, 24, *corner]]
    assert [len(ak.read_dataset(tmp_path, masks=masks).split("val").labels) for masks in (0, 1)] == [2, 2]


@PER_IMAGE_FORMATS
def test_annotation_without_image_raises_until_skipped(tmp_path, name):
    write_format(name, tmp_path / "images", tmp_path / "labels", TRAIN | EXTRA)
    for stem in EXTRA:
        (tmp_path / f"images/{stem}.jpg").unlink()
    assert get_read_error(tmp_path).startswith(f"{tmp_path}/labels/b0.")
    write_text(tmp_path / "data.yaml", "missing_images: skip")
    dataset = ak.read_dataset(tmp_path)
    assert (get_samples(dataset), dataset.counts) == (TRAIN, {"no_image": 2})


@pytest.mark.parametrize(("name", "image"), [("voc", "images/x.jpg"), ("yolo", "images/new/x.jpg")])
def test_image_without_annotation_raises_until_config_decides(tmp_path, name, image):
    write_format(name, tmp_path / "images", tmp_path / "labels", TRAIN)
    write_image(tmp_path / image)
    write_image(tmp_path / "runs/plot.png")
    assert get_read_error(tmp_path).startswith(str(tmp_path / image))
    for policy, expected in (("skip", TRAIN), ("background", TRAIN | {"x": []})):
        write_text(tmp_path / "data.yaml", f"missing_labels: {policy}")
        assert get_samples(ak.read_dataset(tmp_path)) == expected


@PER_IMAGE_FORMATS
@pytest.mark.parametrize("directory", ["labels_old", "images", "corrected"])
def test_second_annotation_of_an_image_raises(tmp_path, name, directory):
    write_format(name, tmp_path / "images", tmp_path / "labels", TRAIN)
    write_format(name, tmp_path / "images", tmp_path / directory, create_samples("a", 1, DOG))
    assert f"{tmp_path / directory}/a0." in get_read_error(tmp_path)


def test_label_file_with_two_images_raises(tmp_path):
    write_yolo_dataset(tmp_path, TRAIN)
    write_image(tmp_path / "images/a0.png")
    assert "a0.jpg or" in get_read_error(tmp_path)


@PER_IMAGE_FORMATS
@pytest.mark.parametrize("line", ["{}", "{}.jpg", "./images/{}.jpg", "C:\\old\\images\\{}.JPG"])
@pytest.mark.parametrize(
    "lists", ["{}.txt", "ImageSets/{}.txt", "ImageSets/Main/{}.txt", "splits/{}_list.txt"]
)
def test_split_lists_are_followed(tmp_path, name, line, lists):
    write_format(name, tmp_path / "images", tmp_path / "labels", TRAIN | VAL)
    for split, samples in (("train", TRAIN), ("val", VAL)):
        write_text(tmp_path / lists.format(split), "\r\n".join(map(line.format, samples)))
    assert_splits(tmp_path)


def test_official_voc_lists_of_the_class_named_train(tmp_path):
    write_format("voc", tmp_path / "JPEGImages", tmp_path / "Annotations", TRAIN | VAL | EXTRA)
    write_image(tmp_path / "SegmentationClass/a0.png")
    write_text(tmp_path / "ImageSets/Segmentation/train.txt", "v0\nb0\n")
    for split, samples in (("train", TRAIN), ("val", VAL), ("trainval", TRAIN | VAL)):
        write_text(tmp_path / f"ImageSets/Main/train_{split}.txt", "".join(f"{s} -1\n" for s in samples))
    assert assert_splits(tmp_path).counts["unlisted"] == 2
    for split, samples in (("train", TRAIN), ("val", VAL), ("trainval", TRAIN | VAL)):
        write_text(tmp_path / f"ImageSets/Main/{split}.txt", "\n".join(samples))
    assert assert_splits(tmp_path).counts["unlisted"] == 2


def test_list_of_unknown_split_raises(tmp_path):
    write_format("voc", tmp_path / "JPEGImages", tmp_path / "Annotations", TRAIN | VAL)
    write_text(tmp_path / "ImageSets/Main/train.txt", "\n".join(TRAIN))
    write_text(tmp_path / "ImageSets/Main/holdout.txt", "\n".join(VAL))
    assert "holdout.txt" in get_read_error(tmp_path)
    write_text(tmp_path / "data.yaml", "train: ImageSets/Main/train.txt\nval: ImageSets/Main/holdout.txt")
    assert_splits(tmp_path)


def test_misspelled_validation_entry_is_an_error_if_labels_are_left_over(tmp_path):
    for directory, samples in (("train", TRAIN), ("holdout", VAL)):
        write_format("yolo", tmp_path / directory, tmp_path / directory, samples)
    write_text(tmp_path / "data.yaml", "train: train\nval: holdot")
    assert "`val: holdot` does not exist" in get_read_error(tmp_path)


def test_darknet_config_in_cfg_directory(tmp_path):
    write_yolo(tmp_path / "data/obj", tmp_path / "data/obj", TRAIN | VAL)
    for stem, samples in (("a", TRAIN), ("b", VAL)):
        write_text(tmp_path / f"data/{stem}.list", "".join(f"data/obj/{s}.jpg\n" for s in samples))
    write_text(tmp_path / "data/pets.txt", "cat\ndog")
    write_text(tmp_path / "data/coco.names", "person\nbicycle")
    config = "classes= 2\ntrain  = data/a.list\n#valid = x\nvalid=data/b.list\nnames = data/pets.txt\n"
    write_text(tmp_path / "cfg/obj.data", config)
    assert_splits(tmp_path / "cfg/obj.data")
    assert_splits(tmp_path)


def test_competing_configs_and_name_files_raise(tmp_path):
    write_yolo_dataset(tmp_path, TRAIN)
    write_text(tmp_path / "coco.names", "person\nbicycle")
    assert "classes.txt, " in get_read_error(tmp_path) and "coco.names" in get_read_error(tmp_path)
    write_text(tmp_path / "data.yaml", "names: classes.txt")
    write_text(tmp_path / "other.yaml", "names: [x, y]")
    assert "data.yaml and" in get_read_error(tmp_path)
    assert get_samples(ak.read_dataset(tmp_path / "data.yaml")) == TRAIN


def test_output_of_other_programs_does_not_change_a_configured_dataset(tmp_path):
    write_yolo(tmp_path / "images/train", tmp_path / "labels/train", TRAIN)
    write_yolo(tmp_path / "images/val", tmp_path / "labels/val", VAL)
    write_image(tmp_path / "images/val/x.jpg")
    write_text(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [cat, dog]")
    write_yolo(tmp_path / "runs/test", tmp_path / "runs/test/labels", EXTRA)
    write_text(tmp_path / "runs/val/labels/x.txt", format_yolo_row(0, BOX_A))
    write_text(tmp_path / "runs/train/args.yaml", "task: detect\nval: true\nformat: torchscript")
    assert list(assert_splits(tmp_path, val=VAL | {"x": []}).splits) == ["train", "val"]


@pytest.mark.parametrize(("main", "other"), [("coco", "voc"), ("voc", "yolo"), ("yolo", "coco")])
def test_formats_that_disagree_raise_until_one_is_chosen(tmp_path, main, other):
    write_format(main, tmp_path, tmp_path, TRAIN)
    write_format(other, tmp_path, tmp_path, create_samples("a", 1, CAT, DOG))
    assert ak.read_dataset(tmp_path).format == main
    write_format(other, tmp_path, tmp_path, create_samples("a", 1, CAT, ("dog", BOX_C)))
    assert "differ between the formats" in get_read_error(tmp_path)
    write_text(tmp_path / "data.yaml", f"format: {main}")
    assert get_samples(ak.read_dataset(tmp_path)) == TRAIN


@pytest.mark.parametrize(
    "body",
    [
        "<group><layer>{cat}</layer>{dog}</group>",
        "<object>{cat}{dog}</object>",
        "<object><name>cat</name>{cat_box}{dog}</object>",
        "<object><name>cat</name>{cat_box}<name>dog</name>{dog_box}</object>",
        "<item><name>cat</name>{cat_box}</item><object><name>dog</name><boxes>{dog_box}</boxes></object>",
    ],
)
def test_voc_boxes_are_found_at_any_depth(tmp_path, body):
    cat, dog = format_voc_object(*CAT), format_voc_object(*DOG)
    cat_box, dog_box = (text[text.index("<bndbox>") : -len("</object>")] for text in (cat, dog))
    write_voc(tmp_path, "a0", body.format(cat=cat, dog=dog, cat_box=cat_box, dog_box=dog_box))
    assert get_samples(ak.read_dataset(tmp_path), "all") == create_samples("a", 1, CAT, DOG)


@pytest.mark.parametrize("body", ["<bndbox/>", "<object><name>cat</name><polygon/></object>"])
def test_voc_box_without_object_and_object_without_box_raise(tmp_path, body):
    write_voc(tmp_path, "a0", format_voc_object(*CAT) + body)
    assert "a0.xml, object 2" in get_read_error(tmp_path)


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "big5", "utf-16"])
def test_voc_declared_encoding_is_read(tmp_path, encoding):
    write_voc(tmp_path, "a0", format_voc_object("犬", BOX_A), encoding=encoding)
    assert ak.read_dataset(tmp_path).classes == ["犬"]


@pytest.mark.parametrize("tail", ["0.7 0.7", "0.6 0.6 0 0 0.8 0.8", "0.6 0.6 1 0.8 0.8 1"])
def test_ambiguous_long_rows_raise_until_task_is_stated(tmp_path, tail):
    write_yolo_dataset(tmp_path, VAL)
    for stem in VAL:
        write_text(tmp_path / f"labels/{stem}.txt", f"{format_yolo_row(1, BOX_B)} {tail}")
    assert "v0.txt" in get_read_error(tmp_path)
    write_text(tmp_path / "data.yaml", "task: pose")
    assert get_samples(ak.read_dataset(tmp_path)) == VAL
    write_text(tmp_path / "data.yaml", "task: segment")
    assert get_samples(ak.read_dataset(tmp_path)) != VAL


@pytest.mark.parametrize(
    ("class_id", "expects_error"), [(79, False), (255, True), (999, True), (10**12, True)]
)
def test_class_id_far_above_the_others_needs_stated_classes(tmp_path, class_id, expects_error):
    write_yolo(tmp_path, tmp_path, TRAIN)
    write_text(tmp_path / "a1.txt", format_yolo_row(class_id, BOX_A))
    if expects_error:
        assert get_read_error(tmp_path).startswith(f"{tmp_path}/a1.txt, line 1: the class id {class_id}")
    else:
        assert len(ak.read_dataset(tmp_path).classes) == class_id + 1


def test_check_reports_identical_images_in_two_splits(tmp_path):
    write_coco_dataset(tmp_path)
    shutil.copy(tmp_path / "images/a0.jpg", tmp_path / "images/a1.jpg")
    assert ak.check(tmp_path).identical_images == []
    (tmp_path / "images/v1.jpg").write_bytes((tmp_path / "images/a2.jpg").read_bytes() + b"metadata")
    report = ak.check(tmp_path)
    assert report.identical_images == [[str(tmp_path / "images/a2.jpg"), str(tmp_path / "images/v1.jpg")]]
    assert report.counts == {"identical": 1} and "v1.jpg" in report.notes[0]


@pytest.mark.parametrize("names", [("blood_test", "flask"), ("val_test_strips.json", "train.json")])
def test_title_that_contains_a_split_word_is_ambiguous(names):
    with pytest.raises(ak.InputError, match=f"{names[0]}: its split is ambiguous"):
        infer_splits([Path("/data", name) for name in names], Path("/data"))


def test_test_suffix_on_the_name_of_another_file_marks_its_test_split():
    splits = infer_splits([Path("/data/birds.json"), Path("/data/birds_test.json")], Path("/data"))
    assert list(splits.values()) == [None, "test"]
