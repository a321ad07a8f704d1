"""Details in which models and presets follow their sources."""

import pytest
import torch

from assignkit.models import NetworkConfig
from assignkit.models.backbone import Backbone
from assignkit.training.defaults import resolve_config
from assignkit.training.optimizer import create_optimizers
from tests.models.detr.small_models import create_run


def test_mal_paper_preset_trains_for_135000_steps():
    settings = {"method": "mal:variant=released", "preset": "paper"}
    config = resolve_config(settings)
    assert (config.epochs, config.steps) == (None, 135_000)
    assert [round(drop * config.steps) for drop in config.optim.drops] == [90_000, 120_000]
    assert resolve_config(settings | {"epochs": 3}).steps is None
    assert resolve_config(settings | {"method": "freeanchor"}).epochs == 12


@pytest.mark.parametrize("pretrained", [False, True])
def test_deformable_detr_trains_reference_points_and_offsets_at_a_tenth_of_the_lr(pretrained):
    run = create_run("deformable-detr", preset="paper", **{"network.pretrained": pretrained})
    (optimizer,) = create_optimizers(run.config, run.model, run.loss).values()
    peak_lrs = {
        parameter: group["peak_lr"] for group in optimizer.param_groups for parameter in group["params"]
    }
    for name, parameter in run.model.named_parameters():
        if not name.startswith("neck.backbone"):
            is_slow = name.startswith("queries.point") or "sampling_offsets" in name
            assert peak_lrs[parameter] == pytest.approx(2e-5 if is_slow else 2e-4), name


@pytest.mark.parametrize(("align_patches", "expected_cell"), [(True, [9, 13]), (False, [10, 15])])
def test_patch_14_feature_cell_covers_16_pixels(monkeypatch, align_patches, expected_cell):
    """Without attention blocks, only the patch that contains a bright pixel responds."""
    import timm

    create_model = timm.create_model
    options = {"patch_size": 14, "depth": 1, "out_indices": [0]}
    monkeypatch.setattr(
        timm, "create_model", lambda *args, **kwargs: create_model(*args, **kwargs, **options)
    )
    config = NetworkConfig(backbone="test_vit", pretrained=False, strides=(16,), align_patches=align_patches)
    backbone = Backbone(config, download=False).eval()
    backbone.body.model.blocks[0] = torch.nn.Identity()
    images = torch.zeros(2, 3, 160, 256)
    images[1, :, 9 * 16 + 8, 13 * 16 + 8] = 255
    (features,) = backbone(images)
    assert ((features[1] - features[0]).abs().sum(0) > 1e-4).nonzero().tolist() == [expected_cell]
    assert features.shape[2:] == ((10, 16) if align_patches else (12, 19))
