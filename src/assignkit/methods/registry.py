"""Registration of methods by name."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar, dataclass_transform

from assignkit.errors import InputError, create_unknown_name_error
from assignkit.methods.base import Assigner
from assignkit.options import Options, parse_name_and_options

A = TypeVar("A", bound=Assigner)
S = TypeVar("S", bound=Options)


class Registry[B: Options]:
    """Subclasses of `base` by name. `kind` is the term for an entry in error messages."""

    def __init__(self, kind: str, base: type[B]) -> None:
        self._kind, self._base = kind, base
        self.entries: dict[str, tuple[type[Any], dict[str, Any]]] = {}

    def register(self, name: str, **preset: Any) -> Callable[[type[S]], type[S]]:
        """Return a class decorator. The annotated fields become options, whose defaults `preset` overrides."""

        def add_entry(entry: type[S]) -> type[S]:
            if self._base not in getattr(entry, "__mro__", ()):
                raise InputError(
                    f"Only a subclass of {self._base.__name__} can be registered, got {entry!r}."
                )
            if name in self.entries and self.entries[name][0].__qualname__ != entry.__qualname__:
                raise InputError(f"A {self._kind} named {name!r} already exists.")
            if "__dataclass_fields__" not in vars(entry):
                entry = dataclass(frozen=True, kw_only=True)(entry)
            self.entries[name] = entry, preset
            entry.registered_names = tuple(key for key, (other, _) in self.entries.items() if other is entry)
            return entry

        return add_entry

    def create(self, text: str, options: dict[str, Any]) -> B:
        """Return the entry that `text` names. Options in `text`, as in "fcos:radius=2", override `options`."""
        name, text_options = parse_name_and_options(text)
        if name not in self.entries:
            raise create_unknown_name_error(self._kind, name, self.entries)
        entry, preset = self.entries[name]
        options, known = preset | options | text_options, [option.name for option in fields(entry)]
        for option in options:
            if option not in known:
                raise create_unknown_name_error(f"{name} option", option, known)
        for declared in fields(entry):
            if declared.name not in options and declared.default is declared.default_factory is MISSING:
                raise InputError(f"{name} needs the option {declared.name}: {name}:{declared.name}=VALUE.")
        return entry(**options)


METHODS: Registry[Assigner] = Registry("method", Assigner)


@dataclass_transform(kw_only_default=True, frozen_default=True)
def register(name: str, **preset: Any) -> Callable[[type[A]], type[A]]:
    """Return a class decorator that registers an `Assigner` under `name`, in the library and in every command.

    The class's annotated fields become its options. `preset` changes their defaults under this name, so a
    class may be registered more than once.
    """
    return METHODS.register(name, **preset)


def list_methods() -> list[str]:
    """Return the names of all registered methods, sorted."""
    return sorted(METHODS.entries)
