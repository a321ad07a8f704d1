"""The random parameters of mosaic, scale, flip, rotation and color augmentation.

Nothing here reads a pixel: `data.render` applies the parameters on the training device, and `data.targets` to the
annotations. All randomness comes from the `rng` argument.
"""

from collections.abc import Sequence
from math import ceil, log, radians
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from assignkit.data.targets import (
    Targets,
    concatenate_targets,
    crop_targets,
    flip_horizontally,
    flip_vertically,
    move_targets,
    rotate_targets,
    transpose_targets,
)
from assignkit.options import Fraction

ScaleFactor = Annotated[float, Meta(ge=0.05, le=8)]
Size = tuple[int, int]  # height, width
Rectangle = tuple[int, int, int, int]  # pixel xyxy

PADDING = 114  # the gray value of pixels that no image covers
SIDE_MULTIPLE = 32
MOSAIC_TILES = 4
_TO_GRAY = np.tile([0.299, 0.587, 0.114], (3, 1))
_HUE_ROTATION = np.cross(np.eye(3), np.full(3, 3**-0.5))  # derivative of a rotation about the gray axis


class AugmentConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The augmentation of training images.

    Args:
        mosaic: The probability that an input is composed of crops of four images.
        mosaic_until: The training progress, from 0 to 1, at which mosaics stop.
        focus: The probability that a tile is cropped around an object. Rare classes are drawn more often.
        scale: The range of the scale factor of a mosaic's tiles. A single image gets its square root.
        flip: The probability of a horizontal flip.
        vertical_flip: The probability of a vertical flip of the whole input.
        quarter_turn: The probability of a rotation of the whole input by 90 degrees, in either direction.
        rotation: The largest angle, in degrees in either direction, of a rotation of the whole input about its center.
        rotation_probability: The probability of that rotation.
        color: The maximum relative change of brightness, contrast and saturation. Hue changes slightly.
    """

    mosaic: Fraction = 1.0
    mosaic_until: Fraction = 0.85
    focus: Fraction = 0.75
    scale: tuple[ScaleFactor, ScaleFactor] = (0.7, 1.4)
    flip: Fraction = 0.5
    vertical_flip: Fraction = 0.0
    quarter_turn: Fraction = 0.0
    rotation: Annotated[float, Meta(ge=0, le=180)] = 0.0
    rotation_probability: Fraction = 0.5
    color: Fraction = 0.2

    def __post_init__(self) -> None:
        if self.scale[0] > self.scale[1]:
            raise ValueError(f"scale must run from small to large, got {list(self.scale)}")


class Sizing(NamedTuple):
    """A resize rule. `size` is the long side, or the short side if `max_size` is given to limit the long one."""

    size: int
    max_size: int | None = None

    def compute_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) in pixels that an image of `height` x `width` is resized to."""
        short, long = sorted((height, width))
        scale = self.size / long if self.max_size is None else min(self.size / short, self.max_size / long)
        return max(1, round(height * scale)), max(1, round(width * scale))


def pad_size(height: int, width: int) -> tuple[int, int]:
    """Return (`height`, `width`) rounded up to multiples of `SIDE_MULTIPLE`, the backbone's largest stride."""
    return ceil(height / SIDE_MULTIPLE) * SIDE_MULTIPLE, ceil(width / SIDE_MULTIPLE) * SIDE_MULTIPLE


class SourceImage(NamedTuple):
    """An image to crop a tile from.

    Attributes:
        image_index: Its index in the split.
        decoded_size: The size of the pixel array that the tile will be resampled from.
        input_size: Its size in the network's input at scale 1.
        focus_row: The row of `targets` that the crop must show, if any.
    """

    image_index: int
    decoded_size: Size
    input_size: Size
    targets: Targets
    focus_row: int | None = None


class AugmentTile(NamedTuple):
    """The `crop` of a decoded image, resized to `destination` in the output and flipped if `flip`."""

    image_index: int
    crop: Rectangle
    destination: Rectangle
    flip: bool


class Orientation(NamedTuple):
    """Flips of a whole input, followed by a transposition. One flip and the transposition are a quarter turn."""

    flip_x: bool = False
    flip_y: bool = False
    transpose: bool = False


class AugmentLayout(NamedTuple):
    """One augmented image of `size`: `tiles` that cover it before `orientation` is applied, and a color transform.

    `color_matrix` is a (3, 4) affine map of RGB values. The last step is the `rotation` about the image's center, in
    radians, clockwise on screen.
    """

    size: Size
    tiles: list[AugmentTile]
    color_matrix: np.ndarray
    orientation: Orientation = Orientation()
    rotation: float = 0.0


def sample_single(
    source: SourceImage, config: AugmentConfig, rng: np.random.Generator
) -> tuple[AugmentLayout, Targets]:
    """Scale one image, and crop it where it then exceeds its padded input size."""
    scaled_size = np.maximum(1, np.round(np.array(source.input_size) * _sample_scale(config, rng) ** 0.5))
    height, width = np.minimum(scaled_size, pad_size(*source.input_size)).astype(int).tolist()
    tile = _sample_tile(source, scaled_size, (0, 0, width, height), config, rng)
    (targets,) = _crop_sources([source], [tile])
    orientation = _sample_orientation(config, rng)
    size = (width, height) if orientation.transpose else (height, width)
    return _complete_layout(size, [tile], orientation, targets, config, rng)


