"""Hungarian matching of an image whose (objects, priors) cost matrix is too large to solve whole."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from assignkit.analysis.model_inputs import index_predictions
from assignkit.methods.hungarian import Hungarian
from assignkit.structures import Assignment, Objects, Pairs, Scene

MAX_EXACT_PAIRS = 1 << 24
MAX_TILE_PAIRS = 1 << 19


def match_in_tiles(assigner: Hungarian, scene: Scene) -> Assignment:
    """Match the objects of a one-image `scene` optimally within disjoint spatial tiles.

    The number of matches equals that of the exact matching. Objects near a tile border may get other priors.
    """
    objects, points = scene.objects, scene.grid.points
    centers = objects.centers
    tile_assigner, matches = replace(assigner, groups=1), []
    for group in torch.arange(len(points), device=scene.device).chunk(assigner.groups):
        valid_priors = group if scene.valid is None else group[scene.valid[0, group]]
        all_objects = torch.arange(len(objects), device=scene.device)
        for gt_index, prior_index in _split_into_tiles(
            centers, points, all_objects, valid_priors, assigner.repeat
        ):
            tile_objects = Objects(
                objects.boxes[gt_index], objects.labels[gt_index], objects.image[gt_index], 1
            )
            predictions = index_predictions(scene.predicted, (slice(None), prior_index))
            pairs = tile_assigner(Scene(tile_objects, None, predictions, scene.image_size)).pairs
            matches.append(torch.stack([gt_index[pairs.owner], prior_index[pairs.prior]]))
    table = torch.cat(matches, 1)
    gt_index, prior_index = table[:, table[0].argsort(stable=True)]
    return Assignment(
        scene, Pairs.from_indices(scene, gt_index, prior_index), centers.new_ones(len(gt_index))
    )


def _split_into_tiles(
    centers: Tensor, points: Tensor, gt_index: Tensor, prior_index: Tensor, priors_per_object: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Split recursively at the median object along the longer axis, and yield each tile's objects and priors."""
    if len(gt_index) == 1 or len(gt_index) * len(prior_index) * priors_per_object <= MAX_TILE_PAIRS:
        if len(prior_index):
            yield gt_index, prior_index
        return
    axis = int((centers[gt_index].amax(0) - centers[gt_index].amin(0)).argmax())
    object_coordinates, object_order = centers[gt_index, axis].sort(stable=True)
    prior_coordinates, prior_order = points[prior_index, axis].sort(stable=True)
    object_cut = len(gt_index) // 2
    # Between these bounds, neither half has spare priors while the other lacks some.
    low, high = sorted(
        (object_cut * priors_per_object, len(prior_index) - (len(gt_index) - object_cut) * priors_per_object)
    )
    prior_cut = min(max(int((prior_coordinates < object_coordinates[object_cut]).sum()), low), high)
    for object_half, prior_half in zip(
        gt_index[object_order].tensor_split([object_cut]),
        prior_index[prior_order].tensor_split([prior_cut]),
        strict=True,
    ):
        yield from _split_into_tiles(centers, points, object_half, prior_half, priors_per_object)
