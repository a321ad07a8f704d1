"""Connects a `Trainer` to its model's handle: the progress, the logs and the checkpoints."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from assignkit.adapters.patching import Adapter
from assignkit.errors import InputError


class AttachTheMethodBeforeResuming:
    """A checkpoint marker. Resuming without `attach` makes `torch.load` reject it, with this name in the error.

    An instance in the scheduler's state stores the run's method. Finished weights do not contain it.
    """

    def __init__(self, method_spec: str) -> None:
        self.method_spec = method_spec


class AssignmentCallback(TrainerCallback):
    """Sets `progress`, logs the statistics and checks a resumed run's method."""

    def __init__(self) -> None:
        torch.serialization.add_safe_globals([AttachTheMethodBeforeResuming])  # This callback checks it.

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        adapter, attributes = _get_criterion(kwargs["model"]), getattr(kwargs["lr_scheduler"], "__dict__", {})
        saved_spec = getattr(attributes.pop("assignkit", None), "method_spec", "")
        if adapter is None:
            if saved_spec and state.global_step:
                raise InputError(f"The checkpoint was trained with {saved_spec}. Call ak.attach to resume.")
            return
        if state.global_step:
            adapter.handle.check_resumed_method(saved_spec)
        if adapter.handle.method_spec:
            attributes["assignkit"] = AttachTheMethodBeforeResuming(adapter.handle.method_spec)
        adapter.handle.first_stage.collect_statistics()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (adapter := _get_criterion(kwargs["model"])) is not None:
            adapter.handle.progress = min(1.0, state.global_step / state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if (adapter := _get_criterion(kwargs["model"])) is not None and "loss" in logs:
            statistics = adapter.handle.first_stage.collect_statistics()
            logs.update(statistics)
            state.log_history[-1].update(statistics)


def _get_criterion(model: Any) -> Adapter | None:
    criterion = vars(model).get("_loss_function")
    return criterion if isinstance(criterion, Adapter) else None


def unwrap_trainer(model: Any) -> Any:
    """Return the model of a `Trainer`, and anything else unchanged."""
    if not isinstance(model, Trainer):
        return model
    if model.model_init is not None:
        raise InputError("This Trainer builds a new model for each run. Attach inside its model_init.")
    return model.model


def train_with_callback(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap `Trainer.train` to add `AssignmentCallback`, which changes nothing for a model that is not attached."""
    callbacks = trainer.callback_handler.callbacks
    if not any(isinstance(callback, AssignmentCallback) for callback in callbacks):
        callbacks.insert(0, AssignmentCallback())  # before those that report the logs
    return train(trainer, *args, **kwargs)
