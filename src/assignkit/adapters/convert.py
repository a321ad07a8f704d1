"""Conversions between a framework's tensors and assignkit's structures."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from assignkit.structures import Assignment, Grid, Pairs, Predictions, Scene

MAX_CACHED_GRIDS = 16

LazyTensor = Tensor | Callable[[], Tensor]


class LazyPredictions(Predictions):
    """Predictions whose `logits` and `boxes` may be functions, which are called on the first read."""

    _sources: tuple[LazyTensor, LazyTensor]

    def __init__(self, logits: LazyTensor, boxes: LazyTensor, **fields: Any) -> None:
        vars(self).update(fields, _sources=(logits, boxes))

    @cached_property
    def logits(self) -> Tensor:
        return source() if callable(source := self._sources[0]) else source

    @cached_property
    def boxes(self) -> Tensor:
        return source() if callable(source := self._sources[1]) else source


def add_predictions(scene: Scene, num_classes: int, *sources: LazyTensor, **fields: Any) -> Scene:
    """Return `scene` with `LazyPredictions(*sources, **fields)`, without reading them."""
    scene.objects.check_labels(num_classes)
    return scene.replace(predictions=LazyPredictions(*sources, **fields))


class GridCache:
    """The most recently used grids, so that their tables are built once. A copy or a pickle starts empty."""

    def __init__(self) -> None:
        self._grids: dict[Hashable, Grid] = {}

    def get(self, key: Hashable, create_grid: Callable[[], Grid]) -> Grid:
        key = key, torch.is_inference_mode_enabled()  # Autograd rejects tables that were built in this mode.
        self._grids[key] = self._grids.pop(key) if key in self._grids else create_grid()
        if len(self._grids) > MAX_CACHED_GRIDS:
            del self._grids[next(iter(self._grids))]
        return self._grids[key]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return GridCache, ()


def compute_local_matches(assignment: Assignment) -> Tensor:
    """Return (B, N) `assignment.matched` with objects counted from 0 in each image."""
    pairs, image = assignment.padded_pairs, assignment.scene.objects.image
    owner = pairs.owner - torch.searchsorted(image, image)[pairs.owner]
    return assignment.replace(pairs=Pairs(owner, pairs.prior, pairs.slot, pairs.mask)).matched


def convert_local_matches(scene: Scene, matches: Tensor, weight: Tensor | None = None) -> Assignment:
    """Return the inverse of `compute_local_matches`. `weight` holds the (B, N) soft targets; None means 1."""
    image, prior = (matches >= 0).nonzero().T.contiguous()
    owner = torch.searchsorted(scene.objects.image, image) + matches[image, prior]
    weight = None if weight is None else weight[image, prior].float()
    return Assignment(scene, Pairs.from_indices(scene, owner, prior), weight, ignored=matches < -1)


def scatter_to_priors(assignment: Assignment, values: Tensor) -> Tensor:
    """Return (B, N, ...) the (P, ...) `values` of a hard assignment's pairs at their priors, and 0 elsewhere."""
    scene, shape = assignment.scene, values.shape[1:]
    dense = values.new_zeros(scene.slot_count, *shape).index_copy_(0, assignment.pairs.slot, values)
    return dense.view(*scene.shape, *shape)


def convert_to_logits(probabilities: Tensor) -> Tensor:
    """Return float32 logits, which are finite also for probabilities of 0 and 1."""
    return probabilities.float().logit().clamp_(-100, 17)
