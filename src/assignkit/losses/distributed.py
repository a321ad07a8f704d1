"""Loss normalizers that make the gradient of n processes equal that of a single process with all their images."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, distributed

_is_disabled = ContextVar("is_all_reduce_disabled", default=False)


@contextmanager
def disable_all_reduce() -> Iterator[None]:
    """Skip the all-reduce inside this context, for code that the other processes might not run."""
    token = _is_disabled.set(True)
    try:
        yield
    finally:
        _is_disabled.reset(token)


def _get_world_size() -> int:
    is_distributed = distributed.is_available() and distributed.is_initialized() and not _is_disabled.get()
    return distributed.get_world_size() if is_distributed else 1


def all_reduce_sum(values: Tensor) -> Tensor:
    """Return the float32 sum over all processes, without gradient. Every process must call it."""
    values = values.detach().to(torch.float32, copy=True)
    if _get_world_size() > 1:
        distributed.all_reduce(values)
    return values


def all_reduce_mean(values: Tensor) -> Tensor:
    """As `all_reduce_sum`, for the mean."""
    return all_reduce_sum(values).div_(_get_world_size())


def compute_normalizer(totals: Tensor, minimum: float = 1.0) -> Tensor:
    """Return max(sum of `totals` over all processes, `minimum`) / processes. Every process must call it."""
    return all_reduce_sum(totals).clamp_(min=minimum).div_(_get_world_size())
