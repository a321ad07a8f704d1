"""The alignment metric and the soft targets that `tood` and `tal` share (Feng et al., 2021, arXiv 2108.07755)."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from assignkit import ops
from assignkit.methods.base import Assigner
from assignkit.options import NonNegativeFloat, PositiveFloat, PositiveInt
from assignkit.structures import Pairs, Scene


@dataclass(frozen=True, kw_only=True)
class TaskAligned(Assigner):
    """Each object selects its `topk` priors by t = p^alpha * overlap^beta, if t > 0. Ties go to the lowest prior index.

    The soft target is t, scaled so that an object's highest equals its highest overlap.
    """

    topk: PositiveInt
    alpha: NonNegativeFloat
    beta: PositiveFloat = 6.0

    has_soft_targets = True
    epsilon: ClassVar[float]

    def get_overlap(self, pair: ops.PairView) -> Tensor:
        return pair.predicted_iou

    def compute_alignment(self, pair: ops.PairView) -> Tensor:
        class_factor = ops.compute_power(ops.compute_probability(pair.class_logit), self.alpha)
        return (class_factor * ops.compute_power(self.get_overlap(pair), self.beta)).nan_to_num_(0)

    def compute_targets(self, scene: Scene, pairs: Pairs, alignment: Tensor, overlap: Tensor) -> Tensor:
        """Return the soft targets of flat `pairs`."""
        max_overlap, max_alignment = (ops.max_per_object(scene, pairs, x) for x in (overlap, alignment))
        return alignment * ops.gather_rows(max_overlap / (max_alignment + self.epsilon), pairs.owner)
