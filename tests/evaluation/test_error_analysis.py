import json

import hotcoco
import numpy as np
import pytest
import torch

import assignkit as ak
from assignkit.cli import main
from assignkit.data import Annotations, Split
from assignkit.data.augment import Sizing
from assignkit.evaluation.error_analysis import analyze_errors, compute_best_f1
from assignkit.evaluation.error_causes import CAUSES, NO_ERROR, classify_errors
from assignkit.evaluation.groups import group_by_crowding
from assignkit.evaluation.matching import CandidateScores, match_detections
from assignkit.evaluation.overlaps import find_overlaps
from assignkit.inference.layout import compute_layouts
from assignkit.models.detections import Detections
from assignkit.ops.boxes import iou


def create_split(images, kinds=None):
    """Return a split of 640 px images from each one's rows of x1, y1, x2, y2 and label."""
    rows = np.concatenate([np.reshape(image, (-1, 5)) for image in images])
    offsets, count = np.cumsum([0, *map(len, images)]), len(rows)
    kinds = np.zeros(count, np.uint8) if kinds is None else np.array(kinds, np.uint8)
    objects = Annotations(
        offsets, rows[:, :4].astype(float), rows[:, 4].astype(int), kinds, np.full(count, np.nan)
    )
    ids = np.arange(len(images))
    return Split(ids.astype(bytes), ids, np.full((len(images), 2), 640), objects, objects)


def create_random_case(seed, crowd_fraction=0.0):
    generator = np.random.default_rng(seed)
    images = []
    for count in generator.integers(0, 12, 30):
        corners = generator.uniform(0, 200, (count, 2))
        labels = generator.integers(0, 3, (count, 1))
        images.append(np.hstack([corners, corners + generator.uniform(5, 90, (count, 2)), labels]))
    split = create_split(images, generator.random(sum(map(len, images))) < crowd_fraction)
    rows = generator.integers(0, len(split.labels), 600)
    boxes = np.sort((split.boxes[rows] + generator.normal(0, 8, (600, 4))).reshape(-1, 2, 2), 1).reshape(
        -1, 4
    )
    labels = np.where(generator.random(600) < 0.7, split.labels[rows], generator.integers(0, 3, 600))
    return split, np.column_stack([split.objects.image_indices[rows], boxes, generator.random(600), labels])


