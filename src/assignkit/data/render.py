"""Applying augmentation parameters to pixels, on any device. No function here synchronizes with the device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from assignkit.data.augment import PADDING, AugmentLayout, Rectangle, pad_size

_DEVICE_CACHE_FRACTION = 0.25  # of the free device memory
_PIXELS_PER_ROW = 8  # of the color product: matrix kernels are slow with only 3 columns


def fits_on_device(byte_count: int, device: torch.device) -> bool:
    """Return whether `device` has its own memory, with room for a cache of `byte_count` bytes."""
    return device.type == "cuda" and byte_count <= _DEVICE_CACHE_FRACTION * torch.cuda.mem_get_info(device)[0]


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to CUDA goes through pinned memory, so it is asynchronous."""
    if tensor.is_cpu and device.type == "cuda":
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def crop_pixels(image: Tensor, rectangle: Rectangle) -> Tensor:
    """Return a view of the (H, W, 3) `image`."""
    left, top, right, bottom = rectangle
    return image[top:bottom, left:right]


def render_images(layouts: Sequence[AugmentLayout], crops: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return (B, 3, H, W) channels-last uint8 images on `device`, padded at the right and bottom.

    Resizing is bilinear with antialiasing, which is Pillow's filter.

    Args:
        crops: The (h, w, 3) uint8 pixels in `AugmentTile.crop` of every tile of `layouts`, on the CPU or on `device`.
    """
    canvas = _compose_tiles(layouts, crops, device)
    images = _transform_colors(canvas, np.stack([each.color_matrix for each in layouts]))
    for row, layout in enumerate(layouts):
        if layout.rotation:
            _rotate_image(images[row, : layout.size[0], : layout.size[1]], layout.rotation)
        if layout.size != images.shape[1:3]:
            images[row, layout.size[0] :].fill_(PADDING)
            images[row, :, layout.size[1] :].fill_(PADDING)
    return images.permute(0, 3, 1, 2)


@torch.inference_mode()  # Skipping the autograd bookkeeping lowers the launch cost of each small operator.
def _compose_tiles(layouts: Sequence[AugmentLayout], crops: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return a (B, H, W, 3) canvas with every crop resized into its `AugmentTile.destination`."""
    height, width = pad_size(*np.max([layout.size for layout in layouts], 0))
    # Only the CPU resizes uint8, and there it is several times faster than float32.
    dtype = torch.uint8 if device.type == "cpu" else torch.float32
    canvas = torch.zeros(len(layouts), height, width, 3, dtype=dtype, device=device).permute(0, 3, 1, 2)
    tiles = [(row, tile) for row, layout in enumerate(layouts) for tile in layout.tiles]
    for (row, tile), crop in zip(tiles, crops, strict=True):
        left, top, right, bottom = tile.destination
        source = copy_to_device(crop, device)[None].permute(0, 3, 1, 2)
        # The uint8 kernel reads channels-last directly. The float kernels would make their own planar copy.
        if dtype != source.dtype:
            source = source.to(dtype, memory_format=torch.contiguous_format)
        resized = interpolate(source, (bottom - top, right - left), mode="bilinear", antialias=True)
        image = canvas[row : row + 1].mT if layouts[row].orientation.transpose else canvas[row : row + 1]
        image[..., top:bottom, left:right] = resized.flip(3) if tile.flip else resized
    for row, layout in enumerate(layouts):
        flip_x, flip_y, transpose = layout.orientation
        if flip_x or flip_y:
            image = canvas[row, :, : layout.size[0], : layout.size[1]]
            image = image.mT if transpose else image
            image.copy_(image.flip([2] * flip_x + [1] * flip_y))
    return canvas.permute(0, 2, 3, 1)


def _transform_colors(images: Tensor, matrices: np.ndarray) -> Tensor:
    """Apply the (B, 3, 4) affine `matrices` to contiguous (B, H, W, 3) `images`, and round to uint8."""
    weight = np.kron(np.eye(_PIXELS_PER_ROW), matrices[:, :, :3].transpose(0, 2, 1))  # block diagonal
    bias = np.tile(matrices[:, None, :, 3], _PIXELS_PER_ROW) + 0.5  # The cast to uint8 truncates.
    parameters = copy_to_device(torch.from_numpy(np.concatenate([weight, bias], 1)).float(), images.device)
    rows = images.float().view(len(images), -1, 3 * _PIXELS_PER_ROW)
    transformed = torch.baddbmm(parameters[:, -1:], rows, parameters[:, :-1])
    return transformed.clamp_(0, 255).to(torch.uint8).view(images.shape)


def _rotate_image(image: Tensor, angle: float) -> None:
    """Rotate the (H, W, 3) uint8 `image` in place about its center, by `angle` radians clockwise on screen.

    Sampling is bilinear, and the uncovered corners get the value `PADDING`.
    """
    (height, width), cos, sin = image.shape[:2], math.cos(angle), math.sin(angle)
    # The centers of the output's pixels, from -1 to 1 at the image's edges.
    x, y = (torch.linspace(1 / side - 1, 1 - 1 / side, side, device=image.device) for side in (width, height))
    rows, columns = (
        torch.stack([sin * height / width * y, cos * y]),
        torch.stack([cos * x, -sin * width / height * x]),
    )
    grid = (rows[:, :, None] + columns[:, None]).permute(1, 2, 0)
    source = image.permute(2, 0, 1)[None].float().sub_(PADDING)
    rotated = grid_sample(source, grid[None], align_corners=False)[0].add_(PADDING + 0.5)
    image.copy_(torch.stack(rotated.to(torch.uint8).unbind(), -1))  # The cast truncates.


class SideStream:
    """A second CUDA stream, whose kernels overlap the training step that is running. A no-op elsewhere."""

    def __init__(self, device: torch.device) -> None:
        # With a high priority, the many short kernels do not each wait for a long kernel of the training step.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @contextmanager
    def enter_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            with torch.cuda.stream(self._stream):
                yield

    def transfer_tensor(self, tensor: Tensor) -> Tensor:
        """Make `tensor`, which was computed on this stream, safe to use on the current stream."""
        if self._stream is not None:
            current = torch.cuda.current_stream(self._stream.device)
            current.wait_stream(self._stream)
            tensor.record_stream(current)
        return tensor
