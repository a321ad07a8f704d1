"""Optimizes a method's learned state inside a training loop whose optimizer may not hold it."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import distributed, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from assignkit.errors import InputError
from assignkit.losses.distributed import all_reduce_mean
from assignkit.methods.base import Loss

LEARNING_RATE = 1e-3

# The optimizers that wait for a step, with the ids of their model's parameters.
_pending: "WeakKeyDictionary[LossOptimizer, set[int]]" = WeakKeyDictionary()


class LossOptimizer:
    """Updates the parameters of `loss` immediately before the model's optimizer steps.

    It uses `loss.create_optimizer()` unless that is None. Otherwise it leaves the update to the model's optimizer if
    that optimizer holds the parameters, and else uses Adam, which is invariant to a loss scale.
    """

    def __init__(self, loss: Loss) -> None:
        self.loss, self._is_broadcast = loss, False
        self._parameters = [parameter for parameter in loss.parameters() if parameter.requires_grad]
        self._optimizer = loss.create_optimizer()
        self._has_method_optimizer = self._optimizer is not None
        if self._parameters and not self._has_method_optimizer:
            self._optimizer = torch.optim.Adam(self._parameters, LEARNING_RATE)

    def register_step(self, model: nn.Module, device: torch.device) -> None:
        """Schedule an update for the next optimizer step of `model`. Call it in each training forward pass."""
        self.loss.to(device)
        states = () if self._optimizer is None else self._optimizer.state.values()
        if any(x.device != device for state in states for x in state.values() if getattr(x, "ndim", 0)):
            self.load_state_dict(self.state_dict())  # moves the moments to the parameters' device
        if not self._is_broadcast and _is_distributed():
            for value in self.loss.state_dict().values():
                distributed.broadcast(value, 0)
            self._is_broadcast = True
        if self._parameters:
            _register_global_hook()
            _pending[self] = set(map(id, model.parameters())) - set(map(id, self._parameters))

    def step(self, optimized_ids: set[int]) -> None:
        """Update the parameters. `optimized_ids` are the ids of the parameters in the model's optimizer."""
        assert self._optimizer is not None
        if _is_distributed():  # DistributedDataParallel may not contain these parameters.
            gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in self._parameters]
            mean = all_reduce_mean(nn.utils.parameters_to_vector(gradients))
            for x, gradient in zip(self._parameters, mean.split([x.numel() for x in gradients]), strict=True):
                x.grad = gradient.view_as(x).to(x.dtype)
        if self._has_method_optimizer or not optimized_ids.issuperset(map(id, self._parameters)):
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.nan_to_num_(0, 0, 0)  # left by a step that overflowed
            self._optimizer.step()
            self._optimizer.zero_grad()  # The model's optimizer then skips them.

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss.state_dict(), "optimizer": self._optimizer and self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        actual, expected = (
            {name: tuple(x.shape) for name, x in tensors.items()}
            for tensors in (state["loss"], self.loss.state_dict())
        )
        if actual != expected:
            raise InputError(
                f"The state is of another method or class count: expected {expected}, got {actual}."
            )
        self.loss.load_state_dict(state["loss"])
        if self._optimizer is not None:
            self._optimizer.load_state_dict(state["optimizer"])


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


@cache
def _register_global_hook() -> None:
    register_optimizer_step_pre_hook(_step_pending)


def _step_pending(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for loss_optimizer, model_ids in list(_pending.items()):
        optimized_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not optimized_ids.isdisjoint(model_ids):
            del _pending[loss_optimizer]
            loss_optimizer.step(optimized_ids)
