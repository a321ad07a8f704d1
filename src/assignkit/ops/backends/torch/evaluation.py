"""Calls a score function on a chunk of pairs, with its inputs gathered."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.ops.backends.torch.compaction import find_indices, get_chunk_rows
from assignkit.ops.candidates import Candidates
from assignkit.ops.gather import gather_rows, get_logit_indices
from assignkit.ops.pair_view import (
    ClassFunction,
    PairFunction,
    PairView,
    PerClass,
    PerObject,
    PerPair,
    PerPrior,
)
from assignkit.structures import Grid, Pairs, Proposals, Scene

SPARSE_RATIO = 8  # Above this many priors per pair, it is faster not to deduplicate the priors.


class DensePairs(Pairs):
    """(R, N) pairs of R ascending objects with all N priors, whose boxes can be read without indexing each pair."""


def create_view(candidates: Candidates, pairs: Pairs) -> PairView:
    """Return a view that gathers each attribute at `pairs` when it is first read."""
    class_sums = candidates.cache.setdefault("class_sums", {})
    return PairView(
        partial(_load_attribute, candidates.scene, class_sums, pairs), candidates.scene.level_strides
    )


def create_window_view(scene: Scene) -> PairView:
    """Return a view of all objects on all levels, (L, G), with the attributes that a window function may read."""

    def load_attribute(name: str, *arguments: Any) -> Tensor:
        match name:
            case "object_box":
                return scene.objects.columns.T[None]
            case "object_center":
                return scene.objects.centers[None]
            case "prior_stride":
                return scene.grid.levels.stride.permute(1, 2, 0)
            case "level_value":
                return _get_level_values(scene.grid, *arguments)[0]
        raise InputError(
            f"A window function may read only the object and the prior's level and stride, got {name}."
        )

    return PairView(load_attribute, scene.level_strides)


def get_view(candidates: Candidates, pairs: Pairs) -> PairView:
    """Return the view of `pairs`, which all primitives share if they are the cached chunk of `candidates`."""
    return (
        candidates.cache["view"] if pairs is candidates.cache.get("chunk") else create_view(candidates, pairs)
    )


def create_subview(candidates: Candidates, pairs: Pairs, find_index: Callable[[Pairs], Tensor]) -> PairView:
    """Return a view of `pairs` that reuses the cached chunk's `evaluate_once` results.

    `find_index(chunk)` returns the flat indices of `pairs` within that chunk.
    """
    view, chunk = create_view(candidates, pairs), candidates.cache.get("chunk")
    if chunk is not None and (results := candidates.cache["view"].results):
        index = find_index(chunk)
        view.results = {
            key: x.expand_as(chunk.slot).flatten().index_select(0, index) for key, x in results.items()
        }
    return view


def call_function(
    candidates: Candidates,
    function: PairFunction,
    inputs: Mapping[str, Any],
    pairs: Pairs,
    view: PairView | None = None,
) -> Any:
    """Return `function` at `pairs`, in float32 and in their shape. The padding is not filled."""

    def normalize_result(values: Tensor) -> Tensor:
        shape = pairs.slot.shape + values.shape[pairs.slot.dim() :]
        return (values if values.shape == shape else values.expand(shape)).float()

    inputs = {name: _load_input(candidates.scene, pairs, value) for name, value in inputs.items()}
    result = function(view or get_view(candidates, pairs), **inputs)
    return tuple(map(normalize_result, result)) if isinstance(result, tuple) else normalize_result(result)


def evaluate_pairs(
    candidates: Candidates, pairs: Pairs, function: PairFunction, inputs: Mapping[str, Any]
) -> Any:
    def find_index(chunk: Pairs) -> Tensor:
        chunk_key, key = (x.prior.add(x.owner, alpha=candidates.scene.shape[1]) for x in (chunk, pairs))
        return torch.searchsorted(chunk_key, key)

    if (
        pairs.is_padded and torch.is_grad_enabled()
    ):  # A zero gradient times an infinite derivative would be NaN.
        return _evaluate_without_padding(candidates, pairs, function, inputs)
    chunk = candidates.cache.get("chunk")
    is_searchable = (
        candidates.window is not None and chunk is not None and chunk.slot.dim() == pairs.slot.dim() == 1
    )
    view = create_subview(candidates, pairs, find_index) if is_searchable and not pairs.is_padded else None
    result = call_function(candidates, function, inputs, pairs, view)
    return (
        tuple(pairs.fill_padding(x, 0) for x in result)
        if isinstance(result, tuple)
        else pairs.fill_padding(result, 0)
    )


def _evaluate_without_padding(
    candidates: Candidates, pairs: Pairs, function: PairFunction, inputs: Mapping[str, Any]
) -> Any:
    def restore_padding(values: Tensor) -> Tensor:
        padded = values.new_zeros(len(pairs), *values.shape[1:]).index_copy(0, index, values)
        return padded.view(*pairs.slot.shape, *values.shape[1:])

    index = find_indices(pairs.mask)
    compacted = {name: PerPair(x.tensor.take(index)) for name, x in inputs.items() if isinstance(x, PerPair)}
    result = call_function(candidates, function, {**inputs, **compacted}, pairs.take(index))
    return tuple(map(restore_padding, result)) if isinstance(result, tuple) else restore_padding(result)


def _load_input(scene: Scene, pairs: Pairs, value: Any) -> Any:
    match value:
        case PerObject(tensor):
            values = gather_rows(tensor, pairs.owner)
        case PerPrior(tensor):
            values = gather_rows(tensor.flatten(0, 1), pairs.slot)
        case PerClass(tensor):
            values = tensor.take(
                gather_rows(scene.objects.labels, pairs.owner).add(pairs.slot, alpha=tensor.shape[2])
            )
        case PerPair(tensor):
            values = tensor
        case _:
            return value
    return values if values.dtype == torch.bool else values.float()


def _load_attribute(
    scene: Scene, class_sums: dict[Any, Any], pairs: Pairs, name: str, *arguments: Any
) -> Any:
    match name:
        case "object_box":
            return gather_rows(scene.objects.columns.T, pairs.owner)
        case "object_center":
            return gather_rows(scene.objects.centers, pairs.owner)
        case "prior_box" if not isinstance(scene.priors, Proposals):
            return gather_rows(scene.grid.boxes, pairs.prior)
        case "prior_point":
            return gather_rows(scene.grid.points, pairs.prior)
        case "prior_stride":
            return gather_rows(scene.grid.prior_strides, pairs.prior)
        case "level_value":
            return gather_rows(_get_level_values(scene.grid, *arguments)[1], pairs.prior)
        case "class_logit":
            logits, index = scene.predicted.logits, get_logit_indices(scene, pairs)
            return (
                gather_rows(logits.flatten(), index) if logits.is_contiguous() else logits.take(index)
            ).float()
        case "class_sum":
            return _gather_class_sums(scene, class_sums, pairs.slot, *arguments)
        case "prior_box":
            tensor = scene.reference_boxes
        case _:
            fields = {"predicted_box": "boxes", "predicted_deltas": "deltas"}
            tensor = getattr(scene.predicted, fields.get(name, name))
    if tensor is None or not isinstance(pairs, DensePairs) or tensor.dim() == 2:
        return None if tensor is None else gather_rows(tensor.flatten(0, 1), pairs.slot).float()
    image = gather_rows(scene.objects.image, pairs.owner[:, 0])
    boxes = tensor.index_select(0, image[:1] if len(image) and image[0] == image[-1] else image)
    return torch.stack(boxes.unbind(2)).float().movedim(0, 2)


@lru_cache(maxsize=32)
def _get_level_values(grid: Grid, values: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """Return `values` for each level, (L, 1), and for each prior, (N,)."""
    table = torch.tensor(values, dtype=torch.float32, device=grid.device)
    return table[:, None], table[grid.level]


@torch.no_grad()
def _gather_class_sums(
    scene: Scene, cache: dict[Any, Any], slot: Tensor, function: ClassFunction, where: Tensor | None
) -> Tensor:
    """Return the class sum of each prior in `slot`, and keep it in `cache` for later chunks."""
    if where is not None:
        index = find_indices(where.expand_as(slot))
        sums = _gather_class_sums(scene, cache, slot.flatten()[index], function, None)
        return sums.new_zeros(slot.numel()).scatter_(0, index, sums).view_as(slot)
    if SPARSE_RATIO * slot.numel() < scene.slot_count:
        return _sum_classes(scene, slot.flatten(), function).view_as(slot)
    if function not in cache:
        cache[function] = (
            slot.new_ones(scene.slot_count, dtype=torch.bool),
            slot.new_empty(scene.slot_count, dtype=torch.float32),
        )
    is_missing, sums = cache[function]
    missing = find_indices(torch.zeros_like(is_missing).index_fill_(0, slot.flatten(), True) & is_missing)
    is_missing.index_fill_(0, missing, False)
    return gather_rows(sums.scatter_(0, missing, _sum_classes(scene, missing, function)), slot)


def _sum_classes(scene: Scene, slot: Tensor, function: ClassFunction) -> Tensor:
    logits, objectness, sums = scene.predicted.logits.flatten(0, 1), scene.predicted.objectness, []
    for chunk in slot.split(get_chunk_rows(logits, logits.shape[1])):
        chunk_objectness = (
            None if objectness is None else gather_rows(objectness.flatten(), chunk).float()[:, None]
        )
        sums.append(function(logits.index_select(0, chunk).float(), chunk_objectness).sum(1))
    return sums[0] if len(sums) == 1 else torch.cat(sums)
