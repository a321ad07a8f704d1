"""The levels of the feature pyramid that are finer than the backbone's maps."""

import pytest
import torch

from assignkit.models import NetworkConfig
from assignkit.models.fpn import FPN


@pytest.mark.parametrize("learn_upsampling", [False, True])
def test_lateral_has_the_resolution_of_its_level_only_with_learned_upsampling(learn_upsampling):
    torch.manual_seed(0)
    config = NetworkConfig(
        backbone="test_vit", pretrained=False, strides=(8, 16, 32), learn_upsampling=learn_upsampling
    )
    pyramid, images = FPN(config, download=False).eval(), 255 * torch.rand(1, 3, 96, 128)
    assert [level.shape[2:] for level in pyramid(images)] == [(12, 16), (6, 8), (3, 4)]
    lateral = pyramid.laterals[0](pyramid.backbone(images)[0])
    assert lateral.shape[2:] == ((12, 16) if learn_upsampling else (6, 8))
