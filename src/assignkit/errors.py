"""The errors that are reported to the user in one message: invalid input and memory exhaustion."""

import errno
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import wraps
from importlib.util import find_spec

# Of PyTorch's allocators only CUDA's has an exception type. The others raise a plain RuntimeError.
_ALLOCATION_FAILURE = re.compile(
    r"(CUDA|HIP|MPS|XPU).{0,20}out of memory|can(no|')t allocate memory|not enough memory|bad[_ ]alloc"
    r"|_ALLOC(ATION)?_FAILED|Invalid buffer size|(unable|failed) to allocate (shared )?memory",
    re.IGNORECASE,
)
_GPU_ALLOCATOR = re.compile(r"CUDA|CUBLAS|CUDNN|HIP|MPS|XPU|Invalid buffer size")


class InputError(ValueError):
    """Invalid user input. The message names the cause; commands print it and exit with status 2."""


def create_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not among the `known` names of its `kind`, with the closest match."""
    choices = sorted(known)
    suggestions = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def require_extra(extra: str, *module_names: str) -> None:
    """Raise InputError unless the modules of the optional dependency group `extra` are installed."""
    for name in module_names:
        if find_spec(name) is None:
            raise InputError(
                f"{name} is not installed. In assignkit's source directory, run: pip install '.[{extra}]'"
            )


class OutOfMemoryInputError(InputError):
    """An allocation failed. The message names the settings that lower the memory use."""


def report_out_of_memory[**P, T](*setting_names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that converts allocation failures into one error that names `setting_names`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except OutOfMemoryInputError:
                raise
            except Exception as error:
                if (failure := _find_allocation_failure(error)) is None:
                    raise
                *others, last = setting_names
                names = f"{', '.join(others)} or {last}" if others else last
                memory = "GPU memory" if _GPU_ALLOCATOR.search(str(failure)) else "memory"
                # The traceback's frames reference the tensors, and an interactive session would retain them.
                failure.__traceback__ = error.__traceback__ = None
            raise OutOfMemoryInputError(f"Out of {memory}. Lower {names}.")

        return call

    return decorate


def _find_allocation_failure(error: BaseException | None) -> BaseException | None:
    """Return the allocation failure in the chain of `error`, which a broad `except` may have wrapped."""
    while error is not None:
        if (
            isinstance(error, MemoryError)
            or type(error).__name__ == "OutOfMemoryError"  # This module must not import torch.
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or (isinstance(error, RuntimeError) and _ALLOCATION_FAILURE.search(str(error)))
        ):
            return error
        error = error.__context__
    return None
