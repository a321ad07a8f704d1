"""The inputs of a score function: one (object, prior) pair, and additional tensors indexed by that pair."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from assignkit.ops.boxes import iou, is_inside_box
from assignkit.structures.objects import HULL_MARGIN
from assignkit.structures.oriented import compute_hulls, is_oriented, stack_coordinates

# Takes a `PairView` and keyword inputs. Returns a tensor with one value per pair, or a tuple of such tensors.
PairFunction = Callable[..., Any]
# Takes a `PairView`, and reads only the object and the prior's level and stride. Returns an upright or
# oriented box, or a result of `clip_window`.
WindowFunction = Callable[["PairView"], Tensor]
# Takes one class's logit, which it may overwrite, and the objectness logit or None.
ClassFunction = Callable[[Tensor, Tensor | None], Tensor]


class PairView:
    """One (object, prior) pair, as a score function reads it. All tensors are float32, and must not be modified.

    The torch backend passes many pairs at once and the Triton backend passes symbols. A score function therefore uses
    only elementwise operators, and indexes or reduces only the last axis of boxes and points.

    Attributes:
        object_box, predicted_box: (..., 4) pixel xyxy, or (..., 5) in a scene of oriented boxes.
        prior_box: (..., 4) pixel xyxy: the prior's anchor, cell or proposal.
        object_center, prior_point, prior_stride: (..., 2) x and y in pixels.
        class_logit: The prior's logit for the object's class.
        objectness: The prior's objectness logit, or None if the predictions have none.
        predicted_deltas: (..., 4) the prior's `Predictions.deltas`, or None.
        level_strides: The larger of each pyramid level's two strides, as Python numbers. Empty without a grid.
        results: The results of `evaluate_once` so far.
    """

    object_box: Tensor
    object_center: Tensor
    prior_box: Tensor
    prior_point: Tensor
    prior_stride: Tensor
    predicted_box: Tensor
    class_logit: Tensor
    objectness: Tensor | None
    predicted_deltas: Tensor | None

    def __init__(self, load: Callable[..., Any], level_strides: tuple[float, ...]) -> None:
        self._load, self.level_strides = load, level_strides
        self.results: dict[Callable[[PairView], Tensor], Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        """Load an attribute when it is first read."""
        if name not in PairView.__annotations__:
            raise AttributeError(f"PairView has no attribute {name!r}.")
        setattr(self, name, value := self._load(name))
        return value

    @cached_property
    def predicted_iou(self) -> Tensor:
        """The IoU of the object with the predicted box, or 0 if that box is not finite."""
        return iou(self.predicted_box, self.object_box).nan_to_num(0)

    @cached_property
    def center_offset(self) -> Tensor:
        """(..., 2) from the object's center to the prior's point, in strides."""
        return (self.prior_point - self.object_center).div_(self.prior_stride)

    def evaluate_once(self, function: Callable[[PairView], Tensor]) -> Tensor:
        """Return `function(self)`, which a backend may reuse in later primitives on the same `Candidates`."""
        if (result := self.results.get(function)) is None:
            result = self.results[function] = function(self)
        return result

    def select_by_level(self, values: tuple[float, ...]) -> Tensor:
        """Return the element of `values`, one number for each pyramid level, that belongs to the prior's level."""
        return self._load("level_value", values)

    def sum_classes(self, function: ClassFunction, where: Tensor | None = None) -> Tensor:
        """Return the sum of `function` over the prior's classes, without gradient, and 0 where `where` is False."""
        return self._load("class_sum", function, where)


class PerObject(NamedTuple):
    """A (G,) or (G, D) input, indexed by the pair's object."""

    tensor: Tensor


class PerPrior(NamedTuple):
    """A (B, N) or (B, N, D) input, indexed by the pair's image and prior."""

    tensor: Tensor


class PerClass(NamedTuple):
    """A (B, N, C) input, indexed by the pair's image and prior and by the object's label."""

    tensor: Tensor


class PerPair(NamedTuple):
    """An input in the shape of the pairs, with one value for each. Only `evaluate_pairs` takes it."""

    tensor: Tensor


def clip_window(bounds: Tensor, box: Tensor) -> Tensor:
    """Return the window of the points inside both the (..., 4) upright `bounds` and the upright or oriented `box`."""
    outer, oriented = split_window(box)
    (low, high), (outer_low, outer_high) = bounds.chunk(2, -1), outer.chunk(2, -1)
    bounds = torch.cat([low.maximum(outer_low), high.minimum(outer_high)], -1)
    return bounds if oriented is None else stack_coordinates(*bounds.unbind(-1), *oriented.unbind(-1))


def split_window(window: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the (..., 4) upright bounds of `window`, and the oriented box that also limits it, if there is one."""
    if not is_oriented(window):
        return (window, None) if window.shape[-1] == 4 else (window[..., :4], window[..., 4:])
    low, high = compute_hulls(window).chunk(2, -1)
    return torch.cat([low - HULL_MARGIN, high + HULL_MARGIN], -1), window


def is_in_window(pair: PairView, window: WindowFunction) -> Tensor:
    """Return whether the prior's point is strictly inside the object's window."""
    bounds, oriented = split_window(window(pair))
    is_inside = is_inside_box(pair.prior_point, bounds)
    return is_inside if oriented is None else is_inside & is_inside_box(pair.prior_point, oriented)
