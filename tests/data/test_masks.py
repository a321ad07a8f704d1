import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as reference

from assignkit.data import read_dataset
from assignkit.data.augment import AugmentConfig
from assignkit.data.images import read_image
from assignkit.data.loader import TrainingBatches
from assignkit.data.masks import Mask, paste_mask
from assignkit.data.readers import load_masks
from assignkit.data.shapes import draw_dataset
from assignkit.errors import InputError
from tests.data.files import write_coco_records, write_patch_image, write_text

FULL_IMAGE = np.array([0, 0, 1, 1])
PATCH = np.zeros((80, 100), bool)  # what `write_patch_image` paints white
PATCH[20:30, 10:40] = True
CORNERS = [10, 20, 40, 20, 40, 30, 10, 30]
RUNS = Mask.from_pixels((80, 100), PATCH)
SEGMENTATIONS = [
    [CORNERS],
    CORNERS,
    RUNS.to_coco(),
    {"size": [80, 100], "counts": RUNS.decode_lengths().tolist()},
]


def decode_mask(mask):
    return mask.sample_window(FULL_IMAGE, mask.size)


@pytest.mark.parametrize("seed", range(20))
def test_rle_matches_pycocotools(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(1, 60, 2).tolist())
    foreground = rng.random(size) < rng.choice([0, 0.01, 0.5, 0.99, 1])
    mask = Mask.from_pixels(size, foreground)
    assert mask.runs == reference.encode(np.asfortranarray(foreground, np.uint8))["counts"]
    assert (decode_mask(mask) == foreground).all() and mask.area == foreground.sum()


def test_pasting_stays_inside_the_box_and_the_image():
    assert Mask.from_pixels((80, 100), *paste_mask(np.ones((4, 4)), [10, 20, 40, 30], (80, 100))) == RUNS
    half = Mask.from_pixels((8, 8), *paste_mask(np.array([[1.0, 0.0]]), [-4, -4, 12, 12], (8, 8)))
    assert decode_mask(half).sum(0).tolist() == [8] * 4 + [0] * 4
    assert Mask.from_pixels((8, 8), *paste_mask(np.ones((4, 4)), [2, 2, 2, 5], (8, 8))).area == 0


@pytest.mark.parametrize("segmentation", SEGMENTATIONS)
@pytest.mark.parametrize("orientation", [None, 5, 6, 7, 8, "scaled"])
def test_every_segmentation_format_covers_its_object(tmp_path, segmentation, orientation):
    image = write_patch_image(
        tmp_path / "a.png", orientation=None if orientation == "scaled" else orientation
    )
    if orientation == "scaled":
        Image.open(image).resize((200, 160), Image.Resampling.NEAREST).save(image)
    file = write_coco_records(
        tmp_path / "val.json", [{"file_name": "a.png"}], [{"segmentation": segmentation}]
    )
    (mask,) = read_dataset(file, masks=True).split("val")[0].masks
    assert (decode_mask(mask) == (np.asarray(read_image(image))[..., 0] > 127)).all()
    assert read_dataset(file).split("val")[0].masks is None


def test_yolo_rows_without_polygon_get_empty_masks(tmp_path):
    write_patch_image(tmp_path / "a.png")
    write_text(
        tmp_path / "a.txt", "0 0.5 0.5 0 0.2\n0 0.5 0.5 0.2 0.2\n0 0.1 0.25 0.4 0.25 0.4 0.375 0.1 0.375"
    )
    assert [mask.runs for mask in read_dataset(tmp_path, masks=True).split("all")[0].masks] == [
        b"",
        RUNS.runs,
    ]


@pytest.mark.parametrize(
    ("segmentation", "expected_text"),
    [
        ([[1, 2, 3, 4, 5, 6, 7]], "pairs of x and y"),
        ([[0, 0, 1e12, 0, 5, 5]], "far outside"),
        ([[0, 0, "nan", 0, 5, 5]], "far outside"),
        ({"size": [80, 100], "counts": [5, 5]}, "do not add up"),
        ({"size": [80, 100], "counts": [8005, -5]}, "do not add up"),
        ({"size": [80, 100], "counts": "é~"}, "not compressed"),
        ({"size": [10**6, 10**6], "counts": [10**12]}, "its size"),
        ({"size": [10, 100], "counts": [1000]}, "the image is 100x80"),
        ("mask.png", "Expected"),
    ],
)
def test_invalid_segmentation_raises_only_when_masks_are_read(tmp_path, segmentation, expected_text):
    write_patch_image(tmp_path / "a.jpg")
    file = write_coco_records(tmp_path / "val.json", annotations=[{}, {"segmentation": segmentation}])
    assert len(read_dataset(file).split("val").boxes) == 2
    with pytest.raises(InputError, match=f"a.jpg, object 2: .*{expected_text}"):
        read_dataset(file, masks=True)


def test_load_masks_works_on_a_subset(tmp_path):
    dataset = read_dataset(draw_dataset(tmp_path, train=4, val=1, size=64))
    subset = dataset.split("train").take(np.array([3, 1]))
    loaded = load_masks(replace(dataset, splits={"train": subset, "val": subset}))
    assert loaded.split("val")[0].masks == read_dataset(tmp_path, masks=True).split("train")[3].masks


@pytest.mark.parametrize("mosaic", [0, 1])
def test_masks_follow_their_pixels_through_augmentation(tmp_path, mosaic):
    split = read_dataset(draw_dataset(tmp_path, train=4, val=1), masks=True).split("train")
    config = AugmentConfig(mosaic=mosaic, color=0, scale=(0.8, 2))
    batch = next(
        TrainingBatches(split, config, size=(384, 384), batch_size=4, seed=0).iterate_batches(0, lambda _: 0)
    )
    objects = batch.objects
    assert objects.masks.shape[1:] == (56, 56) and objects.masks.max() == 255
    for index, image in enumerate(batch.images.numpy()):
        foreground, in_box = np.zeros((2, *image.shape[1:]), bool)
        for mask, box in zip(
            objects.masks[objects.image == index], objects.boxes[objects.image == index], strict=True
        ):
            object_pixels = decode_mask(
                Mask.from_pixels(
                    foreground.shape, *paste_mask(mask.numpy() / 255, box.tolist(), foreground.shape)
                )
            )
            foreground |= object_pixels
            x1, y1, x2, y2 = box.round().int().tolist()
            in_box[y1:y2, x1:x2] = True
        assert (image.max(0)[foreground] > 120).mean() > 0.95
        assert foreground[in_box & (image.max(0) > 190)].mean() > 0.9


def test_real_masks_match_pycocotools(shared):
    from pycocotools.coco import COCO

    file = shared / "data" / "tiny_coco" / "annotations" / "instances_val2017.json"
    truth, split = COCO(file), read_dataset(file, masks=True).split("val")
    assert len(json.loads(file.read_text())["annotations"]) == split.objects.has_mask.sum()
    for sample in split:
        assert [m.runs for m in sample.masks] == [
            truth.annToRLE(a)["counts"] for a in truth.imgToAnns[sample.id]
        ]
