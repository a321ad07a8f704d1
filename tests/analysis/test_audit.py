import json
import shlex

import numpy as np
import pytest
import torch
from PIL import Image

import assignkit as ak
from assignkit.analysis.audit import dataset_selection
from assignkit.analysis.experiment_spec import read_entries
from assignkit.analysis.model_inputs import compute_scenes, read_batch
from assignkit.cli import main
from assignkit.methods.hungarian import Hungarian
from assignkit.training.defaults import resolve_config
from tests.analysis.datasets import MARKUP, write_annotations
from tests.data.files import write_text

TINY_BOX, LARGE_BOX = [5, 5, 11, 11, 0], [40, 20, 100, 80, 1]


def run_audit(data, methods, tmp_path, **options):
    return ak.audit(data, methods, tmp_path / "page.html", **{"size": 128, "quiet": True} | options)


def test_object_without_anchor_point_is_unassigned_and_gets_remedies(tmp_path):
    result = run_audit(write_annotations(tmp_path, [[TINY_BOX, LARGE_BOX], []]), "fcos", tmp_path)
    counts = result.methods["fcos"]
    assert (counts.objects, counts.unassigned, counts.predictions) == (2, 1, "none")
    assert result.positives["fcos"].tolist() == [0, 9] and counts.by_level[8].positives == 4.5
    assert {name: group.unassigned for name, group in counts.by_size.items()} == {"<8": 1, "32-96": 0}
    assert (counts.by_class["a"].unassigned, counts.by_class["b"].positives) == (1, 9)
    changes = {remedy.change: remedy.unassigned for remedy in counts.remedies}
    assert [changes[x] for x in ("no change", "min_positives=1", "P2 (stride 4)", "input size 256")] == [
        1,
        0,
        0,
        0,
    ]
    assert (
        len({resolve_config(entry) for entry in read_entries([r.entry for r in counts.remedies]).values()})
        == 6
    )
    assert (
        result.cause == "thin_boxes"
        and result.recommendation.change == "Add the pyramid level P2 (stride 4)."
    )
    assert shlex.split(result.command)[:3] == ["assignkit", "compare", str(tmp_path / "boxes.json")]


def test_quality_is_the_iou_of_the_box_centered_on_the_anchor_point(tmp_path):
    """Each box contains only the point (12, 12): at its center, and 2 of its 8 px from the center."""
    data = write_annotations(tmp_path, [[[8, 8, 16, 16, 0]], [[10, 8, 18, 16, 1]]])
    by_class = run_audit(data, "fcos", tmp_path).methods["fcos"].by_class
    assert [by_class[name].quality for name in "ab"] == pytest.approx([1, 0.75 / 1.25])


def test_many_poorly_placed_positives_are_not_recommended(tmp_path):
    """FreeAnchor gives each 2 px wide box 50 positives, none of them inside it."""
    result = run_audit(
        write_annotations(tmp_path, [[[14, 9, 16, 49, 0], LARGE_BOX]]), "fcos,freeanchor", tmp_path
    )
    thin = result.methods["freeanchor"].by_aspect_ratio["4+"]
    assert (thin.positives, thin.unassigned, thin.weak) == (50, 0, 1)
    assert "freeanchor" not in result.command


def test_size_is_that_of_train_and_strides_are_the_published_ones(tmp_path, capsys):
    result = ak.audit(write_annotations(tmp_path, [[TINY_BOX]], (320, 200)), "fcos", tmp_path)
    assert result.methods["fcos"].unassigned == 1
    assert "--size 320 --set 'network.strides=[8,16,32]'" in result.command
    assert "train would add a level of stride 4" in capsys.readouterr().err


def test_the_size_does_not_depend_on_which_images_are_audited(tmp_path, capsys):
    data = write_annotations(tmp_path, [[[0, 0, 400, 400, 0]], *[[TINY_BOX]] * 9], (500, 500))
    ak.audit(data, "fcos", tmp_path, max_images=1)
    assert "Chose an input of 512 px" in capsys.readouterr().err


def test_recommended_command_keeps_the_audited_anchors(tmp_path):
    result = run_audit(
        write_annotations(tmp_path, [[[1, 1, 3, 3, 0]]]), "atss+network.anchor_scale=2", tmp_path
    )
    assert "--set network.anchor_scale=2 " in result.command


