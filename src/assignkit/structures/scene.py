"""The input of every assigner and loss."""

from __future__ import annotations

from dataclasses import KW_ONLY, InitVar, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.structures.compile_utils import run_eagerly
from assignkit.structures.objects import Objects
from assignkit.structures.predictions import Predictions
from assignkit.structures.priors import Grid, Proposals
from assignkit.structures.validation import check_shape


@dataclass(eq=False)
class Scene:
    """The ground truth, priors and predictions of one batch at one stage of a detector.

    Args:
        objects: The ground truth.
        priors: A `Grid`, `Proposals`, or None for queries. They are moved to the device of `objects`.
        predictions: May be None for methods that do not read them.
        image_size: (H, W) in pixels, or a (B, 2) tensor with each image's size in a padded batch.
        valid: (B, N) False excludes a prior from candidates and losses.
        progress: The completed fraction of training, from 0 to 1, for methods with a schedule. It may be a scalar
            tensor, whose value is not validated.
        validate: False skips the validation and the conversion of the other arguments.

    Attributes:
        is_validation_pending: True for a scene of padded objects that was built inside `torch.compile`, which
            cannot trace the validation. The method that receives the scene validates it.
    """

    objects: Objects
    priors: Grid | Proposals | None
    predictions: Predictions | None = None
    image_size: tuple[int, int] | Tensor | None = None
    valid: Tensor | None = None
    progress: float | Tensor | None = None
    _: KW_ONLY
    validate: InitVar[bool] = True
    is_validation_pending: bool = field(default=False, init=False, repr=False)

    def __post_init__(self, validate: bool) -> None:
        if not validate:
            return
        if torch.compiler.is_dynamo_compiling() and getattr(self.objects, "capacity", None) is not None:
            self.is_validation_pending = True
        else:
            self.validate_fields()

    @run_eagerly
    def validate_fields(self) -> None:
        """Raise `InputError` for an invalid field, and move `priors` and `valid` to the device of `objects`."""
        for name, expected_type in [
            ("objects", Objects),
            ("priors", Grid | Proposals | None),
            ("predictions", Predictions | None),
        ]:
            if not isinstance(value := getattr(self, name), expected_type):
                raise InputError(f"Scene.{name} must be {expected_type}, got {type(value).__name__}.")
        if self.priors is None and self.predictions is None:
            raise InputError("A Scene needs priors, or predictions that serve as queries; both are None.")
        batch_size, prior_count = self.shape
        if self.priors is not None:
            self.priors = self.priors.to(self.device)
        if isinstance(self.priors, Proposals):
            check_shape("Proposals.boxes", self.priors.boxes, batch_size, prior_count, 4)
        if self.predictions is not None:
            logits = self.predictions.logits
            name = f"For {batch_size} images of {prior_count} priors, Predictions.logits"
            check_shape(name, logits, batch_size, prior_count, "C")
            if logits.device != self.device:
                raise InputError(f"The objects are on {self.device} but the predictions on {logits.device}.")
            self.objects.revalidate()
            self.objects.check_labels(self.predictions.num_classes)
            self._check_box_kinds(self.predictions.boxes.shape[2])
        if self.valid is not None:
            check_shape("Scene.valid", self.valid, batch_size, prior_count)
            self.valid = self.valid.to(self.device, torch.bool).contiguous()
        if self.image_size is not None:
            size = self.image_size if isinstance(self.image_size, Tensor) else np.asarray(self.image_size)
            if size.shape not in [(2,), (batch_size, 2)]:
                raise InputError(
                    f"Scene.image_size must be (H, W) or have shape ({batch_size}, 2), got {self.image_size}."
                )
            if isinstance(self.image_size, tuple | list) and not size.min() > 0:
                raise InputError(f"Scene.image_size must be positive, got {self.image_size}.")
        if not isinstance(self.progress, Tensor | None) and not 0 <= self.progress <= 1:
            raise InputError(f"Scene.progress must be between 0 and 1, got {self.progress}.")
        self.is_validation_pending = False

    def _check_box_kinds(self, value_count: int) -> None:
        """Raise unless the objects' boxes have `value_count` values. A batch without objects fits either kind."""
        objects = self.objects
        if objects.boxes.shape[1] == value_count:
            return
        if len(objects):
            raise InputError(
                f"Objects.boxes has {objects.boxes.shape[1]} values per box, but Predictions.boxes has {value_count}. "
                "Both must be upright, (x1, y1, x2, y2), or both oriented, (cx, cy, w, h, angle)."
            )
        self.objects = Objects(
            objects.boxes.view(0, value_count), objects.labels, objects.image, objects.batch_size
        )

    @property
    def device(self) -> torch.device:
        """The device of the objects and of all other tensors."""
        return self.objects.boxes.device

    @cached_property
    def shape(self) -> tuple[int, int]:
        """(B, N)."""
        prior_count = self.predicted.logits.shape[1] if self.priors is None else len(self.priors)
        return self.objects.batch_size, prior_count

    @property
    def slot_count(self) -> int:
        """B * N: the number of priors in the batch, and the range of `Pairs.slot`."""
        return self.shape[0] * self.shape[1]

    @property
    def grid(self) -> Grid:
        """`priors`, for a method that requires a `Grid`. Raises `InputError` for other priors."""
        if not isinstance(self.priors, Grid):
            raise InputError(f"This method needs a Grid as Scene.priors, got {type(self.priors).__name__}.")
        return self.priors

    @property
    def level_strides(self) -> tuple[float, ...]:
        """The larger of each level's two strides, in pixels. Empty if the priors are not a grid."""
        return tuple(map(max, self.priors.strides)) if isinstance(self.priors, Grid) else ()

    @property
    def has_objectness(self) -> bool:
        """Whether the predictions include objectness logits."""
        return self.predictions is not None and self.predictions.objectness is not None

    @property
    def predicted(self) -> Predictions:
        """`predictions`, for a method that requires them. Raises `InputError` if they are None."""
        if self.predictions is None:
            raise InputError("This method reads predictions, but Scene.predictions is None.")
        return self.predictions

    @property
    def reference_boxes(self) -> Tensor:
        """(B, N, 4) the detached boxes of priors without a grid: the proposals, or the queries' predicted boxes."""
        return (self.priors if isinstance(self.priors, Proposals) else self.predicted).boxes.detach()

    def replace(self, **fields: Any) -> Scene:
        """Return a copy with other values for `fields`. Unlike `dataclasses.replace`, it skips the validation."""
        scene = Scene(
            self.objects,
            self.priors,
            self.predictions,
            self.image_size,
            self.valid,
            self.progress,
            validate=False,
        )
        scene.is_validation_pending = self.is_validation_pending
        for name, value in fields.items():
            setattr(scene, name, value)
        return scene
