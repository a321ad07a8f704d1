"""The primitives that apply a score function to pairs and reduce, without storing an objects x priors matrix.

Each has a torch and a Triton implementation with equal results. The Triton backend returns padded results with static
shapes, and never synchronizes. The torch backend may return them compacted. Callers must therefore respect
`Pairs.mask`, and must not depend on the number of pairs. Only `evaluate_pairs` is differentiable.

`**inputs` are passed to the score function by keyword. `PerObject`, `PerPrior`, `PerClass` and `PerPair` arrive as
the value at the pair. Anything else is a hashable constant, and each new value compiles a new kernel.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from assignkit.ops.backend import get_backend
from assignkit.ops.candidates import Bound, Candidates, Fallback
from assignkit.ops.pair_view import PairFunction, PairView, WindowFunction, clip_window, split_window
from assignkit.ops.ranking import WORST_RANK, encode_ranks, gather_group_minimum
from assignkit.ops.scores import get_object_box
from assignkit.ops.similarity import IOU, Similarity
from assignkit.structures import Negatives, Objects, Pairs, Scene


def evaluate_pairs(source: Scene | Candidates, pairs: Pairs, function: PairFunction, **inputs: Any) -> Any:
    """Return `function` at each pair, in float32, in the shape of `pairs`, and 0 at padding.

    The function may return a tuple, and values with a last axis. The result is differentiable in the predictions and
    in `inputs`. `source` is the scene, or candidates that include `pairs`, to reuse `PairView.evaluate_once`.
    """
    candidates = Candidates(source) if isinstance(source, Scene) else source
    return get_backend(candidates.scene.device).evaluate_pairs(candidates, pairs, function, inputs)


@torch.no_grad()
def topk_per_object(
    candidates: Candidates,
    score: PairFunction,
    k: int,
    *,
    threshold: float = -torch.inf,
    counts: Tensor | None = None,
    per_level: bool = False,
    fallback: Fallback | None = None,
    upper_bound: PairFunction | None = None,
    **inputs: Any,
) -> tuple[Pairs, Tensor]:
    """Select each object's `k` candidates of highest score, in descending order. Ties go to the lowest prior index.

    Args:
        threshold: A pair whose score is not above it, or is NaN, counts as outside the window.
        counts: (G,) int64, the maximum number of pairs for each object, where it is below `k`.
        per_level: Select `k` candidates on each pyramid level. Of the other options, only `threshold` may be set.
        fallback: More priors for the objects that have too few candidates. It needs a window.
        upper_bound: A faster function without `inputs` that is never below `score`. A backend may use it to prune.

    Returns:
        (G, k) pairs, or (G, L * k) with `per_level`; and their scores, which are 0 at padding.
    """
    options = threshold, counts, per_level, fallback, upper_bound
    return get_backend(candidates.scene.device).topk_per_object(candidates, score, k, inputs, *options)


@torch.no_grad()
def max_score_per_object(candidates: Candidates, score: PairFunction) -> Tensor:
    """Return (G,) each object's highest `score`, which must be nonnegative, or 0 if it has no candidate."""
    return get_backend(candidates.scene.device).max_score_per_object(candidates, score)


def select_nearest_priors(scene: Scene, k: int) -> Pairs:
    """Return (G, L * k * A) the priors of each level's `k` valid cells nearest to the object's center.

    Ties go to the lowest prior index.
    """
    k = min(k, max(height * width for height, width in scene.grid.shapes))
    return get_backend(scene.device).select_nearest_priors(scene, k)


def select_best_anchors(scene: Scene, k: int, similarity: Similarity = IOU) -> Pairs:
    """Return (G, k) the priors whose boxes have the highest `similarity` above 0, in descending order."""
    candidates = Candidates(scene, bound=Bound(similarity, k, similarity=similarity))
    return topk_per_object(candidates, similarity, k, threshold=0.0)[0]


@torch.no_grad()
def top_ious_per_object(nearby: Candidates, prior_mask: Tensor, k: int) -> Tensor:
    """Return (G, k) each object's highest IoUs with the predicted boxes of `prior_mask`, in any order, padded with 0.

    `nearby` must be a subset of the (B, N) `prior_mask`. It only gives a lower bound, with which a backend may prune.
    """
    return get_backend(nearby.scene.device).top_ious_per_object(nearby, prior_mask, k)


def compute_dynamic_k(ious: Tensor) -> Tensor:
    """Return (G,) int64 the sum of each row of (G, k) IoUs, rounded down, and at least 1."""
    return ious.sum(1).long().clamp_(min=1)


@torch.no_grad()
def best_object_per_prior(candidates: Candidates, score: PairFunction, **inputs: Any) -> tuple[Pairs, Tensor]:
    """Select each prior's candidate pair of highest score above -inf. Ties go to the lowest object index.

    Returns:
        Flat pairs, at most one for each prior; and their scores, which are 0 at padding.
    """
    return get_backend(candidates.scene.device).best_object_per_prior(candidates, score, inputs)


def max_iou_per_prior(scene: Scene, chunks: Iterable[Pairs]) -> Tensor:
    """Return (B, N) each predicted box's highest IoU with any object. It is defined only at the priors of `chunks`."""
    return get_backend(scene.device).max_iou_per_prior(scene, chunks)


def resolve_conflicts(scene: Scene, pairs: Pairs, priority: Tensor, *values: Tensor) -> tuple[Any, ...]:
    """Keep each prior's pair of highest `priority`, among `pairs`. Ties go to the lowest object index.

    Returns:
        As `filter_pairs`.
    """
    rank = pairs.fill_padding(encode_ranks(priority, pairs.owner), WORST_RANK)
    return filter_pairs(pairs, rank == gather_group_minimum(rank, pairs.slot, scene.slot_count), *values)