def test_conflicts_name_the_loser_and_the_winner(tmp_path):
    """Both boxes hold only the point (12, 12), and the smaller wins it."""
    data = write_annotations(tmp_path, [[[6, 6, 18, 18, 1], [9, 9, 15, 15, 0]], [[6, 6, 18, 18, 1]]])
    conflicts = run_audit(data, "fcos", tmp_path).methods["fcos"].contests
    assert (conflicts.objects, conflicts.losers, conflicts.starved) == (3, 1, 1)
    assert [vars(row) for row in conflicts.by_class] == [{"loser": "b", "winner": "a", "priors": 1}]
    assert (conflicts.by_size[0].loser, conflicts.by_size[0].winner) == ("8-16", "<8")


def test_every_method_is_audited_by_default_and_shown_in_the_report(markup_data, tmp_path, open_report):
    result = run_audit(markup_data, None, tmp_path, size=64, split="val")
    assert sorted(result.methods) == ak.list_methods()
    assert (result.methods["atss"].predictions, result.methods["ota"].predictions) == ("none", "untrained")
    for counts in result.methods.values():
        for parts in (counts.by_size.values(), counts.by_class.values()):
            assert sum(part.unassigned for part in parts) == counts.unassigned
            assert sum(part.weight * part.objects for part in parts) == pytest.approx(
                counts.weight * counts.objects
            )
    page = open_report(result.page)
    page.locator("#methods").get_by_role("button", name="fcos", exact=True).click()
    pane = page.locator("#details [data-pane]:visible")
    assert pane.get_attribute("data-pane") == str(list(result.methods).index("fcos") + 1)
    assert f'"{MARKUP}"' in pane.locator("th").all_inner_texts()
    assert (
        pane.locator("figure").first.get_attribute("title").startswith('"><script>$x$')
        and pane.locator("image").count()
    )
    second = page.locator("#recommendation button").nth(1)
    second.click()
    assert page.locator("#recommendation thead th:visible").first.inner_text().startswith(second.inner_text())
    assert page.locator("#recommendation pre").inner_text() == result.command


def test_run_is_audited_first_with_its_own_settings_and_predictions(markup_data, run, tmp_path):
    result = ak.audit(markup_data, "simota,atss", tmp_path, run=run, quiet=True)
    sources = {name: method.predictions for name, method in result.methods.items()}
    assert list(sources.items()) == [("autoassign", "run"), ("simota", "run"), ("atss", "none")]
    loaded = ak.load(run)
    scenes = [
        compute_scenes(loaded, read_batch(loaded, result.split, range(i, i + 4)))["dense"] for i in (0, 4)
    ]
    for name, assign in {
        "simota": ak.create_assigner("simota:min_positives=1"),
        "autoassign": loaded.loss.assign,
    }.items():
        assert (
            result.positives[name].tolist()
            == torch.cat([assign(scene).positives for scene in scenes]).tolist()
        )
    assert shlex.split(result.command)[1:] == ["inspect", str(run), "--data", str(markup_data)]
    with pytest.raises(ak.InputError, match="does not know: a"):
        ak.audit(write_annotations(tmp_path, [[TINY_BOX]]), "ota", tmp_path, run=run, quiet=True)


def test_annotations_without_sizes_need_an_assumed_one(tmp_path, capsys):
    file = write_text(tmp_path / "wider_face_train_bbx_gt.txt", "a.jpg\n2\n5 5 6 6\n30 150 40 40\n")
    command = ["audit", str(file), "--methods", "fcos", "--size", "190", "--out", str(tmp_path)]
    for flags, status in [
        ([], "2"),
        (["--image-size", "128x96"], "0"),
        (["--image-size", "128x96", "--json"], "0"),
    ]:
        with pytest.raises(SystemExit, match=status):
            main(command + flags)
    printed = capsys.readouterr()
    assert "--image-size" in printed.err and "Recommendation" in printed.out
    counts = json.loads(printed.out.splitlines()[-1])["methods"]["fcos"]
    assert (counts["objects"], counts["unassigned"], list(counts["by_size"])) == (2, 1, ["<8", "32-96"])


def test_existing_images_keep_their_size(tmp_path):
    file = write_text(tmp_path / "wider_face_train_bbx_gt.txt", "a.jpg\n1\n5 5 6 6\n")
    Image.new("RGB", (60, 40)).save(tmp_path / "a.jpg")
    assert run_audit(file, "fcos", tmp_path, image_size=(96, 128)).split.sizes.tolist() == [[40, 60]]


