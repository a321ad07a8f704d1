import pytest
import timm
import torch

from assignkit.errors import InputError
from assignkit.models import NetworkConfig
from assignkit.models.backbone import Backbone
from tests.models.dense_models import build_dense_model, create_network_config, run_forward


@pytest.mark.parametrize(
    "backbone", ["test_efficientnet", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"]
)
def test_convolutional_and_transformer_backbones_train_at_any_size(backbone):
    model = build_dense_model(backbone=backbone, strides=(8, 16))
    scene = run_forward(model, 96, 128)
    assert scene.grid.shapes == ((12, 16), (6, 8))
    (scene.predicted.logits.sum() + scene.predicted.boxes.sum()).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_frozen_stages_keep_their_weights_and_statistics():
    backbone = Backbone(
        create_network_config(pretrained=True, freeze_stride=4, freeze_norm=False), download=False
    ).train()
    before = {name: value.clone() for name, value in backbone.body.state_dict().items()}
    backbone(torch.rand(2, 3, 64, 64) * 255)
    changed = {
        name.split(".")[0]
        for name, x in backbone.body.state_dict().items()
        if not torch.equal(x, before[name])
    }
    trained = {name.split(".")[0] for name, p in backbone.body.named_parameters() if p.requires_grad}
    assert changed == trained == {"layer2", "layer3", "layer4"}
    frozen = Backbone(create_network_config(pretrained=True, freeze_norm=True), download=False).train()
    assert not any(m.training for m in frozen.modules() if isinstance(m, torch.nn.BatchNorm2d))


def test_unknown_or_unreachable_backbone_raises_with_a_hint(monkeypatch):
    def raise_offline(*_, **__):
        raise OSError("no route")

    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        build_dense_model(backbone="resnt18")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", raise_offline)
    with pytest.raises(InputError, match=r"no route\n.*network.pretrained=false"):
        Backbone(create_network_config(pretrained=True), download=True)


def test_strided_pointwise_stem_matches_timm_and_trains():
    torch.manual_seed(0)
    backbone = Backbone(
        NetworkConfig(backbone="repvgg_a0", pretrained=False, strides=(8,)), download=False
    ).eval()
    reference, images = timm.create_model("repvgg_a0", features_only=True).eval(), torch.rand(2, 3, 65, 96)
    reference.load_state_dict(backbone.body.state_dict())
    torch.testing.assert_close(backbone.body(images)[0], reference(images)[0], atol=1e-4, rtol=1e-4)
    backbone.to(memory_format=torch.channels_last)(images * 255)[0].sum().backward()
    assert backbone.body.stem.conv_1x1.conv.weight.grad.abs().sum() > 0


def test_backbone_without_feature_maps_for_every_size_raises():
    with pytest.raises(InputError, match="'mixer_s32_224' cannot return feature maps"):
        build_dense_model(backbone="mixer_s32_224")