def reassign_conflicts(
    candidates: Candidates,
    pairs: Pairs,
    priority: PairFunction,
    *,
    threshold: float = -torch.inf,
    **inputs: Any,
) -> Pairs:
    """Return one flat pair for each prior in `pairs`. `reassign_priors` resolves the priors in several pairs."""
    (pairs,), slot_count = filter_pairs(pairs, None), candidates.scene.slot_count
    is_pair, key = pairs.mask.long(), torch.arange(-len(pairs), 0, device=pairs.slot.device)
    is_first = gather_group_minimum(key * is_pair, pairs.slot, slot_count) == key
    counts = key.new_empty(slot_count).scatter_reduce_(0, pairs.slot, is_pair, "sum", include_self=False)
    pairs, has_conflict = filter_pairs(pairs, is_first, counts.index_select(0, pairs.slot) > 1)
    return reassign_priors(candidates, pairs, has_conflict, priority, threshold=threshold, **inputs)


def reassign_priors(
    candidates: Candidates,
    pairs: Pairs,
    where: Tensor,
    priority: PairFunction,
    *,
    threshold: float = -torch.inf,
    **inputs: Any,
) -> Pairs:
    """Reassign each of the flat `pairs` at the (P,) mask `where` to its image's object of highest `priority`.

    Objects whose window contains the prior, with a priority above `threshold`, rank before all others. Ties go to the
    lowest object index.
    """
    backend = get_backend(candidates.scene.device)
    return backend.reassign_priors(candidates, pairs, where, priority, threshold, inputs)


@dataclass(frozen=True)
class _ClippedWindow:
    window: WindowFunction

    def __call__(self, pair: PairView) -> Tensor:
        bounds, oriented = split_window(self.window(pair))
        bounds, box = split_window(clip_window(bounds, pair.object_box))
        box = box if oriented is None else oriented
        return bounds if box is None else clip_window(bounds, box)


def expand_candidates(candidates: Candidates) -> Iterable[tuple[slice, Pairs]]:
    """Return the candidates in one or more chunks: a range of objects, and their flat pairs sorted by object.

    Each window is clipped to its object's box, because `Objects.get_capacity` counts only the pairs inside boxes. An
    oriented window is clipped to that box's hull.
    """
    if candidates.window is not get_object_box:
        candidates = Candidates(candidates.scene, _ClippedWindow(candidates.window or get_object_box))
    return get_backend(candidates.scene.device).expand_candidates(candidates)


def mark_priors(candidates: Candidates) -> Tensor:
    """Return (B, N) True for the priors that are in the window of any object."""
    return get_backend(candidates.scene.device).mark_priors(candidates)


def collect_negatives(candidates: Candidates, weight: PairFunction, **inputs: Any) -> Negatives:
    """Return for each (prior, class) the lowest `weight`, from 0 to 1, of its pairs with objects of that class."""
    return get_backend(candidates.scene.device).collect_negatives(candidates, weight, inputs)


def filter_pairs(pairs: Pairs, keep: Tensor | None, *values: Tensor) -> tuple[Any, ...]:
    """Return the flat `pairs` at which `keep` is True, followed by each of `values` at those pairs.

    `keep` and `values` have the shape of `pairs`, and a `keep` of None keeps all pairs. The torch backend removes the
    other pairs and the padding. The Triton backend masks them.
    """
    return get_backend(pairs.slot.device).filter_pairs(pairs, keep, *values)


def prune_pairs(pairs: Pairs, find_required: Callable[[], Tensor]) -> Pairs:
    """Return at least the flat `pairs` at which `find_required()` is True. The rest must not affect any result."""
    return get_backend(pairs.slot.device).prune_pairs(pairs, find_required)


def find_indices(mask: Tensor, capacity: int | None = None) -> Tensor:
    """Return distinct indices that include those at which the (M,) `mask` is True, for skipping unneeded work.

    The indices ascend, unless the Triton backend truncates them to `capacity`: then the True indices come first.
    """
    return get_backend(mask.device).find_indices(mask, capacity)


def sort_rows(values: Tensor) -> Tensor:
    """Return `values` in ascending order along the last axis."""
    return get_backend(values.device).sort_rows(values)


def read_condition(condition: Tensor | bool) -> Tensor | bool:
    """Return a scalar `condition` as a bool, for skipping unneeded work. The Triton backend returns it unchanged."""
    return (
        condition if isinstance(condition, bool) else get_backend(condition.device).read_condition(condition)
    )


def get_object_rows(objects: Objects) -> Tensor | None:
    """Return `Objects.assignable_rows`. The torch backend omits the padding rows, so its primitives receive none."""
    return get_backend(objects.boxes.device).get_object_rows(objects)


def match_greedy(scene: Scene, options: Pairs, cost: Tensor, penalty: Tensor, matches: Tensor) -> None:
    """Match objects to priors greedily, and write the result to `matches`.

    In each round, every object requests its option of lowest cost, and every prior accepts its request of lowest cost.

    Ties go to the first option and to the lowest object index. A cost of infinity is never matched.

    Args:
        options: (R, K) pairs of the objects that `find_indices` returned.
        cost: (R, K) the cost of each of `options`.
        penalty: (B * N,) added to the cost of each prior. Set to infinity in place for a matched prior.
        matches: (G, M) int64. Each object's trailing entries of -1 are replaced in place by flat prior indices.
    """
    get_backend(scene.device).match_greedy(scene, options, cost, penalty, matches)
