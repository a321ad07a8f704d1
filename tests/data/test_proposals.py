import json

import pytest
import torch

from assignkit.data import read_dataset
from assignkit.data.augment import AugmentConfig
from assignkit.data.loader import TrainingBatches
from assignkit.data.proposals import load_proposals, read_proposals
from assignkit.data.shapes import draw_dataset
from assignkit.errors import InputError
from tests.data.files import write_coco_records, write_patch_image, write_text


@pytest.fixture
def colliding_dataset(tmp_path):
    """Both splits have an image 1 called a.jpg."""
    for split, width in (("train", 100), ("valid", 101)):
        write_patch_image(tmp_path / "data" / split / "a.jpg", (width, 80))
        write_coco_records(tmp_path / "data" / split / "_annotations.coco.json", [{"width": width}])
    return read_dataset(tmp_path / "data")


def write_results(path, *records):
    return write_text(
        path, json.dumps([{"image_id": 1, "bbox": [1, 2, 30, 40], "score": 0.5} | r for r in records])
    )


def count_proposals(dataset, *files, **options):
    return [s.proposals.counts.tolist() for s in load_proposals(dataset, files, **options).splits.values()]


def test_repeated_ids_need_a_split_or_a_name(colliding_dataset, tmp_path):
    with pytest.raises(InputError, match=r"image_id 1 could be .*train.* or .*valid"):
        count_proposals(colliding_dataset, write_results(tmp_path / "boxes.json", {}))
    files = (
        write_results(tmp_path / "rpn_train.json", {}),
        write_results(tmp_path / "rpn_val.json", {}, {"image_id": "1"}),
    )
    assert count_proposals(colliding_dataset, *files) == [[1], [2]]
    with pytest.raises(InputError, match="no file_name"):
        count_proposals(colliding_dataset, *files, by_id=False)
    with pytest.raises(InputError, match="image_id 7 is not in"):
        count_proposals(colliding_dataset, write_results(tmp_path / "rpn_val.json", {"image_id": 7}))


@pytest.mark.parametrize("name", ["valid/a.jpg", "D:\\old\\valid\\a.jpg", "/moved/data/valid/a.jpg"])
def test_file_name_takes_precedence_over_id(colliding_dataset, tmp_path, name):
    assert count_proposals(
        colliding_dataset, write_results(tmp_path / "train.json", {"file_name": name})
    ) == [[0], [1]]


def test_other_image_with_same_basename_gets_no_proposals(colliding_dataset, tmp_path):
    with pytest.raises(InputError, match="make it unique"):
        count_proposals(colliding_dataset, write_results(tmp_path / "r.json", {"file_name": "a.jpg"}))
    other = write_patch_image(tmp_path / "other" / "train" / "a.jpg", (50, 50))
    for name in ("gone/valid/a.jpg", "gone/night/a.jpg", str(other)):
        file = write_results(tmp_path / "r.json", {"file_name": name})
        assert read_proposals(
            [file], [str(colliding_dataset.split("train").get_path(0))]
        ).counts.tolist() == [0]


def test_image_id_may_be_a_file_stem(tmp_path):
    for stem in ("0", "1", "x"):
        write_patch_image(tmp_path / f"{stem}.jpg")
        write_text(tmp_path / f"{stem}.txt", "0 0.5 0.5 0.2 0.2")
    dataset = read_dataset(tmp_path)
    found = load_proposals(dataset, [write_results(tmp_path / "r.json", {"image_id": "x"})])
    assert found.split("all").proposals.counts.tolist() == [0, 0, 1]
    with pytest.raises(InputError, match="could be"):
        count_proposals(dataset, write_results(tmp_path / "r.json", {"image_id": 1}))


@pytest.mark.parametrize(
    ("record", "expected_text"),
    [
        ({"bbox": [9, 9, -1, 5]}, r"results\[0\].*negative size"),
        ({"bbox": [1, 2, 3]}, r"results\[0\]"),
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, "fractions"),
    ],
)
def test_invalid_record_raises(colliding_dataset, tmp_path, record, expected_text):
    with pytest.raises(InputError, match=expected_text):
        count_proposals(colliding_dataset, write_results(tmp_path / "val.json", record))
    with pytest.raises(InputError, match="COCO results: expected a list"):
        count_proposals(colliding_dataset, write_coco_records(tmp_path / "val.json"))


@pytest.mark.parametrize("mosaic", [0, 1])
def test_proposals_are_augmented_like_boxes_and_sorted_by_score(tmp_path, mosaic):
    dataset = read_dataset(draw_dataset(tmp_path, train=4, val=1, size=64))
    records = json.loads((tmp_path / "annotations" / "instances_train.json").read_text())["annotations"]
    file = write_results(
        tmp_path / "r.json", *(record | {"score": -record["category_id"]} for record in records)
    )
    split = load_proposals(dataset, [file]).split("train")
    loader = TrainingBatches(split, AugmentConfig(mosaic=mosaic), size=(96, 96), batch_size=4, seed=0)
    batch = next(loader.iterate_batches(0, lambda _: 0))
    for index, proposals in enumerate(batch.proposals):
        in_image = batch.objects.image == index
        expected = batch.objects.boxes[in_image][batch.objects.labels[in_image].argsort(stable=True)]
        torch.testing.assert_close(proposals[: len(expected)], expected)
        assert not proposals[len(expected) :].any()
