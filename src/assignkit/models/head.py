"""The dense head: towers shared by all FPN levels, and one layer per output."""

from collections.abc import Sequence
from math import log
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from assignkit.models.box_embedding import ANGLE_CHANNELS
from assignkit.models.config import NetworkConfig
from assignkit.models.layers import create_conv, create_norm
from assignkit.models.meta_anchor import KernelGenerator, encode_anchor_shapes
from assignkit.models.model_spec import ModelSpec
from assignkit.structures import Grid


class Tower(nn.Module):
    """3x3 convolutions shared by all levels. Each level has its own BatchNorm, because their statistics differ."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        width, norms_per_layer = config.channels, len(config.strides) if config.head_norm == "batch" else 1
        self.convolutions = nn.ModuleList(create_conv(width, width, 3) for _ in range(config.depth))
        self.norms = nn.ModuleList(
            create_norm(config.head_norm, width) for _ in range(norms_per_layer * config.depth)
        )

    def forward(self, features: Tensor, level: int) -> Tensor:
        for index, layer in enumerate(self.convolutions, level * len(self.convolutions)):
            features = self.norms[index % len(self.norms)](layer(features)).relu_()
        return features


class HeadOutputs(NamedTuple):
    """Each output by name, (B, N, channels), and the class tower's (B, channels, h, w) features on each level."""

    outputs: dict[str, Tensor]
    features: list[Tensor]


class DenseHead(nn.Module):
    """Maps FPN levels to "logits", "boxes", the method's other outputs, and for oriented boxes "angle"."""

    def __init__(self, spec: ModelSpec, anchors_per_cell: int, box_bias: float) -> None:
        super().__init__()
        config, head, num_classes = spec.network, spec.method.head, spec.num_classes
        self.class_tower = Tower(config)
        self.box_tower = None if config.shared_tower else Tower(config)
        self._anchors_per_cell = anchors_per_cell
        output_specs = {"logits": (num_classes, _inverse_sigmoid(head.class_prior)), "boxes": (4, box_bias)}
        if head.branch is not None:
            output_specs[head.branch] = (1, _inverse_sigmoid(head.branch_prior))
        if head.variances:
            output_specs["log_variances"] = (4, 0.0)
        if spec.oriented:
            output_specs["angle"] = (ANGLE_CHANNELS, 0.0)
        anchor_count = 1 if config.meta_anchor else anchors_per_cell
        self.outputs = nn.ModuleDict(
            {
                name: create_conv(config.channels, anchor_count * channels, config.output_kernel, bias=bias)
                for name, (channels, bias) in output_specs.items()
            }
        )
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=1e-4 if "log_variances" in name or "angle" in name else 0.01)
        self.generators = nn.ModuleDict()
        for name, layer in self.outputs.items() if config.meta_anchor else ():
            self.generators[name] = KernelGenerator(cast(nn.Conv2d, layer), config.meta_anchor == "features")

    def forward(self, levels: Sequence[Tensor], grid: Grid) -> HeadOutputs:
        parts: dict[str, list[Tensor]] = {name: [] for name in self.outputs}
        tower_features = []
        for level, features in enumerate(levels):
            class_features = self.class_tower(features, level)
            tower_features.append(class_features)
            box_features = class_features if self.box_tower is None else self.box_tower(features, level)
            for name, layer in self.outputs.items():
                source = class_features if name == "logits" else box_features
                if name in self.generators:
                    shapes = encode_anchor_shapes(grid.cell_boxes[level], grid.strides[level][0])
                    output = self.generators[name](layer, source, shapes).permute(0, 2, 3, 1)
                else:
                    output = layer(source).permute(0, 2, 3, 1)
                parts[name].append(
                    output.reshape(output.shape[0], -1, output.shape[-1] // self._anchors_per_cell)
                )
        return HeadOutputs({name: torch.cat(outputs, 1) for name, outputs in parts.items()}, tower_features)


def _inverse_sigmoid(probability: float) -> float:
    return log(probability / (1 - probability))
