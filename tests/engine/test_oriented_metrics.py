"""AP of oriented boxes, against slow oracles that use Shapely's IoU."""

import json

import hotcoco
import numpy as np
import pytest
import shapely
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import assignkit as ak
from assignkit.engine.metrics import coco_metrics
from assignkit.engine.protocols import dota_metrics, voc_metrics, wider_metrics
from assignkit.evaluation.error_causes import CAUSES, classify_errors
from assignkit.evaluation.overlaps import find_overlaps
from assignkit.evaluation.results import Results, iterate_coco_records
from tests.data.files import write_patch_image, write_text
from tests.data.oriented import compute_polygon_iou, format_dota_row, list_corners, sample_boxes, to_polygon

METRICS = "ap ap50 ap75 ap_small ap_medium ap_large ar1 ar10 ar ar_small ar_medium ar_large".split()  # noqa: SIM905


def write_labels(directory, rows_by_image):
    for index, rows in enumerate(rows_by_image):
        write_patch_image(directory / f"val/images/image{index}.png", (200, 200))
        write_text(directory / f"val/labelTxt/image{index}.txt", "\n".join(rows))
    dataset = ak.read_dataset(directory, oriented=True)
    return dataset, dataset.split("val")


def create_case(directory, seed):
    """Overlapping quadrilaterals, an image without any, and detections near them with tied scores."""
    rng, rows_by_image = np.random.default_rng(seed), []
    for count in (12, 8, 0):
        boxes = sample_boxes(rng, count, sides=(15, 130)).repeat(2, 0)
        quadrilaterals = (list_corners(box) + rng.uniform(-3, 3, (4, 2)) for box in boxes)
        rows_by_image.append(
            [
                f"{' '.join(map(str, each.ravel()))} {'ab'[int(rng.random() < 0.3)]} {rng.random() < 0.15:d}"
                for each in quadrilaterals
            ]
        )
    dataset, split = write_labels(directory, rows_by_image)
    sources = rng.integers(len(split.labels), size=90)
    boxes = split.boxes[sources] + rng.normal(0, (2, 2, 2, 2, 0.1), (90, 5))
    boxes[::2] = boxes[::2][:, [0, 1, 3, 2, 4]] + (0, 0, 0, 0, np.pi / 2)
    is_random = rng.random((2, 90)) < 0.15
    ids = np.where(is_random[0], rng.choice(split.ids, 90), split.ids[split.objects.image_indices[sources]])
    return (
        dataset,
        split,
        np.column_stack([ids, boxes, rng.random(90).round(1), split.labels[sources] ^ is_random[1]]),
    )


def create_coco_content(split, rows):
    def describe(image_id, box, label):
        return {"image_id": int(image_id), "category_id": int(label), "obb": box, "area": box[2] * box[3]}

    truth = zip(split.ids[split.objects.image_indices], split.boxes.tolist(), split.labels, strict=True)
    annotations = [
        describe(*each) | {"id": i + 1, "iscrowd": int(split.ignore[i])} for i, each in enumerate(truth)
    ]
    detections = [
        describe(r[0], r[1:6], r[7]) | {"id": i + 1, "score": r[6]} for i, r in enumerate(rows.tolist())
    ]
    base = {
        "images": [{"id": i, "width": 200, "height": 200} for i in split.ids.tolist()],
        "categories": [{"id": i, "name": str(i)} for i in (0, 1)],
    }
    return base | {"annotations": annotations}, base | {"annotations": detections}


class ShapelyEvaluator(COCOeval):
    """pycocotools with Shapely's IoU."""

    def computeIoU(self, image_id, label):
        def compute_iou(detection, annotation):
            first, second = to_polygon(detection["obb"]), to_polygon(annotation["obb"])
            return (
                (first & second).area / first.area
                if annotation["iscrowd"]
                else compute_polygon_iou(first, second)
            )

        detections = sorted(self._dts[image_id, label], key=lambda each: -each["score"])[
            : self.params.maxDets[-1]
        ]
        return np.array([[compute_iou(d, g) for g in self._gts[image_id, label]] for d in detections])


