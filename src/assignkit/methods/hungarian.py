"""One-to-one matching, as in DETR (arXiv 2005.12872) and Deformable DETR (arXiv 2010.04159)."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

from assignkit import ops
from assignkit.errors import InputError
from assignkit.losses import Positives, Term, compute_normalizer, matched_class_loss as matched
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.options import Fraction, NonNegativeFloat, PositiveInt
from assignkit.structures import Assignment, Pairs, Predictions, Scene

MAX_CONCATENATED_LOGITS = (
    1 << 19
)  # per layer; copying more takes longer than the operator calls that it saves


@register("hungarian")
class Hungarian(Assigner):
    """Match objects to predictions with the lowest total of class, L1 and GIoU costs.

    The class cost is DETR's -p if `Predictions.softmax` is set, and otherwise Deformable DETR's focal cost. With more
    objects than predictions, some stay unassigned. A cost that is not finite counts as 1e8.

    Args:
        class_weight: Scales the class cost and loss. None means 1 with a softmax; otherwise 2 in the cost, and the
            published weight of `class_loss` in the loss.
        l1_weight, giou_weight: The weights of the L1 and GIoU costs and losses. The L1 distance is between
            (cx, cy, w, h) divided by `Scene.image_size`. Oriented boxes add the angle over pi, with the object in
            the form whose angle is nearest to the prediction's.
        no_object: The weight of the "no object" class in the softmax loss.
        repeat: Match every object this many times (H-DETR).
        groups: Split the queries into this many equal ranges, and match each separately (Group DETR).
        class_loss: The loss on sigmoid scores. All but "focal" derive their targets from the IoU.
        cost: "stable" multiplies p by the square root of (1 + GIoU) over its maximum in the image (Stable-DINO).
        focal_alpha, focal_gamma: The alpha and gamma of the focal cost, and of the class loss "focal".
    """

    class_weight: NonNegativeFloat | None = None
    l1_weight: NonNegativeFloat = 5.0
    giou_weight: NonNegativeFloat = 2.0
    no_object: NonNegativeFloat = 0.1
    repeat: PositiveInt = 1
    groups: PositiveInt = 1
    class_loss: matched.ClassLossName = "focal"
    cost: Literal["standard", "stable"] = "standard"
    focal_alpha: Fraction = 0.25
    focal_gamma: NonNegativeFloat = 2.0

    loss_options = ("no_object", "class_loss")
    requires_grid = False
    supports_oriented = True
    supports_weighting = False

    @property
    def supports_softmax(self) -> bool:  # type: ignore[override]
        return self.class_loss == "focal" and self.cost == "standard"

    def get_class_weight(self, scene: Scene, default: float = 2.0) -> float:
        default = 1.0 if scene.predicted.softmax else default
        return default if self.class_weight is None else self.class_weight

    def compute_pair_cost(self, pair: ops.PairView, size: Tensor, weight: float, **inputs: Tensor) -> Tensor:
        (distance, overlap), logit = compute_box_terms(pair, size), pair.class_logit
        if self.cost == "stable":
            score = ops.compute_probability(logit) * (overlap / 4 / (2 - inputs["min_loss"])).relu().sqrt()
            logit = (score + 1e-8).log() - (1 - score + 1e-8).log()
        focal = self.focal_alpha, self.focal_gamma
        class_cost = -inputs["softmax"] if "softmax" in inputs else ops.compute_focal_gain(logit, *focal)
        cost = overlap.mul_(self.giou_weight / -4).add_(distance, alpha=self.l1_weight)
        return cost.add_(class_cost, alpha=weight).nan_to_num_(1e8, 1e8, -1e8)

    def compute_cost(self, scene: Scene) -> Tensor:
        """Return (G, N) the cost of each object and each prediction of its image. Infinity forbids a match."""
        inputs: dict[str, Any] = {"size": get_image_size(scene), "weight": self.get_class_weight(scene)}
        if scene.predicted.softmax:
            inputs["softmax"] = ops.PerClass(scene.predicted.logits.float().softmax(2))
        elif self.cost == "stable":
            loss = ops.evaluate_all_pairs(scene, ops.compute_giou_loss).nan_to_num_(2, 2).amin(1)
            image, mask = scene.objects.image, scene.objects.valid_mask
            loss = ops.segment_min(loss if mask is None else loss.where(mask, 2), image, scene.shape[0])
            inputs["min_loss"] = ops.PerObject(loss[image])
        return ops.evaluate_all_pairs(scene, self.compute_pair_cost, **inputs)

    def _compute_layer_costs(self, scenes: Sequence[Scene]) -> Tensor:
        """Return (G, L, N) the costs of L scenes. `_concatenate_queries` may merge them, to save operator calls."""
        if type(self) is Hungarian and self.cost == "standard" and (merged := _concatenate_queries(scenes)):
            return self.compute_cost(merged).unflatten(1, (len(scenes), -1))
        return torch.stack([self.compute_cost(scene) for scene in scenes], 1)

    def match_layers(self, scenes: Sequence[Scene]) -> list[Assignment]:
        """Match prepared `scenes` that have equal objects and shapes, with one call of the solver."""
        objects, count, groups = scenes[0].objects, scenes[0].shape[1], self.groups
        if count % groups:
            raise InputError(f"{count} queries cannot be split into groups={groups} equal ranges.")
        cost = self._compute_layer_costs(scenes).unflatten(2, (groups, -1))
        cost = cost[:, None].expand(-1, self.repeat, -1, -1, -1).flatten(0, 1)
        column = ops.solve_linear_assignment(cost, objects.offsets * self.repeat).transpose(0, 1)
        prior = (column.clamp(min=0) + torch.arange(groups, device=cost.device) * cost.shape[3]).flatten(1)
        owner = torch.arange(prior.shape[1], device=cost.device) // (self.repeat * groups)
        fields = prior, prior.add(objects.image[owner], alpha=count), (column >= 0).flatten(1)
        return [Assignment(scene, Pairs(owner, *rest)) for scene, *rest in zip(scenes, *fields, strict=True)]

    def assign(self, scene: Scene) -> Assignment:
        return self.match_layers([scene])[0]

    @torch.no_grad()
    def layers(self, scenes: Sequence[Scene]) -> list[Assignment]:
        """Assign each scene. Consecutive scenes with the same objects and shape share one call of the solver."""
        assignments, prepared = list[Assignment](), [(self.prepare_scene(scene), scene) for scene in scenes]
        for _, run in groupby(prepared, lambda x: (x[1].shape, x[1].objects)):
            inputs, originals = zip(*run, strict=True)
            if type(self).assign is Hungarian.assign and len(inputs[0].objects):
                assignments += map(self.finalize_assignment, originals, self.match_layers(inputs))
            else:
                assignments += map(self, originals)
        return assignments

    def finalize_assignment(self, scene: Scene, assignment: Assignment) -> Assignment:
        # A one-to-one matching leaves an object unassigned only if no prior is free, so a fallback cannot help.
        if self.min_positives == self.repeat == self.groups == 1 and type(self).assign is Hungarian.assign:
            return replace(self, min_positives=0).finalize_assignment(scene, assignment)
        return super().finalize_assignment(scene, assignment)

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        scene, pairs, name, target = positives.scene, positives.pairs, self.class_loss, None
        count = compute_normalizer(scene.objects.offsets[-1] * (self.repeat * self.groups))
        options = (self.focal_alpha, self.focal_gamma) if name == "focal" else matched.CLASS_LOSSES[name][1:]
        if name != "focal":
            iou = positives.clamp_fallback_targets(positives.evaluate(ops.get_predicted_iou))
            target = matched.compute_class_targets(name, iou, pairs.slot // scene.shape[1], scene.shape[0])
        term = positives.create_class_term(matched.create_matched_class_loss(name, *options), count, target)
        if scene.predicted.softmax:
            is_positive = ops.segment_sum(pairs.mask.float(), pairs.slot, scene.slot_count).view(scene.shape)
            weight = is_positive.where(is_positive > 0, positives.loss_mask * self.no_object)
            loss = (term.compute_per_prior() * weight).sum() / compute_normalizer(weight.sum(), 1e-6)
        else:
            loss = term.compute_total()
        l1, overlap = positives.evaluate(compute_box_terms, size=get_image_size(scene))
        return {
            "cls": self.get_class_weight(scene, matched.CLASS_LOSSES[name][0]) * loss,
            "l1": self.l1_weight * l1.sum() / count,
            "giou": self.giou_weight * positives.compute_mean(2 - overlap / 4, count),
        }


def _concatenate_queries(scenes: Sequence[Scene]) -> Scene | None:
    """Return one scene with the predictions of all `scenes`, concatenated along the query axis.

    Return None if a scene has more than `MAX_CONCATENATED_LOGITS` logits or a `valid` mask, or if the scenes
    differ in `image_size`, `softmax` or the shape of the logits.
    """
    first, outputs = scenes[0], [scene.predicted for scene in scenes]
    if len(scenes) == 1 or first.predicted.logits.numel() > MAX_CONCATENATED_LOGITS:
        return None
    for scene, output in zip(scenes, outputs, strict=True):
        is_same_size = scene.image_size is first.image_size or (
            isinstance(scene.image_size, tuple)
            and isinstance(first.image_size, tuple)
            and scene.image_size == first.image_size
        )
        is_same_head = (output.softmax, output.logits.shape) == (outputs[0].softmax, outputs[0].logits.shape)
        if scene.valid is not None or not (is_same_size and is_same_head):
            return None
    logits, boxes = torch.cat([x.logits for x in outputs], 1), torch.cat([x.boxes for x in outputs], 1)
    return first.replace(priors=None, predictions=Predictions(logits, boxes, softmax=outputs[0].softmax))


def get_image_size(scene: Scene) -> ops.PerObject:
    """Return the (width, height) of each object's image, as an input of a score function."""
    if (size := scene.image_size) is None:
        raise InputError("Hungarian matching normalizes boxes by Scene.image_size, which is None.")
    if isinstance(size, tuple):  # A graph cannot capture a copy from the CPU.
        size = torch.stack([scene.objects.boxes.new_full((), side) for side in size])
    size = torch.as_tensor(size, dtype=torch.float32, device=scene.device).flip(-1)
    return ops.PerObject(size.expand(scene.shape[0], 2).index_select(0, scene.objects.image))


