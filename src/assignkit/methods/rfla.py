"""RFLA: assignment by Gaussian receptive fields (Xu et al., 2022, arXiv 2208.08738)."""

import math

import torch
from torch import Tensor

from assignkit import ops
from assignkit.errors import InputError
from assignkit.losses import Positives, Term
from assignkit.methods.base import Assigner
from assignkit.methods.registry import register
from assignkit.options import NonNegativeInt, PositiveFloat, PositiveInt
from assignkit.structures import Assignment, Grid, Head, Pairs, Scene

# The theoretical receptive fields of ResNet-50 with an FPN, in pixels, at the strides 4 to 128.
RESNET50_FIELDS = (35, 91, 267, 427, 555, 811)


@register("rfla")
class RFLA(Assigner):
    """Each object selects the priors with the most similar receptive fields, then selects again with shrunk fields.

    A prior that several objects select goes to the first round, then to the highest object index. If the grid has
    anchors, they serve as the fields.

    Args:
        topk, topk2: Priors for each object in the first round, and in the second.
        shrink: The factor on the fields in the second round.
        field: A field's side in strides. None: half of ResNet-50's theoretical field at the nearest stride.
    """

    topk: PositiveInt = 3
    topk2: NonNegativeInt = 1
    shrink: PositiveFloat = 0.9
    field: PositiveFloat | None = None

    requires_predictions = False
    requires_grid = False

    @property
    def head(self) -> Head:
        return Head(branch="quality", score="product")

    def prepare_scene(self, scene: Scene) -> Scene:
        scene = super().prepare_scene(scene)
        if isinstance(scene.priors, Grid) and scene.priors.anchors is None:
            sides = tuple(self.field or _get_effective_field(stride) for stride in scene.level_strides)
            return scene.replace(priors=scene.priors.with_default_anchors(sides))
        if self.field is not None:
            raise InputError(
                "rfla's field is for points. These priors have boxes, which serve as the fields."
            )
        return scene

    def assign(self, scene: Scene) -> Assignment:
        rounds = [(self.topk, ops.Divergence()), (self.topk2, ops.Divergence(self.shrink))]
        pairs = Pairs.concatenate([ops.select_best_anchors(scene, *x) for x in rounds if x[0]], 1)
        is_first_round = torch.arange(self.topk + self.topk2, device=scene.device) < self.topk
        priority = pairs.owner.add(is_first_round, alpha=len(scene.objects))
        return Assignment(scene, *ops.resolve_conflicts(scene, pairs, priority))

    def compute_loss_terms(self, positives: Positives) -> dict[str, Term]:
        return positives.create_centerness_terms(1.0, _compute_centerness)


def _compute_centerness(pair: ops.PairView) -> Tensor:
    """Return the centerness with each distance at least 0.01 pixels, because a point may be outside its box."""
    before, after = ops.compute_distances(ops.compute_centers(pair.prior_box), pair.object_box)
    return (before.minimum(after).clamp_(min=0.01) / before.maximum(after).clamp_(min=0.01)).prod(-1).sqrt()


def _get_effective_field(stride: float) -> float:
    level = min(max(round(math.log2(stride / 4)), 0), len(RESNET50_FIELDS) - 1)
    return RESNET50_FIELDS[level] / 2 / (4 << level)
