"""`min_positives`: fallback priors for the objects that a method leaves with too few positives."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from assignkit.ops.boxes import compute_area, compute_sizes, giou
from assignkit.ops.candidates import Candidates, select_center_cells
from assignkit.ops.gather import gather_rows
from assignkit.ops.pair_view import PairView
from assignkit.ops.primitives import (
    evaluate_pairs,
    expand_candidates,
    filter_pairs,
    find_indices,
    match_greedy,
)
from assignkit.ops.scores import get_object_box, is_inside_object
from assignkit.ops.segment import mark_top_pairs, segment_sum, sum_per_object
from assignkit.structures import Assignment, Grid, Pairs, Scene

FALLBACK_TARGET_RANGE = (0.1, 0.5)
MIN_SOFT_TARGET = 0.01  # A positive with a lower soft target does not count toward min_positives.
POINT_SIZE = 6.0  # the side, in strides, of the box that substitutes for a point's anchor
REASSIGNMENT_PENALTY = 2.0  # added to the cost of a prior that is a surplus positive of another object
PROPOSALS_PER_POSITIVE = 32
SEARCH_EXPANSIONS = (4, 12)  # cells added to the side of the search window, in the attempts after the first
_MISSING, _PRESENT = -1, -2  # entries of the table of matches, besides flat prior indices


def compute_fallback_target(pair: PairView) -> Tensor:
    """Return a fallback pair's soft target, proportional to the fraction of a cell that the object fills.

    It is clamped to `FALLBACK_TARGET_RANGE`, and is that range's maximum without a grid. A smaller object gets a less
    accurate box, and a higher target would rank such boxes above accurate boxes.
    """
    (min_target, max_target), area = FALLBACK_TARGET_RANGE, compute_area(pair.object_box)
    if not pair.level_strides:
        return torch.full_like(area, max_target)
    return (max_target * area / pair.prior_stride.prod(-1)).clamp(min_target, max_target)


def _compute_cost(pair: PairView, prior_scale: float, region: str) -> Tensor:
    """Return the center distance in strides, plus the absolute log ratios of the widths and of the heights.

    The cost is infinite for a point that is not in `region`: "inside" or "outside" the box, or "any".
    """
    prior_size, object_size = map(compute_sizes, (pair.prior_box, pair.object_box))
    cost = torch.add(*(prior_size * prior_scale / object_size).log_().abs_().unbind(-1))
    cost = cost.add_(torch.add(*pair.center_offset.square().unbind(-1)).sqrt_())
    return cost if region == "any" else cost.where(is_inside_object(pair) ^ (region == "outside"), torch.inf)


def _create_options(
    scene: Scene, rows: Tensor, min_count: int, expansion: int = 0, region: str = "any"
) -> tuple[Pairs, Tensor]:
    """Return (R, K) priors near the objects in `rows`, and their cost: infinite at padding, 1 - GIoU without a grid."""
    if isinstance(scene.priors, Grid):
        pairs = select_center_cells(scene, 3 + 2 * int((min_count - 1) ** 0.5) + expansion, rows)
        prior_scale = POINT_SIZE if scene.priors.anchors is None else 1.0
        cost = evaluate_pairs(scene, pairs, _compute_cost, prior_scale=prior_scale, region=region)
        return pairs, pairs.fill_padding(cost, torch.inf)
    image = scene.objects.image[rows]
    cost = (1 - giou(scene.reference_boxes[image], scene.objects.boxes[rows, None])).nan_to_num_(2)
    cost = cost if scene.valid is None else cost.where(scene.valid[image], torch.inf)
    cost, prior = (
        x[:, : (min_count + expansion) * PROPOSALS_PER_POSITIVE] for x in cost.sort(dim=1, stable=True)
    )
    return Pairs.from_indices(scene, rows[:, None], prior), cost


def _count_missing(scene: Scene, counts: Tensor, min_count: int) -> Tensor:
    """Return (G,) `min_count` minus `counts`, and 0 for padding rows."""
    valid_mask = scene.objects.valid_mask
    return min_count - counts if valid_mask is None else (min_count - counts) * valid_mask


def _select_lowest_cost(options: Pairs, cost: Tensor, missing_count: Tensor, k: int) -> Pairs:
    """Return (R, k) each row's options of lowest finite cost, masked beyond its (R,) `missing_count`."""
    cost, index = (x[:, :k] for x in cost.sort(dim=1, stable=True))
    mask = (torch.arange(index.shape[1], device=index.device) < missing_count[:, None]) & (cost < torch.inf)
    return Pairs(options.owner[:, :1], options.prior.gather(1, index), options.slot.gather(1, index), mask)


