"""The optimizers, their schedule, and the exponential moving average (EMA) of the weights."""

import warnings
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from assignkit.methods import Loss
from assignkit.models import Detector
from assignkit.runs.config import Config, OptimConfig
from assignkit.runs.device import supports_graphs
from assignkit.training.muon import Muon

_MAX_WARMUP_FRACTION = 0.1  # of the budget
_EMA_RAMP_STEPS = 300
_KERNEL_OPTIONS = ("foreach", "fused", "capturable")


class Schedule(NamedTuple):
    """The values that change from step to step: floats, or 0-d device tensors in a graph.

    Attributes:
        progress: The fraction of the run that is done.
        lr_factor: The fraction of each parameter group's `peak_lr`.
        ema_weight: The weight of the new parameters in the EMA: 1 - decay.
    """

    progress: float | Tensor
    lr_factor: float | Tensor
    ema_weight: float | Tensor


def create_optimizers(config: Config, model: Detector, loss: Loss) -> dict[str, torch.optim.Optimizer]:
    """Return "optimizer", and "loss_optimizer" if the loss creates one. Each parameter group has a `peak_lr`."""
    loss_optimizer = loss.create_optimizer()
    if loss_optimizer is None:
        return {"optimizer": _create_optimizer(config, model, loss.parameters())}
    for group in loss_optimizer.param_groups:
        group["peak_lr"] = group["lr"]
    if is_loss_optimizer_capturable(loss_optimizer) and supports_graphs(next(model.parameters()).device):
        for options in (loss_optimizer.defaults, *loss_optimizer.param_groups):
            options.update(fused=True, foreach=False)
    loss_optimizer_parameters = {
        parameter for group in loss_optimizer.param_groups for parameter in group["params"]
    }
    other_parameters = [
        parameter for parameter in loss.parameters() if parameter not in loss_optimizer_parameters
    ]
    return {"optimizer": _create_optimizer(config, model, other_parameters), "loss_optimizer": loss_optimizer}


def is_loss_optimizer_capturable(optimizer: torch.optim.Optimizer | None) -> bool:
    """Return whether a CUDA graph can replay a result of `Loss.create_optimizer`: None, or a fused Adam or AdamW."""
    return optimizer is None or type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)


def _create_optimizer(
    config: Config, model: Detector, method_parameters: Iterable[nn.Parameter]
) -> torch.optim.Optimizer:
    optim = config.optim
    pretrained_parameters = set(model.backbone.parameters()) if config.network.pretrained else set()
    output_parameters = set(model.output_layers.parameters())
    lr_factors = dict.fromkeys(output_parameters, optim.output_lr) | dict.fromkeys(
        pretrained_parameters, optim.backbone_lr
    )
    lr_factors |= model.get_lr_factors()
    grouped_parameters: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            is_matrix = parameter.ndim > 1
            # A depthwise filter mixes no channels, so its rows have no reason to be orthogonal.
            is_hidden = is_matrix and min(parameter.shape[:2]) > 1 and parameter not in output_parameters
            key = lr_factors.get(parameter, 1.0), optim.weight_decay * is_matrix, is_hidden
            grouped_parameters.setdefault(key, []).append(parameter)
    for parameter in method_parameters:
        if parameter.requires_grad:
            grouped_parameters.setdefault((optim.method_lr, 0.0, False), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {
            "params": group,
            "lr": 0.0,
            "peak_lr": optim.lr * factor,
            "weight_decay": decay,
            "orthogonal": is_hidden,
        }
        for (factor, decay, is_hidden), group in grouped_parameters.items()
    ]
    fused = supports_graphs(next(model.parameters()).device)  # Only fused kernels take a tensor as `lr`.
    if optim.name == "muon":
        return Muon(groups, momentum=optim.momentum, fused=fused)
    if optim.name == "adamw":
        betas = optim.momentum, optim.beta2
        return torch.optim.AdamW(groups, betas=betas, foreach=not fused, fused=fused)
    return torch.optim.SGD(groups, momentum=optim.momentum, foreach=not fused, fused=fused)


