"""TOOD: task-aligned assignment (Feng et al., 2021, arXiv 2108.07755)."""

import torch
from torch import Tensor, nn

from assignkit import ops
from assignkit.losses import FOCAL, QUALITY_FOCAL, ClassLoss, Positives, Term, compute_normalizer
from assignkit.losses.positives import compute_pair_centerness
from assignkit.methods.atss import ATSS
from assignkit.methods.registry import register
from assignkit.methods.task_aligned import TaskAligned
from assignkit.ops.scores import FOCAL_ALPHA
from assignkit.options import Fraction, NonNegativeFloat, PositiveInt
from assignkit.structures import Assignment, Head, Pairs, Scene


class WarmupAssigner(nn.Module):
    """The assigner of the warm-up. As it is the state of the loss, only the loss has a warm-up."""

    def forward(self, scene: Scene) -> Assignment:
        return ATSS().assign(scene.replace(priors=scene.grid.with_default_anchors(8.0)))


@register("tood")
class TOOD(TaskAligned):
    """The top k are selected among all priors, with the IoU as the overlap, and then tested for being inside the box.

    A prior that several objects select goes to the highest IoU among them, then to the lowest object index.

    Args:
        warmup: Until this `Scene.progress`, the loss trains on ATSS without its centerness branch.
    """

    topk: PositiveInt = 13
    alpha: NonNegativeFloat = 1.0
    warmup: Fraction = 1 / 3

    epsilon = 1e-7
    uses_progress = True

    @property
    def head(self) -> Head:
        return Head(offset=0.0)

    def create_state(self, num_classes: int) -> nn.Module:
        return WarmupAssigner()

    def is_in_warmup(self, scene: Scene) -> Tensor | bool:
        return scene.progress is not None and ops.read_condition(scene.progress < self.warmup)

    def assign(self, scene: Scene, warmup_assigner: nn.Module | None = None) -> Assignment:
        if warmup_assigner is None or (is_warmup := self.is_in_warmup(scene)) is False:
            return self.assign_by_alignment(scene)
        early = warmup_assigner(scene)
        if is_warmup is True:
            return early
        late = self.assign_by_alignment(scene)  # The progress is on the device, so it selects by a mask.
        pairs = Pairs.concatenate(
            [early.padded_pairs.restrict(is_warmup), late.padded_pairs.restrict(~is_warmup)]
        )
        return Assignment(scene, pairs, torch.cat([early.padded_weight, late.padded_weight]))

    def assign_by_alignment(self, scene: Scene) -> Assignment:
        bound = ops.Bound(
            self.compute_alignment, self.topk, invert=lambda alignment: alignment ** (1 / self.beta)
        )
        candidates = ops.Candidates(scene, bound=bound)
        selected, alignment = ops.topk_per_object(
            candidates, self.compute_alignment, self.topk, threshold=0.0
        )
        iou, is_inside = ops.evaluate_pairs(scene, selected, _compute_iou_and_inside)
        pairs, alignment, iou = ops.resolve_conflicts(
            scene, selected.restrict(is_inside > 0), iou, alignment, iou
        )
        return Assignment(scene, pairs, self.compute_targets(scene, pairs, alignment, iou))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        if (is_warmup := self.is_in_warmup(positives.scene)) is False:
            return positives.create_soft_target_terms()
        early = (
            is_warmup if isinstance(is_warmup, Tensor) else positives.weight.new_ones((), dtype=torch.bool)
        )

        def compute_positive_loss(logits: Tensor, target: Tensor) -> Tensor:
            return torch.where(early, FOCAL.positive(logits, target), QUALITY_FOCAL.positive(logits, target))

        class_loss = ClassLoss(1 - FOCAL_ALPHA * early.float(), 2.0, compute_positive_loss)
        centerness = positives.clamp_fallback_targets(positives.evaluate(compute_pair_centerness))
        normalizer = positives.count.where(early, compute_normalizer(positives.weight.sum()))
        box_normalizer = compute_normalizer(centerness.sum(), 1e-6).where(early, normalizer)
        box_losses, box_weight = (
            positives.evaluate(ops.compute_giou_loss),
            centerness.where(early, positives.weight),
        )
        return {
            "cls": positives.create_class_term(
                class_loss, normalizer, positives.weight.masked_fill(early, 1)
            ),
            "bbox": 2 * positives.create_box_term(box_losses, box_weight, box_normalizer),
        }


def _compute_iou_and_inside(pair: ops.PairView) -> tuple[Tensor, Tensor]:
    return pair.predicted_iou, ops.is_inside_object(pair, margin=0.01)
