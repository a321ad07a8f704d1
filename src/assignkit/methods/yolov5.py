"""YOLOv5's assignment and loss (Jocher et al., 2020): anchors of a similar shape, in the cells around the center."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from assignkit import ops
from assignkit.errors import InputError
from assignkit.losses import Positives, Term, all_reduce_sum, compute_bce, compute_normalizer
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.ops.min_positives import fill_bags
from assignkit.options import NonNegativeFloat, PositiveFloat
from assignkit.structures import Anchors, Assignment, Head, Pairs, Scene

ANCHOR_SIZES = (
    (8, ((10, 13), (16, 30), (33, 23))),
    (16, ((30, 61), (62, 45), (59, 119))),
    (32, ((116, 90), (156, 198), (373, 326))),
)
ANCHORS = Anchors(scale=4, ratios=(0.5, 1, 2), stds=(1, 1, 1, 1), sizes=ANCHOR_SIZES)


@register("yolov5")
class YOLOv5(Assigner):
    """Select every anchor of a similar shape in the cell of an object's center and in its two nearest neighbors.

    Conflicts are not resolved: a prior has a box and a class loss for each of its objects. Its objectness target is
    the CIoU of its last pair, in the order own cell, left, upper, right and lower neighbor, then by object index.

    Args:
        max_ratio: An anchor matches if the ratios of its sides to the object's, and their inverses, are below this.
        box_weight, class_weight, objectness_weight: The loss weights, for 3 levels, 80 classes and 640 pixels.
        train_single_class: Keep the class loss if there is only one class, for a model whose score includes it.
    """

    max_ratio: PositiveFloat = 4.0
    box_weight: NonNegativeFloat = 0.05
    class_weight: NonNegativeFloat = 0.5
    objectness_weight: NonNegativeFloat = 1.0
    train_single_class: bool = False

    model = "retinanet"
    train_defaults: ClassVar = {"train_single_class": True}
    loss_options = ("box_weight", "class_weight", "objectness_weight", "train_single_class")
    soft = scales_by_batch_size = True
    requires_predictions = supports_weighting = False

    @property
    def head(self) -> Head:
        return Head(anchors=ANCHORS, branch="objectness", score="product", class_prior=0.1, branch_prior=0.01)

    def assign(self, scene: Scene) -> Assignment:
        pairs, is_fallback, _ = self._select_pairs(scene, with_repeats=False)
        return Assignment(scene, pairs, soft=True, rescued=is_fallback if self.min_positives else None)

    def _select_pairs(self, scene: Scene, *, with_repeats: bool) -> tuple[Pairs, Tensor, Tensor]:
        """Return flat pairs, whether `min_positives` added each, and their order for the objectness target."""
        grid, objects = scene.grid, scene.objects
        prior, mask, is_repeat = _select_cells(scene)
        object_size, anchor_size = (x[..., 2:] - x[..., :2] for x in (objects.boxes, grid.cell_boxes))
        ratio = object_size[:, None, None, None] / anchor_size  # (G, 1, L, A, 2)
        mask = mask[..., None] & (torch.maximum(ratio, 1 / ratio).amax(-1) < self.max_ratio)
        is_repeat = (is_repeat[..., None] & mask).flatten(1)
        prior = (prior[..., None] + torch.arange(grid.priors_per_cell, device=scene.device)).flatten(1)
        owner = torch.arange(len(objects), device=scene.device)[:, None]
        pairs = Pairs.from_indices(scene, owner, prior, mask.flatten(1))
        if scene.valid is not None:
            pairs = pairs.restrict(ops.gather_rows(scene.valid.flatten(), pairs.slot))
        bags = fill_bags(scene, pairs.restrict(~is_repeat), self.min_positives)
        column = torch.arange(bags.slot.shape[1], device=scene.device).expand_as(bags.slot)
        if with_repeats:
            mask = bags.mask | pad(pairs.mask, (0, column.shape[1] - prior.shape[1]))
            bags = Pairs(bags.owner, bags.prior, bags.slot, mask)
        order = column // (prior.shape[1] // 5) * len(objects) + owner
        return ops.filter_pairs(bags, None, column >= prior.shape[1], order.float())

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        """Each term is a sum of the levels' means, multiplied by the batch size."""
        scene, grid, predictions = positives.scene, positives.scene.grid, positives.scene.predicted
        if predictions.objectness is None:
            raise InputError("This loss learns the background through Predictions.objectness, which is None.")
        pairs, is_fallback, order = self._select_pairs(scene, with_repeats=True)
        ignored, rescued = positives.assignment.ignored_mask, is_fallback if self.min_positives else None
        positives = Positives(Assignment(scene, pairs, soft=True, ignored=ignored, rescued=rescued))

        level_count, class_count = len(grid.shapes), predictions.num_classes
        level, loss_mask = grid.level[pairs.prior], positives.loss_mask.expand(scene.shape)
        pair_counts = ops.segment_sum(positives.weight, level, level_count)
        prior_counts = torch.stack([x.sum() for x in loss_mask.split(grid.sizes, 1)])
        scale = 3 / level_count * all_reduce_sum(pair_counts.new_full((), scene.objects.batch_size))
        pair_normalizer, prior_normalizer = (
            compute_normalizer(torch.stack([pair_counts, prior_counts])) / scale
        )

        ciou = positives.evaluate(_compute_ciou)
        box_term = positives.create_box_term(1 - ciou, normalizer=pair_normalizer[level])
        one_hot = scene.objects.labels[pairs.owner, None] == torch.arange(class_count, device=scene.device)
        class_losses = compute_bce(positives.gather_rows(predictions.logits), one_hot.float()).sum(1)
        class_weight = self.class_weight / 80 * (class_count > 1 or self.train_single_class)

        last, target = ops.resolve_conflicts(
            scene, pairs, order, positives.clamp_fallback_targets(ciou.relu())
        )
        target = ops.segment_sum(last.fill_padding(target, 0), last.slot, scene.slot_count).view(scene.shape)
        losses = compute_bce(predictions.objectness.float().where(loss_mask > 0, 0), target) * loss_mask
        balance = (4, 1, 0.4) if level_count == 3 else [4 ** (1 - i) for i in range(level_count)]
        sums = torch.stack([b * x.sum() for b, x in zip(balance, losses.split(grid.sizes, 1), strict=True)])
        image_side = max(
            count * stride for count, stride in zip(grid.shapes[0], grid.strides[0], strict=True)
        )
        return {
            "cls": class_weight * (positives.weight * class_losses / pair_normalizer[level]).sum(),
            "bbox": self.box_weight * box_term,
            "objectness": self.objectness_weight * (image_side / 640) ** 2 * (sums / prior_normalizer).sum(),
        }


