import pytest

from assignkit.data import read_dataset
from tests.data.files import get_boxes, get_file_names, get_read_error, write_patch_image, write_text

ROW = "0 0.25 0.3125 0.3 0.125"


def write_labelled_image(root, image, label, text=ROW):
    write_patch_image(root / image)
    return write_text(root / label, text)


def write_single_image_dataset(root, text, config="names: [cat, dog]"):
    write_text(root / "data.yaml", f"val: images\n{config}")
    return write_labelled_image(root, "images/a.jpg", "labels/a.txt", text)


def test_boxes_and_polygons_may_share_a_file(tmp_path):
    write_single_image_dataset(
        tmp_path, f"\ufeff{ROW}\r\n\r\n1.0\t0.25 0.25 0.75 0.25 0.5 0.5 \r\n0 0.5 0.5 1.0003 0.5"
    )
    dataset = read_dataset(tmp_path)
    assert get_boxes(dataset.split("val")) == [[10, 20, 40, 30], [25, 20, 75, 40], [0, 20, 100, 60]]
    assert dataset.split("val").labels.tolist() == [0, 1, 0]
    assert (dataset.format, dataset.category_ids, dataset.counts) == ("yolo", [0, 1], {"clipped": 1})


def test_keypoints_are_not_a_polygon(tmp_path):
    write_single_image_dataset(tmp_path, f"{ROW} 0.9 0.9 2 0.1 0.1 2", "names: [cat]\nkpt_shape: [2, 3]")
    assert get_boxes(read_dataset(tmp_path).split("val")) == [[10, 20, 40, 30]]


@pytest.mark.parametrize(
    ("row", "expected_text"),
    [
        ("0 0.5 0.5 0.2 0.2 0.9", "six columns"),
        ("0 320 240 50 80", "look like pixels"),
        ("2 0.5 0.5 0.2 0.2", "class 2 is not a whole number from 0 to 1"),
        ("0 0,5 0,5 0,2 0,2", "expected numbers"),
        ("0 0.5 nan 0.2 0.2", "expected numbers"),
        ("0 0.5 0.5", "expected a class"),
        ("0 0.5 0.5 -0.2 0.2", "negative size"),
    ],
)
def test_invalid_row_raises_with_its_line(tmp_path, row, expected_text):
    file = write_single_image_dataset(tmp_path, f"{ROW}\n\n{row}")
    message = get_read_error(tmp_path)
    assert message.startswith(f"{file}, line 3") and expected_text in message and row in message


@pytest.mark.parametrize(
    ("config", "classes"),
    [
        ("names: [no, 01, 猫]", ["no", "01", "猫"]),
        ("names: {1: dog, 0: cat}\ntest:", ["cat", "dog"]),
        ("names: [cat, cat]", ["cat (0)", "cat (1)"]),
        ("nc: 2", ["0", "1"]),
    ],
)
def test_class_names_are_read_from_config(tmp_path, config, classes):
    write_single_image_dataset(tmp_path, ROW, config)
    assert read_dataset(tmp_path).classes == classes


@pytest.mark.parametrize(
    ("config", "expected_text"),
    [
        ("names: {1: cat}", "count from 0"),
        ("names: [cat]\nnc: 2", "`nc` is 2"),
        ("names: cat", "`names: cat` does not exist"),
        ("names: [cat", "not valid YAML"),
        ("names: [cat]\ntrain: gone/train", "`train: gone/train` does not exist"),
    ],
)
def test_invalid_config_raises(tmp_path, config, expected_text):
    write_single_image_dataset(tmp_path, ROW, config)
    message = get_read_error(tmp_path)
    assert message.startswith(str(tmp_path / "data.yaml")) and expected_text in message


def test_unlabelled_images_are_background_and_labels_without_image_raise(tmp_path):
    write_single_image_dataset(tmp_path, ROW)
    write_labelled_image(tmp_path, "images/b.jpg", "labels/b.txt", "")
    write_labelled_image(tmp_path, "images/classes.jpg", "labels/classes.txt", "cat\ndog")
    write_text(tmp_path / "labels" / "gone.txt", ROW)
    assert "gone.txt: the image 'gone' is missing" in get_read_error(tmp_path)
    write_single_image_dataset(tmp_path, ROW, "names: [cat, dog]\nmissing_images: skip")
    dataset = read_dataset(tmp_path)
    assert dataset.split("val").offsets.tolist() == [0, 1, 1, 1]
    assert dataset.counts == {"no_label_file": 1, "no_image": 1}


def test_keypoints_are_detected_by_visibility_flags(tmp_path):
    rows = [f"{ROW} 0.9 0.9 1 0 0 0", f"1{ROW[1:]} 0.9 0.9 2 0.1 0.1 2", f"2{ROW[1:]} 0.9 0.9 2"]
    write_single_image_dataset(tmp_path, "\n".join(rows), "nc: 3")
    assert get_boxes(read_dataset(tmp_path).split("val")) == [[10, 20, 40, 30]] * 3


def test_keypoints_without_flags_need_their_shape(tmp_path):
    write_single_image_dataset(tmp_path, f"{ROW} 0.2 0.3 0.3 0.3")
    assert "`task: pose`" in get_read_error(tmp_path)
    write_text(tmp_path / "data.yaml", "names: [cat]\nkpt_shape: [2, 2]")
    assert get_boxes(read_dataset(tmp_path).split("all")) == [[10, 20, 40, 30]]


