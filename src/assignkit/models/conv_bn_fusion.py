"""Conv-BatchNorm fusion that also applies in training, whenever the BatchNorm uses its running statistics.

Scaling the kernel instead of the feature map saves a pass over the map, forward and backward. On one CPU core, the
default backbone takes 466 ms instead of 569 ms for a training pass on four 384 px images, and 214 ms instead of
263 ms for inference. `torch.nn.utils.fuse_conv_bn_eval` cannot replace this: it is for inference only, and removes
the BatchNorm's `state_dict` keys. Changing the layers' classes in place keeps those keys.

On a CPU, in inference and in frozen layers, oneDNN also applies the activation within the convolution.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from assignkit.models.autograd_graph import find_upstream_nodes
from assignkit.models.fused_conv import FusedConv, is_onednn_inference

_ONEDNN_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.Hardswish: "hardswish"}


class _FusedNorm(nn.BatchNorm2d):
    """The identity in eval mode, where `FusedConv` applies it."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) if self.training else features


class _FusedNormAct(BatchNormAct2d):
    """Only the activation in eval mode, where `FusedConv` applies the normalization."""

    is_activation_fused: bool

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            return super().forward(features)
        return features if self.is_activation_fused and is_onednn_inference(features) else self.act(features)


_FUSED_NORM_TYPES: dict[type, type] = {nn.BatchNorm2d: _FusedNorm, BatchNormAct2d: _FusedNormAct}


def fuse_batch_norms(model: nn.Module, outputs: Sequence[Tensor]) -> None:
    """Fuse, in place, each BatchNorm of `model` with the preceding convolution, if that has no other consumer.

    Args:
        outputs: The outputs of one forward pass with gradients enabled. Their autograd graph gives the connections.
    """
    nodes = find_upstream_nodes(outputs)
    consumer_counts = Counter(parent for node in nodes for parent, _ in node.next_functions)
    consumer_counts.update(output.grad_fn for output in outputs)
    module_by_parameter: dict[Any, nn.Module] = {
        p: module for module in model.modules() for p in module.parameters(recurse=False)
    }

    def find_layer(node: Any) -> Any:
        """Return the module whose weight is the second input of `node`, or None if that weight is shared."""
        inputs = [parent for parent, _ in getattr(node, "next_functions", ())]
        is_used_once = len(inputs) > 1 and consumer_counts[inputs[1]] == 1
        return module_by_parameter.get(getattr(inputs[1], "variable", None)) if is_used_once else None

    for node in nodes:
        norm = find_layer(node)
        if type(norm) in _FUSED_NORM_TYPES and norm.track_running_stats:
            source = node.next_functions[0][0]
            convolution: Any = find_layer(source)
            if type(convolution) is nn.Conv2d and consumer_counts[source] == 1:
                convolution.__class__, norm.__class__ = FusedConv, _FUSED_NORM_TYPES[type(norm)]
                vars(convolution)["fused_norm"] = (norm,)
                _fuse_activation(cast(FusedConv, convolution), norm)


def _fuse_activation(convolution: FusedConv, norm: nn.Module) -> None:
    """Make `convolution` apply the activation of `norm` in inference on a CPU, if oneDNN supports both."""
    is_supported = convolution.padding_mode == "zeros" and not isinstance(convolution.padding, str)
    convolution.onednn_activation = "none" if is_supported else None
    if isinstance(norm, _FusedNormAct):
        activation = _ONEDNN_ACTIVATIONS.get(type(norm.act)) if is_supported else None
        norm.is_activation_fused = activation is not None
        convolution.onednn_activation = activation or convolution.onednn_activation
