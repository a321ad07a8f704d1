"""POTO: prediction-aware one-to-one assignment (Wang et al., DeFCN, CVPR 2021, arXiv 2012.03544)."""

from torch import Tensor

from assignkit import ops
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.options import Fraction, PositiveFloat
from assignkit.structures import Assignment, Pairs, Scene


@register("poto")
class POTO(Assigner):
    """Match each object to one point, so that the total of Q = p^(1 - alpha) * IoU^alpha is highest.

    Q is -1 outside the object's center region. Among equal Q, points near the object's center are preferred.

    Args:
        alpha: The exponent of the IoU.
        radius: The center region: inside the box, and within this many strides on both axes. None means the whole box.
    """

    alpha: Fraction = 0.8
    radius: PositiveFloat | None = 1.5

    def compute_center_region(self, pair: ops.PairView) -> Tensor:
        return ops.compute_center_window(pair, self.radius, pair.object_box)

    def compute_quality(self, pair: ops.PairView) -> tuple[Tensor, Tensor]:
        """Return Q, and the distance in pixels from the prior's point to the object's center."""
        score = ops.compute_power(ops.compute_probability(pair.class_logit), 1 - self.alpha)
        quality = (score * ops.compute_power(pair.predicted_iou, self.alpha)).nan_to_num(0)
        is_inside = ops.is_inside_box(pair.prior_point, self.compute_center_region(pair))
        return quality.where(is_inside, -1), (pair.prior_point - pair.object_center).square().sum(-1).sqrt()

    def assign(self, scene: Scene) -> Assignment:
        chunks = ops.expand_candidates(ops.Candidates(scene, self.compute_center_region))
        pairs = Pairs.concatenate([*(x for _, x in chunks), ops.select_nearest_priors(scene, 4).flatten()])
        quality, distance = map(ops.to_float64, ops.evaluate_pairs(scene, pairs, self.compute_quality))
        return Assignment(scene, ops.match_pairs(scene, pairs, quality + 1 + 1e-8 / (1 + distance)))
