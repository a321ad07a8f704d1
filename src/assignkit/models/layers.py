"""The convolution and normalization layers of FPNs and heads."""

from math import gcd

import torch
from torch import Tensor, nn

from assignkit.models.config import Norm


class _BatchNorm(nn.BatchNorm2d):
    """Uses the running statistics for an input with one value per channel, which `nn.BatchNorm2d` rejects."""

    def forward(self, features: Tensor) -> Tensor:
        if features.numel() > self.num_features:
            return super().forward(features)
        return nn.functional.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias)


def create_norm(norm: Norm, channels: int) -> nn.Module:
    """Return the normalization layer named `norm`. GroupNorm has gcd(32, `channels`) groups."""
    if norm == "batch":
        return _BatchNorm(channels)
    return nn.GroupNorm(gcd(32, channels), channels) if norm == "group" else nn.Identity()


def create_conv(
    in_channels: int, out_channels: int, kernel_size: int, *, stride: int = 1, bias: float = 0.0
) -> nn.Conv2d:
    """Return a convolution whose output size is ceil(input size / `stride`), with the initial bias `bias`."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)
    layer.bias = nn.Parameter(torch.full((out_channels,), bias))
    return layer