class CandidateChunks:
    """For soft methods: the points inside each box, filled up to `min_count` with outside points, as flat pairs.

    It can be iterated repeatedly. A single chunk is cached; several are computed again, to bound the memory.
    """

    def __init__(self, scene: Scene, min_count: int) -> None:
        self._scene, self._min_count = scene, min_count
        self._cached: Pairs | None = None

    def __iter__(self) -> Iterator[Pairs]:
        if self._cached is not None:
            yield self._cached
            return
        for rows, pairs in expand_candidates(Candidates(self._scene, get_object_box)):
            pairs = self._add_fallback(rows, pairs) if self._min_count else pairs
            if rows == slice(0, len(self._scene.objects)):
                self._cached = pairs
            yield pairs

    def _add_fallback(self, chunk_rows: slice, pairs: Pairs) -> Pairs:
        scene, min_count = self._scene, self._min_count
        missing_count = _count_missing(
            scene, sum_per_object(scene, pairs, torch.ones_like(pairs.slot)), min_count
        )
        if not len(rows := find_indices(missing_count[chunk_rows] > 0) + chunk_rows.start):
            return pairs
        options, cost = _create_options(scene, rows, min_count, region="outside")
        added = _select_lowest_cost(options, cost, missing_count[rows], min_count)
        return Pairs.concatenate([pairs, filter_pairs(added, None)[0]])


def fill_bags(scene: Scene, bags: Pairs, min_count: int) -> Pairs:
    """For soft methods: return the (G, K) `bags`, each filled up to `min_count` with the priors of lowest cost."""
    if not min_count:
        return bags
    options, cost = _create_options(scene, bags.owner[:, 0], min_count)
    members = bags.fill_padding(bags.prior, -1).topk(min(min_count, bags.prior.shape[1])).values
    is_member = (options.prior[..., None] == members[:, None]).any(2)
    missing_count = _count_missing(scene, bags.mask.sum(1), min_count)
    added = _select_lowest_cost(options, cost.masked_fill_(is_member, torch.inf), missing_count, min_count)
    return Pairs.concatenate([bags, added], 1)


def add_fallback_positives(assignment: Assignment, min_count: int, *, has_soft_targets: bool) -> Assignment:
    """For hard methods: give every object `min_count` positives, from priors that no other object depends on.

    An object depends on its `min_count` positives of highest weight. Ties go to the lowest prior index.
    A prior that several objects request goes to the lowest cost, then to the lowest object index. New pairs have
    weight 1 unless `has_soft_targets`.
    """
    scene, pairs, weight = assignment.scene, assignment.padded_pairs, assignment.padded_weight.float()
    counted = pairs.restrict(weight >= MIN_SOFT_TARGET)
    missing_count = _count_missing(
        scene, sum_per_object(scene, counted, torch.ones_like(pairs.slot)), min_count
    )
    if not scene.slot_count or not len(rows := find_indices(missing_count > 0)):
        return assignment

    pair_penalty = torch.full_like(weight, REASSIGNMENT_PENALTY)
    pair_penalty.masked_fill_(mark_top_pairs(scene, counted, weight, min_count), torch.inf)
    penalty = weight.new_zeros(scene.slot_count).scatter_reduce_(
        0, pairs.slot, counted.fill_padding(pair_penalty, 0), "amax"
    )
    added = _match_fallback(scene, rows, missing_count, penalty, min_count)
    added_weight = (
        evaluate_pairs(scene, added, compute_fallback_target) if has_soft_targets else added.mask.float()
    )
    is_kept = gather_rows(segment_sum(added.mask.float(), added.slot, scene.slot_count), pairs.slot) == 0
    padding, terms = (0, len(added)), assignment.padded_terms
    pairs, weight, rescued, *term_values = filter_pairs(
        Pairs.concatenate([pairs, added]),
        pad(is_kept, padding, value=True),
        torch.cat([weight, added_weight]),
        pad(torch.zeros_like(is_kept), padding, value=True),
        *(pad(values, padding, value=torch.nan) for values in terms.values()),
    )
    weight, rescued = pairs.fill_padding(weight, 0), pairs.fill_padding(rescued, False)
    return assignment.replace(
        pairs=pairs, weight=weight, rescued=rescued, terms=dict(zip(terms, term_values, strict=True))
    )


def _match_fallback(
    scene: Scene, rows: Tensor, missing_count: Tensor, penalty: Tensor, min_count: int
) -> Pairs:
    """Return the flat pairs that a greedy matching adds to the objects in `rows`, in growing search windows."""
    column = torch.arange(min_count, device=scene.device)
    matches = torch.where(column >= min_count - missing_count[:, None], _MISSING, _PRESENT)
    match_greedy(scene, *_create_options(scene, rows, min_count), penalty, matches)

    # Beyond the first window only points inside the box qualify, so a box within that window is finished.
    low, high = scene.objects.corners.chunk(2)
    is_large = (high - low > (2 * min(map(min, scene.grid.strides)) if scene.level_strides else 0)).any(0)
    for expansion in SEARCH_EXPANSIONS:
        is_active = (matches[:, -1] == _MISSING) & is_large
        if not len(rows := find_indices(is_active)):
            break
        options, cost = _create_options(scene, rows, min_count, expansion, "inside")
        match_greedy(
            scene, options, cost.where(gather_rows(is_active, options.owner), torch.inf), penalty, matches
        )
    owner, slot = torch.arange(len(matches), device=scene.device)[:, None], matches.clamp(min=0)
    return filter_pairs(Pairs(owner, slot % scene.shape[1], slot), matches >= 0)[0]
