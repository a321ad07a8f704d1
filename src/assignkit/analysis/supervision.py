"""How much each object is trained: the number, weight and quality of its positives."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from assignkit.evaluation.groups import NESTED, Grouping, compute_short_sides
from assignkit.ops.boxes import compute_distances, compute_sizes, iou
from assignkit.ops.gather import gather_rows
from assignkit.structures import Assignment, Grid

MIN_QUALITY = 1 / 7  # the quality of an anchor point at a corner of the box
MIN_RELATIVE_WEIGHT = 0.1  # relative to the median total weight of the assigned objects
MIN_LOST_FRACTION = 2 / 3
# An object that loses at least this fraction of its priors is in the conflict group.
_CONFLICT_FRACTION = 1 / 3

THIN_BOXES, NESTED_OBJECTS, OVERLAPPING_OBJECTS, UNMATCHED_OBJECTS = (
    "thin_boxes",
    "nested_objects",
    "overlapping_objects",
    "unmatched_objects",
)


@dataclass(frozen=True)
class Supervision:
    """The positives of G objects under one assigner, on L pyramid levels. Without a grid, L is 1.

    Attributes:
        level_positives: (G, L) the number of positives.
        level_weights: (G, L) the sum of their soft targets or weights.
        quality: (G,) the weighted mean quality of the positives, from 0 to 1. See `compute_pair_quality`.
        fallbacks: (G,) the positives that `min_positives` added.
        lost: (G,) the priors lost to other objects. 0 for objects whose conflicts were not examined.
    """

    level_positives: np.ndarray
    level_weights: np.ndarray
    quality: np.ndarray
    fallbacks: np.ndarray
    lost: np.ndarray

    @classmethod
    def create_empty(cls, object_count: int, level_count: int) -> Self:
        shape = object_count, max(1, level_count)
        fallbacks, lost = np.zeros((2, object_count), np.int32)
        quality = np.zeros(object_count, np.float32)
        return cls(np.zeros(shape, np.int32), np.zeros(shape, np.float32), quality, fallbacks, lost)

    def select_objects(self, rows: np.ndarray) -> Self:
        """Return the supervision of the objects that `rows` selects."""
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def record_assignment(self, rows: np.ndarray, assignment: Assignment) -> None:
        """Store the result of `assignment`, whose objects have these `rows`."""
        pairs, priors, level_count = assignment.pairs, assignment.scene.priors, self.level_weights.shape[1]
        gt_index, weight = pairs.owner.cpu().numpy(), assignment.weight.float().nan_to_num().cpu().numpy()
        level = priors.level.index_select(0, pairs.prior).cpu().numpy() if isinstance(priors, Grid) else 0
        keys, key_count = gt_index * level_count + level, len(rows) * level_count
        self.level_positives[rows] = np.bincount(keys, None, key_count).reshape(-1, level_count)
        self.level_weights[rows] = np.bincount(keys, weight, key_count).reshape(-1, level_count)
        quality_sums = np.bincount(
            gt_index, weight * compute_pair_quality(assignment).cpu().numpy(), len(rows)
        )
        self.quality[rows] = quality_sums / self.level_weights[rows].sum(1).clip(1e-30)
        if assignment.rescued is not None:
            self.fallbacks[rows] = np.bincount(gt_index[assignment.rescued.cpu().numpy()], None, len(rows))

    @property
    def positives(self) -> np.ndarray:
        """(G,) the number of positives."""
        return self.level_positives.sum(1)

    @property
    def weight(self) -> np.ndarray:
        """(G,) the total weight."""
        return self.level_weights.sum(1)

    @property
    def is_weak(self) -> np.ndarray:
        """(G,) True for assigned objects below `MIN_QUALITY` or `MIN_RELATIVE_WEIGHT`."""
        is_assigned, weight = self.positives > 0, self.weight
        median = np.median(weight[is_assigned]) if is_assigned.any() else 0
        return is_assigned & ((self.quality < MIN_QUALITY) | (weight < MIN_RELATIVE_WEIGHT * median))

    @property
    def loses_priors(self) -> np.ndarray:
        """(G,) True for objects that lose at least `MIN_LOST_FRACTION` of their priors to other objects."""
        return (self.lost > 0) & (self.lost >= MIN_LOST_FRACTION * (self.lost + self.positives))

    @property
    def is_undersupervised(self) -> np.ndarray:
        """(G,) True for objects that are unassigned or weak, or that lose their priors."""
        return (self.positives == 0) | self.is_weak | self.loses_priors


def compute_pair_quality(assignment: Assignment) -> Tensor:
    """Return (P,) the IoU of each positive's object with the same box centered on the anchor point.

    That measures how well the prior is placed, whatever the method and the state of training. Queries and
    proposals have no anchor point, and get the IoU of their predicted box.
    """
    scene, pairs = assignment.scene, assignment.pairs
    boxes = gather_rows(scene.objects.boxes, pairs.owner)
    if not isinstance(scene.priors, Grid):
        predicted = scene.predicted.boxes.flatten(0, 1).index_select(0, pairs.slot)
        return iou(predicted.detach().float(), boxes).nan_to_num()
    near, far = compute_distances(gather_rows(scene.priors.points, pairs.prior), boxes)
    overlap = torch.mul(*(1 - (near - far).abs() / (2 * compute_sizes(boxes))).relu().unbind(1)).nan_to_num()
    return overlap / (2 - overlap)


def group_by_assignment_problem(
    supervision: Supervision, input_boxes: np.ndarray, crowding: Grouping, finest_stride: float
) -> dict[str, np.ndarray]:
    """Return disjoint (G,) masks of the objects that each known assignment problem can affect.

    Args:
        supervision: The supervision of the G objects.
        input_boxes: (G, 4) or (G, 5), in input pixels.
        crowding: From `group_by_crowding`.
        finest_stride: In pixels. 0 for a model without a grid.
    """
    is_thin = compute_short_sides(input_boxes) < finest_stride
    lost_fraction = supervision.lost / (supervision.lost + supervision.positives).clip(1)
    has_conflict = (lost_fraction >= _CONFLICT_FRACTION) & ~is_thin
    is_mostly_nested = 2 * (crowding.indices[has_conflict] == NESTED).sum() >= has_conflict.sum()
    return {
        THIN_BOXES: is_thin,
        NESTED_OBJECTS if is_mostly_nested else OVERLAPPING_OBJECTS: has_conflict,
        UNMATCHED_OBJECTS: (supervision.positives == supervision.fallbacks) & ~is_thin & ~has_conflict,
    }


def describe_problem(problem: str, finest_stride: float) -> str:
    """Return the title of a key of `group_by_assignment_problem`."""
    return {
        THIN_BOXES: f"Boxes thinner than the finest stride ({finest_stride:g} px)",
        NESTED_OBJECTS: "Nested objects lose their priors to other objects",
        OVERLAPPING_OBJECTS: "Overlapping objects lose their priors to other objects",
        UNMATCHED_OBJECTS: "Objects that the assigner matches to no prior",
    }[problem]