def evaluate_with_hotcoco(split, detections):
    def to_xywh(boxes):
        return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])

    truth = hotcoco.COCO.from_arrays(
        [{"id": index, "height": 640, "width": 640} for index in range(len(split))],
        [{"id": label, "name": str(label)} for label in range(3)],
        split.objects.image_indices,
        split.labels,
        to_xywh(split.boxes),
        iscrowd=split.ignore,
    )
    results = np.column_stack([detections[:, 0], to_xywh(detections[:, 1:5]), detections[:, 5:]])
    evaluator = hotcoco.COCOeval(truth, truth.load_res(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


@pytest.fixture
def errors():
    """Each of the seven causes occurs, at threshold 0.5."""
    objects = [[100 * index, 0, 100 * index + 40, 40, 0] for index in range(5)]
    split = create_split([[*objects, [5, 0, 45, 40, 0], [0, 300, 200, 500, 0]]], [0] * 6 + [1])
    detections = [
        [0, 0, 0, 40, 40, 0.95, 0],  # true positive; it suppresses the candidate of the sixth object
        [0, 0, 0, 26, 40, 0.9, 0],  # duplicate
        [0, 100, 0, 140, 40, 0.8, 1],  # class
        [0, 220, 0, 260, 40, 0.7, 0],  # localization
        [0, 300, 0, 340, 40, 0.2, 0],  # low score
        [0, 500, 500, 540, 540, 0.6, 0],  # background
        [0, 10, 310, 50, 350, 0.99, 0],  # in the ignore region
    ]
    candidates = CandidateScores(split)
    boxes = torch.tensor([[0.0, 0, 40, 40], [5, 0, 45, 40], [400, 0, 440, 40]])
    before_nms = Detections(boxes, torch.tensor([0.95, 0.75, 0.9]), torch.tensor([0, 0, 1]))
    candidates.add(0, Detections(boxes, boxes, boxes, candidates=before_nms))
    return classify_errors(split, np.array(detections), candidates.scores, 0.5)


def get_names(causes):
    return [None if cause == NO_ERROR else CAUSES[cause] for cause in causes]


def test_each_miss_and_false_positive_gets_its_cause(errors):
    expected_misses = [None, "class", "localization", "low_score", "never_predicted", "removed_by_nms", None]
    assert get_names(errors.object_causes) == expected_misses
    assert get_names(errors.detection_causes) == [
        None,
        "duplicate",
        "class",
        "localization",
        None,
        "background",
        None,
    ]


def test_summary_counts_every_error_once_in_each_breakdown(errors):
    analysis = analyze_errors(errors, ["a", "b"], compute_layouts(errors.split, Sizing(320)))
    assert analysis.error_counts == dict.fromkeys(CAUSES, 1) | {"class": 2, "localization": 2}
    assert (analysis.operating_point.precision, analysis.operating_point.recall) == (1 / 5, 1 / 6)
    for groups in analysis.groups.values():
        assert sum(sum(group.misses.values()) for group in groups.values()) == 5
        assert sum(sum(group.false_positives.values()) for group in groups.values()) == 4
    assert list(analysis.groups["size"]) == ["16-32"] and analysis.groups["class"]["b"].recall is None
    confusion = {(cell.actual, cell.predicted): cell.count for cell in analysis.confusion}
    assert confusion == {("a", "a"): 1, ("a", "b"): 1, ("a", None): 4, (None, "a"): 3}


def test_ap_cost_is_the_gain_from_fixing_one_cause(errors):
    """Class "a" ranks a true positive, three false positives, and a true positive, for six objects."""
    expected = {
        None: 17 + 17 * 2 / 5,
        "background": 17 + 17 * 2 / 4,
        "localization": 17 + 17 * 2 / 3 + 17 * 3 / 5,
        "never_predicted": 21 + 20 * 2 / 5,
        "removed_by_nms": 17 + 17 * 2 / 3 + 17 * 3 / 6,
    }
    for name, precision_sum in expected.items():
        assert errors.compute_ap50(name and CAUSES.index(name)) == pytest.approx(precision_sum / 101), name


@pytest.mark.parametrize("seed", range(3))
def test_false_positive_causes_equal_tide(seed):
    split, detections = create_random_case(seed)
    tide = evaluate_with_hotcoco(split, detections).tide_errors()["counts"]
    names = get_names(classify_errors(split, detections, None, 0.0).detection_causes)
    actual = [names.count(name) for name in ("class", "localization", "duplicate", "background")]
    assert actual == [tide["Cls"], tide["Loc"], tide["Dupe"], tide["Bkg"] + tide["Both"]]


@pytest.mark.parametrize("seed", range(3))
def test_curves_and_ap50_equal_coco_with_crowds(seed):
    split, detections = create_random_case(seed, crowd_fraction=0.1)
    expected = np.asarray(evaluate_with_hotcoco(split, detections).eval["precision"])[0, :, :, 0, -1].T
    analysis = analyze_errors(classify_errors(split, detections), "abc", compute_layouts(split, Sizing(640)))
    assert analysis.ap50 == pytest.approx(expected.mean())
    assert np.allclose(list(analysis.pr_curves.values()), expected, atol=1e-4)


def test_best_f1_equals_exhaustive_search_with_tied_scores():
    split, detections = create_random_case(0, crowd_fraction=0.1)
    detections[:, 5] = detections[:, 5].round(1)

    def compute_f1(threshold):
        matches = match_detections(split, detections[detections[:, 5] >= threshold])
        return 2 * (matches.gt_index >= 0).sum() / ((~matches.is_ignored).sum() + (~split.ignore).sum())

    best = compute_best_f1(split, detections)
    expected = max(map(compute_f1, np.unique(detections[:, 5])))
    assert 2 / (1 / best.precision + 1 / best.recall) == pytest.approx(expected) == compute_f1(best.threshold)


def test_without_detections_every_object_is_never_predicted():
    split = create_split([[[0, 0, 9, 9, 1]], []])
    analysis = analyze_errors(
        classify_errors(split, np.zeros((0, 7))), "ab", compute_layouts(split, Sizing(640))
    )
    assert analysis.error_counts == dict.fromkeys(CAUSES, 0) | {"never_predicted": 1}
    assert (analysis.ap50, analysis.operating_point.recall, analysis.pr_curves) == (0, 0, {"b": [0] * 101})


def test_overlaps_equal_dense_iou():
    split, detections = create_random_case(0)
    images, gt_images = detections[:, 0].astype(int), split.objects.image_indices
    pairs = find_overlaps(detections[:, 1:5], images, split.boxes, gt_images, 1e-9)
    expected = iou(torch.tensor(detections[:, None, 1:5]), torch.tensor(split.boxes)).numpy()
    actual = np.zeros_like(expected)
    actual[pairs.box_index, pairs.gt_index] = pairs.iou
    assert np.allclose(actual, expected * (images[:, None] == gt_images), atol=1e-6)


def test_crowding_marks_both_nested_objects():
    boxes = [[0, 0, 50, 50, 0], [10, 10, 20, 20, 0], [40, 0, 90, 50, 0], [200, 0, 250, 50, 0]]
    crowding = group_by_crowding(create_split([boxes, [boxes[3]]]))
    assert [crowding.names[i] for i in crowding.indices] == [
        "nested",
        "nested",
        "overlapping",
        *["isolated"] * 2,
    ]


def test_eval_json_has_errors_and_best_f1(trained, blocks, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["eval", str(trained.run), str(blocks), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert list(printed["errors"]) == list(CAUSES)
    assert (
        list(printed["best_f1"]) == ["threshold", "precision", "recall"]
        and printed["best_f1"]["recall"] > 0.9
    )
    assert printed["error_analysis"]["ap50"] == pytest.approx(printed["ap50"])


def test_objects_beyond_max_detections_count_as_removed_by_nms(trained, blocks):
    scores = ak.evaluate(trained.run, blocks, max_detections=1, quiet=True)
    assert scores.errors["removed_by_nms"] >= 4 and scores.best_f1.recall <= 0.5
