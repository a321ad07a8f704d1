"""A detector stage with its own assigner: its method, its last result and its statistics."""

import re
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from assignkit.errors import InputError
from assignkit.losses.distributed import disable_all_reduce
from assignkit.methods import Loss
from assignkit.methods.loss_optimizer import LossOptimizer
from assignkit.structures import Assignment, Scene

_PROGRESS_HINT = "set `progress`, from 0 to 1, on the handle that attach returned, before each step"


@dataclass(eq=False, repr=False)
class Stage:
    """A detector stage with its own assigner, such as a dense head or the RoI head.

    Attributes:
        name: The method's name, or None for the framework's assignment algorithm.
        loss: The method's loss module, which holds its learned state. `loss.assign` is the assigner.
        replaces_loss: Whether `loss` trains the model in place of the framework's loss.
        spec: The method with its non-default options.
        is_observer: Whether the framework's own assigner runs, and its result is only recorded.
        assignment: The result of the last step, without gradient, or None before the first.
        objects: The number of objects that this process has seen in training mode.
    """

    name: str | None
    loss: Loss
    replaces_loss: bool = False
    spec: str = ""
    is_observer: bool = False
    assignment: Assignment | None = None

    def __post_init__(self) -> None:
        self.optimizer = LossOptimizer(self.loss) if self.loss.state_dict() else None
        self.reset()

    def reset(self) -> None:
        """Set the counts to zero."""
        self.objects = 0
        # assigned objects, positives, objects with a fallback
        self._counts = torch.zeros(3, dtype=torch.int64)
        self._logged_counts = [0] * 4

    @property
    def scene(self) -> Scene | None:
        """The input of `assignment`."""
        return None if self.assignment is None else self.assignment.scene

    @property
    def unassigned(self) -> int:
        """The number of `objects` without a positive."""
        return self.objects - int(self._counts[0])

    @property
    def method_options(self) -> dict[str, Any]:
        """The options with which `attach` recreates the assigner of the method `name`."""
        assigner = self.loss.method
        defaults = {x.name: x.default for x in fields(assigner)} | assigner.train_defaults
        values = {x.name: getattr(assigner, x.name) for x in fields(assigner)}
        return {
            key: value
            for key, value in values.items()
            if value != (0 if key == "min_positives" else defaults[key])
            # With the framework's loss, `attach` takes only the loss option that `spec` names after "with".
            and (
                self.replaces_loss or key not in assigner.loss_options or self.spec.endswith(f" with {value}")
            )
        }

    @property
    def loss_arguments(self) -> dict[str, str]:
        """The `weighting` or `loss` argument with which `attach` recreates the loss, if it requires one."""
        if match := re.search(r"\bweighting='([^']+)'", self.spec):
            return {"weighting": match[1]}
        return {"loss": "method"} if self.replaces_loss and not self.loss.method.soft else {}

    def collect_statistics(self) -> dict[str, float]:
        """Return the positives per object, and the unassigned and fallback fractions, since the previous call."""
        previous, self._logged_counts = self._logged_counts, [self.objects, *self._counts.tolist()]
        objects, assigned, positives, rescued = map(int.__sub__, self._logged_counts, previous)
        totals = {"positives": positives, "unassigned": objects - assigned, "rescued": rescued}
        return {f"assign/{name}": total / max(1, objects) for name, total in totals.items()}

    def check_progress(self, progress: float | Tensor | None) -> None:
        """Raise or warn if the method has a schedule and `progress` is None."""
        method = self.loss.method
        if progress is None and method.requires_progress:
            raise InputError(f"{self.name} requires its schedule: {_PROGRESS_HINT}.")
        # If the method has `loss_options`, its schedule is assumed to affect only its loss.
        # SimOTA's schedule affects only its own loss, as `loss_options` declares.
        is_scheduled = method.uses_progress and (self.replaces_loss or not method.loss_options)
        if progress is None and is_scheduled:
            warnings.warn(f"{self.name} runs without its schedule: {_PROGRESS_HINT}.", stacklevel=2)

    def transform_features(self, levels: list[Tensor], progress: float | None) -> list[Tensor]:
        """Return the FPN features that the head receives in training, for a method with a `transform`."""
        self.check_progress(progress)
        return self.loss.method.transform(list(levels), progress)  # type: ignore[misc]

    def assign(self, scene: Scene, training: bool) -> Assignment:
        """Assign a scene without gradient, and record the result."""
        self.check_progress(scene.progress)
        if self.optimizer:
            self.loss.to(scene.device)
        return self.record_result(self.loss.assign(scene), training)

    def record_result(self, assignment: Assignment, training: bool) -> Assignment:
        """Keep `assignment` as the last result and return it. In `training`, count it without a synchronization."""
        self.assignment = assignment
        if training:
            objects, pairs = assignment.scene.objects, assignment.padded_pairs
            rescued = torch.zeros_like(positives := assignment.positives)
            if assignment.padded_rescued is not None:
                rescued.index_add_(0, pairs.owner, (assignment.padded_rescued & pairs.mask).long())
            counts = torch.stack([positives.sign(), positives, rescued.sign()]).sum(1)
            self._counts = counts + self._counts.to(counts.device)
            self.objects += len(objects) - (0 if objects.ignore_rows is None else len(objects.ignore_rows))
        return assignment

    def compute_loss_terms(self, scene: Scene, model: nn.Module) -> dict[str, Tensor]:
        """Return the method's loss for a scene with gradient, and record its assignment."""
        device, needs_gradient = scene.device, model.training and torch.is_grad_enabled()
        if self.optimizer and needs_gradient:
            self.optimizer.register_step(model, device)
        predictions = type(scene.predicted)(**tree_map_only(Tensor, Tensor.detach, vars(scene.predicted)))
        # The random state is restored, so that the loss draws the samples that were recorded.
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            self.assign(scene.replace(predictions=predictions), model.training)
        # In validation, processes have unequal batch counts, so a collective would deadlock.
        with nullcontext() if needs_gradient else disable_all_reduce():
            return self.loss.train(model.training)(scene)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"assignment": None}

    def __repr__(self) -> str:
        assigner = self.name or ("observed native assigner" if self.is_observer else "native assigner")
        loss = "the method's" if self.replaces_loss else "the framework's"
        return f"{assigner} with {loss} loss, {self.unassigned} of {self.objects} objects unassigned"
