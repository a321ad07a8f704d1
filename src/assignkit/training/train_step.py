"""One training step: a model, its method's loss, the optimizers and the EMA weights."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from math import inf
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, distributed, nn

from assignkit.data.loader import Batch
from assignkit.errors import InputError
from assignkit.methods import Loss
from assignkit.models import Detector
from assignkit.ops import use_backend
from assignkit.runs.config import Config
from assignkit.runs.device import create_autocast, select_dtype, supports_graphs
from assignkit.structures import Scene
from assignkit.training.graph_runner import GraphError, GraphRunner
from assignkit.training.loss_scaler import LossScaler
from assignkit.training.optimizer import (
    Schedule,
    WeightEma,
    compute_schedule,
    create_optimizers,
    get_mutable_buffers,
    get_parameters,
    initialize_optimizer_state,
    is_loss_optimizer_capturable,
    load_optimizer_state,
)
from assignkit.training.snapshot import Snapshot, copy_from_flat, view_flat
from assignkit.training.train_metrics import Scalars, StepResult, compute_assignment_statistics, prefix_report


class _Objective(nn.Module):
    """A model and its loss as one module, so that DDP also synchronizes the method's own parameters."""

    def __init__(self, model: Detector, loss: Loss, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.loss, self._dtype = model, loss, dtype
        self.scenes: dict[str, Scene] = {}

    def forward(self, batch: Batch, progress: float | Tensor) -> dict[str, Tensor]:
        try:
            with create_autocast(batch.images.device, self._dtype):
                self.scenes = self.model(
                    batch.images, batch.image_size, batch.objects, progress, batch.proposals
                )
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError(
                "A BatchNorm layer of the backbone got a 1x1 feature map of a single image, and cannot compute "
                f"batch statistics (input shape {tuple(batch.images.shape)}). "
                "Raise batch_size to 2 images per process, or raise size."
            ) from error
        return self.loss.compute_stage_terms(self.scenes)


class TrainStep:
    """The training state and the step that updates it, replayed as a CUDA graph where that is possible.

    Args:
        log: Receives the reason if the step falls back from graph replay to eager execution.

    Attributes:
        graph_runner: None if the step runs eagerly.
    """

    def __init__(
        self,
        config: Config,
        model: Detector,
        loss: Loss,
        accelerator: Accelerator,
        log: Callable[[str], None] = print,
    ) -> None:
        self._optim_config, self._device, self._log = config.optim, accelerator.device, log
        self._process_count = accelerator.num_processes
        # Precision is handled here and not by accelerate, which fixes it for the lifetime of the process.
        self.dtype = select_dtype(config.precision, self._device)
        self._scaler = LossScaler(self._device) if self.dtype == torch.float16 else None
        self._objective = self._ddp_objective = _Objective(model, loss, self.dtype).to(self._device).train()
        self._optimizers = create_optimizers(config, model, loss)
        is_capturable = is_loss_optimizer_capturable(self._optimizers.get("loss_optimizer"))
        is_static = model.has_static_shapes and loss.has_static_shapes and is_capturable
        if not is_static:  # DDP communicates from hooks inside the backward pass, which is not captured.
            self._ddp_objective = accelerator.prepare_model(self._objective)
        elif self._process_count > 1:
            broadcast(self._objective.state_dict())
        self._reduction_buffer = torch.empty(0, device=self._device)
        self._model_buffers = get_mutable_buffers(model)
        self.ema = WeightEma(model)
        self.model, self.loss = model, loss
        self.graph_runner: GraphRunner | None = None
        self._has_fallen_back = False
        if is_static and config.cuda_graph and supports_graphs(self._device):
            for optimizer in self._optimizers.values():
                initialize_optimizer_state(optimizer)
            # Without a reference cycle, the graphs' memory is freed with this object.
            self.graph_runner = GraphRunner(weakref.proxy(self), model.get_grid, self._device)

    def run(self, batch: Batch, step: int, progress: float, *, with_statistics: bool = False) -> StepResult:
        """Train on `batch`, whose objects are on the CPU. A replayed step returns before the device finishes it.

        Args:
            step: The index of the step, from 0.
            progress: The fraction of the budget that is used.
            with_statistics: Also compute statistics of the assignment, which costs a second assignment.
        """
        schedule, object_count = (
            compute_schedule(self._optim_config, step, progress),
            sum(batch.objects.counts),
        )
        if self.graph_runner is not None:
            try:
                return StepResult(
                    self.graph_runner.run(batch, schedule, with_statistics=with_statistics), object_count
                )
            except GraphError as error:
                self._log(f"CUDA graph disabled: {error}. Training continues eagerly on the torch backend.")
            self.graph_runner, self._has_fallen_back, self._objective.scenes = None, True, {}
        with use_backend("torch") if self._has_fallen_back else nullcontext():
            metrics, scenes = self.compute_step(batch.to(self._device), schedule)
            statistics = [self.compute_statistics(scenes)] if with_statistics and metrics.is_finite() else []
        return StepResult([metrics, *statistics], object_count)

    def compute_step(self, batch: Batch, schedule: Schedule) -> tuple[Scalars, dict[str, Scene]]:
        """Run forward, backward and the update. If a loss or a gradient is not finite, the state is unchanged.

        If `schedule` holds floats, finiteness is checked on the CPU. If it holds tensors, the step never synchronizes:
        the update always runs, and a non-finite step is rolled back on the device.

        Returns:
            The loss terms, gradient norms and loss report, and the scene of each stage.
        """
        is_static = isinstance(schedule.progress, Tensor)
        snapshot = Snapshot(self.get_state_tensors() if is_static else self._model_buffers)
        loss_buffers = [] if is_static else self._clone_loss_buffers()
        self._objective.zero_grad()
        losses = self._ddp_objective(batch, schedule.progress)
        scenes, self._objective.scenes = self._objective.scenes, {}
        terms = torch.stack(list(losses.values()))
        (terms.sum() if self._scaler is None else terms.sum() * self._scaler.scale).backward()
        terms = terms.detach()
        if self._process_count > 1:
            self._average_over_processes(terms)
        metrics = dict(zip((f"loss.{name}" for name in losses), terms, strict=True))
        metrics |= {
            f"norm.{name}": self._clip_gradients(optimizer) for name, optimizer in self._optimizers.items()
        }
        is_finite = Scalars.stack(metrics, self._device).values.isfinite().all()
        if is_static:
            self._update(schedule)
            snapshot.restore(unless=is_finite)
        elif is_finite:
            self._update(schedule)
        else:
            snapshot.restore()
            self._restore_loss_buffers(loss_buffers)
        if self._scaler is not None:
            self._scaler.update(is_finite)
        self._objective.zero_grad()
        return Scalars.stack(metrics | prefix_report(self.loss.report), self._device), scenes

    def compute_statistics(self, scenes: Mapping[str, Scene]) -> Scalars:
        """Return the statistics of the assignment of `scenes`, without changing the loss's buffers."""
        loss_buffers = self._clone_loss_buffers()
        statistics = compute_assignment_statistics(self.loss, scenes)
        self._restore_loss_buffers(loss_buffers)
        return Scalars.stack(statistics, self._device)

    def get_state_tensors(self) -> list[Tensor]:
        """Return every tensor that a step changes."""
        tensors = [*self._model_buffers, *self.loss.buffers(), *self.ema.tensors]
        for optimizer in self._optimizers.values():
            tensors += get_parameters(optimizer)
            tensors += [x for state in optimizer.state.values() for x in state.values() if x is not None]
        return tensors + ([self._scaler.scale, self._scaler.finite_step_count] if self._scaler else [])

    def _clone_loss_buffers(self) -> list[Tensor]:
        """Return copies of the loss's buffers. Unlike a `Snapshot`, this supports a loss that rebinds its buffers."""
        return [buffer.clone() for buffer in self.loss.buffers()]

    @torch.no_grad()
    def _restore_loss_buffers(self, saved: list[Tensor]) -> None:
        for buffer, value in zip(self.loss.buffers(), saved, strict=True):
            buffer.copy_(value)

    def _average_over_processes(self, terms: Tensor) -> None:
        """Average the loss `terms` in place with one all-reduce, which includes the gradients if DDP is not used."""
        parameters = self._objective.parameters() if self._ddp_objective is self._objective else ()
        views = [terms, *(view_flat(p.grad) for p in parameters if p.grad is not None)]
        # One persistent buffer, because each graph keeps the arguments of its collectives alive.
        flat = torch.cat(views, out=self._reduction_buffer.resize_(sum(map(len, views))))
        distributed.all_reduce(flat)
        copy_from_flat(flat.div_(self._process_count), views)

    def _clip_gradients(self, optimizer: torch.optim.Optimizer) -> Tensor:
        """Unscale and clip the gradients of `optimizer` alone, and return their norm before clipping."""
        parameters = [parameter for parameter in get_parameters(optimizer) if parameter.grad is not None]
        if self._scaler is not None and parameters:
            torch._foreach_mul_(
                [p.grad for p in parameters if p.grad is not None], self._scaler.scale.reciprocal()
            )
        return nn.utils.clip_grad_norm_(parameters, self._optim_config.clip or inf).to(self._device)

    def _update(self, schedule: Schedule) -> None:
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * schedule.lr_factor
            optimizer.step()
        self.ema.update(schedule.ema_weight)

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint entries. "scaler" is empty unless the precision is float16."""
        return {
            "objective": self._objective.state_dict(),
            "average": self.ema.model.state_dict(),
            **{name: optimizer.state_dict() for name, optimizer in self._optimizers.items()},
            "scaler": {} if self._scaler is None else self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a checkpoint from any device. Call it before the first step, which captures tensor addresses."""
        self._objective.load_state_dict(state["objective"])
        self.ema.model.load_state_dict(state["average"])
        for name, optimizer in self._optimizers.items():
            load_optimizer_state(optimizer, state[name])
            if self.graph_runner is not None:
                initialize_optimizer_state(optimizer)
        if self._scaler is not None and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
