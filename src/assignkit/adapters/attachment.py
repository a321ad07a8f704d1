"""The handle that `attach` returns."""

from operator import attrgetter
from typing import Any

from assignkit.adapters.stage import Stage
from assignkit.errors import InputError


class Attachment:
    """The state of the assignment inside a framework's model.

    `scene`, `assignment`, `objects`, `unassigned` and `loss` are those of the first `Stage`.

    Attributes:
        stages: Each detector stage with its own assigner, by name.
        progress: The completed fraction of training, from 0 to 1, for methods with a schedule. A framework's
            trainer sets it. In a custom loop, set it before each step.
        allow_method_change: Set it to resume a checkpoint that was trained with another method.
    """

    scene = property(attrgetter("first_stage.scene"))
    assignment = property(attrgetter("first_stage.assignment"))
    objects = property(attrgetter("first_stage.objects"))
    unassigned = property(attrgetter("first_stage.unassigned"))
    loss = property(attrgetter("first_stage.loss"))

    def __init__(self, stages: dict[str, Stage]) -> None:
        self.stages = stages
        self.progress: float | None = None
        self.allow_method_change = False
        self.has_warned = False

    @property
    def first_stage(self) -> Stage:
        return next(iter(self.stages.values()))

    @property
    def method_spec(self) -> str:
        """The methods and their options as checkpoints store them. Empty if all assigners are native."""
        return ", ".join(f"{name}={stage.spec}" for name, stage in self.stages.items() if stage.name)

    def check_resumed_method(self, saved_spec: str) -> None:
        """Raise unless the `method_spec` of the checkpoint that is being resumed equals `self.method_spec`."""
        if saved_spec != self.method_spec and not self.allow_method_change:
            raise InputError(
                f"The checkpoint was trained with {saved_spec or 'no method'}, but "
                f"{self.method_spec or 'no method'} is attached. Attach the same method and options to resume, "
                "or set allow_method_change = True on the handle that assignkit's attach returns."
            )

    def update_from(self, other: "Attachment") -> "Attachment":
        """Take the stages of `other`, but keep each equal stage with its counts and learned state. Return `self`."""
        self.has_warned = other.has_warned
        get_key = attrgetter("spec", "is_observer", "loss.method", "loss.num_classes")
        for name, stage in other.stages.items():
            if name not in self.stages or get_key(self.stages[name]) != get_key(stage):
                self.stages[name] = stage
        return self

    def reset(self) -> None:
        """Set the counts of every stage to zero."""
        for stage in self.stages.values():
            stage.reset()

    def state_dict(self) -> dict[str, Any]:
        """Return the loss state and the optimizer state of each stage with learned state, by stage name."""
        return {name: stage.optimizer.state_dict() for name, stage in self.stages.items() if stage.optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        optimizers = {name: stage.optimizer for name, stage in self.stages.items() if stage.optimizer}
        if state.keys() != optimizers.keys():
            raise InputError(f"Expected learned state for the stages {list(optimizers)}, got {list(state)}.")
        for name, optimizer in optimizers.items():
            optimizer.load_state_dict(state[name])

    def __repr__(self) -> str:
        return "Attachment(" + "; ".join(f"{name}: {stage}" for name, stage in self.stages.items()) + ")"
