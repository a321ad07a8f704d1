"""Box coders, which decode a dense head's four regression outputs: distances from a point, or anchor deltas."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from assignkit.models.config import NetworkConfig
from assignkit.ops.boxes import decode_boxes
from assignkit.structures import Anchors, Grid, Head

_INITIAL_BOX_SIZE = 4.0  # In strides. The side of an untrained head's boxes, if the method has no anchors.
_DEFAULT_ANCHORS = Anchors(scale=_INITIAL_BOX_SIZE, stds=(1.0, 1.0, 1.0, 1.0))


class BoxCoder(nn.Module, ABC):
    """Decodes (B, N, 4) float32 outputs. Returns pixel xyxy boxes, and the deltas if the outputs are deltas.

    Attributes:
        anchors: The anchors that the `Grid` must have, or None for points.
        bias: The initial bias of the regression layer.
    """

    bias = 0.0

    def __init__(self, network: NetworkConfig, head: Head) -> None:
        super().__init__()
        overrides: dict[str, Any] = {
            "scale": network.anchor_scale,
            "octaves": network.anchor_octaves,
            "ratios": network.anchor_ratios,
        }
        overrides = {name: value for name, value in overrides.items() if value is not None}
        self.anchors = (
            replace(head.anchors or _DEFAULT_ANCHORS, sizes=(), **overrides) if overrides else head.anchors
        )

    @abstractmethod
    def forward(self, outputs: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]: ...


class DistanceBoxCoder(BoxCoder):
    """FCOS: the distances from a point to the four sides, with a learned scale per level.

    `distances="relu"` is the papers' form, in strides. "exp" converges faster. It also shifts the box by up to one
    stride towards the larger distance, so that a point outside a tiny object can predict it.
    """

    def __init__(self, network: NetworkConfig, head: Head) -> None:
        super().__init__(network, head)
        self.scales = nn.Parameter(torch.ones(len(network.strides)))
        self._uses_relu = network.distances == "relu"
        self.bias = 4.0 if self._uses_relu else 0.0

    def forward(self, outputs: Tensor, grid: Grid) -> tuple[Tensor, None]:
        outputs = outputs * self.scales.index_select(0, grid.level)[:, None]
        points, stride = grid.points, grid.prior_strides
        if self._uses_relu:
            left_top, right_bottom = (outputs.relu() * stride.repeat(1, 2)).chunk(2, -1)
        else:
            side = (
                _INITIAL_BOX_SIZE * stride if self.anchors is None else grid.boxes[:, 2:] - grid.boxes[:, :2]
            )
            left_top, right_bottom = (outputs.clamp(-12, 8).exp() * (side / 2).repeat(1, 2)).chunk(2, -1)
            points = points + stride * (right_bottom - left_top) / (right_bottom + left_top)
        return torch.cat([points - left_top, points + right_bottom], -1), None


class DeltaBoxCoder(BoxCoder):
    """RetinaNet: center offsets and log size ratios to each anchor. Anchor-free methods get one square per cell."""

    anchors: Anchors

    def __init__(self, network: NetworkConfig, head: Head) -> None:
        super().__init__(network, head)
        self.anchors = self.anchors or _DEFAULT_ANCHORS

    def forward(self, outputs: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        return decode_boxes(grid.boxes, outputs, self.anchors.stds), outputs