def compute_box_terms(pair: ops.PairView, size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the L1 distance of (cx, cy, w, h) over the image's `size`, and 4 * (1 + GIoU), from shared terms."""
    if ops.is_oriented(predicted := pair.predicted_box):
        x, y, w, h, angle = (predicted - ops.align_boxes(pair.object_box, predicted)).abs().unbind(-1)
        distance = (x + w) / size[..., 0] + (y + h) / size[..., 1] + angle / torch.pi
        return distance, 4 * (1 + ops.giou(predicted, pair.object_box))
    (a1, a2), (b1, b2) = pair.predicted_box.chunk(2, -1), pair.object_box.chunk(2, -1)
    a, b = a2 - a1, b2 - b1
    shift, growth, total = ((a1 + a2) - (b1 + b2)).abs_(), (a - b).abs_(), a + b
    gap = shift.maximum(growth)  # The sides of the intersection and the enclosing box are (total -+ gap) / 2.
    inner, outer, a, b = (torch.mul(*x.unbind(-1)) for x in ((total - gap).relu_(), total.add_(gap), a, b))
    union, (x, y) = (a + b).sub_(inner, alpha=0.25).clamp_(min=1e-20), growth.add(shift, alpha=0.5).unbind(-1)
    overlap = (inner / union).addcdiv_(union, outer, value=16)
    return (x / size[..., 0]).addcdiv_(y, size[..., 1]), overlap
