"""Computes feature maps from images, and flattens them into the sequence of tokens that a transformer reads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from assignkit.models.backbone import Backbone
from assignkit.models.config import NetworkConfig
from assignkit.models.layers import create_conv, create_norm

_TEMPERATURE = 10000


class Tokens(NamedTuple):
    """One token for each of the N cells of all feature maps, ordered by level, then row, then column.

    Attributes:
        features: (B, N, width).
        shapes: Each level's (height, width).
        level_table: (L, 3) int64, each level's height, width and stride.
        level: (N,) int64.
        stride: (N, 1) in pixels.
        points: (N, 2) x, y of the cell centers, in pixels.
        extent: (B, 1, 2) each image's width and height in pixels, without padding.
    """

    features: Tensor
    shapes: list[tuple[int, int]]
    level_table: Tensor
    level: Tensor
    stride: Tensor
    points: Tensor
    extent: Tensor

    @classmethod
    def from_levels(cls, levels: Sequence[Tensor], strides: Sequence[int], image_size: Tensor) -> "Tokens":
        """Flatten (B, width, H, W) feature maps. All tables are built on the device, as graph capture requires."""
        shapes, device, tables = [(x.shape[2], x.shape[3]) for x in levels], image_size.device, []
        for level, ((height, width), stride) in enumerate(zip(shapes, strides, strict=True)):
            y, x = torch.meshgrid(*(torch.arange(n, device=device) for n in (height, width)), indexing="ij")
            tables.append(torch.stack([x, y, torch.full_like(x, stride), torch.full_like(x, level)], 2))
        last_x, last_y, level_stride, _ = torch.stack([table[-1, -1] for table in tables]).unbind(1)
        table = torch.cat([table.flatten(0, 1) for table in tables])
        token_stride = table[:, 2:3].float()
        return cls(
            features=torch.cat([x.flatten(2).mT for x in levels], 1),
            shapes=shapes,
            level_table=torch.stack([last_y + 1, last_x + 1, level_stride], 1),
            level=table[:, 3],
            stride=token_stride,
            points=(table[:, :2] + 0.5) * token_stride,
            extent=image_size.flip(1)[:, None].float(),
        )

    @property
    def valid_mask(self) -> Tensor:
        """(B, N) False for cells that lie entirely in the padding."""
        return (self.points - self.stride / 2 < self.extent).all(2)

    @property
    def normalized_points(self) -> Tensor:
        """(B, N, 2) the cell centers divided by the image's width and height."""
        return self.points / self.extent


def compute_sine_encoding(coordinates: Tensor, size: int) -> Tensor:
    """Return (..., D * size) a sine and a cosine for each wavelength, of (..., D) `coordinates` from 0 to 1."""
    exponents = torch.arange(0, size, 2, device=coordinates.device) / size
    angles = coordinates[..., None] * (2 * math.pi / _TEMPERATURE**exponents)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def fill_padding(images: Tensor, image_size: Tensor, color: Tensor) -> Tensor:
    """Return (B, 3, H, W) `images` with all pixels beyond the (B, 2) `image_size` set to the (1, 3, 1, 1) `color`."""
    rows, columns = (
        torch.arange(side, device=images.device) < image_size[:, axis, None]
        for axis, side in enumerate(images.shape[2:])
    )
    return torch.where(rows[:, None, :, None] & columns[:, None, None], images.to(color.dtype), color)


class Projection(nn.Module):
    """The papers' neck: it projects each feature map of the backbone, without the top-down path of an `FPN`."""

    def __init__(self, config: NetworkConfig, *, download: bool) -> None:
        super().__init__()
        self.backbone = Backbone(config, download=download)
        width, input_widths = config.channels, self.backbone.channels
        extra_widths = [input_widths[-1], width][: len(config.strides) - len(input_widths)]
        layers = [create_conv(n, width, 1) for n in input_widths]
        layers += [create_conv(n, width, 3, stride=2) for n in extra_widths]
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
        self.blocks = nn.ModuleList(nn.Sequential(x, create_norm(config.pyramid_norm, width)) for x in layers)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return a (B, width, ceil(H / stride), ceil(W / stride)) feature map for each stride."""
        maps = [
            F.interpolate(features, [-(-side // stride) for side in images.shape[2:]])
            for features, stride in zip(self.backbone(images), self.backbone.strides, strict=True)
        ]
        levels = [block(features) for block, features in zip(self.blocks, maps, strict=False)]
        source = maps[-1]
        for block in list(self.blocks)[len(maps) :]:
            levels.append(source := block(source))
        return levels
