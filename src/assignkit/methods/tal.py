"""Task-aligned assignment in the form that Ultralytics' YOLO models use."""

from itertools import pairwise

import torch
from torch import Tensor

from assignkit import ops
from assignkit.losses import BCE, Positives, Term, all_reduce_sum, compute_normalizer
from assignkit.losses.yolo import compute_angle_loss
from assignkit.methods.registry import register
from assignkit.methods.task_aligned import TaskAligned
from assignkit.options import NonNegativeFloat, PositiveInt
from assignkit.structures import Assignment, Head, Scene


@register("tal")
class TAL(TaskAligned):
    """Candidates are the points inside the box, and the overlap is the CIoU, at least 0.

    A prior that several objects select goes to the highest overlap among all objects that contain it, even one that
    did not select it, then to the lowest object index. For oriented boxes the overlap is ProbIoU, a point on the border
    is inside, and the loss has the term "angle".

    Args:
        topk2: Keep only this many positives of each object after conflicts are resolved.
        widen: Widen small and long thin boxes for the inside test, as Ultralytics 8.4.277 does.
        bins: The head's DFL bins, which limit the box length that a level predicts. 1 means no DFL.
    """

    topk: PositiveInt = 10
    alpha: NonNegativeFloat = 0.5
    topk2: PositiveInt | None = None
    widen: bool = True
    bins: PositiveInt = 16

    epsilon = 1e-9
    scales_by_batch_size = True
    supports_oriented = True

    @property
    def head(self) -> Head:
        return Head(nms_iou=0.7)

    def compute_window(self, pair: ops.PairView) -> Tensor:
        """Return the object's box, which `widen` enlarges to at least the second stride on each side.

        A box that is too long for a level's `bins` is also widened to the next level's stride, if its short side
        exceeds a third of that stride.
        """
        box, strides = pair.object_box, pair.level_strides
        size, border_scale = ops.compute_sizes(box), 1 + 1e-6 * ops.is_oriented(box)
        if not self.widen:
            return ops.resize_boxes(box, size * border_scale) if ops.is_oriented(box) else box
        short_side, long_side = torch.minimum(*size.unbind(-1)), torch.maximum(*size.unbind(-1))
        min_stride = torch.full_like(short_side, strides[0])
        for fine, coarse in pairwise(strides):
            is_too_long = long_side > (2 * (self.bins - 1) or 30) * fine
            min_stride.masked_fill_(is_too_long & (short_side > coarse / 3), coarse)
        min_side = (min_stride * 1.001).clamp_(min=strides[:2][-1])
        is_level_used = (short_side >= min_side) | (pair.prior_stride.amax(-1) >= min_stride)
        return ops.resize_boxes(
            box, size.maximum(min_side[..., None]).mul_(border_scale) * is_level_used[..., None]
        )

    def get_overlap(self, pair: ops.PairView) -> Tensor:
        return pair.evaluate_once(_compute_overlap)

    def compute_metrics(self, pair: ops.PairView) -> tuple[Tensor, Tensor]:
        return self.compute_alignment(pair), self.get_overlap(pair)

    def assign(self, scene: Scene) -> Assignment:
        candidates = ops.Candidates(scene, self.compute_window)
        selected, _ = ops.topk_per_object(candidates, self.compute_alignment, self.topk, threshold=0.0)
        pairs = ops.reassign_conflicts(candidates, selected, self.get_overlap)
        alignment, overlap = ops.evaluate_pairs(candidates, pairs, self.compute_metrics)
        if self.topk2 is not None:
            is_kept = ops.mark_top_pairs(scene, pairs, alignment, self.topk2)
            pairs, alignment, overlap = ops.filter_pairs(pairs, is_kept, alignment, overlap)
        return Assignment(scene, pairs, self.compute_targets(scene, pairs, alignment, overlap))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        """Each term is multiplied by the batch size, as in Ultralytics' training."""
        scene, weight = positives.scene, positives.weight
        normalizer = compute_normalizer(weight.sum()) / all_reduce_sum(
            weight.new_full((), scene.objects.batch_size)
        )
        is_oriented = scene.objects.is_oriented
        box_losses = positives.evaluate(compute_prob_iou_loss if is_oriented else compute_ciou_loss)
        terms: dict[str, Term] = {
            "cls": 0.5 * positives.create_class_term(BCE, normalizer, weight),
            "bbox": 7.5 * positives.create_box_term(box_losses, weight, normalizer),
        }
        if (distributions := scene.predicted.distributions) is not None:
            losses = compute_distribution_loss(
                positives.gather_rows(distributions), positives.evaluate(_compute_sides)
            )
            terms["dfl"] = 1.5 * positives.compute_mean(weight * losses, normalizer)
        if is_oriented:
            terms["angle"] = positives.compute_mean(
                weight * positives.evaluate(_compute_pair_angle_loss), normalizer
            )
        return terms


def _compute_overlap(pair: ops.PairView) -> Tensor:
    compute_iou = ops.prob_iou if ops.is_oriented(pair.object_box) else ops.ciou
    return compute_iou(pair.object_box, pair.predicted_box).relu_().nan_to_num_(0)


def compute_ciou_loss(pair: ops.PairView) -> Tensor:
    return 1 - ops.ciou(pair.predicted_box, pair.object_box)


def compute_prob_iou_loss(pair: ops.PairView) -> Tensor:
    """Return 1 - ProbIoU, with 0.01 square strides added to the variances."""
    return 1 - ops.prob_iou(pair.predicted_box, pair.object_box, 0.01 * pair.prior_stride.prod(-1))


def _compute_pair_angle_loss(pair: ops.PairView) -> Tensor:
    return compute_angle_loss(pair.predicted_box[..., 4], pair.object_box)


def _compute_sides(pair: ops.PairView) -> Tensor:
    """Return (..., 4) the distances to the object's left, top, right and bottom sides, in strides."""
    distances = ops.compute_distances(pair.prior_point, ops.align_boxes(pair.object_box, pair.predicted_box))
    return torch.cat([x / pair.prior_stride for x in distances], -1)


def compute_distribution_loss(logits: Tensor, sides: Tensor) -> Tensor:
    """Return (P,) the mean cross-entropy of (P, 4, bins) `logits` on the two bins around each of the (P, 4) `sides`."""
    bins = torch.arange(logits.shape[-1], device=logits.device)
    target = (1 - (sides.clamp(0, len(bins) - 1.01)[..., None] - bins).abs()).relu()
    return -(target * logits.log_softmax(2)).sum(2).mean(1)
