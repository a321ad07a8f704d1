"""Oriented and NMS-free models from the command line to a run directory."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import assignkit as ak
from assignkit.data.box_geometry import get_corners
from assignkit.errors import InputError
from assignkit.training.defaults import resolve_config
from tests.run_helpers import have_same_weights, train_tiny
from tests.small_datasets import write_text
from tests.training.test_fine_tuning import create_fine_tuned_run, save_random_run

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    """A DOTA dataset with one diagonal bar in each image, which fills a quarter of its hull."""
    directory, rng = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    for split, image_count in [("train", 16), ("val", 6)]:
        (directory / split / "images").mkdir(parents=True)
        for index in range(image_count):
            angle = rng.uniform(0.6, 1.0) * (-1) ** index
            corners = get_corners(np.array([[*rng.uniform(26, 38, 2), 44, 12, angle]])).ravel().tolist()
            image = Image.new("RGB", (64, 64))
            ImageDraw.Draw(image).polygon(corners, fill="white")
            image.save(directory / split / "images" / f"{index}.png")
            write_text(
                directory / split / "labelTxt" / f"{index}.txt", " ".join(map(str, corners)) + " bar 0\n"
            )
    return directory


@pytest.mark.slow
def test_oriented_nms_free_run_learns_angles_and_detects_each_object_once(bars, tmp_path):
    settings = {
        "oriented": True,
        "nms_free": True,
        "eval_every": 0,
        "augment.mosaic": 0,
        "network.strides": [8],
    }
    result = train_tiny(bars, tmp_path, epochs=20, **settings)
    assert result.ap50 > 0.9 and ak.evaluate(tmp_path, bars, quiet=True).ap == pytest.approx(
        result.ap, abs=1e-3
    )
    boxes = torch.tensor([record["obb"] for record in ak.predict(tmp_path, bars / "val" / "images")])
    expected = torch.from_numpy(ak.read_dataset(bars, oriented=True).split("val").boxes)
    assert len(boxes) == len(expected) and ak.ops.iou(boxes, expected).min() > 0.5


def test_resumed_oriented_nms_free_run_equals_uninterrupted_run(bars, tmp_path):
    def interrupt(step):
        if step == 6:
            raise KeyboardInterrupt

    settings = {"oriented": True, "nms_free": True}
    train_tiny(ak.read_dataset(bars), tmp_path / "whole", **settings)  # `train` reads its oriented labels.
    with pytest.raises(KeyboardInterrupt):
        train_tiny(bars, tmp_path / "resumed", on_step=interrupt, **settings)
    ak.train(bars, tmp_path / "resumed", resume=True, quiet=True)
    assert have_same_weights(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize("has_variants", [False, True])
def test_fine_tuning_adds_or_drops_only_the_variants_layers(tmp_path, has_variants):
    source = save_random_run(tmp_path, {"oriented": has_variants, "nms_free": has_variants})
    inherited = resolve_config({"weights": str(tmp_path), "method": "atss"})
    assert (inherited.oriented, inherited.nms_free) == (has_variants, has_variants)
    run, _ = create_fine_tuned_run(
        source, tmp_path, source.classes, oriented=not has_variants, nms_free=not has_variants
    )
    saved, loaded = source.model.state_dict(), run.model.state_dict()
    assert {name.split(".")[-2] for name in saved.keys() ^ loaded.keys()} == {
        "angle",
        "feature_layer",
        "margin_layer",
        "output",
    }
    assert all(torch.equal(saved[name], loaded[name]) for name in saved.keys() & loaded.keys())
    torch.testing.assert_close(list(run.loss.parameters()), list(source.loss.parameters()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "ota"}, "method ota .* autoassign"),
        ({"method": "fcos", "weighting": "kl"}, "weighting kl"),
    ],
)
def test_upright_only_method_is_rejected_before_the_data_is_read(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train_tiny(tmp_path / "missing", tmp_path / "run", oriented=True, **settings)
    assert not (tmp_path / "run").exists()
