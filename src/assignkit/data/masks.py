"""Conversion between COCO's run-length encoding (RLE) and fixed-size masks in box coordinates.

Neither direction rasterizes the whole image, so the cost is proportional to the object. Runs are column-major.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from hotcoco import mask as coco_mask

MASK_SIDE = 56
_MAX_DIGITS = 7  # The maximum number of 5-bit digits in one compressed run length.


class Mask(NamedTuple):
    """The (height, width) `size` of an image, and an object's compressed RLE `runs`. Empty `runs` mean no mask."""

    size: tuple[int, int]
    runs: bytes

    @classmethod
    def from_polygons(cls, size: tuple[int, int], polygons: Sequence[Sequence[float]]) -> "Mask":
        """Rasterize the union of `polygons`, each x, y, x, y, ... in pixels, as pycocotools does."""
        parts = [coco_mask.fr_poly(polygon, *size) for polygon in polygons]
        return cls(size, coco_mask.merge(parts)["counts"] if parts else b"")

    @classmethod
    def from_lengths(cls, size: tuple[int, int], lengths: Sequence[int]) -> "Mask":
        """Compress run `lengths`, which start with the background."""
        return cls(size, coco_mask.frPyObjects({"size": list(size), "counts": lengths}, *size)["counts"])

    @classmethod
    def from_pixels(cls, size: tuple[int, int], pixels: np.ndarray, left: int = 0, top: int = 0) -> "Mask":
        """Encode the (h, w) boolean `pixels` whose top-left pixel is at (`left`, `top`) in the image."""
        x, y = np.nonzero(np.diff(pixels.T, prepend=False, append=False))
        edges, edge_counts = np.unique((x + left) * size[0] + y + top, return_counts=True)
        edges = edges[
            (edge_counts == 1) & (edges < size[0] * size[1])
        ]  # A run may continue in the next column.
        return cls.from_lengths(size, np.diff(edges, prepend=0, append=size[0] * size[1]).tolist())

    def to_coco(self) -> dict[str, Any]:
        """Return the `segmentation` of a COCO record."""
        return {"size": list(self.size), "counts": self.runs.decode()}

    @property
    def area(self) -> int:
        """The number of foreground pixels."""
        return coco_mask.area(self.to_coco())

    def decode_lengths(self) -> np.ndarray:
        """Return the uncompressed run lengths. Raises ValueError if `runs` is not valid compressed RLE."""
        digits = np.frombuffer(self.runs, np.uint8).astype(np.int64) - 48
        ends = np.flatnonzero(digits < 32)
        widths = np.diff(ends, prepend=-1)
        if not len(ends) or (digits >> 6).any() or digits[-1] >= 32 or widths.max() > _MAX_DIGITS:
            raise ValueError("not compressed run lengths")
        starts = ends + 1 - widths
        positions = np.arange(len(digits)) - starts.repeat(widths)
        lengths = np.add.reduceat((digits & 31) << 5 * positions, starts) - (
            (digits[ends] >> 4) << 5 * widths
        )
        # From index 3 on, length i is stored as its difference from length i - 2.
        lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
        return lengths

    def sample_window(
        self, window: np.ndarray, shape: tuple[int, int] = (MASK_SIDE, MASK_SIDE)
    ) -> np.ndarray:
        """Return a boolean array of `shape`, sampled from the normalized xyxy `window`. x1 > x2 flips it."""
        if not self.runs:
            return np.zeros(shape, bool)
        x1, y1, x2, y2 = window
        y, x = (
            _find_sample_pixels(y1, y2, self.size[0], shape[0]),
            _find_sample_pixels(x1, x2, self.size[1], shape[1]),
        )
        runs = self.decode_lengths().cumsum().searchsorted(x[:, None] * self.size[0] + y, "right")
        return (runs & 1).astype(bool).T


def paste_mask(
    probabilities: np.ndarray, box: Sequence[float], size: tuple[int, int]
) -> tuple[np.ndarray, int, int]:
    """Resize (S, S) `probabilities` to the pixel xyxy `box` in an image of (H, W) `size`, and threshold at 0.5.

    Returns:
        The boolean pixels inside the box, and the x and y of their top-left pixel.
    """
    x1, y1, x2, y2 = box
    top, rows = _compute_interpolation_weights(y1, y2, size[0], probabilities.shape[0])
    left, columns = _compute_interpolation_weights(x1, x2, size[1], probabilities.shape[1])
    return rows @ probabilities @ columns.T >= 0.5, left, top


def _find_sample_pixels(start: float, end: float, pixel_count: int, cell_count: int) -> np.ndarray:
    """Return the pixel index at the center of each of `cell_count` cells from normalized `start` to `end`."""
    fractions = start + (np.arange(cell_count) + 0.5) / cell_count * (end - start)
    return (fractions * pixel_count).astype(int).clip(0, pixel_count - 1)


def _compute_interpolation_weights(
    start: float, end: float, pixel_count: int, cell_count: int
) -> tuple[int, np.ndarray]:
    """Return the first of the n pixels centered in [`start`, `end`], and their (n, `cell_count`) linear weights."""
    first, last = np.ceil(np.clip([start - 0.5, end - 0.5], 0, pixel_count)).astype(int).tolist()
    positions = ((np.arange(first, last) + 0.5 - start) * cell_count / (end - start) - 0.5).clip(
        0, cell_count - 1
    )
    return first, (1 - np.abs(positions[:, None] - np.arange(cell_count))).clip(0).astype(np.float32)
