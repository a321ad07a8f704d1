"""Selection of the backend that implements the primitives."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch

from assignkit.errors import create_unknown_name_error

BackendName = Literal["triton", "torch"]

_selected_backend: ContextVar[BackendName | None] = ContextVar("selected_backend", default=None)
_disabled_device_types: set[str] = set()


@contextmanager
def use_backend(name: BackendName) -> Iterator[None]:
    """Run the primitives on the backend `name` inside this context, in the current thread.

    By default, CUDA and `meta` tensors use "triton" and all others "torch". On `meta`, "triton" only allocates
    its results. On a CPU it needs the environment variable TRITON_INTERPRET=1.
    """
    if name not in get_args(BackendName):
        raise create_unknown_name_error("backend", name, get_args(BackendName))
    token = _selected_backend.set(name)
    try:
        yield
    finally:
        _selected_backend.reset(token)


def get_backend_name(device: torch.device | str) -> BackendName:
    """Return the name of the backend that tensors on `device` use."""
    if (selected := _selected_backend.get()) is not None:
        return selected
    device_type = torch.device(device).type
    has_kernels = device_type == "meta" or (device_type == "cuda" and _is_triton_installed())
    return "triton" if has_kernels and device_type not in _disabled_device_types else "torch"


def is_backend_selected() -> bool:
    """Return whether a `use_backend` context is active."""
    return _selected_backend.get() is not None


def disable_kernels(device: torch.device) -> None:
    """Make "torch" the default backend of this type of device for the rest of the process."""
    _disabled_device_types.add(device.type)


def get_backend(device: torch.device) -> Any:
    """Return the module that implements the primitives for tensors on `device`."""
    return _import_backend(get_backend_name(device))


@cache
def _import_backend(name: BackendName) -> Any:
    return import_module(f"assignkit.ops.backends.{name}")


@cache
def _is_triton_installed() -> bool:
    return find_spec("triton") is not None
