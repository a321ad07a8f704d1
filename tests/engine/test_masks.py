import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as reference
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from assignkit.console import create_console
from assignkit.data import read_dataset
from assignkit.data.masks import Mask
from assignkit.engine import metrics
from assignkit.engine.evaluate import evaluate
from assignkit.engine.predict import predict
from assignkit.errors import InputError
from assignkit.evaluation import coco as coco_scoring
from assignkit.evaluation.results import Results, iterate_coco_records
from assignkit.models import Detections
from assignkit.runs.dataset_requirements import prepare_for_training
from assignkit.runs.run import load
from tests.data.files import write_coco_records

TRIANGLE = [16, 16, 80, 16, 16, 80]


class BrightnessDetector(torch.nn.Module):
    """Finds the bright pixels of an image as one object, or scores each proposal by its brightness."""

    learns_masks = needs_proposals = is_oriented = False

    def __init__(self, **attributes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        vars(self).update(attributes)

    def detect(self, images, image_size, config, max_detections, proposals=None):
        detections = []
        for index, bright in enumerate(images[:, 0] > 200):
            y, x = bright.nonzero().T
            box = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1])
            window = bright[None, None, box[1] : box[3], box[0] : box[2]].float()
            masks = torch.nn.functional.interpolate(window, (28, 28), mode="area")[0]
            box = box[None].float() if proposals is None else proposals[index, :1]
            detections.append(
                Detections(box, torch.ones(1), torch.zeros(1).long(), masks if self.learns_masks else None)
            )
        return detections


@pytest.fixture
def triangle(tmp_path):
    mask = Mask.from_polygons((96, 128), [TRIANGLE])
    Image.fromarray(mask.sample_window(np.array([0, 0, 1, 1]), mask.size)).save(tmp_path / "a.png")
    image = {"file_name": "a.png", "width": 128, "height": 96}
    annotation = {"bbox": [16, 16, 64, 64], "segmentation": [TRIANGLE]}
    return write_coco_records(tmp_path / "x.json", [image], [annotation], [{"id": 1, "name": "red"}])


@pytest.mark.parametrize("tta", [False, True])
def test_evaluate_and_predict_output_masks(trained, triangle, tmp_path, tta):
    run = replace(load(trained.run), model=BrightnessDetector(learns_masks=True))
    scores = evaluate(run, read_dataset(triangle), tta=tta, save=tmp_path / "r.json")
    assert scores.mask_ap > 0.75 and scores.headline["mask_ap50"] == pytest.approx(1)
    (record, *_) = predict(run, tmp_path / "a.png", tmp_path / "out", tta=tta)
    assert record["segmentation"] == json.loads((tmp_path / "r.json").read_text())[0]["segmentation"]
    assert reference.area(record["segmentation"]) == pytest.approx(64 * 32, rel=0.15)
    drawn = Image.open(tmp_path / "out" / "a.png.jpg")
    assert drawn.getpixel((35, 40))[2] < 220 and max(drawn.getpixel((68, 68))) < 30


def test_dataset_without_masks_is_rejected_for_training_and_scored_on_boxes(trained, blocks, capsys):
    run = replace(load(trained.run), model=BrightnessDetector(learns_masks=True))
    with pytest.raises(InputError, match=r"learns masks, but the train split .* has none"):
        prepare_for_training(run, read_dataset(blocks), create_console())
    assert evaluate(run, blocks).mask_ap is None and "only boxes are scored" in capsys.readouterr().err


@pytest.mark.parametrize("tta", [False, True])
def test_saved_detections_are_accepted_as_proposals(trained, triangle, tmp_path, tta):
    run = replace(load(trained.run), model=BrightnessDetector())
    expected = evaluate(run, triangle, save=tmp_path / "r.json").ap
    records = predict(run, tmp_path / "a.png", tmp_path / "out")
    with pytest.raises(InputError, match="takes no --proposals"):
        evaluate(run, triangle, proposals=[tmp_path / "r.json"])
    run = replace(run, model=BrightnessDetector(needs_proposals=True))
    for file in (tmp_path / "r.json", tmp_path / "out" / "detections.json"):
        assert evaluate(run, triangle, proposals=[file], tta=tta).ap == expected > 0.7
        detections = predict(run, tmp_path / "a.png", proposals=[file], tta=tta)
        assert detections[0]["bbox"] == pytest.approx(records[0]["bbox"], abs=0.02)
    with pytest.raises(InputError, match="needs --proposals"):
        evaluate(run, triangle)


def test_object_without_mask_is_ignored_in_mask_ap(tmp_path):
    annotations = [{"segmentation": [TRIANGLE]}, {"bbox": [85, 5, 10, 10], "segmentation": []}]
    dataset = read_dataset(
        write_coco_records(tmp_path / "val.json", annotations=annotations), images=False, masks=True
    )
    masks = [Mask.from_polygons((80, 100), [corners]) for corners in ([86, 6, 94, 6, 94, 14], TRIANGLE)]
    rows = np.array([[1, 85, 5, 95, 15, 0.9, 0], [1, 10, 20, 40, 30, 0.5, 0]])
    assert metrics.coco_metrics(dataset, "val", Results(rows, masks)).mask_ap == pytest.approx(1)
    assert metrics.coco_metrics(dataset, "val", Results(rows[:0], [])).mask_ap == 0


@pytest.mark.parametrize("chunk_size", [40, 10_000])
def test_mask_ap_matches_pycocotools(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(coco_scoring, "MAX_BOXES_PER_CHUNK", chunk_size)
    rng, annotations, rows, masks = np.random.default_rng(0), [], [], []
    for number in range(1, 81):
        image, label = int(rng.integers(6)), int(rng.choice([1, 2, 4]))
        corners = rng.uniform(-10, 150, 2) + rng.uniform(0, rng.choice([30, 280]), (2, 5, 2))
        polygons = corners.reshape(2, -1).tolist()
        mask = Mask.from_polygons((300, 300), polygons)
        crowd = {"iscrowd": 1, "segmentation": {"size": [300, 300], "counts": mask.decode_lengths().tolist()}}
        record = {"id": number, "image_id": image, "category_id": label, "area": mask.area, "iscrowd": 0}
        annotations.append(record | (crowd if number % 9 == 0 else {"segmentation": polygons}))
        for _ in range(3):
            moved = corners + rng.normal(0, 0.02 * np.ptp(corners), corners.shape)
            masks.append(Mask.from_polygons((300, 300), moved.reshape(2, -1).tolist()))
            rows.append([image, 0, 0, 9, 9, round(rng.random(), 1), label])
    images = [{"id": image, "width": 300, "height": 300} for image in range(7)]
    file = write_coco_records(
        tmp_path / "val.json", images, annotations, [{"id": n, "name": str(n)} for n in range(6)]
    )
    dataset, results = read_dataset(file, images=False, masks=True), Results(np.array(rows), masks)
    records = [
        {k: v for k, v in r.items() if k != "bbox"} for r in next(iterate_coco_records(dataset, results))
    ]
    truth = COCO(file)
    expected = COCOeval(truth, truth.loadRes(records), "segm")
    expected.evaluate()
    expected.accumulate()
    expected.summarize()
    scores = metrics.coco_metrics(dataset, "val", results)
    assert msgspec.structs.astuple(scores.masks)[:12] == pytest.approx(expected.stats, abs=1e-12)
    assert 0.1 < scores.mask_ap < 0.9