def get_parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    """Return the parameters of all groups of `optimizer`."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def initialize_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Allocate the zero state that `optimizer` would create at its first step, which a graph cannot do."""
    missing = [parameter for parameter in get_parameters(optimizer) if not optimizer.state.get(parameter)]
    for parameter in missing:
        parameter.grad = torch.zeros_like(parameter)
    for group in optimizer.param_groups:
        group.update({"lr": 0.0, "capturable": True} if "capturable" in group else {"lr": 0.0})
    with warnings.catch_warnings(action="ignore"):  # AdamW warns once that this step is not captured.
        optimizer.step()
    optimizer.zero_grad()
    for parameter in missing:
        for value in optimizer.state.get(parameter, {}).values():
            value.zero_()


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load `state`, but keep the kernel options of `optimizer`: the checkpoint may be from another device."""
    options = {name: optimizer.defaults[name] for name in _KERNEL_OPTIONS if name in optimizer.defaults}
    optimizer.load_state_dict(state | {"param_groups": [group | options for group in state["param_groups"]]})
    for parameter, values in optimizer.state.items():  # Fused kernels require the parameter's strides.
        for name, value in values.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                values[name] = torch.empty_like(parameter).copy_(value)


def compute_schedule(optim: OptimConfig, step: int, progress: float) -> Schedule:
    """Return the schedule for `step`, counted from 0, at `progress` from 0 to 1.

    The EMA window grows by 1/20 per step in the first 300 steps, in which the weights change fast, and by 1/4 per
    step afterwards. Such a long window reduces overfitting on a dataset of a few hundred images.
    """
    warmup = min(1.0, max((step + 1) / (optim.warmup_steps + 1), progress / _MAX_WARMUP_FRACTION))
    decay = (
        0.1 ** sum(progress >= milestone for milestone in optim.drops)
        if optim.schedule == "steps"
        else 1 - progress
    )
    window = min(step, _EMA_RAMP_STEPS) / 20 + max(0, step - _EMA_RAMP_STEPS) / 4
    return Schedule(float(progress), warmup * decay, 1 - min(optim.average, window / (window + 1)))


def get_mutable_buffers(model: nn.Module) -> list[Tensor]:
    """Return the persistent buffers of the submodules in training mode, such as BatchNorm's statistics."""
    persistent = set(model.state_dict(keep_vars=True).values())
    modules = [module for module in model.modules() if module.training]
    return [buffer for module in modules for buffer in module.buffers(recurse=False) if buffer in persistent]


class WeightEma[M: nn.Module]:
    """An EMA of a model's parameters and buffers.

    timm's `ModelEmaV3` takes 3.7 times as long on a CPU, because it also averages frozen tensors and builds two
    state dicts at each step (benchmarks/optimizers.py).

    Attributes:
        model: A copy of the model that holds the EMA.
        tensors: The tensors of `model` that `update` changes, which exclude frozen parameters.
    """

    def __init__(self, model: M) -> None:
        mutable: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        mutable += [buffer for buffer in get_mutable_buffers(model) if buffer.is_floating_point()]
        self.model, self.tensors = deepcopy((model, mutable))
        self.model.eval().requires_grad_(False)
        self._model_tensors = mutable

    @torch.no_grad()
    def update(self, weight: float | Tensor) -> None:
        """Move the EMA towards the model by `weight`."""
        if isinstance(weight, Tensor):  # `_foreach_lerp_` would launch one kernel for each tensor.
            differences = torch._foreach_sub(self._model_tensors, self.tensors)
            torch._foreach_mul_(differences, weight)
            torch._foreach_add_(self.tensors, differences)
        else:
            torch._foreach_lerp_(self.tensors, self._model_tensors, weight)
