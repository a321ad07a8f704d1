"""Images keep their content, and `evaluate`, `predict` and `export` lose nothing under default settings."""

import json
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

import assignkit as ak
from assignkit.analysis.model_inputs import read_input_image
from assignkit.cli import main
from assignkit.data.augment import Sizing
from assignkit.data.loader import TrainingBatches
from assignkit.data.pixel_format import PixelFormat
from assignkit.data.readers import geometry
from assignkit.models import detection_limit
from tests.run_helpers import create_untrained_run
from tests.small_datasets import (
    BOX_A,
    HEIGHT,
    SETTINGS,
    WIDTH,
    create_pixels,
    write_coco_dataset,
    write_image,
)
from tests.tiny import TINY

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")

MIN_CONTRAST = 30  # of 255


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    return ak.train(write_coco_dataset(root / "data"), root / "run", steps=1, **SETTINGS).run


def measure_contrast(run_directory, image_path):
    """Return the difference (0 to 255) between BOX_A and the background in the image that `predict` draws."""
    output_directory = image_path.parent / "predictions"
    ak.predict(run_directory, image_path, output_directory, min_score=0.999, quiet=True)
    contrasts = []
    for path in output_directory.rglob(f"{image_path.stem}*"):
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB").resize((WIDTH, HEIGHT)), int)
        contrasts.append(np.abs(pixels[15, 20] - pixels[40, 56]).max())
    return max(contrasts)


def test_float_tiff_keeps_contrast(run_directory, tmp_path):
    Image.fromarray(create_pixels(288, 310, np.float32)).save(tmp_path / "thermal.tif")
    assert measure_contrast(run_directory, tmp_path / "thermal.tif") >= MIN_CONTRAST


def test_12_bit_values_in_16_bit_png_keep_contrast(run_directory, tmp_path):
    Image.fromarray(create_pixels(400, 3900, np.uint16)).save(tmp_path / "xray.png")
    assert measure_contrast(run_directory, tmp_path / "xray.png") >= MIN_CONTRAST


def test_black_shape_on_transparent_background_keeps_contrast(run_directory, tmp_path):
    image = Image.new("RGBA", (WIDTH, HEIGHT), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), BOX_A)
    image.save(tmp_path / "logo.png")
    assert measure_contrast(run_directory, tmp_path / "logo.png") >= MIN_CONTRAST


def test_object_on_later_tiff_page_is_not_lost(run_directory, tmp_path):
    pages = [Image.fromarray(create_pixels(20, foreground)) for foreground in (20, 20, 20, 240, 240)]
    pages[0].save(tmp_path / "bands.tif", save_all=True, append_images=pages[1:])
    with pytest.raises(ak.InputError, match=r"bands\.tif: has 5 pages"):
        measure_contrast(run_directory, tmp_path / "bands.tif")


def test_png_with_corrupt_exif_is_read(run_directory, tmp_path):
    Image.fromarray(create_pixels(40, 220)).save(tmp_path / "photo.png", exif=b"Exif\0\0garbagegarbage")
    assert measure_contrast(run_directory, tmp_path / "photo.png") >= MIN_CONTRAST


def test_evaluate_does_not_overwrite_foreign_results_file(run_directory, tmp_path):
    data, results_path = write_coco_dataset(tmp_path / "data"), tmp_path / "baseline_results.json"
    expected = '[{"image_id":42,"category_id":18,"bbox":[258.15,41.29,348.26,243.78],"score":0.236}]'
    results_path.write_text(expected)
    with suppress(ak.InputError):
        ak.evaluate(run_directory, data, save=results_path, quiet=True)
    assert results_path.read_text() == expected


def test_predict_returns_every_detection_above_min_score(run_directory, tmp_path):
    write_image(tmp_path / "crowd.jpg")
    run, options = ak.load(run_directory, eval_size=128), {"min_score": 1e-4, "quiet": True}
    expected_count = len(ak.predict(run, tmp_path / "crowd.jpg", max_detections=10_000, **options))
    assert 100 < expected_count < 10_000, "precondition: the count must exceed 100 and be uncapped"
    actual_count = len(ak.predict(run, tmp_path / "crowd.jpg", **options))
    assert actual_count == expected_count


def test_export_rejects_suffix_of_another_format(run_directory, tmp_path):
    with pytest.raises(ak.InputError, match=r"\.engine"):
        ak.export(run_directory, tmp_path / "m.engine")
    assert not (tmp_path / "m.engine").exists()


