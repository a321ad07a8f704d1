"""Checks a method's declared requirements against what a framework's head provides."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, cast

from assignkit.adapters.stage import Stage
from assignkit.errors import InputError, create_unknown_name_error
from assignkit.methods import Assigner, Loss, create_assigner, create_method
from assignkit.options import parse_name_and_options


@dataclass(frozen=True)
class AttachOptions:
    """The arguments of `attach` for one stage."""

    method: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    loss: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.method, str | None):
            raise InputError(f"A method is attached by its name (see ak.register), got {self.method!r}.")
        if self.loss not in (None, "host", "method"):
            raise create_unknown_name_error("loss", self.loss, ["host", "method"])

    @classmethod
    def parse(cls, method: str | None, options: Mapping[str, Any]) -> "AttachOptions":
        """Separate the keyword `loss` from the method's options."""
        return cls(method, {key: x for key, x in options.items() if key != "loss"}, options.get("loss"))

    def split(self, second_stage: str) -> tuple["AttachOptions", "AttachOptions"]:
        """Return the options of two stages. `second_stage` is the option that names the second stage's method."""
        options = dict(self.options)
        second = AttachOptions(options.pop(second_stage, None))
        return AttachOptions(self.method, options, self.loss), second


NATIVE = AttachOptions()


@dataclass(frozen=True)
class HeadSpec:
    """What a framework's head provides to a method.

    Attributes:
        title: Its name in error messages.
        native_method, native_options: The registered method that equals the framework's assigner.
        native_assigner: The framework's exact assigner, if `native_method` only approximates it.
        loss_options: Options of a method's loss that the adapter applies to the framework's loss.
        has_features: A method can transform the FPN features before the head.
        is_oriented: The head predicts oriented boxes.
        fixed_loss_reason: Why the head's loss cannot be replaced, or None if it can.
    """

    title: str
    num_classes: int
    native_method: str = "maxiou"
    native_options: Mapping[str, Any] = field(default_factory=dict)
    native_assigner: Assigner | None = None
    loss_options: frozenset[str] = frozenset()
    has_grid: bool = True
    has_predictions: bool = True
    has_features: bool = False
    is_rpn: bool = False
    is_oriented: bool = False
    fixed_loss_reason: str | None = None


def create_stage(head: HeadSpec, requested: AttachOptions = NATIVE) -> Stage:
    """Return the stage that runs `requested` on `head`, or raise `InputError` if they are incompatible."""
    name, defaults = requested.method or head.native_method, head.native_options
    if requested.method is None and not requested.options and requested.loss != "method":
        return Stage(None, Loss(head.native_assigner or create_assigner(name, **defaults), head.num_classes))
    if requested.method is not None:
        defaults = create_assigner(name, **requested.options).rpn_defaults if head.is_rpn else {}
    method = create_method(name, **{"min_positives": 0, **defaults, **requested.options})
    assigner, loss = cast(Assigner, method.assigner), cast(Loss, method.make_loss(head.num_classes))
    reasons = {
        "it is soft": assigner.soft,
        "it has a weighting": method.weighting is not None,
        "it has learned state": any(parameter.requires_grad for parameter in loss.parameters()),
        "of loss='method'": requested.loss == "method",
    }
    reason = next(filter(reasons.get, reasons), None)
    fixed = head.fixed_loss_reason or (requested.loss == "host" and "loss='host' keeps the framework's")
    given = {*requested.options, *parse_name_and_options(name)[1]}
    unused = ", ".join(sorted(given.intersection(assigner.loss_options) - head.loss_options))
    hint = "" if head.fixed_loss_reason else " Pass loss='method' to train with it."
    for is_incompatible, problem in [
        (head.is_oriented and not assigner.supports_oriented, "It takes only upright boxes."),
        (assigner.requires_grid and not head.has_grid, "It requires a Grid of priors."),
        (assigner.requires_predictions and not head.has_predictions, "It reads predictions."),
        (method.transform and not head.has_features, "It transforms the FPN features, which are hidden."),
        (reason and fixed, f"It requires its own loss because {reason}, but {fixed}."),
        (unused and not reason, f"The option {unused} belongs to its own loss, which is unused.{hint}"),
    ]:
        if is_incompatible:
            raise InputError(f"{method.name} cannot be attached to {head.title}. {problem}")
    changed = {x.name: value for x in fields(assigner) if (value := getattr(assigner, x.name)) != x.default}
    changed |= {"weighting": requested.options.get("weighting"), "loss": "method"} if reason else {}
    arguments = ", ".join(f"{key}={value!r}" for key, value in changed.items())
    return Stage(method.name, loss, reason is not None, f"{method.name}({arguments})")
