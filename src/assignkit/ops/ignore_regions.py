"""The priors that ignore regions cover."""

import torch
from torch import Tensor

from assignkit.ops.boxes import compute_centers, is_inside_box
from assignkit.ops.candidates import Candidates
from assignkit.ops.primitives import mark_priors
from assignkit.ops.scores import get_object_box
from assignkit.structures import Grid, Scene

CHUNK_SIZE = 1 << 20  # pairs


def find_ignored_priors(scene: Scene) -> Tensor | None:
    """Return (B, N) True for the priors whose point is inside an ignore region, or None if there is no region.

    The point of a proposal is its center, and that of a query is the center of its predicted box.
    """
    if scene.objects.ignore_rows is None:
        return None
    regions = scene.objects.take_ignore_regions()
    if isinstance(scene.priors, Grid):
        return mark_priors(Candidates(scene.replace(objects=regions), get_object_box))
    points, row_count = compute_centers(scene.reference_boxes), max(1, CHUNK_SIZE // max(1, scene.shape[1]))
    region_counts = torch.zeros(scene.shape, dtype=torch.float32, device=scene.device)
    for boxes, image in zip(regions.boxes.split(row_count), regions.image.split(row_count), strict=True):
        region_counts.index_add_(0, image, is_inside_box(points[image], boxes[:, None]).float())
    return region_counts > 0
