"""The interface of a method, and the steps before and after its assignment algorithm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from assignkit.errors import InputError
from assignkit.losses import Positives, Term
from assignkit.losses.terms import reduce_terms
from assignkit.methods.verification import check_unique_priors, is_user_defined, verify_first_use
from assignkit.ops import compute_overlap_loss
from assignkit.ops.ignore_regions import find_ignored_priors
from assignkit.ops.min_positives import add_fallback_positives
from assignkit.ops.primitives import get_object_rows
from assignkit.options import NonNegativeInt, Options
from assignkit.structures import Assignment, Grid, Head, Pairs, Scene, Transform
from assignkit.structures.compile_utils import create_handle, run_eagerly


@dataclass(frozen=True, kw_only=True)
class Assigner(Options):
    """A method. Its fields are its options, and its class attributes declare its capabilities.

    A subclass overrides `assign`, and optionally `compute_loss_terms`, `create_state` and `head`.

    Args:
        min_positives: Give every object at least this many positives. 0 is the published algorithm.
    """

    min_positives: NonNegativeInt = 0

    model: ClassVar[str] = "fcos"  # the model that `train` uses by default
    train_defaults: ClassVar[dict[str, Any]] = {}  # option defaults that differ in training
    rpn_defaults: ClassVar[dict[str, Any]] = {}  # option defaults that differ in an R-CNN's RPN
    loss_options: ClassVar[tuple[str, ...]] = ()  # options that only the loss reads
    state_name: ClassVar[str] = "state"  # the attribute of the `Loss` that holds the result of `create_state`
    soft: ClassVar[bool] = False  # A prior may occur in several pairs.
    has_soft_targets: ClassVar[bool] = False  # The pairs' weights are targets, and not all 1.
    has_static_shapes: ClassVar[bool] = (
        True  # It respects padding and never synchronizes, so a graph can capture it.
    )
    requires_predictions: ClassVar[bool] = True  # `assign` reads `Scene.predictions`.
    requires_grid: ClassVar[bool] = True  # It accepts neither proposals nor queries.
    requires_progress: ClassVar[bool] = False  # `Scene.progress` must not be None.
    uses_progress: ClassVar[bool] = False  # It has a schedule, which is off without `Scene.progress`.
    supports_softmax: ClassVar[bool] = False  # It takes `Predictions.softmax`.
    supports_oriented: ClassVar[bool] = False  # It takes oriented boxes.
    supports_weighting: ClassVar[bool] = (
        True  # It is hard, and its terms include one `ClassTerm` and one `BoxTerm`.
    )
    scales_by_batch_size: ClassVar[bool] = False  # Its terms are multiplied by the batch size.

    @property
    def head(self) -> Head:
        """What the method requires of a dense head."""
        return Head()

    @property
    def transform(self) -> Transform | None:
        """The function that the method applies to the pyramid's features in training."""
        return None

    def assign(self, scene: Scene) -> Assignment:
        """Return the assignment. It runs without gradient, and a `Loss` passes its state as a second argument.

        `scene` has at least one object row, sorted by image, and neither ignore regions nor boxes without an area.
        """
        raise NotImplementedError

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        """Return the loss terms by name. The default is the focal loss and twice `compute_overlap_loss`.

        A soft method computes its weights here, under autograd, so its `positives` hold no pairs.
        """
        box_term = positives.create_box_term(positives.evaluate(compute_overlap_loss))
        return {"cls": positives.create_class_term(), "bbox": 2 * box_term}

    def create_state(self, num_classes: int) -> nn.Module | None:
        """Return the module with the method's learned state, if it has any."""
        return None

    @run_eagerly
    def __call__(self, scene: Scene, state: nn.Module | None = None) -> Assignment:
        """Assign `scene`, with `min_positives` and ignore regions. `state` is a result of `create_state`."""
        prepared, arguments = self.prepare_scene(scene), () if state is None else (state,)
        with torch.no_grad():
            assignment = (
                self.assign(prepared, *arguments)
                if len(prepared.objects)
                else create_empty_assignment(prepared)
            )
            return self.finalize_assignment(scene, assignment)

    def layers(self, scenes: Sequence[Scene]) -> list[Assignment]:
        """Return the assignment of each of `scenes`, such as a DETR's decoder layers."""
        return [self(scene) for scene in scenes]

    def prepare_scene(self, scene: Scene) -> Scene:
        """Validate `scene`, and return it as `assign` receives it."""
        _check_scene(scene)
        name, objects, anchors = type(self).__name__, scene.objects, self.head.anchors
        if scene.predictions is not None and scene.predictions.softmax and not self.supports_softmax:
            raise InputError(f"{name} is defined on sigmoid scores, but Predictions.softmax is set.")
        if objects.is_oriented and not self.supports_oriented:
            raise create_oriented_error(self)
        if self.requires_grid and not isinstance(scene.priors, Grid):
            raise InputError(f"{name} needs a Grid as Scene.priors, got {type(scene.priors).__name__}.")
        if self.requires_progress and scene.progress is None:
            raise InputError(
                f"{name} follows a schedule, but Scene.progress is None. Pass a value from 0 to 1."
            )
        objects.revalidate()
        if objects.was_modified and scene.predictions is not None:
            objects.check_labels(scene.predictions.num_classes)
        if objects.capacity is not None and not self.has_static_shapes:
            raise InputError(f"{name} does not accept padded Objects, as has_static_shapes is False.")
        verify_first_use(self, scene)
        if anchors is not None and isinstance(scene.priors, Grid) and scene.priors.anchors is None:
            scene = scene.replace(priors=scene.priors.with_default_anchors(anchors.scale))
        return (
            scene if (rows := get_object_rows(objects)) is None else scene.replace(objects=objects.take(rows))
        )

    def finalize_assignment(self, scene: Scene, assignment: Assignment) -> Assignment:
        """Apply `min_positives` and the ignore regions, and map the object indices back to those of `scene`."""
        if not assignment.soft and len(assignment.scene.objects):
            if is_user_defined(self):
                check_unique_priors(self, assignment)
            if self.min_positives:
                assignment = add_fallback_positives(
                    assignment, self.min_positives, has_soft_targets=self.has_soft_targets
                )
        if assignment.scene is scene:
            return assignment
        if (ignored := find_ignored_priors(scene)) is not None:
            own = assignment.ignored_mask
            assignment = assignment.replace(ignored=ignored if own is None else ignored | own)
        rows, candidates = scene.objects.assignable_rows, assignment.candidates
        return assignment.replace(
            scene=scene.replace(priors=assignment.scene.priors),
            pairs=_map_owners(assignment.padded_pairs, rows),
            candidates=None if candidates is None else _map_owners(candidates, rows),
        )


