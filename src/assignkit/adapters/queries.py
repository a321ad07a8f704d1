"""Matching of a DETR's queries, shared by the transformers and Ultralytics adapters."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torchvision.ops import box_convert

from assignkit.adapters.compatibility import HeadSpec
from assignkit.adapters.convert import convert_local_matches
from assignkit.adapters.stage import Stage
from assignkit.errors import InputError
from assignkit.structures import Assignment, Objects, Pairs, Predictions, Scene

QUERY_HEAD = HeadSpec("a DETR, whose queries lie on no grid", 1, "hungarian", has_grid=False)
QUERY_HEAD = replace(QUERY_HEAD, fixed_loss_reason="the framework's loss has terms that it lacks")


def create_query_scenes(
    logits: Tensor,
    boxes: Tensor,
    targets: tuple[Tensor, Tensor, Sequence[int]],
    image_size: tuple[int, int],
    progress: float | None,
    softmax: bool = False,
) -> list[Scene]:
    """Return one scene in pixels for each decoder layer.

    Args:
        logits, boxes: (L, B, Q, C), and (L, B, Q, 4) as (cx, cy, w, h) relative to the image.
        targets: (G, 4) boxes in that format, (G,) labels, and each image's object count.
    """
    target_boxes, labels, counts = targets
    scale = torch.tensor(image_size[::-1] * 2, dtype=torch.float32)
    low, high = (box_convert(target_boxes.detach().float().cpu(), "cxcywh", "xyxy") * scale).chunk(2, 1)
    high = high.where(high != low, low + 1e-6 * scale[:2])  # The frameworks also match zero-area boxes.
    image = torch.repeat_interleave(torch.tensor(counts))
    objects = Objects(torch.cat([low, high], 1), labels.cpu().long(), image, len(counts)).to(boxes.device)
    boxes = box_convert(boxes.detach().float(), "cxcywh", "xyxy") * scale.to(boxes.device)
    layers = (Predictions(*layer, softmax=softmax) for layer in zip(logits.detach(), boxes, strict=True))
    return [Scene(objects, None, layer, image_size, progress=progress) for layer in layers]


def match_layers(stage: Stage, scenes: list[Scene], output_layer: int, training: bool) -> Pairs:
    """Match all layers and record `output_layer`. Return unpadded pairs whose `slot` indexes (L, B, Q)."""
    stage.check_progress(scenes[0].progress)
    assignments = stage.loss.method.layers(scenes)
    if any(assignment.ignored_mask is not None for assignment in assignments):
        raise InputError(f"{stage.name} ignores some queries, which the framework's loss does not support.")
    stage.record_result(assignments[output_layer], training)
    layers, size = [assignment.padded_pairs for assignment in assignments], scenes[0].slot_count
    layers = [Pairs(x.owner, x.prior, x.slot + i * size, x.mask) for i, x in enumerate(layers)]
    pairs = Pairs.concatenate(layers)
    return pairs.take(pairs.mask.nonzero().squeeze(1))


def convert_query_matches(scene: Scene, matches: Sequence[tuple[Tensor, Tensor]]) -> Assignment:
    """Convert a native matcher's query indices and object indices, which count from 0 in each image."""
    dense = torch.full(scene.shape, -1)
    for row, (queries, objects) in zip(dense, matches, strict=True):
        row[queries.cpu()] = objects.cpu()
    return convert_local_matches(scene, dense.to(scene.device))
