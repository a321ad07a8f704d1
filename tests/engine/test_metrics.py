import json

import msgspec
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from assignkit.data import read_dataset
from assignkit.engine.metrics import coco_metrics
from assignkit.errors import InputError
from assignkit.evaluation.coco import compute_area_range_metrics
from assignkit.evaluation.results import Results, iterate_coco_records
from assignkit.inference.limits import compute_max_detections
from tests.data.files import format_object_element, write_coco_records, write_patch_image, write_voc_elements

EXACT = [1, 10, 20, 40, 30, 0.5, 0]


def create_dataset(tmp_path, *parts, **keywords):
    return read_dataset(write_coco_records(tmp_path / "val.json", *parts, **keywords), images=False)


def get_coco_metrics(scores):
    return msgspec.structs.astuple(scores)[:12]


def test_exact_detection_has_ap_one(tmp_path):
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    dataset = create_dataset(tmp_path, [{}], [{"id": 0}], categories)
    scores = coco_metrics(dataset, "val", np.array([EXACT, [1, 0, 0, 9, 9, 0.9, 1]]))
    assert get_coco_metrics(scores) == pytest.approx((1, 1, 1, 1, None, None, 1, 1, 1, 1, None, None))
    assert scores.per_class == pytest.approx({"cat": 1, "dog": None})
    assert (scores.protocol, scores.max_detections) == ("COCO", 100)
    assert coco_metrics(dataset, "val", np.zeros((0, 7))).ap == 0


def test_ap_is_none_without_objects(tmp_path):
    assert coco_metrics(create_dataset(tmp_path, annotations=[]), "val", np.array([EXACT])).ap is None


