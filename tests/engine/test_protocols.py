import numpy as np
import pytest
from scipy.io import savemat

from assignkit.data import read_dataset
from assignkit.data.readers.wider_levels import find_levels, read_levels
from assignkit.engine.evaluate import evaluate
from assignkit.engine.protocols import voc_metrics, wider_metrics
from assignkit.errors import InputError
from tests.data.files import (
    format_object_element,
    write_coco_records,
    write_patch_image,
    write_text,
    write_voc_elements,
)


def compute_reference_iou(a, b, extra):
    width, height = (max(0, min(a[k + 2], b[k + 2]) - max(a[k], b[k]) + extra) for k in (0, 1))
    areas = [(box[2] - box[0] + extra) * (box[3] - box[1] + extra) for box in (a, b)]
    return width * height / (sum(areas) - width * height)


def compute_reference_matches(truth, rows, extra=0):
    """Return (scores, is_true_positive) of the scored detections. `truth` has (box, ignored) by image id."""
    matched, outcomes = set(), []
    for image, *box, score, _ in sorted(rows.tolist(), key=lambda row: -row[5]):
        overlaps = [compute_reference_iou(box, other, extra) for other, _ in truth[image]] or [0]
        best = int(np.argmax(overlaps))
        if overlaps[best] < 0.5:
            outcomes.append((score, False))
        elif not truth[image][best][1]:
            outcomes.append((score, (image, best) not in matched))
            matched.add((image, best))
    return np.array(outcomes).T


def compute_reference_area(recall, precision):
    return sum(step * max(precision[index:]) for index, step in enumerate(np.diff(recall, prepend=0)))


def create_random_detections(rng, images):
    """Boxes by image id, the last image without any, and detections near them with tied scores."""
    corners = {image: rng.integers(0, 40, (8 * (image < images), 2)) for image in range(1, images + 1)}
    boxes = {image: np.hstack([xy, xy + rng.integers(4, 30, xy.shape)]) for image, xy in corners.items()}
    rows = [
        [image if rng.random() < 0.8 else images, *(box + rng.uniform(-2, 2, 4)), round(rng.random(), 2), 0]
        for image, entries in boxes.items()
        for box in entries.repeat(2, 0)
    ]
    return boxes, np.array(rows)


@pytest.mark.parametrize("seed", range(4))
def test_voc_ap_matches_reference(tmp_path, seed):
    rng = np.random.default_rng(seed)
    boxes, rows = create_random_detections(rng, 5)
    rows[:, 6] = rng.integers(2, size=len(rows))
    annotations = {
        image: [(box, rng.random() < 0.25, rng.integers(2)) for box in entries]
        for image, entries in boxes.items()
    }
    for image, entries in annotations.items():
        write_patch_image(tmp_path / f"{image}.jpg")
        objects = (
            format_object_element(b + np.array([1, 1, 0, 0]), "ab"[n], f"<difficult>{d:d}</difficult>")
            for b, d, n in entries
        )
        write_voc_elements(tmp_path / f"{image}.xml", "", *objects)
    dataset = read_dataset(tmp_path)
    scores_by_title = voc_metrics(dataset, dataset.split("all"), rows)
    for label, name in enumerate("ab"):
        truth = {
            image: [annotation[:2] for annotation in entries if annotation[2] == label]
            for image, entries in annotations.items()
        }
        true_positive_counts = compute_reference_matches(truth, rows[rows[:, 6] == label])[1].cumsum()
        recall = true_positive_counts / sum(
            not ignored for entries in truth.values() for _, ignored in entries
        )
        precision = true_positive_counts / np.arange(1, len(true_positive_counts) + 1)
        eleven = np.mean([precision[recall >= tenths / 10].max(initial=0) for tenths in range(11)])
        assert scores_by_title["VOC 11-point"].per_class[name] == pytest.approx(eleven) and eleven > 0
        assert scores_by_title["VOC all-point"].per_class[name] == pytest.approx(
            compute_reference_area(recall, precision)
        )


