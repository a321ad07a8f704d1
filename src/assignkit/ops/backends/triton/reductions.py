"""Allocates the results of the reduction kernels, and launches them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from assignkit.ops.backends.triton.evaluation import bind_function, evaluate_pairs
from assignkit.ops.backends.triton.launch import BLOCK_SCALE, Generated, launch_kernel
from assignkit.ops.backends.triton.programs import pack_tensors
from assignkit.ops.candidates import Candidates, Fallback
from assignkit.ops.pair_view import (
    PairFunction,
    PairView,
    PerObject,
    PerPrior,
    WindowFunction,
    is_in_window,
    split_window,
)
from assignkit.ops.scores import get_predicted_iou
from assignkit.structures import Negatives, Objects, Pairs, Scene

WINDOW_BLOCK = 256
IMAGE_BLOCK = 1024
PRIOR_BLOCK = 128 * BLOCK_SCALE
OBJECT_BLOCK = 4
REASSIGNMENT_TILE = (16 * BLOCK_SCALE, 16)  # pairs, objects
MATCH_TILE = (32, 32)  # objects, options


def _evaluate_candidate(
    pair: PairView,
    *,
    _score: PairFunction,
    _window: Any,
    _threshold: float,
    _valid: Any,
    _fallback: Any,
    **inputs: Any,
) -> tuple[Any, ...]:
    score = _score(pair, **inputs).float()
    is_eligible = (score > _threshold) & _valid
    if _window is False:  # There is no window, so every prior is a fallback.
        return score, False, is_eligible
    is_inside = is_eligible if _window is True else is_eligible & is_in_window(pair, _window)
    return score, is_inside, (score > -torch.inf) & _valid & _fallback


def _bind_score(
    candidates: Candidates,
    score: PairFunction,
    inputs: Mapping[str, Any],
    window: WindowFunction | bool,
    threshold: float = -torch.inf,
    fallback: Fallback | None = None,
) -> tuple[tuple[Any, ...], Generated]:
    """Return the `inputs` and `compute_score` of a kernel. A bool as `window` replaces the inside test."""
    valid = candidates.scene.valid
    masks = {
        "_valid": valid is None or PerPrior(valid),
        "_fallback": fallback is not None and PerPrior(fallback.prior_mask),
    }
    bound = {**inputs, **masks, "_score": score, "_window": window, "_threshold": threshold}
    program, tensors = bind_function(candidates, _evaluate_candidate, bound)
    return pack_tensors(tensors), Generated(program.forward_source)


def _evaluate_window(pair: PairView, window: PairFunction | None, **inputs: Any) -> tuple[Tensor, Tensor]:
    unbounded = pair.prior_stride.new_tensor([-torch.inf, -torch.inf, torch.inf, torch.inf])
    return unbounded if window is None else split_window(window(pair, **inputs))[0], pair.prior_stride


def _bind_window(candidates: Candidates, **inputs: Any) -> tuple[tuple[Any, ...], Generated]:
    """Return the `levels` and `compute_window` of a kernel."""
    program, tensors = bind_function(candidates, _evaluate_window, {"window": candidates.window, **inputs})
    grid = candidates.scene.grid
    return (pack_tensors(tensors), grid.level_table, grid.offset), Generated(program.forward_source)


def _allocate_pairs(scene: Scene, *shape: int) -> tuple[Tensor, ...]:
    """Return the `outputs` of a kernel: the fields of `Pairs`, and the scores."""
    dtypes = torch.int64, torch.int64, torch.int64, torch.bool, torch.float32
    return tuple(scene.objects.image.new_empty(shape, dtype=dtype) for dtype in dtypes)


def topk_per_object(
    candidates: Candidates,
    score: PairFunction,
    k: int,
    inputs: Mapping[str, Any],
    threshold: float,
    counts: Tensor | None = None,
    per_level: bool = False,
    fallback: Fallback | None = None,
    upper_bound: PairFunction | None = None,
    **window_inputs: Any,
) -> tuple[Pairs, Tensor]:
    scene, objects = candidates.scene, candidates.scene.objects
    has_windows = candidates.window is not None or per_level
    levels, compute_window = _bind_window(candidates, **window_inputs) if has_windows else (None, None)
    # The kernel visits the cells within a window's upright bounds, so only other windows need the inside test.
    window = ((fallback or objects.is_oriented) and candidates.window) or has_windows
    score_inputs, compute_score = _bind_score(candidates, score, inputs, window, threshold, fallback)
    level_count = len(scene.grid.shapes) if has_windows else 0
    grid = len(objects), level_count if per_level else 1
    outputs = _allocate_pairs(scene, grid[0], grid[1] * k)
    tensors = (
        score_inputs,
        levels,
        objects.image,
        objects.valid_mask,
        None if counts is None else counts.contiguous(),
    )
    constants = compute_score, compute_window, per_level, fallback is not None or not has_windows
    blocks = max(16, 1 << (k - 1).bit_length()), WINDOW_BLOCK if has_windows else IMAGE_BLOCK
    launch_kernel(
        "topk_kernel",
        scene.device,
        grid,
        *tensors,
        outputs,
        level_count,
        scene.shape[1],
        k,
        *constants,
        *blocks,
    )
    return Pairs(*outputs[:4]), outputs[4]


def max_score_per_object(candidates: Candidates, score: PairFunction) -> Tensor:
    return topk_per_object(candidates, score, 1, {}, 0.0)[1].squeeze(1)


def top_ious_per_object(nearby: Candidates, prior_mask: Tensor, k: int) -> Tensor:
    return topk_per_object(Candidates(nearby.scene.replace(valid=prior_mask)), get_predicted_iou, k, {}, 0.0)[
        1
    ]


def _compute_negated_distance(pair: PairView) -> Tensor:
    return -(pair.prior_point - pair.object_center).square().sum(-1).sqrt()


def _compute_nearest_window(pair: PairView, low: Tensor, high: Tensor, radius: float) -> Tensor:
    return torch.cat([low - radius * pair.prior_stride, high + radius * pair.prior_stride], -1)


def select_nearest_priors(scene: Scene, k: int) -> Pairs:
    grid, center, inputs = scene.grid, scene.objects.centers, dict[str, Any]()
    if (
        scene.valid is None
    ):  # The k nearest cells are within k strides of the center, once that is clamped to the grid.
        extents = [
            ((w - 1 + grid.offset) * x, (h - 1 + grid.offset) * y)
            for (h, w), (y, x) in zip(grid.shapes, grid.strides, strict=True)
        ]
        low = torch.stack(
            [x.clamp(max=min(ends)) for x, *ends in zip(center.unbind(1), *extents, strict=True)], 1
        )
        high = center.clamp(min=max(grid.offset, 0) * max(scene.level_strides))
        inputs = {
            "window": _compute_nearest_window,
            "low": PerObject(low),
            "high": PerObject(high),
            "radius": k + 0.5,
        }
    arguments = (
        Candidates(scene),
        _compute_negated_distance,
        k * grid.priors_per_cell,
        dict[str, Any](),
        -torch.inf,
    )
    return topk_per_object(*arguments, per_level=True, **inputs)[0]


def best_object_per_prior(
    candidates: Candidates, score: PairFunction, inputs: Mapping[str, Any]
) -> tuple[Pairs, Tensor]:
    scene, (batch_size, prior_count) = candidates.scene, candidates.scene.shape
    score_inputs, compute_score = _bind_score(candidates, score, inputs, candidates.window or True)
    outputs, grid = _allocate_pairs(scene, scene.slot_count), (-(-prior_count // PRIOR_BLOCK), batch_size)
    arguments = score_inputs, scene.objects.offsets, outputs, prior_count, compute_score
    launch_kernel("best_object_kernel", scene.device, grid, *arguments, PRIOR_BLOCK, OBJECT_BLOCK)
    return Pairs(*outputs[:4]), outputs[4]


def max_iou_per_prior(scene: Scene, chunks: Iterable[Pairs]) -> Tensor:
    return best_object_per_prior(Candidates(scene), get_predicted_iou, {})[1].view(scene.shape)


def reassign_priors(
    candidates: Candidates,
    pairs: Pairs,
    where: Tensor,
    priority: PairFunction,
    threshold: float,
    inputs: Mapping[str, Any],
) -> Pairs:
    scene, owner, grid = candidates.scene, pairs.owner.clone(), (-(-len(pairs) // REASSIGNMENT_TILE[0]),)
    score_inputs, compute_score = _bind_score(
        candidates, priority, inputs, candidates.window or True, threshold
    )
    tensors = score_inputs, scene.objects.offsets, owner, pairs.slot.contiguous(), where & pairs.mask
    launch_kernel(
        "reassign_kernel",
        scene.device,
        grid,
        *tensors,
        len(pairs),
        scene.shape[1],
        compute_score,
        *REASSIGNMENT_TILE,
    )
    return Pairs(owner, pairs.prior, pairs.slot, pairs.mask)


def collect_negatives(candidates: Candidates, weight: PairFunction, inputs: Mapping[str, Any]) -> Negatives:
    scene, logits = candidates.scene, candidates.scene.predicted.logits
    score_inputs, compute_score = _bind_score(candidates, weight, inputs, candidates.window or True)
    weights, grid = (
        logits.new_ones(logits.shape, dtype=torch.float32),
        (-(-scene.shape[1] // PRIOR_BLOCK), len(logits)),
    )
    arguments = (
        score_inputs,
        scene.objects.offsets,
        scene.objects.labels,
        weights,
        *logits.shape[1:],
        compute_score,
    )
    launch_kernel("negatives_kernel", scene.device, grid, *arguments, PRIOR_BLOCK)
    return Negatives(None, weights)


def _launch_expansion(
    candidates: Candidates, mode: str, pair_ends: Tensor | None, pairs: Tensor | None, mask: Tensor | None
) -> None:
    scene, objects, (levels, compute_window) = (
        candidates.scene,
        candidates.scene.objects,
        _bind_window(candidates),
    )
    tensors = levels, objects.image, objects.valid_mask, scene.valid, pair_ends, pairs, mask
    sizes = len(scene.grid.shapes), scene.shape[1], 0 if pairs is None else pairs.shape[1]
    launch_kernel(
        "expand_kernel", scene.device, (len(objects),), *tensors, *sizes, compute_window, mode, WINDOW_BLOCK
    )


def expand_candidates(candidates: Candidates) -> list[tuple[slice, Pairs]]:
    scene, object_count = candidates.scene, len(candidates.scene.objects)
    capacity = scene.objects.get_capacity(scene.grid).pair_count if object_count else 0
    # Padding is spread over all objects and priors, so that atomic operations on it do not contend.
    index = torch.arange(capacity, device=scene.device)
    padding_prior = index % scene.shape[1]
    pairs = torch.stack([index % max(1, object_count), padding_prior, padding_prior])
    mask, counts = torch.zeros_like(index, dtype=torch.bool), index.new_empty(object_count)
    _launch_expansion(candidates, "count", counts, None, None)
    _launch_expansion(candidates, "expand", counts.cumsum(0), pairs, mask)
    expanded = Pairs(pairs[0], pairs[1], pairs[2], mask)
    if scene.objects.is_oriented and candidates.window is not None:
        expanded = expanded.restrict(
            evaluate_pairs(candidates, expanded, is_in_window, {"window": candidates.window}) > 0
        )
    return [(slice(0, object_count), expanded)]


def _get_zero(pair: PairView) -> Tensor:
    return torch.zeros_like(pair.prior_point[..., 0])


def mark_priors(candidates: Candidates) -> Tensor:
    if candidates.scene.objects.is_oriented:
        return best_object_per_prior(candidates, _get_zero, {})[0].mask.view(candidates.scene.shape)
    mask = candidates.scene.objects.image.new_zeros(candidates.scene.shape, dtype=torch.bool)
    _launch_expansion(candidates, "mark", None, None, mask)
    return mask


def match_greedy(scene: Scene, options: Pairs, cost: Tensor, penalty: Tensor, matches: Tensor) -> None:
    inputs = scene.objects.offsets, options.slot.contiguous(), cost.contiguous(), penalty, matches
    scratch = (matches == -1).sum(1), matches.new_empty(len(matches), 2), matches.new_zeros(scene.slot_count)
    sizes = cost.shape[1], matches.shape[1]
    launch_kernel(
        "match_greedy_kernel", scene.device, (scene.shape[0],), *inputs, *scratch, *sizes, *MATCH_TILE
    )


def filter_pairs(pairs: Pairs, keep: Tensor | None, *values: Tensor) -> tuple[Any, ...]:
    return (pairs if keep is None else pairs.restrict(keep)).flatten(), *(x.flatten() for x in values)


def prune_pairs(pairs: Pairs, find_required: Callable[[], Tensor]) -> Pairs:
    return pairs


def find_indices(mask: Tensor, capacity: int | None = None) -> Tensor:
    if capacity is None or len(mask) <= capacity:
        return torch.arange(len(mask), device=mask.device)
    return mask.byte().argsort(descending=True, stable=True)[:capacity]


def sort_rows(values: Tensor) -> Tensor:
    return values.sort().values


def read_condition(condition: Tensor) -> Tensor:
    return condition


def get_object_rows(objects: Objects) -> Tensor | None:
    return objects.assignable_rows
