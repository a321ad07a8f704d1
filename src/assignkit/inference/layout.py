"""Where an image's pixels lie in a network's input, after resizing and padding."""

from typing import NamedTuple, Protocol

import numpy as np

from assignkit.data import Split
from assignkit.data.augment import Size, Sizing, pad_size
from assignkit.data.box_geometry import scale_boxes


class Layout(NamedTuple):
    """The resized image's (height, width), its (top, left) offset, and the (height, width) with the padding."""

    size: Size
    offset: Size
    padded_size: Size


class Preprocessor(Protocol):
    """A framework's resizing and padding."""

    def compute_layout(self, height: int, width: int) -> Layout:
        """Return the layout of an image of this size in training, without augmentation."""


class Layouts(NamedTuple):
    """The `Layout` fields of I images as (I, 2) arrays, and the (I, 2) `scales` of their heights and widths."""

    sizes: np.ndarray
    offsets: np.ndarray
    padded_sizes: np.ndarray
    scales: np.ndarray

    def transform_boxes(self, boxes: np.ndarray, image_indices: np.ndarray) -> np.ndarray:
        """Convert G upright or oriented boxes on the (G,) `image_indices` from image pixels to input pixels."""
        return scale_boxes(boxes, self.scales[image_indices, ::-1], self.offsets[image_indices, ::-1])

    def transform_objects(self, split: Split) -> np.ndarray:
        """Return the boxes of `split` in input pixels, as float32."""
        return self.transform_boxes(split.boxes, split.objects.image_indices).astype(np.float32)


def compute_layouts(split: Split, preprocessor: Sizing | Preprocessor) -> Layouts:
    """Return the layouts of the images of `split`. With a `Sizing`, padding is at the right and the bottom."""

    def compute_layout(height: int, width: int) -> Layout:
        if not isinstance(preprocessor, Sizing):
            return preprocessor.compute_layout(height, width)
        size = preprocessor.compute_size(height, width)
        return Layout(size, (0, 0), pad_size(*size))

    keys = split.sizes[:, 0] << 32 | split.sizes[:, 1]
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    table = np.array([compute_layout(*size) for size in split.sizes[first_indices].tolist()], np.int64)
    sizes, offsets, padded_sizes = table.reshape(-1, 3, 2)[inverse].swapaxes(0, 1)
    return Layouts(sizes, offsets, padded_sizes, sizes / split.sizes)