def run_evaluator(evaluator, limit):
    evaluator.params.maxDets = [1, 10, limit]
    evaluator.evaluate()
    evaluator.accumulate()
    precision, recall = (np.ma.masked_less(evaluator.eval[key], 0) for key in ("precision", "recall"))
    precision = precision[..., -1]
    parts = [
        precision[..., 0],
        precision[0, ..., 0],
        precision[5, ..., 0],
        *(precision[..., i] for i in (1, 2, 3)),
    ]
    parts += [*(recall[..., 0, i] for i in range(3)), *(recall[..., i, 2] for i in (1, 2, 3))]
    return [float(part.mean()) if part.count() else None for part in parts]


@pytest.mark.parametrize(("seed", "limit"), [(0, 100), (1, 100), (2, 15)])
def test_coco_metrics_equal_pycocotools_with_shapely_and_hotcoco(tmp_path, seed, limit):
    dataset, split, rows = create_case(tmp_path, seed)
    scores = coco_metrics(dataset, split, rows, max_detections=limit)
    actual = [getattr(scores, name) for name in METRICS]
    truth, detections = create_coco_content(split, rows)
    evaluator = hotcoco.COCOeval(coco := hotcoco.COCO(truth), coco.load_res(detections["annotations"]), "obb")
    assert actual == pytest.approx(run_evaluator(evaluator, limit), abs=1e-9)
    indexes = COCO(), COCO()
    for index, content in zip(indexes, (truth, detections), strict=True):
        index.dataset = content
        index.createIndex()
    assert actual == pytest.approx(run_evaluator(ShapelyEvaluator(*indexes, "bbox"), limit), abs=1e-9)
    assert 0.05 < scores.ap < scores.ap50 < 1


def compute_dota_ap(split, rows, label):
    """The devkit's loop."""
    truth, matched, outcomes = split.truth, set(), []
    for image_id, *box, _, _ in sorted(rows[rows[:, -1] == label].tolist(), key=lambda row: -row[-2]):
        candidates = np.flatnonzero((split.ids[truth.image_indices] == image_id) & (truth.labels == label))
        ious = {
            row: compute_polygon_iou(to_polygon(box), shapely.Polygon(truth.corners[row]))
            for row in candidates
        }
        best = max(ious, key=ious.get, default=None)
        if best is None or ious[best] <= 0.5:
            outcomes.append(False)
        elif not split.ignore[best]:
            outcomes.append(best not in matched)
            matched.add(best)
    counts, object_count = np.cumsum(outcomes), ((truth.labels == label) & ~split.ignore).sum()
    precision = counts / np.arange(1, len(counts) + 1)
    return np.mean([precision[10 * counts >= step * object_count].max(initial=0) for step in range(11)])


@pytest.mark.parametrize("seed", range(3))
def test_dota_ap_equals_the_reference_loop(tmp_path, seed):
    dataset, split, rows = create_case(tmp_path, seed)
    expected = {name: compute_dota_ap(split, rows, label) for label, name in enumerate("ab")}
    assert dota_metrics(dataset, split, rows)["DOTA"].per_class == pytest.approx(expected)


def test_dota_needs_more_than_half_and_uses_the_quadrilateral(tmp_path):
    rows = ["0 0 40 0 0 10 40 10 half", "100 100 140 100 124 120 116 120 trapezoid"]
    dataset, split = write_labels(tmp_path, [rows])
    detections = np.array([[1, 10, 5, 20, 10, 0, 0.9, 0], [1, 120, 105, 32, 10, 0, 0.9, 1]])
    assert dota_metrics(dataset, split, detections)["DOTA"].per_class == {"half": 0, "trapezoid": 1}
    assert voc_metrics(dataset, split, detections)["VOC 11-point"].per_class == {"half": 1, "trapezoid": 0}


