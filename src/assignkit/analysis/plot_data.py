"""One image's part of an assignment as NumPy columns, from which figures and reports are drawn."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from assignkit.ops.boxes import compute_centers, iou
from assignkit.structures import Assignment, Grid, Proposals, Scene
from assignkit.structures.assignment import IGNORED

COLORMAP = "plasma"
HUE_STEP = 0.618034  # between the colors of consecutive objects


@dataclass(frozen=True)
class PriorLayer:
    """P priors of one image, drawn as one layer.

    Attributes:
        gt_index: (P,) the row in the scene of each prior's object; 0 where there is none.
        points: (P, 2) the anchor point, or the center of a proposal or query box.
        level: (P,) the pyramid level; 0 without a grid.
        boxes: (P, 4) or oriented (P, 5), by name: "prior" (an anchor, proposal or reference box) and "predicted".
        values: (P,) by name.
    """

    gt_index: np.ndarray
    points: np.ndarray
    level: np.ndarray
    boxes: dict[str, np.ndarray] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)

    def normalize_value(self, name: str) -> np.ndarray:
        """Return (P,) the value `name`, divided by its maximum over the priors of the same object."""
        values, maxima = np.nan_to_num(self.values[name]).clip(0), np.zeros(self.gt_index.max(initial=0) + 1)
        np.maximum.at(maxima, self.gt_index, values)
        return values / maxima[self.gt_index].clip(1e-30)


def extract_positives(assignment: Assignment, image_index: int) -> PriorLayer:
    """Return the positives of one image, with their "weight", the method's terms, and their predictions."""
    scene, pairs = assignment.scene, assignment.pairs
    in_image = scene.objects.image[pairs.owner] == image_index
    gt_index, prior = pairs.owner[in_image], pairs.prior[in_image]
    values = {name: x[in_image] for name, x in ({"weight": assignment.weight} | assignment.terms).items()}
    boxes = {}
    if isinstance(scene.priors, Proposals):
        boxes["prior"] = scene.priors.boxes[image_index, prior]
    elif scene.priors is not None and scene.priors.anchors is not None:
        boxes["prior"] = scene.priors.boxes[prior]
    if scene.predictions is not None:
        boxes["predicted"] = scene.predictions.boxes[image_index, prior].float()
        logits, labels = scene.predictions.logits[image_index].float(), scene.objects.labels[gt_index]
        if assignment.negatives is not None:
            logit_index, weight = assignment.negatives
            if logit_index is not None:
                table = logits.new_ones(scene.predictions.logits.numel())
                weight = table.scatter_reduce_(0, logit_index, weight.float(), "amin")
            values["negative weight"] = weight.view(-1, *logits.shape)[image_index, prior, labels]
        scores = logits.softmax(1) if scene.predictions.softmax else logits.sigmoid()
        values["IoU"] = iou(boxes["predicted"], scene.objects.boxes[gt_index])
        values["class score"] = scores[prior, labels]
    if assignment.rescued is not None and assignment.rescued[in_image].any():
        values["fallback"] = assignment.rescued[in_image]
    return _create_layer(scene, image_index, prior, gt_index, boxes, values)


def extract_context_layers(assignment: Assignment, image_index: int) -> dict[str, PriorLayer]:
    """Return one image's layers "candidates", "ignored" and "references" by name, omitting empty layers."""
    scene, layers = assignment.scene, {}
    if (candidates := assignment.candidates) is not None:
        gt_index = candidates.owner.expand_as(candidates.prior)
        selected = scene.objects.image[gt_index] == image_index
        selected = selected if candidates.mask is None else selected & candidates.mask
        layers["candidates"] = _create_layer(
            scene, image_index, candidates.prior[selected], gt_index[selected]
        )
    valid = torch.arange(scene.shape[1], device=scene.device)
    valid = valid if scene.valid is None else valid[scene.valid[image_index]]
    layers["ignored"] = _create_layer(
        scene, image_index, valid[assignment.matched[image_index, valid] == IGNORED]
    )
    if not isinstance(scene.priors, Grid):
        boxes = {"prior": _get_reference_boxes(scene)[image_index, valid]}
        layers["references"] = _create_layer(scene, image_index, valid, boxes=boxes)
    return {name: layer for name, layer in layers.items() if len(layer.gt_index)}


def _get_reference_boxes(scene: Scene) -> Tensor:
    return (scene.priors if isinstance(scene.priors, Proposals) else scene.predicted).boxes


def _create_layer(
    scene: Scene,
    image_index: int,
    prior: Tensor,
    gt_index: Tensor | None = None,
    boxes: dict[str, Tensor] | None = None,
    values: dict[str, Tensor] | None = None,
) -> PriorLayer:
    def to_numpy(tensor: Tensor) -> np.ndarray:
        return tensor.detach().float().cpu().numpy()

    if isinstance(scene.priors, Grid):
        points, level = scene.priors.points[prior], scene.priors.level[prior]
    else:
        points = compute_centers(_get_reference_boxes(scene)[image_index, prior])
        level = torch.zeros_like(prior)
    return PriorLayer(
        np.zeros(len(prior), np.int64) if gt_index is None else gt_index.cpu().numpy(),
        to_numpy(points),
        level.cpu().numpy(),
        {name: to_numpy(x) for name, x in (boxes or {}).items()},
        {name: to_numpy(x) for name, x in (values or {}).items()},
    )