def _select_cells(scene: Scene) -> tuple[Tensor, Tensor, Tensor]:
    """Return (G, 5, L) the first prior of the center's cell and of each neighbor, a mask, and which are repeats.

    If the center is on its cell's left or upper edge, the right or lower neighbor is a repeat of that cell.
    """
    levels = scene.grid.levels
    center = scene.objects.centers.T[:, None] / levels.stride  # (2, L, G), in cells
    cell = center.floor()
    fraction = center - cell
    has_before = (fraction < 0.5) & (center > 1)
    has_after = ((fraction > 0.5) | (fraction == 0)) & (levels.cell_counts - center > 1)
    (x, y), (next_x, next_y) = cell, center.ceil()
    cells = torch.stack([x, x - 1, x, next_x, x, y, y, y - 1, y, next_y]).unflatten(0, (2, 5))
    is_on_grid = ((cells >= 0) & (cells < levels.cell_counts[:, None])).all(0)
    mask = torch.cat([torch.ones_like(has_before[:1]), has_before, has_after]) & is_on_grid
    is_repeat = torch.cat([torch.zeros_like(mask[:3]), fraction == 0])
    column, row = cells.where(is_on_grid, 0).long()
    prior = levels.first_prior + row * levels.pitch + column * scene.grid.priors_per_cell
    return prior.permute(2, 0, 1), mask.permute(2, 0, 1), is_repeat.permute(2, 0, 1)


def _compute_ciou(pair: ops.PairView) -> Tensor:
    return ops.ciou(pair.predicted_box, pair.object_box)
