"""The layers on the pooled features of each region of interest (RoI)."""

import torch
from torch import Tensor, nn

from assignkit.models.layers import create_conv
from assignkit.models.rcnn.config import RcnnConfig

_INITIAL_STDS = {"logits": 1e-2, "deltas": 1e-3, "log_variances": 1e-4, "iou": 1e-2}


class RoIHead(nn.Module):
    """Two shared fully connected layers, and one linear layer per entry of `output_widths`."""

    def __init__(self, channels: int, config: RcnnConfig, output_widths: dict[str, int]) -> None:
        super().__init__()
        first = nn.Linear(channels * config.pooled**2, config.hidden)
        second = nn.Linear(config.hidden, config.hidden)
        self.hidden = nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, nn.ReLU())
        self.outputs = nn.ModuleDict()
        for name, width in output_widths.items():
            layer = self.outputs[name] = nn.Linear(config.hidden, width)
            nn.init.normal_(layer.weight, std=_INITIAL_STDS[name])
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor) -> dict[str, Tensor]:
        """Return each (R, width) float32 output by name, for (R, C, S, S) `pooled` features."""
        hidden = self.hidden(pooled)
        return {name: layer(hidden).float() for name, layer in self.outputs.items()}


class MaskHead(nn.Module):
    """3x3 convolutions, a transposed convolution of stride 2, and one mask predictor per class."""

    def __init__(self, channels: int, config: RcnnConfig, num_classes: int) -> None:
        super().__init__()
        widths = [channels] + [config.mask_channels] * config.mask_depth
        layers: list[nn.Conv2d | nn.ConvTranspose2d] = [
            create_conv(width, config.mask_channels, 3) for width in widths[:-1]
        ]
        layers.append(nn.ConvTranspose2d(widths[-1], config.mask_channels, 2, 2))
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        self.hidden = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
        self.output = nn.Linear(config.mask_channels, num_classes)
        nn.init.normal_(self.output.weight, std=1e-2)
        nn.init.zeros_(self.output.bias)

    def forward(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """Return (R, 2S, 2S) logits for (R, C, S, S) `pooled` features, computed only for the (R,) `labels`."""
        hidden = self.hidden(pooled.contiguous(memory_format=torch.channels_last))
        weight, bias = self.output.weight.index_select(0, labels), self.output.bias.index_select(0, labels)
        return torch.einsum("rchw,rc->rhw", hidden, weight).float() + bias[:, None, None]
