"""Support for a caller's `torch.compile`. Nothing here imports the compiler."""

from array import array
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_handle_targets: WeakValueDictionary[int, Any] = WeakValueDictionary()


def run_eagerly[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run in eager mode inside compiled code, after a graph break.

    Data-dependent shapes in `function` then cause no recompilation. Unlike decorating with
    `torch.compiler.disable`, this does not import the compiler.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    # The compiler's cache and its recompilation limit are per code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return wraps(function)(call)


@run_eagerly
def create_handle(target: object) -> Tensor:
    """Return a (1,) int64 CPU tensor that is a weak reference to `target`.

    A compiled graph takes it as an input and passes it to a custom operator, so the compiler has no guard on the
    identity or the attributes of `target`.
    """
    _handle_targets[id(target)] = target
    return torch.frombuffer(array("q", [id(target)]), dtype=torch.int64)


def resolve_handle(handle: Tensor) -> Any:
    """Return the target of a tensor from `create_handle`."""
    return _handle_targets[int(handle)]
