"""ATSS: adaptive training sample selection (Zhang et al., 2020, arXiv 1912.02424, Algorithm 1)."""

from torch import Tensor

from assignkit import ops
from assignkit.losses import Positives, Term
from assignkit.methods.registry import register
from assignkit.methods.similarity_assigner import SimilarityAssigner
from assignkit.options import PositiveInt
from assignkit.structures import Anchors, Assignment, Head, Scene


@register("atss")
class ATSS(SimilarityAssigner):
    """Select the nearest anchors whose IoU reaches the object's mean plus standard deviation, if their point is inside.

    An anchor that several objects select goes to the highest IoU, then to the lowest object index. Oriented
    boxes follow mmrotate: the anchors stay upright, and the centerness is measured in the object's hull.

    Args:
        topk: Candidate cells for each object and level (k). All anchors of a cell are candidates.
    """

    topk: PositiveInt = 9

    @property
    def supports_oriented(self) -> bool:  # type: ignore[override]
        return self.similarity == "iou"

    @property
    def head(self) -> Head:
        return Head(offset=0.0, anchors=Anchors(), branch="quality", score="product")

    def assign(self, scene: Scene) -> Assignment:
        candidates = ops.select_nearest_priors(scene, self.topk)
        iou = ops.evaluate_pairs(scene, candidates, self.compute_similarity)
        iou_mean, iou_std = ops.compute_masked_mean_std(iou, candidates)
        pairs, iou = ops.filter_pairs(candidates, iou >= iou_mean + iou_std, iou)
        is_inside = ops.evaluate_pairs(scene, pairs, ops.is_inside_object, margin=0.01).bool()
        return Assignment(scene, *ops.resolve_conflicts(scene, pairs.restrict(is_inside), iou))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        return positives.create_centerness_terms(box_weight=2.0, function=_compute_hull_centerness)


def _compute_hull_centerness(pair: ops.PairView) -> Tensor:
    return ops.compute_centerness(pair.prior_point, ops.compute_hulls(pair.object_box))
