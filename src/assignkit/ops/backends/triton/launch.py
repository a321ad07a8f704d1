"""Loads generated source as Triton functions, and launches kernels. Triton is imported only when a kernel runs."""

import hashlib
import linecache
import os
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from assignkit.errors import InputError

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BLOCK_SCALE = (
    16 if IS_INTERPRETED else 1
)  # The interpreter's time depends on the number of programs, not their size.


class Generated(NamedTuple):
    """The parameters and body of a generated function, as a kernel's constexpr argument."""

    source: str


def launch_kernel(
    name: str, device: torch.device, grid: tuple[int, ...], *arguments: Any, num_warps: int = 4
) -> None:
    """Run the kernel `name` of `kernels.py`. On `meta` tensors and on an empty grid, nothing runs."""
    if device.type == "meta" or 0 in grid:
        return
    kernel, arguments = load_kernel(name, arguments)
    if device.type == "cuda":
        context: Any = (
            nullcontext() if device.index == torch.cuda.current_device() else torch.cuda.device(device)
        )
    elif device.type == "cpu" and IS_INTERPRETED:
        context = np.errstate(all="ignore")
    else:
        raise InputError(
            f"The backend 'triton' needs CUDA tensors, got {device}. To run it on a CPU, set TRITON_INTERPRET=1."
        )
    with context:
        kernel[grid](*arguments, num_warps=num_warps, enable_fp_fusion=False)


def load_kernel(name: str, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Return the kernel `name`, and `arguments` with each `Generated` replaced by its Triton function."""
    loaded = tuple([_load_function(x.source) if type(x) is Generated else x for x in arguments])
    return getattr(_import_kernels(), name), loaded


@cache
def _import_kernels() -> Any:
    if find_spec("triton") is None:
        raise InputError("The backend 'triton' needs the package triton, which is not installed.")
    return import_module("assignkit.ops.backends.triton.kernels")


@cache
def _load_function(source: str) -> Any:
    kernels, name = _import_kernels(), f"generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    text, filename = f"def {name}{source}", f"<{name}>"
    linecache.cache[filename] = (
        len(text),
        None,
        text.splitlines(keepends=True),
        filename,
    )  # Triton reads the source.
    namespace = {key: getattr(kernels, key) for key in ("__name__", "tl", "atan", "log1p", "sigmoid")}
    exec(compile(text, filename, "exec"), namespace)
    return kernels.triton.jit(namespace[name])
