"""The synthetic batch and head outputs on which a criterion is verified."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from ultralytics.nn import tasks

from assignkit.adapters.verification import PROBE_SIZE, create_probe_objects
from assignkit.ops import compute_distances
from assignkit.structures import Grid
from assignkit.structures.oriented import to_oriented


def create_probe(model: Any, has_two_heads: bool) -> tuple[dict[str, Tensor], Any, list[Tensor]]:
    """Return a batch, the head's outputs for it, and those outputs that require a gradient."""
    head, (height, width), device = model.model[-1], PROBE_SIZE, next(model.parameters()).device
    objects = create_probe_objects(head.nc)
    boxes, is_oriented = to_oriented(objects.boxes), isinstance(model, tasks.OBBModel)
    if is_oriented:
        # Thin boxes rotate little, because the framework's determinants lose float32 digits on them.
        boxes[:, 4] = torch.linspace(-0.7, 2.3, len(boxes)) * boxes[:, 2:4].amin(1) / boxes[:, 2:4].amax(1)
    batch = {
        "img": torch.empty(2, 0, height, width),
        "bboxes": (boxes / torch.tensor([width, height, width, height, 1]))[:, : 4 + is_oriented],
        "cls": objects.labels[:, None].float(),
        "batch_idx": objects.image.float(),
        "masks": torch.ones(2 if model.args.overlap_mask else len(objects), 8, 20),
        "keypoints": torch.rand(len(objects), *getattr(head, "kpt_shape", (0, 0))),
    }
    if isinstance(model, tasks.RTDETRDetectionModel):
        boxes, logits = torch.rand(3, 2, head.num_queries, 4), torch.randn(3, 2, head.num_queries, head.nc)
        outputs: Any = boxes[1:], logits[1:], boxes[0], logits[0], None
    else:
        outputs = _create_dense_outputs(head, boxes)
    batch, outputs = tree_map_only(Tensor, lambda x: x.to(device, copy=True), (batch, outputs))
    inputs = outputs[:4] if isinstance(outputs, tuple) else [outputs[x] for x in ("boxes", "scores", "angle")]
    outputs = dict.fromkeys(["one2many", "one2one"], outputs) if has_two_heads else outputs
    return batch, outputs, [x.requires_grad_() for x in inputs]


def _create_dense_outputs(head: Any, objects: Tensor) -> dict[str, Any]:
    """Each prior predicts a noisy copy of a nearby one of the (G, 5) `objects`, so that all kinds get positives."""
    strides = head.stride.tolist()
    grid = Grid([[int(side // stride) for side in PROBE_SIZE] for stride in strides], strides)
    count, points = len(grid), grid.points[:, None]
    sides = torch.cat(compute_distances(points, objects), 2)
    nearest = (sides.amin(2).clamp(max=0) + torch.rand(count, len(objects))).argmax(1)
    distances = sides[torch.arange(count), nearest].T / grid.prior_strides[:, 0]
    boxes = distances.clamp(min=0.2) * (0.6 + 0.8 * torch.rand(2, 4, count))
    if head.reg_max > 1:
        boxes = -3 * (torch.arange(head.reg_max)[:, None] - boxes[:, :, None]).abs().flatten(1, 2)
    return {
        "feats": [torch.empty(2, 0, *shape) for shape in grid.shapes],
        "boxes": boxes,
        "scores": torch.randn(2, head.nc, count) - 3,
        "mask_coefficient": torch.randn(2, 2, count),
        "proto": torch.randn(2, 2, 8, 20),
        "kpts": torch.randn(2, getattr(head, "nk", 0), count),
        "angle": objects[nearest, 4] + 0.3 * torch.randn(2, 1, count),
    }
