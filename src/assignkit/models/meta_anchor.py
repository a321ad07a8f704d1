"""MetaAnchor (Yang et al., 2018, arXiv 1807.00980): an output layer that is generated from the anchor's shape."""

import torch
from torch import Tensor, nn

_HIDDEN_SIZE = 128
_REFERENCE_ANCHOR_SIZE = (
    5.0  # In strides. This anchor is encoded as 0, so it uses the shared layer unchanged.
)


def encode_anchor_shapes(anchors: Tensor, stride: float) -> Tensor:
    """Return the (A, 2) log height and width of a level's (A, 4) xyxy `anchors`, relative to the reference anchor."""
    return ((anchors[:, 2:] - anchors[:, :2]).flip(1) / (_REFERENCE_ANCHOR_SIZE * stride)).log()


def jitter_anchors(anchors: Tensor, max_log_scale: float) -> Tensor:
    """Scale the sides of (L, A, 4) origin-centered `anchors` by exp(U(-`max_log_scale`, `max_log_scale`)).

    All L levels get the same factors.
    """
    return anchors * anchors.new_empty(anchors.shape[1], 2).uniform_(
        -max_log_scale, max_log_scale
    ).exp().repeat(1, 2)


class KernelGenerator(nn.Module):
    """Adds W2 ReLU(W1 e) to the kernel and bias of `shared` for each encoded anchor e, and runs one convolution.

    With `reads_features`, the spatial mean of the image's features is a second input of the hidden layer.
    """

    def __init__(self, shared: nn.Conv2d, reads_features: bool) -> None:
        super().__init__()
        self.of_shape = nn.Linear(2, _HIDDEN_SIZE, bias=False)
        self.of_features = nn.Linear(shared.in_channels, _HIDDEN_SIZE, bias=False) if reads_features else None
        self.output = nn.Linear(_HIDDEN_SIZE, shared.weight.numel() + shared.out_channels, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, shared: nn.Conv2d, features: Tensor, shapes: Tensor) -> Tensor:
        """Return (B, A * outputs, H, W) for (B, C, H, W) `features` and the (A, 2) encoded anchor `shapes`."""
        hidden = self.of_shape(shapes)[None]
        if self.of_features is not None:
            hidden = hidden + self.of_features(features.mean((2, 3)))[:, None]
        kernel, bias = self.output(hidden.relu()).split([shared.weight.numel(), shared.out_channels], 2)
        kernel = (shared.weight + kernel.unflatten(2, shared.weight.shape)).flatten(0, 2)
        groups = hidden.shape[0]  # B if the kernels depend on the image, and otherwise 1.
        stacked = features.reshape(-1, groups * features.shape[1], *features.shape[2:])
        outputs = torch.conv2d(stacked, kernel, (shared.bias + bias).flatten(), 1, shared.padding, 1, groups)
        return outputs.reshape(features.shape[0], -1, *features.shape[2:])