def test_box_inside_difficult_object_is_false_positive_but_ignored_inside_crowd(tmp_path):
    write_patch_image(tmp_path / "a.jpg")
    difficult = write_voc_elements(
        tmp_path / "a.xml",
        format_object_element(),
        format_object_element((51, 41, 99, 79), extra="<difficult>1</difficult>"),
    )
    crowd = write_coco_records(
        tmp_path / "x.json", annotations=[{}, {"bbox": [50, 40, 49, 39], "iscrowd": 1}]
    )
    rows = np.array([[1, 50, 40, 99, 79, 0.9, 0], [1, 60, 50, 70, 60, 0.8, 0], [1, 10, 20, 40, 30, 0.5, 0]])
    for file, expected in ((difficult, 0.5), (crowd, 1)):
        dataset = read_dataset(file)
        assert [f.ap for f in voc_metrics(dataset, dataset.split("all"), rows).values()] == [expected] * 2
    for score in (voc_metrics, wider_metrics):
        assert {f.ap for f in score(dataset, dataset.split("all"), rows[:0]).values()} == {0}


def create_cell_array(items):
    """Return a MATLAB cell array with one cell per event, each with one cell per image."""
    events = np.empty((2, 1), object)
    for event, part in enumerate((items[:2], items[2:])):
        events[event, 0] = np.empty((len(part), 1), object)
        for index, item in enumerate(part):
            events[event, 0][index, 0] = item
    return events


@pytest.mark.parametrize("seed", range(2))
def test_wider_ap_matches_reference(tmp_path, seed):
    rng = np.random.default_rng(seed)
    boxes, rows = create_random_detections(rng, 5)
    faces = {
        image: np.hstack([entries[:, :2], entries[:, 2:] - entries[:, :2]])
        for image, entries in boxes.items()
    }
    lines = [
        [f"{image}.jpg", len(entries), *(" ".join(map(str, face)) for face in entries)]
        for image, entries in faces.items()
    ]
    file = write_text(
        tmp_path / "wider_face_val_bbx_gt.txt", "".join(f"{line}\n" for entries in lines for line in entries)
    )
    lists, order = tmp_path / "ground_truth", [3, 5, 1, 4, 2]
    lists.mkdir()
    content = {
        "file_list": create_cell_array([str(n) for n in order]),
        "face_bbx_list": create_cell_array([faces[n] for n in order]),
    }
    savemat(lists / "wider_face_val.mat", content)
    levels = {"easy": 2, "medium": 5, "hard": 7}
    for level, count in levels.items():
        chosen = [np.arange(1, len(faces[n][:count]) + 1, dtype=np.uint8)[:, None] for n in order]
        savemat(lists / f"wider_{level}_val.mat", {"gt_list": create_cell_array(chosen)})
    dataset = read_dataset(file, images=False)
    split = dataset.split("val")
    scores_by_title = wider_metrics(dataset, split, rows, read_levels(find_levels(dataset), split))
    for level, count in (levels | {"": 8}).items():
        truth = {
            image: [(box, index >= count) for index, box in enumerate(entries)]
            for image, entries in boxes.items()
        }
        scores, is_true_positive = compute_reference_matches(truth, rows[rows[:, 0] < 5], extra=1)
        scores = (scores - rows[:, 5].min()) / np.ptp(rows[:, 5])
        passed = [is_true_positive[scores >= 1 - step / 1000] for step in range(1, 1001)]
        recall, precision = np.array([(p.sum() / (4 * count), p.sum() / max(1, len(p))) for p in passed]).T
        assert scores_by_title[f"WIDER FACE {level}".strip()].ap == pytest.approx(
            compute_reference_area(recall, precision)
        )

    write_text(lists / "wider_hard_val.mat", "<html>")
    with pytest.raises(InputError, match=r"wider_hard_val\.mat: not one of"):
        read_levels(lists, split)
    with pytest.raises(InputError, match=r"does not list .*9\.jpg"):
        read_levels(lists, read_dataset(write_text(file, "9.jpg\n1\n1 1 5 5"), images=False).split("val"))


def test_eval_prints_protocol(trained, blocks, tmp_path, capsys):
    from assignkit.cli import main

    scores = evaluate(trained.run, blocks, protocol="voc07")
    assert (scores.protocol, scores.ap75) == ("VOC 11-point", None) and scores.ap > 0.9
    with pytest.raises(InputError, match="Did you mean 'voc07'"):
        evaluate(trained.run, blocks, protocol="voc7")
    write_patch_image(tmp_path / "a.jpg")
    write_voc_elements(tmp_path / "a.xml", format_object_element(name="red"))
    for extra, expected in (([], "COCO protocol"), (["--protocol", "wider"], "WIDER FACE protocol")):
        with pytest.raises(SystemExit, match="0"):
            main(["eval", str(trained.run), str(tmp_path), *extra])
        stdout = capsys.readouterr().out
        assert expected in stdout and "up to 100" in stdout and ("VOC all-point" in stdout) == (not extra)
