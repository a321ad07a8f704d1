"""A convolution that applies the BatchNorm after it. `conv_bn_fusion` finds such pairs in a model."""

from typing import Any

import torch
from torch import Tensor, nn


def is_onednn_inference(features: Tensor, *parameters: Tensor) -> bool:
    """Return whether `features` are eager float32 on a CPU with oneDNN, and no argument needs a gradient."""
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (features, *parameters))
    return (
        features.is_cpu
        and features.dtype == torch.float32
        and not (needs_gradient or torch.is_autocast_enabled("cpu"))
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and torch.backends.mkldnn.is_available()
    )


class FusedConv(nn.Conv2d):
    """Applies the following BatchNorm while that is in eval mode."""

    fused_norm: tuple[nn.BatchNorm2d]  # The tuple keeps it from being registered as a submodule.
    # oneDNN's name of the activation to apply. None: the padding is unsupported.
    onednn_activation: str | None
    folded: tuple[Tensor, Tensor] | None = None  # the kernel and the bias within `FoldedKernels`
    _cache: tuple[list[tuple[int, int]], Tensor, Tensor] | None = None

    def forward(self, features: Tensor) -> Tensor:
        (norm,) = self.fused_norm
        if norm.training or norm.running_mean is None or norm.running_var is None:
            return super().forward(features)
        folded = None if torch.is_grad_enabled() else self.folded
        weight, bias = folded or self.compute_weight_and_bias()
        if self.onednn_activation and is_onednn_inference(features, weight, bias):
            geometry = self.padding, self.stride, self.dilation, self.groups
            return torch.ops.mkldnn._convolution_pointwise(
                features, weight, bias, *geometry, self.onednn_activation, [], ""
            )
        return self._conv_forward(features, weight, bias)

    def compute_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        """Return the kernel and the bias that include the BatchNorm."""
        (norm,) = self.fused_norm
        sources = [norm.weight, norm.bias, norm.running_mean, norm.running_var, self.bias]
        tensors = [tensor for tensor in sources if tensor is not None]
        # Only frozen layers of a model in training are cached. A graph replay changes other tensors, such as
        # those of the EMA model, without incrementing their versions.
        if self.training and not any(tensor.requires_grad for tensor in tensors):
            key = [(tensor.data_ptr(), tensor._version) for tensor in tensors]
            if self._cache is None or self._cache[0] != key:
                with torch.inference_mode(False):
                    self._cache = key, *self._compute_scale_and_bias(norm)
            _, scale, bias = self._cache
        else:
            scale, bias = self._compute_scale_and_bias(norm)
        return self.weight * scale, bias

    def _compute_scale_and_bias(self, norm: Any) -> tuple[Tensor, Tensor]:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        return scale.view(-1, 1, 1, 1), norm.bias - mean * scale


class FoldedKernels:
    """The kernels of a model's `FusedConv` layers, computed once from its current weights.

    Inference inside this reusable context saves six operators for each layer and call.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        layers = [layer for layer in model.modules() if isinstance(layer, FusedConv)]
        self._kernels = {layer: layer.compute_weight_and_bias() for layer in layers}

    def __enter__(self) -> None:
        for layer, kernel in self._kernels.items():
            vars(layer)["folded"] = kernel

    def __exit__(self, *_: object) -> None:
        for layer in self._kernels:
            vars(layer).pop("folded", None)
