"""Any timm model as a feature extractor, with its early stages frozen.

Importing timm takes seconds, so it is imported only when a backbone is built.
"""

import logging
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from math import log2
from typing import Any, Self

import torch
from torch import Tensor, nn

from assignkit.errors import InputError, create_unknown_name_error
from assignkit.models.autograd_graph import find_upstream_parameters
from assignkit.models.config import NetworkConfig

_MAX_STRIDE = 32  # The FPN computes the levels with larger strides.
_VIT_MODULES = ["deit", "eva", "vision_transformer", "vision_transformer_hybrid", "vitamin"]
_SWIN_MODULES = ["swin_transformer", "swin_transformer_v2", "swin_transformer_v2_cr"]


class Backbone(nn.Module):
    """Maps (B, 3, H, W) RGB images from 0 to 255 to a (B, channels, h, w) feature map per stride up to 32.

    For a stride that the model lacks (a ViT has only one), the map with the nearest stride is returned.

    Args:
        download: Load the pretrained weights. False when a run's own weights are about to be loaded.

    Attributes:
        upsampling_factors: For each of `strides`, the power of two by which its map is coarser, or else 1.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: NetworkConfig, *, download: bool) -> None:
        super().__init__()
        self.body = _create_timm_model(config.backbone, pretrained=config.pretrained and download)
        _move_pointwise_strides_to_input(self.body)
        info, pretrained_config = self.body.feature_info, self.body.pretrained_cfg
        self._map_strides: list[int] = info.reduction()
        self._patch_size = _find_unaligned_patch_size(self.body) if config.align_patches else None
        self.strides = [stride for stride in config.strides if stride <= _MAX_STRIDE]
        self._map_indices = [self._find_nearest_map(stride) for stride in self.strides]
        self.channels = [info.channels()[index] for index in self._map_indices]
        self.upsampling_factors = [
            2 ** max(0, round(log2(self._map_strides[index] / stride)))
            for index, stride in zip(self._map_indices, self.strides, strict=True)
        ]
        self._channels_last = getattr(self.body, "output_fmt", None) == "NHWC"
        self.register_buffer("mean", 255 * torch.tensor(pretrained_config["mean"]).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(pretrained_config["std"]).view(1, 3, 1, 1))
        with torch.enable_grad():
            maps = self.body.eval()(torch.zeros(1, 3, 96, 96))
        from assignkit.models.conv_bn_fusion import fuse_batch_norms

        fuse_batch_norms(self.body, maps)
        self._freeze_parameters(config, maps)

    def forward(self, images: Tensor) -> list[Tensor]:
        pixels = images.to(self.mean.dtype, copy=True, memory_format=torch.channels_last)
        # With statistics that span a row, the innermost loop covers the row and not only three channels.
        mean, std = (
            x.expand(-1, -1, -1, images.shape[-1]).contiguous(memory_format=torch.channels_last)
            for x in (self.mean, self.std)
        )
        pixels = pixels.sub_(mean).div_(std)
        if self._patch_size is not None:
            pixels = _resize_to_patches(pixels, self._patch_size)
        maps = self.body(pixels)
        return [maps[i].permute(0, 3, 1, 2) if self._channels_last else maps[i] for i in self._map_indices]

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Frozen BatchNorm layers stay in eval mode, so their running statistics are fixed."""
        super().train(mode)
        for norm in self._list_batch_norms():
            norm.train(mode and any(parameter.requires_grad for parameter in norm.parameters()))
        return self

    def _find_nearest_map(self, stride: int) -> int:
        """Return the index of the deepest feature map among those whose stride is nearest to `stride`."""
        indices = reversed(range(len(self._map_strides)))
        return min(indices, key=lambda index: abs(log2(self._map_strides[index] / stride)))

    def _list_batch_norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.body.modules() if isinstance(module, nn.BatchNorm2d)]

    def _freeze_parameters(self, config: NetworkConfig, maps: list[Tensor]) -> None:
        """Freeze the parameters that `config` selects, and those that no selected feature map depends on.

        `maps` are the outputs of one forward pass with gradients enabled.
        """
        trainable = find_upstream_parameters([maps[index] for index in self._map_indices])
        if config.pretrained:
            frozen_maps = [
                x for x, stride in zip(maps, self._map_strides, strict=True) if stride <= config.freeze_stride
            ]
            trainable -= find_upstream_parameters(frozen_maps)
            if config.freeze_norm:
                trainable -= {
                    parameter for norm in self._list_batch_norms() for parameter in norm.parameters()
                }
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in trainable)
        self.train()


