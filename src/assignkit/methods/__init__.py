"""One file per paper: its assigner, its loss and its requirements on a model. Importing a file registers it."""

from importlib import import_module
from pkgutil import iter_modules

from assignkit.methods.base import Assigner, Loss
from assignkit.methods.factory import create_assigner, create_loss, create_method, list_weightings
from assignkit.methods.registry import list_methods, register

for _module in iter_modules(__path__):
    if _module.name != "compilation":  # It registers no method, and imports the compiler.
        import_module(f"{__name__}.{_module.name}")

__all__ = [
    "Assigner",
    "Loss",
    "create_assigner",
    "create_loss",
    "create_method",
    "list_methods",
    "list_weightings",
    "register",
]
