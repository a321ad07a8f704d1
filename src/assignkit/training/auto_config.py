"""Automatic choice of the input size, the finest stride and the batch size, unless the user or the preset sets them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object

from assignkit.data import Split
from assignkit.data.augment import Sizing
from assignkit.data.box_geometry import get_sides
from assignkit.runs.config import Config
from assignkit.training.defaults import resolve_config
from assignkit.training.fine_tuning import inherit_settings
from assignkit.training.presets import PRESETS

_INPUT_SIZES = (320, 416, 512, 640, 800, 1024, 1280)
# In pixels. The input size grows until 90% of the objects are this large, or it reaches the median image size.
_MIN_OBJECT_SIZE = 32
_TINY_OBJECT_SIZE = 8  # pixels. A smaller object may contain no anchor point of stride 8.
# In pixels. Where stride 4 is cheap, this is a second threshold, with the fraction below it averaged over classes.
_SMALL_OBJECT_SIZE = 24
_MIN_STRIDE_4_FRACTION = 0.25  # Stride 4 is added if this fraction of the objects is below a size threshold.
_MAX_CHEAP_INPUT_SIZE = 512  # Up to this input size stride 4 is cheap, for a head with one prior per cell.
_MAX_SAMPLED_OBJECTS = 100_000
_GPU_BATCH_SIZES = (32, 16, 8, 4)  # per process
_MIN_STEPS_PER_EPOCH = 25
_MAX_LR_FACTOR = 2.0
_MEMORY_FRACTION = 0.4  # Graph capture needs the memory of two steps.
_BYTES_PER_PIXEL = 400  # activations of the default backbone
_BYTES_PER_PRIOR = 4000  # activations of the default pyramid and head
_BYTES_PER_LOGIT = 24


class AutoConfig(NamedTuple):
    """The config, and one message for each automatic choice."""

    config: Config
    notes: list[str]


def resolve_for_split(
    settings: Mapping[str, Any], split: Split, device: torch.device | None = None, process_count: int = 1
) -> AutoConfig:
    """Return `resolve_config` of the flat `settings`, with unset values chosen for `split` and for a CUDA `device`."""
    settings, notes = _choose_resolution(inherit_settings(settings), split)
    config = resolve_config(settings)
    explicit_settings = PRESETS[config.model][config.preset] | dict(settings)
    if device is None or device.type != "cuda" or "batch_size" in explicit_settings:
        return AutoConfig(config, notes)
    memory_bytes = torch.cuda.get_device_properties(device).total_memory
    if process_count > 1:  # All processes must choose the same batch size, even on different GPUs.
        memory_bytes = min(gather_object([memory_bytes]))
    batch_size = _choose_batch_size(config, split, memory_bytes, process_count)
    if batch_size == config.batch_size:
        return AutoConfig(config, notes)
    chosen: dict[str, Any] = {"batch_size": batch_size}
    if "optim.lr" not in explicit_settings:
        factor = min(_MAX_LR_FACTOR, (batch_size / config.batch_size) ** 0.5)
        chosen["optim.lr"] = float(f"{config.optim.lr * factor:.2g}")
    values = " and ".join(f"{name}={value}" for name, value in chosen.items())
    note = f"Chose {values} for {len(split)} images and {memory_bytes / 2**30:.0f} GiB of GPU memory."
    return AutoConfig(resolve_config({**settings, **chosen}), [*notes, f"{note} Override with --batch-size."])


def _choose_batch_size(config: Config, split: Split, memory_bytes: int, process_count: int) -> int:
    """Return the largest batch size that fits in `memory_bytes` per process and leaves 25 steps per epoch.

    Memory is estimated for the default network only. For any other network, or if no batch size qualifies, the
    result is `config.batch_size`, rounded up to a multiple of `process_count`.
    """
    default = resolve_config({"network.strides": config.network.strides})
    if (config.model, config.network) == (default.model, default.network):
        pixel_count = config.size[1] * (config.max_size or config.size[1])
        prior_count = sum(pixel_count / stride**2 for stride in config.network.strides)
        prior_bytes = _BYTES_PER_PRIOR + _BYTES_PER_LOGIT * (int(split.labels.max(initial=0)) + 1)
        image_bytes = _BYTES_PER_PIXEL * pixel_count + prior_bytes * prior_count
        for size in _GPU_BATCH_SIZES:
            fits = size * image_bytes <= _MEMORY_FRACTION * memory_bytes
            if fits and size * process_count * _MIN_STEPS_PER_EPOCH <= len(split):
                return size * process_count
    return -(-config.batch_size // process_count) * process_count


def _choose_resolution(settings: Mapping[str, Any], split: Split) -> tuple[Mapping[str, Any], list[str]]:
    """Return `settings` with the input size and the strides that suit the object sizes, and a note on each."""
    config = resolve_config(settings)
    notes: list[str] = []
    explicit_settings = PRESETS[config.model][config.preset] | dict(settings)
    indices = np.flatnonzero(~split.ignore)
    indices = indices[:: 1 + len(indices) // _MAX_SAMPLED_OBJECTS]
    boxes, image_sizes = (
        split.objects.boxes[indices],
        split.sizes[split.offsets.searchsorted(indices, "right") - 1],
    )
    if not len(indices) or not image_sizes.all():
        return settings, notes
    object_sizes = np.sqrt(get_sides(boxes).prod(1))
    if "size" not in explicit_settings and config.max_size is None:
        first_decile, median_image_size = (
            np.quantile(object_sizes / image_sizes.max(1), 0.1),
            np.median(image_sizes.max(1)),
        )
        size = next(
            (
                size
                for size in _INPUT_SIZES
                if size * first_decile >= _MIN_OBJECT_SIZE or size >= median_image_size
            ),
            _INPUT_SIZES[-1],
        )
        settings = {**settings, "size": size}
        config = resolve_config(settings)
        notes.append(
            f"Chose an input of {size} px, where 10% of the objects are under {size * first_decile:.0f} px. "
            "Override with --size."
        )
    if not explicit_settings.get("network.strides"):
        shapes, shape_indices = np.unique(image_sizes, axis=0, return_inverse=True)
        sizing = Sizing(config.size[1], config.max_size)
        scales = np.array([max(sizing.compute_size(*shape)) / max(shape) for shape in shapes.tolist()])
        needs_stride_4, reason = _decide_stride_4(
            config, object_sizes * scales[shape_indices.ravel()], split.labels[indices]
        )
        if needs_stride_4:
            settings = {**settings, "network.strides": (4, *config.network.strides)}
            config = resolve_config(settings)
        notes.append(
            f"Chose {config.network.strides[0]} as the finest stride: {reason}. "
            "Override with --set network.strides=[...]."
        )
    return settings, notes


def _decide_stride_4(config: Config, object_sizes: np.ndarray, labels: np.ndarray) -> tuple[bool, str]:
    """Return whether objects of these sizes, in input pixels, need stride 4, and the statistic that decides it."""
    tiny_fraction = float(np.mean(object_sizes < _TINY_OBJECT_SIZE))
    if (
        tiny_fraction >= _MIN_STRIDE_4_FRACTION
        or config.model != "fcos"
        or config.size[1] > _MAX_CHEAP_INPUT_SIZE
    ):
        return (
            tiny_fraction >= _MIN_STRIDE_4_FRACTION,
            f"{tiny_fraction:.0%} of the objects are under {_TINY_OBJECT_SIZE} px",
        )
    _, group, counts = np.unique(labels, return_inverse=True, return_counts=True)
    small_fraction = float(np.mean(np.bincount(group, object_sizes < _SMALL_OBJECT_SIZE) / counts))
    return (
        small_fraction >= _MIN_STRIDE_4_FRACTION,
        f"{small_fraction:.0%} of the objects are under {_SMALL_OBJECT_SIZE} px (mean over classes)",
    )