def _find_unaligned_patch_size(body: Any) -> int | None:
    """Return the patch size of a single-scale model if it does not divide 32, and otherwise None.

    Such a model pads or crops its input to whole patches, so its feature map does not cover the image exactly.
    """
    patch_size = body.feature_info.reduction()[0]
    kernel_sizes = (module.kernel_size for module in body.modules() if isinstance(module, nn.Conv2d))
    return (
        patch_size
        if next(kernel_sizes, None) == (patch_size, patch_size) and _MAX_STRIDE % patch_size
        else None
    )


def _resize_to_patches(pixels: Tensor, patch_size: int) -> Tensor:
    """Resize so that one patch covers a power of two of the original pixels: 16 for a `patch_size` of 14."""
    stride = 2 ** round(log2(patch_size))
    size = [(side + stride - 1) // stride * patch_size for side in pixels.shape[-2:]]
    return nn.functional.interpolate(pixels, size, mode="bilinear")


def _move_pointwise_strides_to_input(body: nn.Module) -> None:
    """Replace the stride of 1x1 convolutions with few input channels (RepVGG's stem) by subsampling.

    The result is the same. With the stride, torch's channels-last backward corrupts memory on some CPUs.
    """
    for layer in body.modules():
        if not isinstance(layer, nn.Conv2d) or layer.in_channels >= 16:
            continue
        if (layer.kernel_size, layer.padding) == ((1, 1), (0, 0)) and layer.stride != (1, 1):
            layer.register_forward_pre_hook(partial(_subsample_input, layer.stride))
            layer.stride = (1, 1)


def _subsample_input(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def _create_timm_model(name: str, *, pretrained: bool) -> Any:
    import timm

    if ":" in name or not timm.is_model(name):  # An "hf-hub:" name would need the network at every load.
        nearest = get_close_matches(name.split(".")[0], timm.list_models(), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"Unknown backbone {name!r}.{hint} timm.list_models() lists them.")
    if "." in name and name not in (tagged := timm.list_pretrained(f"{name.split('.')[0]}.*")):
        raise create_unknown_name_error("weights of the backbone", name, tagged)
    options = _get_variable_size_options(name)
    try:  # With random weights, so that nothing is downloaded for an unusable model.
        body = timm.create_model(name, features_only=True, **options)
        with torch.no_grad():
            body.eval()(torch.zeros(1, 3, 96, 128))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The backbone {name!r} cannot return feature maps for every image size: {error}"
        ) from None
    return _load_pretrained(name, options) if pretrained else body


def _get_variable_size_options(name: str) -> dict[str, Any]:
    """Return the constructor arguments with which the timm model `name` accepts any image size."""
    from timm.models import is_model_in_modules

    if is_model_in_modules(name, _VIT_MODULES):
        return {"dynamic_img_size": True, "dynamic_img_pad": True}
    return {"strict_img_size": False} if is_model_in_modules(name, _SWIN_MODULES) else {}


def _find_cached_weights(name: str) -> dict[str, Any] | None:
    """Return the `pretrained_cfg_overlay` that loads cached weights offline, or None to let timm download.

    Raises at once if the weights are not cached and the hub is unreachable: timm would retry for a minute.
    """
    import huggingface_hub as hub
    import timm

    pretrained_config = timm.get_pretrained_cfg(name)
    if pretrained_config is None or not (repository := pretrained_config.hf_hub_id):
        return None
    files = ("model.safetensors", "pytorch_model.bin")
    safetensors_path, pickle_path = (hub.try_to_load_from_cache(repository, file) for file in files)
    if isinstance(safetensors_path, str) and pretrained_config.hf_hub_filename is None:
        return {"file": safetensors_path, "custom_load": False}
    if not isinstance(safetensors_path, str) and not isinstance(pickle_path, str):
        with suppress(hub.errors.HfHubHTTPError):  # Any HTTP response shows that the hub is reachable.
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, files[0]))
    return None


def _load_pretrained(name: str, options: dict[str, Any]) -> Any:
    import timm

    logger = logging.getLogger("timm.models._builder")
    level = logger.level
    logger.setLevel(logging.ERROR)  # timm warns that the classifier's weights are unused.
    try:
        overlay = _find_cached_weights(name)
        return timm.create_model(
            name, features_only=True, pretrained=True, pretrained_cfg_overlay=overlay, **options
        )
    except Exception as error:  # The hub's client has many error types and no common base.
        raise InputError(
            f"Could not get pretrained weights for the backbone {name!r}: {error}\n"
            "Connect to the network once, or start from random weights with --set network.pretrained=false."
        ) from error
    finally:
        logger.setLevel(level)