def test_max_detections_rises_with_densest_image(tmp_path, capfd, recwarn):
    corners = [(n % 15 * 6, n // 15 * 6) for n in range(150)]
    dataset = create_dataset(tmp_path, annotations=[{"bbox": [x, y, 5, 5]} for x, y in corners])
    detections = np.array([[1, x, y, x + 5, y + 5, 0.5, 0] for x, y in corners])
    split = dataset.split("val")
    assert compute_max_detections(split) == 150
    assert coco_metrics(dataset, split, detections).ap == pytest.approx(1)
    assert coco_metrics(dataset, split, detections, max_detections=100).ap == pytest.approx(0.663, abs=1e-3)
    limited = coco_metrics(dataset, split, detections, max_detections=3)
    assert (limited.ar1, limited.ar10, limited.ar) == pytest.approx((1 / 150, 3 / 150, 3 / 150))
    assert capfd.readouterr() == ("", "") and not recwarn


def test_detections_on_ignore_regions_are_ignored(tmp_path):
    write_patch_image(tmp_path / "a.jpg")
    difficult = write_voc_elements(
        tmp_path / "a.xml",
        format_object_element(),
        format_object_element((51, 51, 70, 70), extra="<difficult>1</difficult>"),
    )
    crowd = create_dataset(tmp_path, annotations=[{}, {"bbox": [45, 45, 40, 30], "iscrowd": 1}])
    on_region = [1, 50, 50, 70, 70, 0.9, 0]
    for dataset in (read_dataset(difficult), crowd):
        assert coco_metrics(dataset, "all", np.array([EXACT, on_region])).ap == pytest.approx(1)
        assert coco_metrics(dataset, "all", np.array([on_region])).ap == 0


@pytest.mark.parametrize(
    ("row", "pattern"),
    [
        ([1234567, 0, 0, 9, 9, 1, 0], "image id 1234567"),
        ([1, 0, 0, 9, 9, 1, 1], "label outside 0 to 0"),
        ([1, 9, 0, 0, 9, 1, 0], "inverted"),
        ([1, 0, 0, 9, 9, np.nan, 0], "not finite"),
        ([1, 0, 0, 9, 9, 1], r"Got \(1, 6\)"),
    ],
)
def test_invalid_detections_are_rejected(tmp_path, row, pattern):
    with pytest.raises(InputError, match=pattern):
        coco_metrics(create_dataset(tmp_path), "val", np.array([row]))


@pytest.mark.parametrize("image_id", [0, "frame-a", 2**60 + 1])
def test_results_have_original_ids(tmp_path, image_id):
    annotations = [{"image_id": image_id, "category_id": 42}]
    dataset = create_dataset(tmp_path, [{"id": image_id}], annotations, [{"id": 42, "name": "cat"}])
    detections = np.array([[dataset.split("val")[0].id, *EXACT[1:]]])
    expected = {"image_id": image_id, "category_id": 42, "bbox": [10, 20, 30, 10], "score": 0.5}
    assert list(iterate_coco_records(dataset, Results(detections))) == [[expected]]
    assert coco_metrics(dataset, "val", detections).ap == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_pycocotools(tmp_path, seed):
    """With crowds, tied scores, stated areas, zero-area boxes and boxes past the edge."""
    rng = np.random.default_rng(seed)
    ids, category_ids = rng.permutation(100)[:12].tolist(), [0, 7, 42]
    annotations, detections = [], []
    for number in range(1, 151):
        image, label = int(rng.choice(ids[1:])), int(rng.integers(3))
        corner, sides = rng.uniform(-10, 250, 2), rng.uniform(2, 160, 2) * (number % 50 > 0)
        annotations.append(
            {
                "id": number,
                "image_id": image,
                "category_id": category_ids[label],
                "bbox": [*corner, *sides],
                "area": sides.prod() * rng.uniform(0.4, 1),
                "iscrowd": int(number % 13 == 0),
            }
        )
        for _ in range(3):
            start = corner + rng.normal(0, 0.08, 2) * sides
            end = start + sides * rng.uniform(0.85, 1.15, 2)
            detection_image = image if rng.random() < 0.7 else rng.choice(ids)
            detections.append([detection_image, *start, *end, round(rng.random(), 1), label])
    images = [{"id": image, "width": 300, "height": 300} for image in ids]
    dataset = create_dataset(tmp_path, images, annotations, [{"id": n, "name": str(n)} for n in category_ids])
    assert dataset.counts["clipped"] and dataset.counts["flat"]

    truth = COCO(dataset.path)
    (records,) = iterate_coco_records(dataset, Results(np.array(detections)))
    reference = COCOeval(truth, truth.loadRes(records), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    scores = coco_metrics(dataset, "val", np.array(detections))
    assert get_coco_metrics(scores) == pytest.approx(reference.stats, abs=1e-12)
    area_metrics = compute_area_range_metrics(
        dataset, dataset.split("val"), np.array(detections), [0, 32, 96]
    )
    assert np.ravel(area_metrics) == pytest.approx(reference.stats[[3, 9, 4, 10]], abs=1e-12)
    assert scores.per_class["7"] == pytest.approx(reference.eval["precision"][:, :, 1, 0, -1].mean())


@pytest.mark.parametrize(
    ("annotations", "results", "expected_metrics"),
    [
        (
            "instances_val2014_100",
            "instances_val2014_fakebbox100_results",
            ".504581 .696973 .572982 .585626 .519400 .501398 .386813 .593680 .595353 .639811 .566421 .564291",
        ),
        (
            "bccd_val",
            "bccd_val_results",
            ".546358 .870293 .602004 .219505 .425149 .654847 .377097 .589753 .656849 .222222 .569000 .763393",
        ),
    ],
)
def test_metrics_match_reference_on_real_results(shared, annotations, results, expected_metrics):
    directory = shared / "data" / "coco_eval"
    dataset = read_dataset(directory / f"{annotations}.json", images=False)
    records = json.loads((directory / f"{results}.json").read_bytes())
    label = dataset.category_ids.index
    detections = np.array([[r["image_id"], *r["bbox"], r["score"], label(r["category_id"])] for r in records])
    detections[:, 3:5] += detections[:, 1:3]
    expected = [float(value) for value in expected_metrics.split()]
    assert get_coco_metrics(coco_metrics(dataset, "val", detections)) == pytest.approx(expected, abs=1e-6)
