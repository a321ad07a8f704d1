"""Label assignment and sample weighting for object detection.

Names load on first use, so that the command starts quickly and the library needs nothing but torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from assignkit import losses as losses, ops as ops
    from assignkit.adapters import Attachment as Attachment, attach as attach, detach as detach
    from assignkit.analysis.audit import audit as audit
    from assignkit.analysis.compare import compare as compare
    from assignkit.analysis.demo import demo as demo
    from assignkit.analysis.inspect import inspect as inspect
    from assignkit.analysis.plot import plot as plot
    from assignkit.data import read_dataset as read_dataset
    from assignkit.data.check import check as check
    from assignkit.engine.evaluate import evaluate as evaluate
    from assignkit.engine.predict import predict as predict
    from assignkit.errors import InputError as InputError
    from assignkit.inference.export import export as export
    from assignkit.inference.loading import load as load
    from assignkit.losses.positives import Positives as Positives
    from assignkit.methods import (
        Assigner as Assigner,
        Loss as Loss,
        create_assigner as create_assigner,
        create_loss as create_loss,
        create_method as create_method,
        list_methods as list_methods,
        list_weightings as list_weightings,
        register as register,
    )
    from assignkit.structures import (
        Anchors as Anchors,
        Assignment as Assignment,
        Grid as Grid,
        Head as Head,
        Method as Method,
        Objects as Objects,
        Pairs as Pairs,
        Predictions as Predictions,
        Proposals as Proposals,
        Scene as Scene,
    )
    from assignkit.training.train import train as train

_EXPORTS = {
    "errors": ["InputError"],
    "structures": [
        "Anchors",
        "Assignment",
        "Grid",
        "Head",
        "Method",
        "Objects",
        "Pairs",
        "Predictions",
        "Proposals",
        "Scene",
    ],
    "losses.positives": ["Positives"],
    "methods": [
        "Assigner",
        "Loss",
        "create_assigner",
        "create_loss",
        "create_method",
        "list_methods",
        "list_weightings",
        "register",
    ],
    "data": ["read_dataset"],
    "data.check": ["check"],
    "analysis.demo": ["demo"],
    "adapters": ["Attachment", "attach", "detach"],
    "analysis.audit": ["audit"],
    "analysis.compare": ["compare"],
    "analysis.inspect": ["inspect"],
    "analysis.plot": ["plot"],
    "inference.export": ["export"],
    "engine.evaluate": ["evaluate"],
    "engine.predict": ["predict"],
    "inference.loading": ["load"],
    "training.train": ["train"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in ("losses", "ops"):
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*_MODULES, "losses", "ops"])