def test_pixel_format_of_training_is_stored_and_used_everywhere(tmp_path, monkeypatch):
    data, cool_path = write_coco_dataset(tmp_path / "data"), tmp_path / "data/images/v0.jpg"
    for path in data.glob("images/*"):
        Image.fromarray(create_pixels(280, 330 if path != cool_path else 290, np.float32)).save(path, "TIFF")
    batches, stream = [], TrainingBatches.iterate_batches

    def record_batches(*arguments):
        for batch in stream(*arguments):
            batches.append(batch)
            yield batch

    monkeypatch.setattr(TrainingBatches, "iterate_batches", record_batches)
    rows = []
    trained = ak.train(
        data,
        tmp_path / "run",
        steps=1,
        quiet=True,
        on_detections=rows.append,
        **TINY | {"detect.min_score": 0},
    )
    run = ak.load(trained.run)
    assert run.metadata.pixel_format == PixelFormat(float_range=(280, 330))
    assert batches[0].images.min() < 50 and batches[0].images.max() > 150

    # By its own range, the cool image would have a contrast of 255.
    assert measure_contrast(run, cool_path) == pytest.approx(51, abs=3)
    split = ak.read_dataset(data).split("val")
    pixels = np.array(read_input_image(split, 0, Sizing(WIDTH), run.metadata.pixel_format))
    assert np.unique(pixels).tolist() == [0, 51]
    Image.fromarray(pixels).save(tmp_path / "scaled.png")
    expected = ak.predict(run, tmp_path / "scaled.png", min_score=0, max_detections=100, quiet=True)[0][
        "score"
    ]
    assert rows[0][0, 5] == pytest.approx(expected, abs=1e-5)
    actual = ak.predict(run, cool_path, min_score=0, max_detections=100, quiet=True)[0]["score"]
    assert actual == expected


@pytest.mark.parametrize("name", ["a3.jpg", "v1.jpg"])
def test_unchecked_image_of_another_aspect_ratio_stops_training(tmp_path, monkeypatch, name):
    monkeypatch.setattr(geometry, "MIN_TRUSTED_IMAGE_COUNT", 1)
    monkeypatch.setattr(geometry, "SPOT_CHECK_COUNT", 1)
    data = write_coco_dataset(tmp_path / "data")
    Image.new("RGB", (WIDTH, WIDTH)).save(data / "images" / name)
    with pytest.raises(ak.InputError, match=f"{name}: the image is 64x64, but its annotations state 64x48"):
        ak.train(data, tmp_path / "run", steps=1, quiet=True, **TINY)


def test_evaluate_replaces_only_its_own_unmodified_results(run_directory, tmp_path):
    data, own_path = write_coco_dataset(tmp_path / "data"), tmp_path / "own.json"
    for _ in range(2):
        ak.evaluate(run_directory, data, save=own_path, quiet=True)
    records = json.loads(own_path.read_text())
    (tmp_path / "rewritten.json").write_text(json.dumps(records, separators=(",", ":")))
    (tmp_path / "empty.json").write_text("[]")
    ak.predict(
        run_directory, data, tmp_path / "out", draw=False, min_score=0.001, max_detections=1, quiet=True
    )
    for name in ("rewritten.json", "empty.json", "out/detections.json"):
        with pytest.raises(ak.InputError, match="will not be overwritten"):
            ak.evaluate(run_directory, data, save=tmp_path / name, quiet=True)
    with pytest.raises(ak.InputError, match=r"written as JSON, not as \.csv"):
        ak.evaluate(run_directory, data, save=tmp_path / "results.csv", quiet=True)


@pytest.mark.parametrize(
    ("settings", "tta"),
    [
        ({}, True),
        ({"weighting": "kl"}, False),
        ({"model": "faster-rcnn"}, False),
        ({"model": "iou-net", "rcnn.refine_steps": 0}, False),
        ({"model": "deformable-detr"}, False),
    ],
)
def test_every_model_predicts_beyond_max_detections_of_run(tmp_path, settings, tta):
    write_image(tmp_path / "crowd.jpg")
    run = create_untrained_run(settings | {"detect.candidates": 5}, max_detections=3)
    run.model.eval()

    def predict_scores(**options):
        records = ak.predict(run, tmp_path / "crowd.jpg", min_score=1e-4, tta=tta, quiet=True, **options)
        return [record["score"] for record in records]

    expected = predict_scores(
        max_detections=300 if run.config.model in ("faster-rcnn", "iou-net") else 10_000
    )
    assert len(expected) > 15 and predict_scores() == expected
    assert len(predict_scores(max_detections=4)) <= 4


def test_predict_warns_at_the_candidate_limit(run_directory, tmp_path, monkeypatch):
    write_image(tmp_path / "crowd.jpg")
    monkeypatch.setattr(detection_limit, "MAX_EXEMPT_COUNT", 10)
    with pytest.warns(UserWarning, match="Raise min_score, or set max_detections"):
        ak.predict(run_directory, tmp_path / "crowd.jpg", min_score=0, quiet=True)


def test_predict_command_numbers_its_output_directories(run_directory, tmp_path, monkeypatch, capsys):
    write_image(tmp_path / "a.jpg")
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        with pytest.raises(SystemExit, match="0"):
            main(["predict", str(run_directory), "a.jpg", "--json"])
        assert json.loads(capsys.readouterr().out)["out"] == f"runs/predict-{number}"
    assert sorted(path.name for path in tmp_path.glob("runs/predict-2/*")) == ["a.jpg", "detections.json"]
