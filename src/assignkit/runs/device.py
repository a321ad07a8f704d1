"""Selection of the device, the precision and the number of loader workers."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate import Accelerator, PartialState

from assignkit.errors import InputError, create_unknown_name_error
from assignkit.runs.config import Precision

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def select_device(name: str = "auto") -> torch.device:
    """Return the device of type `name`. "auto" selects the first available of CUDA, MPS and the CPU."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(device_type for device_type in is_available if is_available[device_type])
    if name not in is_available:
        raise create_unknown_name_error("device", name, ["auto", *is_available])
    if not is_available[name]:
        raise InputError(f"PyTorch finds no {name} device on this machine. Use --device cpu.")
    return torch.device(name)


def create_accelerator(device: str) -> Accelerator:
    """Return this process's accelerator, which joins the process group if a launcher started several."""
    device_type = select_device(device).type
    initialized_type = PartialState(cpu=device_type == "cpu").device.type
    if initialized_type != device_type:  # accelerate fixes the device for the lifetime of the process.
        raise InputError(
            f"This process has already trained on {initialized_type}. Start a new one to train on {device_type}."
        )
    if device_type == "cpu":
        keep_freed_memory()
    return Accelerator(cpu=device_type == "cpu", mixed_precision="no")


def select_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the autocast dtype. "auto" selects a half precision only if the hardware supports it natively."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_native_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


def create_autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Return the autocast context for `dtype`. PyTorch has no autocast on `meta`."""
    is_half = dtype != torch.float32
    return (
        nullcontext()
        if device.type == "meta"
        else torch.autocast(device.type, dtype if is_half else None, is_half)
    )


def supports_graphs(device: torch.device) -> bool:
    """Return whether a step on `device` can be captured. `meta` takes CUDA's code path, for tests without a GPU."""
    return device.type in ("cuda", "meta")


def select_worker_count(workers: int | None, device: torch.device) -> int:
    """Return `workers`, or a default. On a CPU with few cores it is 0: workers would compete with the step."""
    if workers is not None:
        return workers
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    core_count //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return core_count // 8 if device.type == "cpu" else max(0, min(12, core_count - 1))


def keep_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the kernel, which causes page faults at the next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