def test_overlaps_equal_shapely_at_large_coordinates():
    rng = np.random.default_rng(0)
    gt_boxes = sample_boxes(rng, 30, 100) + np.array([9900, 9900, 0, 0, 0])
    boxes = np.concatenate([gt_boxes[:10], gt_boxes[10:] + rng.normal(0, 1, (20, 5))])
    pairs = find_overlaps(boxes, np.zeros(30, int), gt_boxes, np.zeros(30, int), 1e-6)
    actual = np.zeros((30, 30))
    actual[pairs.box_index, pairs.gt_index] = pairs.iou
    gt_polygons = list(map(to_polygon, gt_boxes))
    expected = [
        [compute_polygon_iou(first, second) for second in gt_polygons] for first in map(to_polygon, boxes)
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_errors_use_the_angle_and_not_the_hull(tmp_path):
    dataset, split = write_labels(tmp_path, [[format_dota_row([x, 50, 40, 10, 0.7]) for x in (40, 120)]])
    rows = np.array(
        [[1, 40, 50, 40, 10, -0.7, 0.9, 0], [1, 120, 50, 40, 10, 0.7, 0.8, 0], [1, 9, 9, 0, 0, 0, 0.1, 0]]
    )
    errors = classify_errors(split, rows)
    assert (errors.threshold, CAUSES[errors.object_causes[0]], errors.is_missed.tolist()) == (
        0.8,
        "localization",
        [True, False],
    )
    assert coco_metrics(dataset, split, rows[:0]).ap == 0
    with pytest.raises(ak.InputError, match=r"\(D, 8\).*oriented=True"):
        coco_metrics(dataset, split, rows[:, 1:])
    with pytest.raises(ak.InputError, match="upright boxes"):
        wider_metrics(dataset, split, rows)


def write_results(path, records):
    return write_text(path, json.dumps(list(records)))


@pytest.mark.parametrize("image_key", ["file_name", "image_id", "stem"])
def test_results_file_is_scored_as_its_rows(tmp_path, image_key):
    dataset, split, rows = create_case(tmp_path / "data", 0)
    (records,) = iterate_coco_records(dataset, Results(rows), split if image_key == "file_name" else None)
    if image_key == "stem":
        records = [record | {"image_id": f"image{record['image_id'] - 1}"} for record in records]
    file = write_results(tmp_path / "results.json", records)
    scores = ak.evaluate(file, tmp_path / "data", quiet=True)
    assert scores.per_class == coco_metrics(dataset, split, rows).per_class
    assert scores.protocols == dota_metrics(dataset, split, rows)
    assert scores.error_analysis.ap50 == pytest.approx(scores.ap50)
    assert ak.evaluate(file, dataset, protocol="dota", quiet=True).ap == scores.protocols["DOTA"].ap


def test_results_file_without_obb_is_scored_on_hulls(tmp_path):
    dataset, split = write_labels(tmp_path / "data", [[format_dota_row([50, 50, 40, 10, 0.7])]])
    (records,) = iterate_coco_records(dataset, Results(np.array([[1, 50, 50, 40, 10, -0.7, 0.9, 0]])), split)
    assert ak.evaluate(write_results(tmp_path / "a.json", records), dataset, quiet=True).ap == 0
    del records[0]["obb"]
    assert ak.evaluate(write_results(tmp_path / "a.json", records), dataset, quiet=True).ap == pytest.approx(
        1
    )
    assert ak.evaluate(write_results(tmp_path / "a.json", []), dataset, quiet=True).ap == 0


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"image_id": 9}, {}, "image_id 9 is not in this split"),
        ({"file_name": "other.png"}, {}, "file_name 'other.png' is not in this split"),
        ({"category_name": "boat"}, {}, "category 'boat'"),
        ({"obb": None, "bbox": [1, 2, 3, 4]}, {}, r"\[1\]: .* all or none an obb"),
        ({"obb": [50, 50, 40, 10, 45]}, {}, "angle in radians"),
        ({}, {"tile": 64}, "tile needs a model"),
    ],
)
def test_invalid_results_file_raises(tmp_path, fields, options, message):
    dataset, _ = write_labels(tmp_path / "data", [[format_dota_row([50, 50, 40, 10, 0.7])]])
    record = {"image_id": 1, "category_id": 1, "obb": [50, 50, 40, 10, 0.7], "score": 1}
    with pytest.raises(ak.InputError, match=message):
        ak.evaluate(
            write_results(tmp_path / "a.json", [record, record | fields]), dataset, quiet=True, **options
        )
