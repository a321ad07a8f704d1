"""`attach` and `detach`, which install and remove the adapter of a model's framework."""

from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from packaging.version import Version
from torch.nn.parallel import DistributedDataParallel

from assignkit.adapters.attachment import Attachment
from assignkit.adapters.patching import get_adapter
from assignkit.errors import InputError

MIN_VERSIONS = {"torchvision": "0.26", "transformers": "5.17", "ultralytics": "8.4.277"}


def attach(
    model: Any, method: str | None = None, *, loss: Literal["host", "method"] | None = None, **options: Any
) -> Attachment:
    """Install a method in a torchvision, Ultralytics or transformers model, replacing any attached method.

    Args:
        model: The model, its `DistributedDataParallel` or `torch.compile` wrapper, or a transformers `Trainer`.
        method: A method's name, optionally with options. None keeps the framework's assignment algorithm.
        loss: "host" keeps the framework's loss, and "method" uses the method's. The default is "host", unless the
            method is soft, or has learned state or a weighting.
        options: The method's options; `weighting`; and the method of a second stage: `roi` for an R-CNN,
            `one2one` for a YOLO with two heads.

    Raises:
        InputError: The method or the model is not supported. The model is then unchanged.
    """
    model, package = _resolve_model(model)
    if (previous := get_adapter(model)) is not None:
        previous.remove_hooks()
    try:
        adapter = package.create_adapter(model, method, loss=loss, **options)
    except BaseException:
        if previous is not None:
            previous.install_hooks()
        raise
    adapter.install_hooks()
    return adapter.handle


def detach(model: Any) -> None:
    """Restore the native assigner and loss of `model`. A model that is not attached is unchanged."""
    model = _resolve_model(model)[0]
    for part in (model, *model.children()):  # The network of a `YOLO` object may be attached by itself.
        if (adapter := get_adapter(part)) is not None:
            adapter.remove_hooks()


def get_attachment(model: Any) -> Attachment | None:
    """Return the handle that `attach` returned for `model`, or None if it is not attached."""
    return None if (adapter := get_adapter(_resolve_model(model)[0])) is None else adapter.handle


def _resolve_model(model: Any) -> tuple[Any, ModuleType]:
    """Return the unwrapped model and the adapter package of its framework."""
    while isinstance(model, DistributedDataParallel) or "_orig_mod" in getattr(model, "_modules", ()):
        (model,) = model.children()
    packages = [base.__module__.partition(".")[0] for base in type(model).__mro__]
    if "mmdet" in packages:
        raise InputError(
            "An mmdet model takes its assigner from its config: add "
            "custom_imports = dict(imports=['assignkit.adapters.mmdet']), "
            "and set train_cfg.assigner to dict(type='AssignKit', method=NAME)."
        )
    if (name := next(filter(MIN_VERSIONS.get, packages), None)) is None:
        raise InputError(
            f"A {type(model).__name__} is not a torchvision, ultralytics or transformers model. "
            "If it wraps one, pass that model; otherwise build a Scene and use ak.create_loss."
        )
    version = import_module(name).__version__
    if Version(version).release < Version(MIN_VERSIONS[name]).release:
        raise InputError(f"{name} {version} is not supported: attach requires {MIN_VERSIONS[name]} or later.")
    package = import_module(f"assignkit.adapters.{name}")
    return (package.unwrap_trainer(model) if name == "transformers" else model), package
