"""Early rejection of input sizes that cannot fit in memory.

On Linux a process that exhausts the CPU's memory is usually killed, and gets no exception that could be reported.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from assignkit.data import Dataset
from assignkit.data.augment import Sizing
from assignkit.errors import OutOfMemoryInputError
from assignkit.runs.device import create_autocast, select_dtype
from assignkit.runs.run import Run
from assignkit.structures import Objects
from assignkit.structures.oriented import to_oriented

_MIN_CHECKED_PIXELS = 1 << 23  # Smaller batches skip the measurement.
_PROBE_SIDES = (128, 256)
_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_bytes_per_pixel_cache: weakref.WeakKeyDictionary[torch.nn.Module, dict[bool, float]] = (
    weakref.WeakKeyDictionary()
)


def check_training_memory(run: Run, dataset: Dataset, device: torch.device, process_count: int) -> None:
    """Raise InputError if the largest training or validation batch cannot fit on `device`."""
    config = run.config
    for split_name, setting, size in (
        ("train", "size", config.size[1]),
        ("val", "eval_size", config.inference_size),
    ):
        sizing, split = Sizing(size, config.max_size), dataset.split(split_name)
        shapes = [
            sizing.compute_size(*shape) for shape in np.unique(split.sizes, axis=0).tolist() if all(shape)
        ]
        image_count = max(1, min(config.batch_size, len(split)) // process_count)
        pixel_count = image_count * max((height * width for height, width in shapes), default=0)
        _check_batch(run, pixel_count, device, f"{setting}={size}", training=split_name == "train")


def check_inference_memory(run: Run, image_sizes: Sequence[tuple[int, int]], scale: float = 1.0) -> None:
    """Raise InputError if a batch of images of these (height, width), resized for `run`, cannot fit in memory."""
    size = run.config.inference_size
    shapes = [Sizing(size, run.config.max_size).compute_size(*image_size) for image_size in image_sizes]
    pixel_count = max((height * width * shapes.count((height, width)) for height, width in shapes), default=0)
    device = run.device
    _check_batch(run, round(pixel_count * scale**2), device, f"eval_size={size}", training=False)


def require_memory(byte_count: float, device: torch.device, settings: Sequence[str]) -> None:
    """Raise InputError if `byte_count` exceeds the memory of `device`. `settings` are the causes, as "name=value"."""
    if byte_count > (limit := get_memory_limit(device)):
        names = " or ".join(setting.partition("=")[0] for setting in settings)
        raise OutOfMemoryInputError(
            f"{' with '.join(settings)} needs at least {byte_count / 1e9:,.1f} GB of memory, but {limit / 1e9:,.1f} GB "
            f"are available on {device.type}. Lower {names}."
        )


def get_memory_limit(device: torch.device) -> int:
    """Return the bytes that this process can use on `device`."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for path in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # The file is missing, or contains "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def measure_bytes_per_pixel(run: Run, dtype: torch.dtype, *, training: bool) -> float:
    """Return how the peak tensor memory of a forward pass grows with the input: a lower bound for a whole step.

    The model runs in eval mode, so none of its state changes. `training` keeps the tensors that backward needs.
    """
    model, device = run.model, run.device
    was_training, peaks = model.training, []
    # One tiny object has the same number of positive regions at both sizes.
    box, zero = torch.tensor([[8.0, 8.0, 10.0, 10.0]]), torch.zeros(1, dtype=torch.int64)
    boxes = to_oriented(box) if model.is_oriented else box
    objects = Objects(boxes, zero, zero, 1, masks=torch.ones(1, 8, 8) if model.learns_masks else None).to(
        device
    )
    proposals = box[None].to(device) if model.needs_proposals else None
    try:
        model.eval()
        for side in _PROBE_SIDES:
            with (
                torch.set_grad_enabled(training),
                create_autocast(device, dtype),
                _PeakMemoryTracker() as tracker,
            ):
                images = torch.zeros(1, 3, side, side, dtype=torch.uint8, device=device)
                model(images, torch.tensor([[side, side]], device=device), objects, 1.0, proposals)
            peaks.append(tracker.peak_bytes)
    finally:
        model.train(was_training)
    return (peaks[1] - peaks[0]) / (_PROBE_SIDES[1] ** 2 - _PROBE_SIDES[0] ** 2)


def _check_batch(
    run: Run, pixel_count: int, device: torch.device, size_setting: str, *, training: bool
) -> None:
    if pixel_count < _MIN_CHECKED_PIXELS:
        return
    measured = _bytes_per_pixel_cache.setdefault(run.model, {})
    if training not in measured:
        run.model.to(device)
        measured[training] = measure_bytes_per_pixel(
            run, select_dtype(run.config.precision, device), training=training
        )
    require_memory(
        pixel_count * measured[training], device, [size_setting, f"batch_size={run.config.batch_size}"]
    )


class _PeakMemoryTracker(TorchDispatchMode):
    """Records the peak total size of the storages that operators allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._live_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = operator(*args, **(kwargs or {}))
        self._live_storages |= _get_storages(outputs) - _get_storages((args, kwargs))
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._live_storages))
        return outputs


def _get_storages(values: Any) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor)}
