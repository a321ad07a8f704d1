"""RoI pooling on a feature pyramid: RoIAlign, and IoU-Net's precise RoI pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from assignkit.ops.boxes import compute_area

_CANONICAL_CELL_COUNT = (
    14  # An RoI is pooled from the level on which its side spans 1 to 2 times this many cells.
)
_CHUNK_SIZE = 1 << 23  # The maximum number of elements in the intermediate tensor of `pool_precise`.
_MAX_STRIDE = 32


def get_pooling_strides(strides: Sequence[int]) -> tuple[int, ...]:
    """Return the FPN `strides` up to 32. RoIs are pooled only from these levels."""
    return tuple(stride for stride in strides if stride <= _MAX_STRIDE)


def _assign_levels(boxes: Tensor, strides: Sequence[int]) -> Tensor:
    side = compute_area(boxes.detach()).clamp_(min=1).sqrt_().nan_to_num_(1)
    return side.div_(_CANONICAL_CELL_COUNT * strides[0]).log2_().floor_().clamp_(0, len(strides) - 1).long()


def _split_by_group(group: Tensor, group_count: int) -> tuple[Sequence[Tensor], Tensor]:
    """Return the row indices of each group, and the inverse permutation of their concatenation."""
    if torch.compiler.is_exporting():  # An exported graph cannot split by data-dependent sizes.
        rows = [(group == index).nonzero()[:, 0] for index in range(group_count)]
        return rows, torch.cat(rows).argsort()
    order = group.argsort(stable=True)
    return order.split(group.bincount(minlength=group_count).tolist()), order.argsort()


def align_rois(
    levels: Sequence[Tensor], strides: Sequence[int], boxes: Tensor, image_index: Tensor, output_size: int
) -> Tensor:
    """Pool each RoI by RoIAlign from the pyramid level that matches its size.

    Args:
        levels: One (B, C, H, W) feature map per entry of `strides`.
        boxes: (R, 4) pixel xyxy.
        image_index: (R,) the image of each box.

    Returns:
        (R, C, output_size, output_size) float32.
    """
    from torchvision.ops import roi_align  # Importing torchvision takes seconds.

    strides = get_pooling_strides(strides)
    groups, inverse_order = _split_by_group(_assign_levels(boxes, strides), len(strides))
    # `column_stack` would export as ONNX sequence operators, which OpenVINO cannot load.
    rois = torch.cat([image_index.to(boxes.dtype)[:, None], boxes], 1)
    parts = [
        roi_align(level.float(), rois[rows], output_size, 1 / stride, 2, aligned=True)
        for level, stride, rows in zip(levels, strides, groups, strict=False)
    ]
    return torch.cat(parts).index_select(0, inverse_order)


def pool_rois_precise(
    levels: Sequence[Tensor], strides: Sequence[int], boxes: Tensor, image_index: Tensor, output_size: int
) -> Tensor:
    """Like `align_rois`, but by `pool_precise`, so the result is differentiable in `boxes`."""
    strides, batch_size = get_pooling_strides(strides), len(levels[0])
    map_index = _assign_levels(boxes, strides) * batch_size + image_index
    groups, inverse_order = _split_by_group(map_index, len(strides) * batch_size)
    maps = [(x, stride) for level, stride in zip(levels, strides, strict=False) for x in level.float()]
    with torch.autocast(boxes.device.type, enabled=False):
        parts = [
            pool_precise(features, boxes[chunk] / stride - 0.5, output_size)
            for (features, stride), rows in zip(maps, groups, strict=True)
            for chunk in rows.split(max(1, _CHUNK_SIZE // (output_size * features[:, 0].numel())))
        ]
    return torch.cat(parts).index_select(0, inverse_order)


def pool_precise(features: Tensor, boxes: Tensor, output_size: int) -> Tensor:
    """Return (R, C, output_size, output_size): the exact mean of the bilinear interpolant over each bin.

    Args:
        features: (C, H, W), located at integer coordinates and padded with zeros.
        boxes: (R, 4) xyxy, in cells.
    """
    channels, height, width = features.shape
    x_weights = _compute_bin_weights(boxes[:, 0], boxes[:, 2], output_size, width)
    y_weights = _compute_bin_weights(boxes[:, 1], boxes[:, 3], output_size, height)
    rows = y_weights.flatten(0, 1) @ features.permute(1, 2, 0).reshape(height, width * channels)
    return (x_weights[:, None] @ rows.view(len(boxes), output_size, width, channels)).permute(0, 3, 1, 2)


def _compute_bin_weights(start: Tensor, stop: Tensor, bin_count: int, cell_count: int) -> Tensor:
    """Return (R, bin_count, cell_count) the mean of each cell's triangular kernel over each bin, on one axis."""
    bin_size = (stop - start).clamp(min=1e-3)[:, None, None] / bin_count
    edges = start[:, None, None] + bin_size * torch.arange(bin_count + 1, device=start.device)[:, None]
    offset = (edges - torch.arange(cell_count, device=start.device)).clamp(-1, 1)
    antiderivative = offset - offset * offset.abs() / 2
    return antiderivative.diff(dim=1) / bin_size