def test_many_classes_with_long_names_give_a_small_report(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_selection, "SAMPLE_OBJECT_COUNT", 100)
    rows = [[[*TINY_BOX[:4], 2 * i], [*LARGE_BOX[:4], 2 * i + 1]] for i in range(400)]
    result = run_audit(
        write_annotations(tmp_path, rows, classes=[f"{i}{'<' * 9000}" for i in range(800)]), "fcos", tmp_path
    )
    counts = result.methods["fcos"]
    assert (counts.unassigned, len(counts.by_class), counts.contests.objects) == (400, 800, 100)
    assert result.page.stat().st_size < 200_000 and np.array_equal(result.positives["fcos"], [0, 9] * 400)


def test_a_rare_problem_in_a_large_dataset_still_gets_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_selection, "SAMPLE_OBJECT_COUNT", 2)
    data = write_annotations(tmp_path, [[TINY_BOX if i == 3 else LARGE_BOX] for i in range(9)])
    before, best, *_ = run_audit(data, "fcos", tmp_path).methods["fcos"].remedies
    assert (before.objects, before.unassigned, best.unassigned) == (3, 1, 0)


def test_only_an_earlier_report_is_replaced(tmp_path):
    data = write_annotations(tmp_path, [[LARGE_BOX]])
    for _ in range(2):
        assert "No assignment problem" in run_audit(data, "fcos", tmp_path).advice
    for existing_file in (write_text(tmp_path / "mine.html", "<!doctype html>"), data):
        with pytest.raises(ak.InputError, match="will not be overwritten"):
            ak.audit(data, "fcos", existing_file)


@pytest.mark.parametrize(
    ("method", "object_count", "expected_match_count"),
    [
        ("hungarian", 100, 100),
        ("hungarian", 300, 252),
        ("hungarian:repeat=2", 100, 200),
        ("hungarian:groups=2", 100, 200),
    ],
)
def test_tiled_hungarian_keeps_match_count_and_bounds_cost_matrix(
    tmp_path, monkeypatch, method, object_count, expected_match_count
):
    """The image has 252 priors, and all objects are in its left third."""
    generator = np.random.default_rng(0)
    corners = generator.uniform(0, [30, 80], (object_count, 2))
    boxes = np.hstack(
        [corners, corners + generator.uniform(4, 14, (object_count, 2)), np.zeros((object_count, 1))]
    )
    data = write_annotations(tmp_path, [boxes.tolist()])
    exact = run_audit(data, method, tmp_path).positives[method]
    pair_counts, assign = [], Hungarian.assign

    def record_pair_count(self, scene):
        pair_counts.append(len(scene.objects) * scene.predicted.logits.shape[1] * (scene.priors is None))
        return assign(self, scene)

    monkeypatch.setattr(Hungarian, "assign", record_pair_count)
    monkeypatch.setattr("assignkit.analysis.audit.candidate_config.MAX_EXACT_PAIRS", 10_000)
    monkeypatch.setattr("assignkit.analysis.audit.tiled_matching.MAX_TILE_PAIRS", 2000)
    tiled = run_audit(data, method, tmp_path).positives[method]
    assert tiled.sum() == exact.sum() == expected_match_count
    assert tiled.max() == exact.max()
    assert 0 < max(pair_counts) <= 2000


def test_conflicts_of_crowded_image_are_computed_on_sample_of_objects(tmp_path, monkeypatch):
    data = write_annotations(tmp_path, [[[4 * index, 8, 4 * index + 30, 60, 0] for index in range(20)]] * 2)
    expected = run_audit(data, "fcos", tmp_path)
    monkeypatch.setattr(dataset_selection, "SAMPLE_OBJECT_COUNT", 10)
    monkeypatch.setattr(dataset_selection, "MAX_EXAMINED_PER_IMAGE", 5)
    actual = run_audit(data, "fcos", tmp_path)
    assert actual.positives["fcos"].tolist() == expected.positives["fcos"].tolist()
    assert actual.methods["fcos"].by_level == expected.methods["fcos"].by_level
    assert (actual.methods["fcos"].contests.objects, actual.methods["fcos"].contests.losers) == (5, 4)
