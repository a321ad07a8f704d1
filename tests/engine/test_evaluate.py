import json
import shutil

import numpy as np
import pytest

from assignkit.data import read_dataset
from assignkit.engine.evaluate import evaluate
from assignkit.errors import InputError
from assignkit.training.train import train
from tests.tiny import TINY


def copy_with_categories(blocks, directory, categories):
    shutil.copytree(blocks, directory)
    for file in directory.glob("*/*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"categories": categories}))
    return directory


def test_evaluate_reproduces_training_ap_and_saves_results(trained, blocks, tmp_path):
    scores = evaluate(trained.run, blocks, save=tmp_path / "results.json")
    assert scores.ap == pytest.approx(trained.ap)
    assert np.mean([scores.per_class["red"], scores.per_class["blue"]]) == pytest.approx(scores.ap)
    records = json.loads((tmp_path / "results.json").read_text())
    assert {r["category_id"] for r in records} == {7, 42}
    assert {r["image_id"] for r in records} == set(range(33, 41))


def test_tta_boxes_are_in_original_coordinates(trained, blocks, tmp_path):
    assert evaluate(trained.run, blocks, tta=True, save=tmp_path / "results.json").ap50 > 0.9
    records = json.loads((tmp_path / "results.json").read_text())
    for sample in read_dataset(blocks).split("val"):
        red = [r for r in records if (r["image_id"], r["category_id"]) == (sample.id, 7)]
        assert max(red, key=lambda r: r["score"])["bbox"][:2] == pytest.approx(sample.boxes[0, :2], abs=10)


def test_max_detections_limits_nms_and_metric(trained, blocks, tmp_path):
    scores = evaluate(trained.run, blocks, max_detections=1, save=tmp_path / "results.json")
    assert scores.max_detections == 1 and scores.ar <= 0.5
    assert len(json.loads((tmp_path / "results.json").read_text())) == 8


def test_classes_are_matched_by_name(trained, blocks, tmp_path, capsys):
    categories = [{"id": 1, "name": "green"}, {"id": 7, "name": "crimson"}, {"id": 42, "name": "blue"}]
    scores = evaluate(trained.run, copy_with_categories(blocks, tmp_path / "some", categories))
    assert scores.per_class["blue"] == pytest.approx(evaluate(trained.run, blocks).per_class["blue"])
    assert scores.per_class["crimson"] == 0
    assert "detections are dropped: red" in capsys.readouterr().err
    with pytest.raises(InputError, match="share no class"):
        evaluate(
            trained.run,
            copy_with_categories(
                blocks, tmp_path / "none", [{"id": 7, "name": "a"}, {"id": 42, "name": "b"}]
            ),
        )


def test_save_replaces_only_earlier_results_file(trained, blocks, tmp_path):
    for _ in range(2):
        evaluate(trained.run, blocks, save=tmp_path / "results.json", quiet=True)
    with pytest.raises(InputError, match="will not be overwritten"):
        evaluate(trained.run, blocks, save=blocks / "val" / "_annotations.coco.json", quiet=True)


def test_evaluate_uses_random_split_of_training(blocks, tmp_path):
    data = shutil.copytree(blocks / "train", tmp_path / "data")
    dataset = read_dataset(data, seed=7)
    run = train(dataset, tmp_path / "run", epochs=1, seed=1, quiet=True, **TINY).run
    evaluate(run, data, save=tmp_path / "results.json", quiet=True)
    scored = {record["image_id"] for record in json.loads((tmp_path / "results.json").read_text())}
    assert scored == set(dataset.split("val").ids.tolist())
