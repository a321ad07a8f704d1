"""The feature pyramid (Lin et al., CVPR 2017), with RetinaNet's extra coarse levels."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from assignkit.models.backbone import Backbone
from assignkit.models.config import NetworkConfig
from assignkit.models.layers import create_conv, create_norm


class FPN(nn.Module):
    """Maps images to a (B, channels, ceil(H / stride), ceil(W / stride)) feature map per stride, finest first."""

    def __init__(self, config: NetworkConfig, *, download: bool) -> None:
        super().__init__()
        self.backbone = Backbone(config, download=download)
        self._extra_from_backbone = config.extra_from == "backbone"
        width, backbone_channels = config.channels, self.backbone.channels

        def create_block(in_channels: int, kernel_size: int, stride: int = 1) -> nn.Module:
            layer = create_conv(in_channels, width, kernel_size, stride=stride)
            nn.init.xavier_uniform_(layer.weight)
            return nn.Sequential(layer, create_norm(config.pyramid_norm, width))

        def create_lateral(in_channels: int, factor: int) -> nn.Module:
            if factor == 1 or not config.learn_upsampling:
                return create_block(in_channels, 1)
            layer = nn.ConvTranspose2d(in_channels, width, factor, factor)
            return nn.Sequential(layer, create_norm(config.pyramid_norm, width))

        self.laterals = nn.ModuleList(
            map(create_lateral, backbone_channels, self.backbone.upsampling_factors)
        )
        self.outputs = nn.ModuleList(create_block(width, 3) for _ in backbone_channels)
        extra_count = len(config.strides) - len(backbone_channels)
        first_channels = backbone_channels[-1] if self._extra_from_backbone else width
        self.extras = nn.ModuleList(
            create_block(width if index else first_channels, 3, 2) for index in range(extra_count)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.backbone(images)
        levels: list[Tensor] = []
        top_down = None
        for index in reversed(range(len(maps))):
            shape = [-(-side // self.backbone.strides[index]) for side in images.shape[-2:]]
            merged = _resize_nearest(self.laterals[index](maps[index]), shape)
            top_down = merged if top_down is None else merged + _resize_nearest(top_down, shape)
            levels.insert(0, self.outputs[index](top_down))
        source = maps[-1] if self._extra_from_backbone else levels[-1]
        for extra in self.extras:
            levels.append(extra(source))
            source = levels[-1].relu()
        return levels


def _resize_nearest(features: Tensor, shape: Sequence[int]) -> Tensor:
    return features if list(features.shape[-2:]) == shape else F.interpolate(features, shape)
