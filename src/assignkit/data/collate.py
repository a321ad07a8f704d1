"""Stacking the images and targets of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from assignkit.data.augment import PADDING, Size, pad_size
from assignkit.data.masks import MASK_SIDE, Mask
from assignkit.data.proposals import MAX_PROPOSALS
from assignkit.data.targets import Targets, convert_to_pixels
from assignkit.structures import Objects


class BatchTargets(NamedTuple):
    """The targets of B images in pixels, as NumPy arrays, which a worker sends much faster than tensors.

    The first five fields are the arguments of `Objects`. If the batch has masks, an object without a mask gets
    a mask of zeros.
    """

    boxes: np.ndarray
    labels: np.ndarray
    image_index: np.ndarray
    ignore: np.ndarray
    masks: np.ndarray | None
    image_size: np.ndarray
    proposals: np.ndarray | None

    def to_tensors(self) -> tuple[Tensor, Objects, Tensor | None]:
        """Return `image_size`, the objects and `proposals`, on the CPU."""
        boxes, labels, image_index, ignore = map(torch.from_numpy, self[:4])
        masks = None if self.masks is None else torch.from_numpy(self.masks)
        objects = Objects(boxes, labels, image_index, len(self.image_size), ignore, masks)
        proposals = None if self.proposals is None else torch.from_numpy(self.proposals)
        return torch.from_numpy(self.image_size), objects, proposals


def stack_targets(targets: Sequence[Targets], sizes: Sequence[Size]) -> BatchTargets:
    """Concatenate the normalized `targets` of images of these `sizes`."""
    return BatchTargets(
        convert_to_pixels(targets, sizes),
        np.concatenate([each.labels for each in targets]),
        np.arange(len(targets)).repeat([len(each.boxes) for each in targets]),
        np.concatenate([each.ignore for each in targets]),
        _stack_masks(targets),
        np.array(sizes),
        stack_proposals([each.proposals for each in targets], sizes),
    )


def stack_images(images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
    """Return (B, 3, H, W) uint8 pixels, padded at the right and bottom, and the (B, 2) unpadded sizes."""
    sizes = np.array([image.size[::-1] for image in images])
    pixels = np.full((len(images), *pad_size(*sizes.max(0)), 3), PADDING, np.uint8)
    for canvas, image in zip(pixels, images, strict=True):
        canvas[: image.height, : image.width] = np.asarray(image)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(sizes)


def stack_proposals(proposals: Sequence[np.ndarray | None], sizes: Sequence[Size]) -> np.ndarray | None:
    """Return (B, P, 4) pixel boxes, sorted by score and padded with zeros, from each `Targets.proposals`."""
    available = [rows for rows in proposals if rows is not None]
    if not available:
        return None
    stacked = np.zeros((len(sizes), min(max(1, *map(len, available)), MAX_PROPOSALS), 4), np.float32)
    for destination, rows, size in zip(stacked, available, sizes, strict=True):
        order = np.argsort(-rows[:, 4], kind="stable")[:MAX_PROPOSALS]
        destination[: len(order)] = rows[order, :4] * (size[::-1] * 2)
    return stacked


def _stack_masks(targets: Sequence[Targets]) -> np.ndarray | None:
    mask_targets: list[np.ndarray] = []
    for each in targets:
        if each.masks is None or each.mask_windows is None:
            return None
        squares = map(Mask.sample_window, each.masks, each.mask_windows)
        mask_targets += map(np.transpose, squares) if each.is_transposed else squares
    return np.array(mask_targets, np.uint8).reshape(-1, MASK_SIDE, MASK_SIDE) * 255
