"""Reversible patches of a framework's objects."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import torch

from assignkit.adapters.attachment import Attachment
from assignkit.structures.compile_utils import run_eagerly

ADAPTER_ATTRIBUTE = "_assignkit"


class PatchSet:
    """Attributes and hooks that are set on instances, never on classes, and can be reverted.

    The values are bound methods and plain objects, so a deep copy of the model has independent patches.
    """

    def __init__(self) -> None:
        self._cleanups: list[Callable[[], object]] = []

    def add_hook(self, register: Callable[..., Any], hook: Callable[..., Any], **options: Any) -> None:
        """Call one of a module's `register_..._hook` methods."""
        self._cleanups.append(register(hook, **options).remove)

    def set_attribute(self, target: Any, name: str, value: object) -> None:
        """Shadow an attribute, a method or a submodule of `target`."""
        previous = {name: vars(target)[name]} if name in vars(target) else {}
        self._cleanups.append(partial(_restore_attribute, target, name, previous))
        vars(target)[name] = value

    def observe_calls(self, target: Any, name: str, callback: Callable[..., object]) -> None:
        """Call `callback(result, *args)` after each call of the method `name` of `target`, if it has one."""
        if hasattr(target, name):
            method = vars(target).get(name) or partial(getattr(type(target), name), target)
            self.set_attribute(target, name, partial(call_and_observe, method, callback))

    def revert_all(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()


def wrap_method(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Make the method `name` of `cls` call `wrapper(method, self, ...)`, once and for the rest of the process.

    That reaches objects that hold an attached model, but were not passed to `attach`. For all other objects,
    `wrapper` must only call `method`.
    """
    if getattr(method := getattr(cls, name), ADAPTER_ATTRIBUTE, None) is not wrapper:
        wrapped = wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs))
        setattr(wrapped, ADAPTER_ATTRIBUTE, wrapper)
        setattr(cls, name, wrapped)


def _restore_attribute(target: Any, name: str, previous: dict[str, object]) -> None:
    vars(target).pop(name, None)
    vars(target).update(previous)


@run_eagerly
def call_and_observe(method: Any, callback: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    """Return `method(*args, **kwargs)`, after passing the result and `args` to `callback`."""
    result = method(*args, **kwargs)
    with suppress(Exception), torch.no_grad():  # An unknown format must not stop the framework's training.
        callback(result, *args)
    return result


class Adapter:
    """Connects a handle to one model. The constructor verifies the model, and only `install_hooks` changes it."""

    def __init__(self, model: Any, handle: Attachment) -> None:
        self.model, self.handle, self.patches = model, handle, PatchSet()

    def install_hooks(self) -> None:
        """Set this object's hooks on the model."""
        self.patches.set_attribute(self.model, ADAPTER_ATTRIBUTE, self)

    def remove_hooks(self) -> None:
        """Revert `install_hooks`."""
        self.patches.revert_all()


def get_adapter(model: Any) -> Adapter | None:
    """Return the adapter that is installed on `model`, or None."""
    return vars(model).get(ADAPTER_ATTRIBUTE)
