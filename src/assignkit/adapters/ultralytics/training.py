"""Attaches a `YOLO` object: its trainer's networks, its logs and its checkpoints."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from ultralytics.nn.tasks import torch_safe_load
from ultralytics.utils import LOGGER
from ultralytics.utils.torch_utils import strip_optimizer, unwrap_model

from assignkit.adapters.attachment import Attachment
from assignkit.adapters.dispatch import detach
from assignkit.adapters.patching import Adapter, get_adapter
from assignkit.adapters.ultralytics.network import NetworkAdapter
from assignkit.errors import InputError

# A resumable checkpoint's network has a buffer with this prefix. The framework loads its state strictly only when it
# resumes, so a resume without assignkit stops with an error that quotes the name, and every other use still works.
GUARD_PREFIX = "to_resume_this_run_first_call_assignkit_attach_with_"
STATE_ATTRIBUTE = "assignkit_state"  # on the same network: the method's spec and its learned state
EVENTS = "on_resume", "on_train_start", "on_train_batch_start", "on_train_epoch_end", "on_train_end"


class ResumeMixin:
    """Adds the trainer event "on_resume", which runs between loading a checkpoint and restoring its state."""

    def resume_training(self: Any, ckpt: dict[str, Any] | None) -> None:
        for callback in self.callbacks.get("on_resume", ()) if self.resume and ckpt else ():
            callback(self, ckpt)
        super().resume_training(ckpt)  # type: ignore[misc]


class Callbacks:
    """The trainer callbacks. They hold no network, because multi-GPU training pickles them for its workers."""

    def __init__(self, handle: Attachment, options: dict[str, Any]) -> None:
        self.handle, self.options = handle, options
        self._epoch, self._batch_count = -1, 0

    def on_resume(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        NetworkAdapter(_get_networks(trainer)[0], self.handle, self.options).verify_loss()  # sets num_classes
        saved = getattr(checkpoint.get("ema"), "student_model", checkpoint.get("ema"))
        state = getattr(saved, STATE_ATTRIBUTE, {"method": "", "learned": {}})
        if not state["method"] and (path := Path(trainer.args.resume).with_name("assignkit.pt")).is_file():
            # Version 0.1.0 stored the learned state in this file, and no method.
            state = {"method": self.handle.method_spec, "learned": torch.load(path, "cpu", weights_only=True)}
        self.handle.check_resumed_method(state["method"])
        if state["method"] == self.handle.method_spec:
            self.handle.load_state_dict(state["learned"])
        _remove_guard(saved)

    def on_train_start(self, trainer: Any) -> None:
        if self.handle.loss.method.transform and (trainer.args.compile or trainer.args.distill_model):
            raise InputError("The method transforms the features. Train without compile or distill_model.")
        for network in _get_networks(trainer):
            self.attach_network(network).wrap_criterion()
        self._epoch = -1
        self.handle.first_stage.collect_statistics()
        if self.handle.method_spec:
            LOGGER.info(f"assignkit: training with {self.handle.method_spec}.")

    def attach_network(self, network: Any) -> NetworkAdapter:
        detach(network)
        (adapter := NetworkAdapter(network, self.handle, self.options)).install_hooks()
        return adapter

    def on_train_batch_start(self, trainer: Any) -> None:
        self._batch_count = self._batch_count + 1 if trainer.epoch == self._epoch else 0
        self._epoch, fraction = trainer.epoch, min(1.0, self._batch_count / len(trainer.train_loader))
        self.handle.progress = min(1.0, (trainer.epoch + fraction) / trainer.epochs)

    def on_train_epoch_end(self, trainer: Any) -> None:
        # The trainer writes this dictionary to results.csv and to its loggers. A resumed file keeps its columns.
        statistics = self.handle.first_stage.collect_statistics()
        if not trainer.csv.exists() or statistics.keys() <= trainer.read_results_csv().keys():
            trainer.lr.update(statistics)
        if spec := self.handle.method_spec:
            name = GUARD_PREFIX + re.sub(r"\W+", "_", spec).strip("_")
            for network in _get_networks(trainer):
                network.register_buffer(name, torch.zeros(1, dtype=torch.uint8, device=trainer.device))
                setattr(network, STATE_ATTRIBUTE, {"method": spec, "learned": self.handle.state_dict()})

    def on_train_end(self, trainer: Any) -> None:
        for network in _get_networks(trainer):
            _remove_guard(network)
        for path in filter(Path.exists, [trainer.last, trainer.best] if self.handle.method_spec else []):
            strip_optimizer(path, updates={"model": _remove_guard(torch_safe_load(path)[0]["model"])})


class YOLOAdapter(Adapter):
    """Attaches the current network of a `YOLO` or `RTDETR` object, and the networks that its trainers build."""

    def __init__(self, yolo: Any, network_adapter: Any) -> None:
        super().__init__(yolo, network_adapter.handle)
        self.callbacks = Callbacks(self.handle, network_adapter.options)

    def install_hooks(self) -> None:
        super().install_hooks()
        yolo, is_training = self.model, getattr(self.model.trainer, "stop", True) is False
        self.patches.set_attribute(yolo, "__deepcopy__", None)  # Otherwise `__getattr__` finds the network's.
        self.callbacks.attach_network(yolo.model)
        if is_training:
            self.callbacks.on_train_start(yolo.trainer)
        for holder in [yolo, yolo.trainer][: 1 + is_training]:
            for event in EVENTS:
                holder.callbacks[event] = [getattr(self.callbacks, event), *holder.callbacks.get(event, ())]

    def remove_hooks(self) -> None:
        super().remove_hooks()
        yolo = self.model
        for network in [yolo.model, *map(_remove_guard, _get_networks(yolo.trainer))]:
            detach(network)
        for holder in filter(None, [yolo, yolo.trainer]):
            for event in holder.callbacks.keys() & EVENTS:
                callback = getattr(self.callbacks, event)
                holder.callbacks[event] = [other for other in holder.callbacks[event] if other != callback]


def train_attached(train: Callable[..., Any], yolo: Any, trainer: Any = None, **kwargs: Any) -> Any:
    """Wrap `YOLO.train`, which builds a new network, so that it keeps the method of `yolo` or of `yolo.model`."""
    adapter, network_adapter = _get_adapters(yolo)
    is_temporary = network_adapter is not None and network_adapter.handle is not getattr(
        adapter, "handle", None
    )
    if is_temporary:
        detach(yolo)
        (adapter := YOLOAdapter(yolo, network_adapter)).install_hooks()
    if adapter is None:
        return train(yolo, trainer, **kwargs)
    if isinstance(base := trainer or yolo.task_map[yolo.task]["trainer"], type):
        trainer = type(base.__name__, (ResumeMixin, base), {})
    try:
        return train(yolo, trainer, **kwargs)
    finally:
        if _get_adapters(yolo)[0] is adapter:
            # Training replaces the network with the plain one that it saved.
            if is_temporary:
                adapter.remove_hooks()
            adapter.callbacks.attach_network(yolo.model)


def tune_unless_attached(tune: Callable[..., Any], yolo: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap `YOLO.tune`, so that it raises if `yolo` or `yolo.model` is attached."""
    if any(_get_adapters(yolo)):
        raise InputError("tune() trains in subprocesses, which would run without the method. Detach first.")
    return tune(yolo, *args, **kwargs)


def _get_adapters(yolo: Any) -> list[Any]:
    """Return the adapters of `yolo` and of its network, each of which may be None."""
    return [get_adapter(x) if isinstance(x, torch.nn.Module) else None for x in (yolo, yolo.model)]


def _get_networks(trainer: Any) -> list[Any]:
    """Return the trained network and its EMA, or an empty list before the trainer has built them."""
    models = [unwrap_model(trainer.model), trainer.ema.ema] if getattr(trainer, "ema", None) else []
    return [getattr(model, "student_model", model) for model in models]


def _remove_guard(network: Any) -> Any:
    for name in [name for name in dir(network) if name.startswith((GUARD_PREFIX, STATE_ATTRIBUTE))]:
        delattr(network, name)
    return network
