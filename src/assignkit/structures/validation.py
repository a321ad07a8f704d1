"""Argument validation that all structures share."""

from typing import Any

import torch
from torch import Tensor

from assignkit.errors import InputError


def check_shape(name: str, value: object, *shape: int | str) -> None:
    """Raise `InputError` unless the argument `name` is a tensor of `shape`, in which a string matches any size."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, got {type(value).__name__}.")
    actual = tuple(value.shape)
    if actual == shape or (
        len(actual) == len(shape)
        and all(isinstance(size, str) or size == other for size, other in zip(shape, actual, strict=True))
    ):
        return
    is_oriented = shape[-1:] == (4,) and actual[-1:] == (5,)
    hint = " Oriented boxes are not supported here: a box is (x1, y1, x2, y2)." if is_oriented else ""
    raise InputError(f"{name} must have shape ({', '.join(map(str, shape))}), got {actual}.{hint}")


def check_boxes(name: str, value: object, *shape: int | str) -> None:
    """As `check_shape`, for upright boxes of shape (*shape, 4) or oriented boxes of shape (*shape, 5)."""
    check_shape(name, value, *shape, 5 if isinstance(value, Tensor) and value.shape[-1:] == (5,) else 4)


def parse_positive_integers(name: str, value: Any, *shape: int | str) -> Any:
    """Return the argument `name`, a number, sequence or array of `shape`, as an int or nested lists of ints.

    Raises:
        InputError: If the shape differs, or an element is not a positive integer.
    """
    if type(value) is int and value > 0 and not shape:
        return value
    try:
        tensor = torch.as_tensor(value.tolist() if hasattr(value, "tolist") else value)
    except (TypeError, ValueError, RuntimeError):
        tensor = None
    if tensor is None or (tensor < 1).any() or (tensor % 1 != 0).any():
        expected = "contain only positive integers" if shape else "be a positive integer"
        raise InputError(f"{name} must {expected}, got {value}.")
    check_shape(name, tensor, *shape)
    return tensor.long().tolist()