def test_classes_of_different_directories_are_matched_by_name(tmp_path):
    for directory, classes in (("a", "cat"), ("b", "dog\ncat")):
        write_labelled_image(tmp_path, f"{directory}/images/0.jpg", f"{directory}/labels/0.txt")
        write_text(tmp_path / directory / "classes.txt", classes)
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, dataset.split("all").labels.tolist()) == (["cat", "dog"], [0, 1])
    assert "matched by name" in dataset.notes[0]
    write_labelled_image(tmp_path, "c/images/0.jpg", "c/labels/0.txt")
    assert "Put the right classes.txt" in get_read_error(tmp_path)


@pytest.mark.parametrize(
    ("text", "class_ids", "expected"),
    [
        ("a\nb\n\n \n", [1], ["b"]),
        ("a\n\nc\nd", [0], ["a"]),
        ("a\n\nc\nd", [1, 2], ["c", "d"]),
        ("a\n\nc\nd", [2, 3], ["c", "d"]),
        ("a\n\nc\nd", [0, 2], None),
    ],
)
def test_used_class_ids_disambiguate_blank_line_in_names(tmp_path, text, class_ids, expected):
    write_labelled_image(
        tmp_path, "a.jpg", "a.txt", "\n".join(f"{number} 0.5 0.5 0.1 0.1" for number in class_ids)
    )
    write_text(tmp_path / "classes.txt", text)
    if expected is None:
        assert "line 2: this line is blank, so the class 2 could be 'c' or 'd'" in get_read_error(tmp_path)
    else:
        dataset = read_dataset(tmp_path)
        assert [dataset.classes[label] for label in dataset.split("all").labels] == expected


def test_dataset_without_labels_raises(tmp_path):
    write_single_image_dataset(tmp_path, ROW).unlink()
    assert (
        f"found no labels. Looked for .txt files beside the images in {tmp_path / 'images'}"
        in get_read_error(tmp_path)
    )


@pytest.mark.parametrize(
    ("directory", "config"),
    [
        ("{split}/{kind}", "train: ../train/images\nval: ../valid/images\nnames: [cat]"),
        ("{split}/{kind}", "path: C:\\x\ntrain: .\\train\\images\nval: [valid/images]\nnames: [cat]"),
        ("{split}/{kind}", "train: /content/set/train/images\nnames: [cat]"),
        ("set/{kind}/{split}", "path: set\ntrain: images/train\nval: images/valid\nnames: [cat]"),
        ("{kind}/{split}", "names: [cat]"),
        ("{kind}/{split}", None),
        ("{split}_{kind}", None),
        ("{split}", None),
    ],
)
def test_directory_layouts_are_read(tmp_path, monkeypatch, directory, config):
    for split in ("train", "valid", "test"):
        images, labels = (directory.format(split=split, kind=kind) for kind in ("images", "labels"))
        write_labelled_image(tmp_path, f"{images}/{split}.v1.PNG", f"{labels}/{split}.v1.txt")
    write_text(tmp_path / ("data.yaml" if config else "classes.txt"), config or "cat\n")
    write_patch_image(tmp_path / "runs" / "plot.png")
    monkeypatch.chdir(tmp_path / "runs")
    dataset = read_dataset("..")
    assert get_file_names(dataset) == {
        "train": ["train.v1.PNG"],
        "val": ["valid.v1.PNG"],
        "test": ["test.v1.PNG"],
    }
    assert dataset.classes == ["cat"]
    assert len({sample.id for split in dataset.splits.values() for sample in split}) == 3


def test_missing_validation_directory_is_not_replaced_by_its_parent(tmp_path):
    for stem in "ab":
        write_labelled_image(tmp_path, f"images/{stem}.jpg", f"labels/{stem}.txt")
    dataset = read_dataset(write_text(tmp_path / "data.yaml", "train: images\nval: ../valid/images\nnc: 1"))
    assert dataset.split_seed == 0 and "does not exist" in dataset.notes[0]


@pytest.mark.parametrize(
    "config", [None, "path: .\nTrain: train.txt\nValidation: valid.txt\nnames: {0: cat}"]
)
def test_cvat_split_lists_are_followed(tmp_path, config):
    for split in ("train", "valid"):
        write_labelled_image(tmp_path, f"obj_{split}_data/a.jpg", f"obj_{split}_data/a.txt")
        write_text(tmp_path / f"{split}.txt", f"data/obj_{split}_data/a.jpg\r\n")
    write_text(tmp_path / "obj.names", "cat")
    given = write_text(tmp_path / ("data.yaml" if config else "obj.data"), config or "classes = 1")
    for path in (tmp_path, given, tmp_path / "valid.txt"):
        dataset = read_dataset(path)
        assert (dataset.classes, dataset.split("val")[0].path) == (["cat"], tmp_path / "obj_valid_data/a.jpg")
    (tmp_path / "obj_valid_data" / "a.jpg").unlink()
    assert "valid.txt, line 1: the image 'data/obj_valid_data/a.jpg' is missing" in get_read_error(tmp_path)


def test_slash_entry_means_the_config_directory(tmp_path):
    write_labelled_image(tmp_path, "a.jpg", "a.TXT")
    dataset = read_dataset(write_text(tmp_path / "data.yaml", "val: /\nnc: 1"))
    assert (get_file_names(dataset), get_boxes(dataset.split("val"))) == (
        {"val": ["a.jpg"]},
        [[10, 20, 40, 30]],
    )


def test_label_studio_export_is_read(tmp_path):
    write_labelled_image(tmp_path, "images/1f-a.jpg", "labels/1f-a.txt", "2 0.5 0.5 0.1 0.1")
    write_text(tmp_path / "notes.json", '{"categories": [], "info": {}}')
    assert read_dataset(tmp_path).classes == ["0", "1", "2"]
    write_text(tmp_path / "classes.txt", "cat\nsea lion\ndog\n")
    assert read_dataset(tmp_path).classes == ["cat", "sea lion", "dog"]