def create_oriented_error(options: Options) -> InputError:
    """Return the error for a method or a weighting that received oriented boxes, and does not support them."""
    names = " / ".join(options.registered_names) or type(options).__name__
    return InputError(
        f"{names} takes only upright boxes, but Objects.boxes is oriented. It was called as {options}."
    )


def _map_owners(pairs: Pairs, rows: Tensor | None) -> Pairs:
    if rows is None:
        return pairs
    return Pairs(rows[pairs.owner], pairs.prior, pairs.slot, pairs.mask if pairs.is_padded else None)


def _check_scene(scene: object) -> None:
    if not isinstance(scene, Scene):
        raise InputError(f"A method is called with a Scene, got {type(scene).__name__}.")
    if scene.is_validation_pending:
        scene.validate_fields()


def _is_tracing_padded(scene: object) -> bool:
    return (
        torch.compiler.is_dynamo_compiling()
        and isinstance(scene, Scene)
        and scene.objects.capacity is not None
    )


def create_empty_assignment(scene: Scene, ignored: Tensor | None = None) -> Assignment:
    """Return an assignment without pairs."""
    empty = scene.objects.labels[:0]
    return Assignment(scene, Pairs(empty, empty, empty), ignored=ignored)


class Loss(nn.Module):
    """A method's loss, which maps a `Scene` to a dict of weighted scalars. It holds the method's learned state.

    Attributes:
        report: Scalars about the last call, for logging. They are not part of the loss.
        handle: The reference to this module that a compiled graph takes as an input.
    """

    def __init__(self, method: Assigner, num_classes: int) -> None:
        super().__init__()
        if num_classes < 1:
            raise InputError(f"num_classes must be at least 1, got {num_classes}.")
        self.method, self.num_classes = method, num_classes
        self.report: dict[str, Tensor] = {}
        setattr(self, method.state_name, self._create_state())
        self.handle = create_handle(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"handle": create_handle(self)})

    def _create_state(self) -> nn.Module | None:
        return self.method.create_state(self.num_classes)

    @property
    def has_static_shapes(self) -> bool:
        """Whether it accepts padded objects and never synchronizes on the Triton backend, as graph capture needs."""
        return self.method.has_static_shapes

    def create_optimizer(self) -> torch.optim.Optimizer | None:
        """Return the optimizer of this module's parameters, or None if they belong in the model's."""
        return None

    def assign(self, scene: Scene) -> Assignment:
        """Return the positives and weights that this loss trains on."""
        return self.method(scene, getattr(self, self.method.state_name))

    def compute_terms(self, scene: Scene) -> dict[str, Tensor]:
        """Return the scalar terms of a validated `scene`."""
        if not self.method.soft:
            return self._reduce_assignment(self.assign(scene))
        return self._reduce_assignment(
            create_empty_assignment(self.method.prepare_scene(scene), find_ignored_priors(scene))
        )

    def _reduce_assignment(self, assignment: Assignment) -> dict[str, Tensor]:
        return reduce_terms(
            self.method.compute_loss_terms(Positives(assignment, getattr(self, self.method.state_name)))
        )

    def _validate_scene(self, scene: Scene) -> None:
        _check_scene(scene)
        if scene.predicted.num_classes != self.num_classes:
            raise InputError(
                f"This loss was made for {self.num_classes} classes, "
                f"but the predictions have {scene.predicted.num_classes}."
            )
        verify_first_use(self.method, scene, Loss)

    def forward(self, scene: Scene) -> dict[str, Tensor]:
        """Return the weighted scalar terms by name. On padded objects, `torch.compile` needs no graph break."""
        if _is_tracing_padded(scene):
            from assignkit.methods.compilation import call_loss_operator  # It imports the compiler.

            return call_loss_operator(self, scene)
        return self._forward_eager(scene)

    @run_eagerly
    def _forward_eager(self, scene: Scene) -> dict[str, Tensor]:
        self._validate_scene(scene)
        return self.compute_terms(scene)

    def layers(self, scenes: Sequence[Scene]) -> list[dict[str, Tensor]]:
        """Return the terms of each of `scenes`. A method that overrides `Assigner.layers` assigns them in one call."""
        if all(_is_tracing_padded(scene) for scene in scenes):
            return [self(scene) for scene in scenes]
        return self._compute_layers_eager(scenes)

    @run_eagerly
    def _compute_layers_eager(self, scenes: Sequence[Scene]) -> list[dict[str, Tensor]]:
        if type(self) is not Loss or type(self.method).layers is Assigner.layers:
            return [self(scene) for scene in scenes]
        for scene in scenes:
            self._validate_scene(scene)
        return [self._reduce_assignment(assignment) for assignment in self.method.layers(scenes)]

    def get_stage(self, name: str) -> Loss:
        """Return the loss that trains the model's stage `name`."""
        return self

    def compute_stage_terms(self, scenes: Mapping[str, Scene]) -> dict[str, Tensor]:
        """Return the terms of a model's stages. With several stages, a term is named "stage.term"."""
        return {
            name if len(scenes) == 1 else f"{stage}.{name}": value
            for stage, scene in scenes.items()
            for name, value in self.get_stage(stage)(scene).items()
        }

    def extra_repr(self) -> str:
        return f"{self.method}, num_classes={self.num_classes}"
