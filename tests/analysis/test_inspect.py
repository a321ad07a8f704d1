import base64
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import assignkit as ak
from assignkit.analysis.inspect.groups import group_by_positive_count
from assignkit.analysis.inspect.packing import pack_layers
from assignkit.analysis.plot_data import PriorLayer
from assignkit.cli import main
from tests.analysis.datasets import MARKUP, QUIET_SETTINGS

READ_CANVAS = "document.querySelector('#panels canvas').toDataURL()"


def test_viewer_draws_autoassign_and_alternatives(run, tmp_path, open_report):
    result = ak.inspect(run, None, tmp_path, methods="atss,paa,ota", quiet=True)
    assert list(result.methods["dense"]) == ["autoassign (trained)", "atss", "paa", "ota"]
    assert sum(part.objects for part in result.by_positives.values()) == result.objects > 10
    page = open_report(result.page)
    page.wait_for_selector("#panels canvas")
    assert page.locator("#panels canvas").count() == 4
    page.locator("#methods").get_by_role("button", name="paa").click()
    assert page.locator("#panels b").all_inner_texts() == ["autoassign (trained)", "atss", "ota"]
    values = [text.split("\n")[0] for text in page.locator("#maps thead th").all_inner_texts()[1:]]
    assert values[:4] == ["weight", "center", "confidence", "negative weight"]
    assert page.locator("#maps tbody tr").count() == len(ak.load(run).config.network.strides)
    assert page.locator("#maps tbody tr").first.locator("canvas").count() == len(values)
    assert f'class "{MARKUP}"' in page.locator("#ellipses b").all_inner_texts()
    assert page.locator("#images img").first.get_attribute("alt").startswith('"><script>$x$')

    (x1, y1, x2, y2), canvas = (
        page.evaluate("DATA.images[0].objects.at(-1).box"),
        page.locator("#panels canvas").first,
    )
    renderings, scale = [page.evaluate(READ_CANVAS)], canvas.bounding_box()["width"] / 64
    canvas.click(position={"x": scale * (x1 + x2) / 2, "y": scale * (y1 + y2) / 2})
    assert page.locator("#object option").last.evaluate("option => option.selected")
    for action in (
        page.locator("#levels button").last.click,
        page.locator("#levels button").nth(1).click,
        page.get_by_role("button", name="predicted boxes").click,
        page.locator("#images button").nth(1).click,
    ):
        renderings.append(page.evaluate(READ_CANVAS))
        action()
    assert len({*renderings, page.evaluate(READ_CANVAS)}) >= 5
    page.locator("[data-target]").last.click()
    assert page.locator("#object option:checked").inner_text().count("missed") == 1


@pytest.mark.parametrize(
    ("settings", "buttons", "value"),
    [
        ({"method": "mal"}, ["candidates", "depressed cells", "25%"], "IoU"),
        ({"method": "maxiou", "weighting": "swn"}, ["prior boxes"], "box weight"),
        ({"model": "efficient-detr", "detr.encoder_layers": 1}, ["all references", "dense"], "IoU"),
        ({"model": "faster-rcnn"}, ["prior boxes", "rpn"], "class score"),
    ],
)
@pytest.mark.slow(keep="settings0")
def test_viewer_has_the_layers_of_each_model_and_method(
    markup_data, tmp_path, open_report, settings, buttons, value
):
    run = ak.train(markup_data, tmp_path / "run", steps=2, **QUIET_SETTINGS | settings).run
    page = open_report(ak.inspect(run, None, tmp_path, max_images=1, quiet=True).page)
    page.wait_for_selector("#panels canvas")
    assert value in page.locator(".chart select").first.locator("option").all_inner_texts()
    for name in buttons:
        before = page.evaluate(READ_CANVAS)
        page.get_by_role("button", name=name, exact=True).click()
        assert page.evaluate(READ_CANVAS) != before, name


def test_image_may_be_a_path_a_name_a_copy_or_unannotated(run, markup_data, tmp_path, open_report, capsys):
    sample = ak.read_dataset(markup_data).split("train")[2]
    for image in (sample.path, sample.path.name, shutil.copy(sample.path, tmp_path)):
        with pytest.raises(SystemExit, match="0"):
            main(["inspect", str(run), str(image), "--out", str(tmp_path), "--json"])
        printed = json.loads(capsys.readouterr().out)
        assert (printed["annotated"], printed["objects"]) == (True, len(sample.boxes))
    Image.new("RGB", (90, 30), "red").save(tmp_path / sample.path.name)
    for min_score in (None, 1):
        result = ak.inspect(run, tmp_path / sample.path.name, tmp_path, min_score=min_score, quiet=True)
        assert not result.annotated
    page = open_report(result.page)
    assert "not in the dataset" in page.locator(".facts").inner_text()
    assert "0 objects" in page.locator("#panels figcaption").inner_text()
    with pytest.raises(ak.InputError, match="no such file"):
        ak.inspect(run, "nowhere.jpg", tmp_path)


def test_moved_dataset_must_be_given_with_data(run, markup_data, tmp_path):
    moved = shutil.copytree(run, tmp_path / "run")
    (moved / "run.json").write_text(
        json.dumps(json.loads((run / "run.json").read_text()) | {"data": "/gone"})
    )
    with pytest.raises(ak.InputError, match="--data"):
        ak.inspect(moved, None, tmp_path)
    assert ak.inspect(moved, None, tmp_path, data=markup_data, max_images=2, quiet=True).images == 2


def test_objects_are_grouped_by_positive_count():
    grouping = group_by_positive_count(np.array([0, 1, 1, 2, 4, 5, 10]), np.array([0, 1, 0, 1, 0, 0, 0]))
    assert [grouping.names[i] for i in grouping.indices] == [
        "0",
        "fallback only",
        "1",
        "2-4",
        "2-4",
        "5-9",
        "10+",
    ]


def test_eval_writes_the_error_report(run, markup_data, tmp_path, open_report, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["eval", str(run), str(markup_data), "--out", str(tmp_path)])
    assert "never predicted" in capsys.readouterr().out
    page = open_report(tmp_path / "eval.html")
    class_count = len(ak.load(run).classes)
    assert page.locator("#causes tbody tr").count() == 7
    assert page.locator("#confusion tbody tr").count() == page.locator("polyline").count() == class_count + 1
    assert f'"{MARKUP}"' in page.locator("#confusion tbody th").all_inner_texts()


def test_above_the_budget_each_object_keeps_its_highest_weights():
    gt_index, weight = np.repeat([0, 1], [1000, 3]), np.random.default_rng(0).random(1003)
    (layer,) = pack_layers(
        [PriorLayer(gt_index, np.zeros((1003, 2)), 0 * gt_index, values={"weight": weight})], 5 * 13
    )
    low, step, text = layer["columns"]["=weight"]
    kept = low + step * np.frombuffer(base64.b64decode(text), "<u2")
    assert sorted(kept) == pytest.approx(sorted([*np.sort(weight[:1000])[-10:], *weight[1000:]]), abs=1e-4)
    assert layer["total"] == 1003
