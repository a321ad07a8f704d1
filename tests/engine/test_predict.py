import json
import shutil

import numpy as np
import pytest
from PIL import Image

import assignkit as ak
from assignkit.cli import main
from assignkit.data import read_dataset
from assignkit.engine.predict import predict, predict_each
from assignkit.errors import InputError
from tests.small_datasets import edit_json


def test_boxes_are_in_pixels_of_each_image(trained, blocks, tmp_path):
    sample = read_dataset(blocks).split("val")[0]
    images = tmp_path / "images"
    (images / "deep").mkdir(parents=True)
    Image.open(sample.path).resize((384, 288)).save(images / "a.png")
    Image.new("RGB", (5, 300)).save(images / "a.jpg")
    shutil.copy(sample.path, images / "deep" / "a.png")
    records = predict(trained.run, images, tmp_path / "out", min_score=0.1)
    assert json.loads((tmp_path / "out" / "detections.json").read_text()) == records
    for file, scale in [(images / "a.png", 3), (images / "deep" / "a.png", 1)]:
        best = next(r for r in records if r["file_name"] == str(file) and r["category_name"] == "red")
        x, y, w, h = best["bbox"]
        assert best["category_id"] == 7
        assert np.array([x, y, x + w, y + h]) / scale == pytest.approx(sample.boxes[0], abs=8)
    sizes = [Image.open(tmp_path / "out" / name).size for name in ("a.jpg", "a.png.jpg", "deep/a.png.jpg")]
    assert sizes == [(5, 300), (384, 288), (128, 96)]
    with pytest.raises(InputError, match="will not be overwritten"):
        predict(trained.run, images, images)


def test_detections_do_not_depend_on_other_images_in_batch(trained, blocks, tmp_path):
    Image.new("RGB", (128, 40), "red").save(tmp_path / "thin.png")
    single = predict(trained.run, tmp_path / "thin.png", min_score=0)
    batched = predict(trained.run, [tmp_path / "thin.png", blocks / "val"], min_score=0)
    assert single and single == batched[: len(single)]


def test_each_image_is_drawn_to_its_own_file(trained, blocks, tmp_path):
    for name in ("a.png", "a.png.jpg"):
        shutil.copy(blocks / "val" / "33.png", tmp_path / name)
    predict(trained.run, tmp_path, tmp_path / "out", quiet=True)
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 2


def test_unreadable_files_are_reported_and_skipped(trained, blocks, tmp_path, capsys):
    images = shutil.copytree(blocks / "val", tmp_path / "images")
    expected = [r for r in predict(trained.run, images) if r["image_id"] not in (1, 3)]
    (images / "33.png").write_bytes(b"<html>")
    (images / "35.png").write_bytes((images / "35.png").read_bytes()[:120])
    (images / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(trained.run), str(images), "--out", str(tmp_path / "out"), "--json"])
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert [r["bbox"] for r in result["detections"]] == [pytest.approx(r["bbox"], abs=0.02) for r in expected]
    assert (result["images"], len(result["unreadable"]), len(list(tmp_path.glob("out/*.jpg")))) == (6, 3, 6)
    assert all(name in output.err for name in ("33.png", "35.png", "phone.HEIC"))
    with pytest.warns(UserWarning, match="were skipped: 3"):
        predict(trained.run, images, quiet=True)
    with pytest.raises(InputError, match=r"35\.png: cannot read"):
        predict(trained.run, images / "35.png", tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_interrupt_keeps_detections_so_far(trained, blocks, tmp_path):
    received = []

    def each(records):
        if len(received) == 3:
            raise KeyboardInterrupt
        received.append(records)

    with pytest.raises(KeyboardInterrupt):
        predict_each(trained.run, blocks / "val", tmp_path, each=each, draw=False, min_score=0.1)
    assert (
        json.loads((tmp_path / "detections.json").read_text()) == [r for part in received for r in part] != []
    )


def test_default_min_score_is_best_f1_threshold_of_run(trained, blocks, tmp_path):
    threshold = ak.evaluate(trained.run, blocks, quiet=True).best_f1.threshold
    assert predict_each(trained.run, blocks / "val").min_score == pytest.approx(threshold, abs=1e-5)
    assert min(record["score"] for record in predict(trained.run, blocks / "val")) >= threshold - 1e-5
    older_run = shutil.copytree(trained.run, tmp_path / "run")
    with edit_json(older_run / "run.json") as metadata:
        del metadata["min_score"]
    assert predict_each(older_run, blocks / "val").min_score == 0.3


@pytest.mark.parametrize("min_score", [0.1, 0.4, 0.99])
def test_threshold_only_filters_the_detections(trained, blocks, min_score):
    """Candidates below `min_score` skip NMS, but must still vote."""
    run = ak.load(trained.run, "cpu")
    unfiltered = ak.predict(run, blocks / "val", min_score=0.01, max_detections=1000)
    expected = [record for record in unfiltered if record["score"] >= min_score]
    actual = ak.predict(run, blocks / "val", min_score=min_score)
    assert bool(expected) == (min_score < 0.99)
    for record, expected_record in zip(actual, expected, strict=True):
        assert record["bbox"] == pytest.approx(expected_record["bbox"], abs=0.011)
        assert record["score"] == pytest.approx(expected_record["score"], abs=2e-5)
