"""`inspect` names a planted cause first, and blames assignment only where that is the cause."""

import shlex

import numpy as np
import pytest

import assignkit as ak
from assignkit.analysis.inspect.diagnosis import diagnose_errors
from assignkit.analysis.supervision import Supervision
from assignkit.cli import main
from assignkit.evaluation.error_causes import classify_errors
from tests.analysis.planted import SETTINGS, draw_planted_dataset


@pytest.fixture(scope="module")
def thin_data(tmp_path_factory):
    return draw_planted_dataset(tmp_path_factory.mktemp("thin"), "thin")


@pytest.fixture(scope="module")
def split(thin_data):
    return ak.read_dataset(thin_data).split("val")


def create_detections(split):
    """Return a perfect detection of each object."""
    scores = np.linspace(0.8, 0.9, len(split.labels))
    return np.column_stack([split.ids[split.objects.image_indices], split.boxes, scores, split.labels])


def diagnose(split, detections, *, is_unassigned=False, lost=0, stride=8):
    supervision = Supervision.create_empty(len(split.labels), 1)
    supervision.level_positives[:, 0] = supervision.level_weights[:, 0] = np.where(is_unassigned, 0, 4)
    supervision.quality[:], supervision.lost[:] = np.where(is_unassigned, 0, 0.5), lost
    findings = diagnose_errors(classify_errors(split, detections), supervision, split.boxes, stride, "012")
    return [(finding.cause, finding.is_assignment) for finding in findings]


def test_assignment_is_blamed_only_for_objects_that_are_undersupervised_and_missed(split):
    detections, is_thin = create_detections(split), split.labels == 2
    assert diagnose(split, detections[~is_thin], is_unassigned=is_thin) == [("thin_boxes", True)]
    assert diagnose(split, detections[~is_thin], lost=9 * is_thin, stride=1) == [
        ("overlapping_objects", True)
    ]
    assert diagnose(split, detections[~is_thin]) == [("never_predicted", False)]
    assert diagnose(split, detections[::2], is_unassigned=is_thin) == [("never_predicted", False)]
    assert diagnose(split, detections, is_unassigned=is_thin) == []


def test_swapped_and_displaced_labels_are_not_blamed_on_assignment(split):
    swapped, displaced = create_detections(split), create_detections(split)
    swapped[1::3, 6] = (swapped[1::3, 6] + 1) % 3
    displaced[1::3, 1:5:2] += 0.6 * (displaced[1::3, 3:4] - displaced[1::3, 1:2])
    assert diagnose(split, swapped, is_unassigned=split.labels == 2) == [("class", False)]
    assert diagnose(split, displaced, is_unassigned=split.labels == 2) == [("localization", False)]


def test_swapped_labels_are_found_when_only_noise_has_the_right_class(split):
    swapped, noise = create_detections(split), np.tile(create_detections(split), (4, 1))
    swapped[:, 6] = (swapped[:, 6] + 1) % 3
    noise[:, 5] = 0.01
    assert diagnose(split, np.concatenate([swapped, noise]))[0] == ("class", False)


def test_model_without_detections_is_undertrained(split):
    assert diagnose(split, np.zeros((0, 7)), is_unassigned=split.labels == 2) == [("undertrained", False)]


@pytest.mark.slow
def test_planted_thin_boxes_are_found_and_the_recommended_command_runs(
    thin_data, tmp_path, open_report, capsys
):
    run = ak.train(thin_data, tmp_path / "my run", quiet=True, **SETTINGS).run
    result = ak.inspect(run, None, tmp_path, quiet=True)
    assert (result.findings[0].cause, result.findings[0].is_assignment) == ("thin_boxes", True)
    thin, square = result.by_aspect_ratio["4+"], result.by_aspect_ratio["<2"]
    assert thin.recall < square.recall and thin.weight < square.weight
    audit = ak.audit(thin_data, "fcos", tmp_path, run=run, split="val", quiet=True)
    changes = [remedy.change for remedy in audit.methods["fcos"].remedies]
    assert "min_positives=4" in changes and "min_positives=1" not in changes
    assert audit.command == result.recommendation.command
    page = open_report(result.page)
    assert page.locator("h1").inner_text() == "Boxes thinner than the finest stride (8 px)"
    _, *arguments = shlex.split(page.locator("#recommendation pre").inner_text())
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--seeds", "1", "--set", "steps=1", "--out", str(tmp_path / "compare")])
    assert "fcos+network.strides=[4,8,16], seed 0: AP" in capsys.readouterr().err
