"""Weightings, MAL and the R-CNNs through `train`: defaults, logs, and resuming."""

import csv

import pytest
import torch

import assignkit as ak
from assignkit.data.shapes import draw_dataset
from assignkit.methods.mal import MAL
from assignkit.training.defaults import resolve_config

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")

TINY = {"size": 64, "network": {"backbone": "test_resnet", "pretrained": False, "channels": 8}, "quiet": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return ak.read_dataset(draw_dataset(tmp_path_factory.mktemp("data"), train=8, val=2, size=64))


def create_interrupt_callback(last):
    def on_step(step):
        if step == last:
            raise KeyboardInterrupt

    return on_step


@pytest.mark.parametrize(
    ("settings", "method", "model"),
    [
        ({"weighting": "swn"}, "maxiou", "retinanet"),
        ({"weighting": "varifocal"}, "fcos", "fcos"),
        ({"weighting": "ohem", "model": "fcos"}, "fcos", "fcos"),
        ({"model": "mask-rcnn"}, "maxiou", "mask-rcnn"),
        ({"method": "mal"}, "mal", "retinanet"),
    ],
)
def test_default_method_and_model_suit_given_settings(settings, method, model):
    config = resolve_config(settings)
    assert (config.method, config.model) == (method, model)


def test_paper_preset_clips_gradients_with_swn():
    clips = [
        resolve_config({"model": "faster-rcnn", "preset": "paper", "weighting": w}).optim.clip
        for w in ("swn", "kl")
    ]
    assert clips == [35, None]


@pytest.mark.parametrize(
    "settings", [{"method": "mal", "weighting": "swn"}, {"model": "mask-rcnn", "weighting": "swn"}]
)
@pytest.mark.slow(keep="settings0")
def test_resume_matches_uninterrupted_run(data, tmp_path, settings):
    ak.train(data, tmp_path / "uninterrupted", epochs=3, **settings, **TINY)
    with pytest.raises(KeyboardInterrupt):
        ak.train(
            data, tmp_path / "resumed", epochs=3, on_step=create_interrupt_callback(3), **settings, **TINY
        )
    ak.train(data, tmp_path / "resumed", resume=True, quiet=True)
    expected, resumed = (
        torch.load(tmp_path / name / "checkpoint.pt")["objective"] for name in ("uninterrupted", "resumed")
    )
    assert any(key.startswith("loss.") for key in expected)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    with (tmp_path / "uninterrupted" / "metrics.csv").open() as file:
        assert {"report.box_weight_spread", "report.box_clamped"} <= next(csv.DictReader(file)).keys()


def test_mal_progress_follows_clock_across_resume(data, tmp_path, monkeypatch):
    progress_values, assign, clock = [], MAL.assign, [0.0]

    def record_progress(self, scene):
        progress_values.append(scene.progress)
        return assign(self, scene)

    def advance_clock(step):
        clock[0] += 6
        if step == 5 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyboardInterrupt

    monkeypatch.setattr(MAL, "assign", record_progress)
    monkeypatch.setattr("assignkit.training.train_state.monotonic", lambda: clock[0])
    with pytest.raises(KeyboardInterrupt):
        ak.train(data, tmp_path / "run", method="mal", minutes=1, started=0.0, on_step=advance_clock, **TINY)
    before = len(progress_values)
    ak.train(data, tmp_path / "run", resume=True, started=clock[0], on_step=advance_clock, quiet=True)
    assert progress_values[0] == 0
    assert progress_values[before] == pytest.approx(0.4, abs=0.02)  # saved after four steps of a tenth each
    assert progress_values[-1] == pytest.approx(0.9, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rcnn.batch": 8}, "fcos does not use rcnn.batch"),
        ({"model": "faster-rcnn", "detr.heads": 2}, "--model detr"),
        ({"model": "fcos", "network.meta_anchor": True}, "--model retinanet"),
        ({"model": "detr", "network.meta_anchor": True}, "--model retinanet"),
        ({"model": "fast-rcnn", "network.meta_anchor": True}, "--model retinanet"),
        ({"model": "detr", "weighting": "swn"}, "can be used with: fcos"),
        ({"method": "mal:gamma=0"}, "no effect on mal's paper variant"),
    ],
)
def test_unused_setting_is_rejected(settings, message):
    with pytest.raises(ak.InputError, match=message):
        resolve_config(settings)
