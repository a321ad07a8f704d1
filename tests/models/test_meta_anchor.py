"""MetaAnchor's generated output layers, and MAL's feature transform in a dense model."""

import pytest
import torch
from torch import nn

import assignkit as ak
from assignkit.data.shapes import draw_dataset
from assignkit.models import ModelSpec, NetworkConfig, create_model
from assignkit.models.meta_anchor import KernelGenerator

TINY = {"backbone": "test_resnet", "pretrained": False, "channels": 8}


def build_retinanet(method="maxiou", **settings):
    torch.manual_seed(0)
    network = NetworkConfig(**TINY, strides=(8, 16), **settings)
    return create_model(
        "retinanet", ModelSpec(method=ak.create_method(method), num_classes=2, network=network)
    )


@pytest.mark.parametrize("reads_features", [False, True])
def test_grouped_convolution_matches_per_anchor_convolution(reads_features):
    torch.manual_seed(0)
    shared = nn.Conv2d(4, 3, 3, padding=1)
    generator, features, shapes = (
        KernelGenerator(shared, reads_features),
        torch.randn(2, 4, 5, 6),
        torch.randn(7, 2),
    )
    nn.init.normal_(generator.output.weight, std=0.1)
    actual = generator(shared, features.contiguous(memory_format=torch.channels_last), shapes).view(
        2, 7, 3, 5, 6
    )
    for image, anchor in [(0, 0), (1, 4)]:
        hidden = generator.of_shape.weight @ shapes[anchor]
        hidden = hidden + (
            generator.of_features.weight @ features[image].mean((1, 2)) if reads_features else 0
        )
        extra = generator.output.weight @ hidden.relu()
        kernel, bias = shared.weight + extra[:-3].view(3, 4, 3, 3), shared.bias + extra[-3:]
        torch.testing.assert_close(actual[image, anchor], torch.conv2d(features[image], kernel, bias, 1, 1))


def test_anchors_are_jittered_only_in_training():
    model, images = build_retinanet(meta_anchor=True), torch.zeros(1, 3, 32, 32)
    fixed = ak.create_method("maxiou").head.anchors.boxes((8, 16))
    log_scales = (model.predict(model.extract_features(images))[0].anchors / fixed).log()
    assert 0.2 < log_scales.abs().max() <= 0.5
    assert torch.equal(model.eval().predict(model.extract_features(images))[0].anchors, fixed)


def test_anchors_can_change_after_training(tmp_path):
    data = draw_dataset(tmp_path / "data", train=4, val=1, size=64)
    for name, model in [("meta", "retinanet:meta_anchor=true"), ("plain", "retinanet")]:
        ak.train(
            data, tmp_path / name, model=model, method="maxiou", size=64, steps=3, network=TINY, quiet=True
        )
    images, other = torch.randint(255, (1, 3, 64, 64)), {"anchor_ratios": [2, 5], "anchor_octaves": 1}
    models = [ak.load(tmp_path / "meta", "cpu", network=network).model for network in ({}, other)]
    before, after = (model.predict(model.extract_features(images))[1].deltas for model in models)
    before, after = before.unflatten(1, (-1, 9)), after.unflatten(1, (-1, 2))
    torch.testing.assert_close(after[:, :, 0], before[:, :, 6])  # the one anchor that both have
    assert not torch.equal(after[:, :, 1], after[:, :, 0])
    with pytest.raises(ak.InputError, match="trained with meta_anchor"):
        ak.load(tmp_path / "plain", network=other)


def test_depression_is_off_in_evaluation():
    model, images = build_retinanet("mal"), torch.randint(255, (2, 3, 64, 64))
    assert (model.extract_features(images, 0.5)[0] != model.pyramid(images)[0]).float().mean() == 0.5
    assert torch.equal(model.eval().extract_features(images, 0.5)[0], model.pyramid(images)[0])
