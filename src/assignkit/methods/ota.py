"""OTA: assignment as optimal transport (Ge et al., CVPR 2021, arXiv 2103.14259)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from assignkit import ops
from assignkit.losses import Positives, Term
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.options import NonNegativeFloat, PositiveFloat, PositiveInt
from assignkit.structures import Assignment, Head, Pairs, Scene

OUTSIDE_PENALTY = 1e6  # added to the cost of a prior outside the center region
CHUNK_SIZE = 1 << 22  # costs of objects with an empty center region


@register("ota")
class OTA(Assigner):
    """Objects and the background supply labels, and every prior demands one label. The cost is the prior's loss.

    A prior goes to the supplier whose plan, scaled to a maximum of 1, is highest there. Ties go to the lowest object
    index, and to objects before the background. The soft target is the predicted box's IoU.

    Args:
        radius: The center region: the points inside the box that are nearer to its center than this many strides.
            None means the whole box. An object without such a point may supply any prior.
        topk: An object's supply is the sum of this many of its highest IoUs, rounded down, and at least 1.
        k: A fixed supply for every object, which replaces the supply from `topk`.
        iou_weight: The weight of -ln IoU in the cost, which is added to the focal loss.
        epsilon, rounds: Sinkhorn's entropy weight and number of iterations. There is no convergence test.
    """

    radius: PositiveFloat | None = 2.5
    topk: PositiveInt = 20
    k: PositiveInt | None = None
    iou_weight: NonNegativeFloat = 1.5
    epsilon: PositiveFloat = 0.1
    rounds: PositiveInt = 50

    has_soft_targets = True

    @property
    def head(self) -> Head:
        return Head(offset=0.0, branch="quality", score="geometric")

    def compute_center_region(self, pair: ops.PairView) -> Tensor:
        box = torch.cat([pair.object_box[..., :2] + 0.01, pair.object_box[..., 2:] - 0.01], -1)
        return ops.compute_center_window(pair, self.radius, box)

    def compute_cost(self, pair: ops.PairView) -> Tensor:
        """Return the pair's cost minus the prior's background cost. This offset does not change the plan."""
        cost = ops.compute_focal_gain(pair.class_logit).nan_to_num_(1e3, 1e3, -1e3)
        return cost.sub(pair.predicted_iou.clamp(min=2**-23).log_(), alpha=self.iou_weight)

    def select_outside_pairs(self, region: ops.Candidates, is_empty: Tensor) -> Iterator[Pairs]:
        """Yield the pairs of the objects whose region `is_empty`, except pairs too costly to affect the plan.

        The limit is relative to the lowest cost outside all regions, where the mass may shrink 12-fold per iteration.
        """
        if not len(empty_rows := ops.find_indices(is_empty)):
            return
        scene, is_in_region = region.scene, ops.mark_priors(region)
        prior, margin = (
            torch.arange(scene.shape[1], device=scene.device),
            self.epsilon * (2.5 * self.rounds + 17),
        )
        for rows in empty_rows.split(max(1, CHUNK_SIZE // len(prior))):
            cost = ops.evaluate_all_pairs(scene.replace(objects=scene.objects.take(rows)), self.compute_cost)
            lowest = cost.masked_fill(is_in_region[scene.objects.image[rows]], torch.inf).amin(
                1, keepdim=True
            )
            keep = (cost <= lowest + margin) & (cost < torch.inf) & is_empty[rows, None]
            yield ops.filter_pairs(Pairs.from_indices(scene, rows[:, None], prior), keep)[0]

    def compute_plan(self, scene: Scene, pairs: Pairs, k: Tensor, is_empty: Tensor) -> tuple[Tensor, Tensor]:
        """Return (P,) the log plan at `pairs`, and (P,) the background's log plan at their priors.

        Each supplier's plan is scaled to a maximum of 1. `k` is (G,) each object's supply.
        """
        batch_size, count = scene.shape
        valid_count = count if scene.valid is None else scene.valid.sum(1)
        supply = torch.cat([k, (valid_count - ops.segment_sum(k, scene.objects.image, batch_size)).relu()])
        # Each prior of a pair is a column. All other priors of an image are equal, and share one more column.
        demand = ops.segment_max(pairs.mask.float(), pairs.slot, scene.slot_count).view(scene.shape)
        demand = torch.cat([demand, (valid_count - demand.sum(1))[:, None]], 1).flatten()
        index = ops.find_indices(demand > 0)
        column, demand = torch.arange(len(index), device=scene.device), ops.to_float64(demand[index])
        image, pair_index = index // (count + 1), pairs.slot + scene.objects.image[pairs.owner]
        pair_column = index.new_zeros(scene.slot_count + batch_size).scatter_(0, index, column)[pair_index]

        kernel = ops.to_float64(ops.evaluate_pairs(scene, pairs, self.compute_cost)) / -self.epsilon
        entries = torch.cat([pairs.fill_padding(kernel, -torch.inf), demand.sign().log()])
        indices = torch.cat([pairs.owner, image + len(k), pair_column, column]).view(2, -1)
        # The first scaling of the rows cancels a penalty that is common to a whole row.
        penalty = torch.nn.functional.pad(is_empty * (-OUTSIDE_PENALTY / self.epsilon), (0, batch_size))
        masses = ops.to_float64(supply) + 1e-8, demand * (1 + 1e-8)
        _, potential = ops.solve_sinkhorn(entries, indices, *masses, self.rounds, penalty)
        plan, background = kernel + potential[pair_column], potential - demand.clamp(min=1).log()
        background -= ops.segment_max(background, image, batch_size)[image]
        return plan - ops.max_per_object(scene, pairs, plan)[pairs.owner], background[pair_column]

    def assign(self, scene: Scene) -> Assignment:
        region = ops.Candidates(scene, self.compute_center_region)
        best, ious = ops.topk_per_object(region, ops.get_predicted_iou, self.topk)
        is_object = torch.arange(len(scene.objects), device=scene.device) < scene.objects.offsets[-1]
        k, is_empty = is_object * (self.k or ops.compute_dynamic_k(ious)), is_object & ~best.mask[:, 0]
        chunks = [pairs for _, pairs in ops.expand_candidates(region)]
        pairs = Pairs.concatenate([*chunks, *self.select_outside_pairs(region, is_empty)])
        plan, background = self.compute_plan(scene, pairs, k, is_empty)
        (pairs,) = ops.resolve_conflicts(scene, *ops.filter_pairs(pairs, plan >= background, plan.float()))
        return Assignment(scene, pairs, ops.evaluate_pairs(scene, pairs, ops.get_predicted_iou))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        return {
            "cls": positives.create_class_term(),
            "bbox": 2 * positives.create_box_term(positives.evaluate(ops.compute_giou_loss)),
            "iou": 0.5 * positives.compute_branch_loss(positives.weight),
        }