def sample_mosaic(
    sources: Sequence[SourceImage], size: Size, config: AugmentConfig, rng: np.random.Generator
) -> tuple[AugmentLayout, Targets]:
    """Compose an image of `size` from crops of four `sources`, which cover every pixel."""
    orientation = _sample_orientation(config, rng)
    height, width = size[::-1] if orientation.transpose else size
    y, x = (np.array([height, width]) * rng.uniform(0.25, 0.75, 2)).astype(int).tolist()
    destinations = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    tiles = []
    for source, destination in zip(sources, destinations, strict=True):
        (left, top, right, bottom), input_size = destination, np.array(source.input_size)
        scale = max(
            _sample_scale(config, rng), (bottom - top) / input_size[0], (right - left) / input_size[1]
        )
        tiles.append(_sample_tile(source, input_size * scale, destination, config, rng))
    parts = _crop_sources(sources, tiles)
    for part, destination in zip(parts, destinations, strict=True):
        move_targets(part, destination, (height, width))
    return _complete_layout(size, tiles, orientation, concatenate_targets(parts), config, rng)


def _sample_scale(config: AugmentConfig, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(log(config.scale[0]), log(config.scale[1]))))


def _sample_tile(
    source: SourceImage,
    scaled_size: np.ndarray,
    destination: Rectangle,
    config: AugmentConfig,
    rng: np.random.Generator,
) -> AugmentTile:
    """Draw a crop, in whole decoded pixels, of the size of `destination` from `source` at `scaled_size` (H, W)."""
    left, top, right, bottom = destination
    extent = np.minimum(1, (right - left, bottom - top) / scaled_size[::-1])
    if source.focus_row is None:  # The range exceeds [0, 1] so that borders appear as often as the center.
        corner = rng.uniform(-0.2, 1.2, 2) * (1 - extent)
    else:  # The crop contains the box, or lies within a box that is larger.
        points = source.targets.boxes[source.focus_row].reshape(-1, 2)
        top_left, bottom_right = points.min(0), points.max(0)
        corner = top_left + rng.random(2) * (bottom_right - extent - top_left)
    decoded_extent = np.array(source.decoded_size[::-1])
    crop_extent = np.rint(extent * decoded_extent).clip(1)
    crop_corner = np.rint(corner * decoded_extent).clip(0, decoded_extent - crop_extent)
    x1, y1, x2, y2 = map(int, (*crop_corner, *(crop_corner + crop_extent)))
    return AugmentTile(source.image_index, (x1, y1, x2, y2), destination, bool(rng.random() < config.flip))


def _crop_sources(sources: Sequence[SourceImage], tiles: Sequence[AugmentTile]) -> list[Targets]:
    """Return the targets of each tile, normalized to the tile."""
    crops = np.array([tile.crop for tile in tiles], float).reshape(-1, 2, 2)
    crops[:, 1] -= crops[:, 0]
    crops /= [[source.decoded_size[::-1]] for source in sources]
    parts = crop_targets([source.targets for source in sources], crops)
    return [flip_horizontally(part) if tile.flip else part for part, tile in zip(parts, tiles, strict=True)]


def _sample_orientation(config: AugmentConfig, rng: np.random.Generator) -> Orientation:
    if not config.vertical_flip and not config.quarter_turn:
        return Orientation()  # Consumes no random numbers, so a seed gives the same other parameters.
    flip_y, turn, is_clockwise = (rng.random(3) < (config.vertical_flip, config.quarter_turn, 0.5)).tolist()
    return Orientation(turn and not is_clockwise, flip_y != (turn and is_clockwise), turn)


def _complete_layout(
    size: Size,
    tiles: list[AugmentTile],
    orientation: Orientation,
    targets: Targets,
    config: AugmentConfig,
    rng: np.random.Generator,
) -> tuple[AugmentLayout, Targets]:
    """Draw the color transform and the rotation, and apply `orientation` and the rotation to `targets`."""
    layout = AugmentLayout(size, tiles, _sample_color_matrix(config.color, rng), orientation)
    targets = flip_horizontally(targets) if orientation.flip_x else targets
    targets = flip_vertically(targets) if orientation.flip_y else targets
    targets = transpose_targets(targets) if orientation.transpose else targets
    if config.rotation and rng.random() < config.rotation_probability:
        layout = layout._replace(rotation=radians(rng.uniform(-config.rotation, config.rotation)))
        targets = rotate_targets(targets, layout.rotation, size)
    return layout, targets


def _sample_color_matrix(strength: float, rng: np.random.Generator) -> np.ndarray:
    """Return a (3, 4) affine map of RGB that changes brightness, contrast, saturation and hue at once."""
    brightness, contrast, saturation = 1 + rng.uniform(-strength, strength, 3)
    hue_angle = rng.uniform(-strength, strength) / 2
    chroma = np.eye(3) - _TO_GRAY + hue_angle * _HUE_ROTATION
    matrix = brightness * contrast * (_TO_GRAY + saturation * chroma)
    return np.column_stack([matrix, np.full(3, brightness * (1 - contrast) * PADDING)])
