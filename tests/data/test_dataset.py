from itertools import permutations

import numpy as np
import pytest

from assignkit.data import read_dataset
from assignkit.data.readers.splits import infer_split
from assignkit.data.shapes import draw_dataset
from assignkit.errors import InputError
from tests.data.files import (
    format_object_element,
    get_file_names,
    get_read_error,
    write_coco_records,
    write_patch_image,
    write_text,
    write_voc_elements,
)


def write_numbered_images(path, order=range(20)):
    """Image n has n % 3 boxes, each at x = n and another y."""
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in order]
    annotations = [{"image_id": n, "bbox": [n, y, 5, 5]} for n in order for y in range(n % 3)]
    return write_coco_records(path, images, annotations)


def test_validation_split_depends_only_on_seed_and_file_names(tmp_path):
    def get_validation_names(path, seed):
        return sorted(get_file_names(read_dataset(path, seed=seed, images=False))["val"])

    first, second = (
        write_numbered_images(tmp_path / "a" / "x.json"),
        write_numbered_images(tmp_path / "b" / "x.json", range(19, -1, -1)),
    )
    assert get_validation_names(first, 0) == get_validation_names(second, 0) != get_validation_names(first, 1)


def test_seeded_split_keeps_each_image_with_its_boxes(tmp_path):
    dataset = read_dataset(write_numbered_images(tmp_path / "x.json"), images=False)
    assert dataset.split_seed == 0 and "4 of the 20 training images" in dataset.notes[0]
    samples = [*dataset.split("train"), *dataset.split("Validation")]
    assert sorted(sample.id for sample in samples) == dataset.split("all").ids.tolist() == list(range(20))
    for sample in samples:
        assert sample.boxes.tolist() == [[sample.id, y, sample.id + 5, y + 5] for y in range(sample.id % 3)]
        assert (sample.boxes.dtype, sample.labels.dtype, sample.ignore.dtype) == (np.float32, np.int64, bool)
    assert dataset.split("all")[-1].path == tmp_path / "19.jpg"
    with pytest.raises(InputError, match="Did you mean 'train'"):
        dataset.split("trian")


def test_images_in_both_training_and_validation_are_counted(tmp_path):
    write_numbered_images(tmp_path / "train.json")
    write_numbered_images(tmp_path / "val.json", range(18, 22))
    dataset = read_dataset(tmp_path, images=False)
    assert (dataset.counts, dataset.split_seed) == ({"leaked": 2}, None)


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("images/val2017", "val"),
        ("WIDER_train/images", "train"),
        ("train/images/test_tubes", "train"),
        ("test/Validation", "val"),
        ("train/trainval", "trainval"),
        ("train_val", "trainval"),
        ("contest/interval", None),
    ],
)
def test_split_is_inferred_from_directory_names(path, split):
    assert infer_split(path.split("/")) == split


def write_labels(format, root, count):
    """Write three images, and labels in `format` for the first `count` of them."""
    stems = [write_patch_image(root / f"{n}.jpg").stem for n in range(3)][:count]
    if format == "coco":
        images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(3)]
        write_coco_records(
            root / "old" / "export.json",
            images,
            [{"image_id": int(stem)} for stem in stems],
            [{"id": 1, "name": "face"}],
        )
    elif format == "wider":
        write_text(root / "faces_bbx_gt.txt", "".join(f"{stem}.jpg\n1\n10 20 30 10\n" for stem in stems))
    for stem in stems:
        if format == "voc":
            write_voc_elements(root / f"{stem}.xml", format_object_element(name="face"))
        elif format == "yolo":
            write_text(root / f"{stem}.txt", "0 0.25 0.3125 0.3 0.125")
            write_text(root / "classes.txt", "face")


@pytest.mark.parametrize(("main", "other"), list(permutations(("coco", "voc", "yolo", "wider"), 2)))
def test_format_that_covers_the_others_is_read(tmp_path, main, other):
    write_labels(main, tmp_path, 3)
    write_labels(other, tmp_path, 1)
    dataset = read_dataset(tmp_path)
    assert (dataset.format, len(dataset.split("all"))) == (main, 3) and "several formats" in dataset.notes[0]


def test_config_names_select_yolo_among_equal_formats(tmp_path):
    for format in ("coco", "voc", "yolo"):
        write_labels(format, tmp_path, 3)
    assert read_dataset(tmp_path).format == "coco"
    write_text(tmp_path / "data.yaml", "names: [face]")
    assert read_dataset(tmp_path).format == "yolo"


def test_normalized_boxes_in_pixel_format_raise(tmp_path):
    write_patch_image(tmp_path / "a.jpg")
    fraction = {"bbox": [0.5, 0.5, 0.7, 0.2]}
    assert "look like fractions" in get_read_error(
        write_coco_records(tmp_path / "x.json", annotations=[fraction])
    )
    assert "look like fractions" in get_read_error(
        write_voc_elements(tmp_path / "a.xml", format_object_element((0.1, 0.2, 0.5, 1)))
    )
    for tiny in ([fraction, {}], [{"bbox": [0, 0, 1, 1]}]):
        assert len(
            read_dataset(write_coco_records(tmp_path / "x.json", annotations=tiny)).split("all").boxes
        ) == len(tiny)


def test_path_that_is_not_a_dataset_raises(tmp_path):
    assert "no such file" in get_read_error(tmp_path / "gone")
    assert "not an annotation file" in get_read_error(write_patch_image(tmp_path / "a.jpg"))
    assert "found no labels" in get_read_error(tmp_path)
    assert "Unpack it" in get_read_error(write_text(tmp_path / "export.zip", ""))
    assert "not a COCO annotation file" in get_read_error(write_text(tmp_path / "results.json", "[]"))
    assert "has no images" in get_read_error(write_coco_records(tmp_path / "x.json", [], []))
    (tmp_path / "a.txt").write_bytes("0 0.5 0.5 0.1 0.1".encode("utf-16"))
    (tmp_path / "x.json").unlink()
    assert "Save it as UTF-8" in get_read_error(tmp_path)


@pytest.mark.parametrize(
    ("name", "format", "classes", "ignored", "splits"),
    [
        ("bccd", "voc", 3, 0, {"train": (205, 2805), "val": (87, 1138), "test": (72, 945)}),
        ("aquarium", "yolo", 7, 0, {"train": (448, 3324), "val": (127, 909), "test": (63, 582)}),
        ("bins", "yolo", 3, 0, {"train": (1050, 2861), "val": (300, 881)}),
        ("wider_face", "wider", 1, 105, {"train": (70, 1244), "val": (40, 2085)}),
        ("tiny_coco", "coco", 80, 10, {"train": (50, 470), "val": (50, 382)}),
        ("voc100", "voc", 20, 38, {"train": (80, 221), "val": (20, 52)}),
    ],
)
def test_real_datasets_have_expected_counts(shared, name, format, classes, ignored, splits):
    dataset = read_dataset(shared / "data" / name)
    assert (dataset.format, len(dataset.classes)) == (format, classes)
    assert {key: (len(split), len(split.boxes)) for key, split in dataset.splits.items()} == splits
    assert sum(split.ignore.sum() for split in dataset.splits.values()) == ignored


def test_reorder_classes_keeps_each_objects_class(tmp_path):
    before = read_dataset(draw_dataset(tmp_path, train=6, val=2, size=64))
    after = before.reorder_classes([*before.classes[1:], before.classes[0]])
    for column in ("classes", "category_ids"):
        actual, expected = (
            [getattr(d, column)[i] for i in d.split("val").truth.labels] for d in (after, before)
        )
        assert actual == expected
