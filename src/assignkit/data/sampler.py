"""Sampling each batch's images and augmentation from the seed and the step alone, so that resume is exact."""

from collections.abc import Callable, Iterator
from itertools import count
from math import ceil
from typing import NamedTuple

import numpy as np

from assignkit.data.augment import (
    MOSAIC_TILES,
    SIDE_MULTIPLE,
    AugmentConfig,
    AugmentLayout,
    Size,
    Sizing,
    SourceImage,
    pad_size,
    sample_mosaic,
    sample_single,
)
from assignkit.data.collate import BatchTargets, stack_targets
from assignkit.data.dataset import Split
from assignkit.data.targets import Targets
from assignkit.errors import InputError


class BatchRequest(NamedTuple):
    """The images of this process at one step, their `Sizing.size`, and whether mosaics are still on."""

    step: int
    image_indices: list[int]
    size: int
    use_mosaic: bool


class BatchSampler:
    """Draws the images and the augmentation parameters of each step. `TrainingBatches` has the arguments.

    Portrait and landscape images go to different batches, which keeps padding small. The images that do not
    fill the last batch of an epoch are left out of that epoch.

    Attributes:
        decoded_sizes: (I, 2) the size that each image is decoded to: the largest that a tile needs.
    """

    def __init__(
        self,
        split: Split,
        config: AugmentConfig,
        *,
        size: tuple[int, int],
        max_size: int | None,
        batch_size: int,
        seed: int,
        rank: int,
        processes: int,
    ) -> None:
        if batch_size % processes:
            raise InputError(f"batch_size is {batch_size}, which {processes} processes cannot divide evenly.")
        if config.rotation and config.rotation_probability and split.objects.masks is not None:
            raise InputError(
                f"augment.rotation must be 0 for a model that learns masks, got {config.rotation:g}."
            )
        self._split, self._config, self._seed = split, config, seed
        self._size, self._max_size = size, max_size
        self._batch_size = min(batch_size, ceil(len(split) / processes) * processes)
        self._shard = slice(rank, None, processes)
        self._focus_weights = _accumulate_focus_weights(split)
        self.steps_per_epoch = max(1, len(split) // self._batch_size)
        sizes, size_index = np.unique(split.sizes, axis=0, return_inverse=True)
        decoded_sizes = np.array([self._get_decoded_size(*each) for each in sizes.tolist()])
        self.decoded_sizes = decoded_sizes[size_index.ravel()]

    def iterate_requests(self, first_step: int, progress: Callable[[int], float]) -> Iterator[BatchRequest]:
        """Yield the request of every step from `first_step` on."""
        steps, (min_size, max_size) = self.steps_per_epoch, self._size
        is_portrait = self._split.sizes[:, 0] > self._split.sizes[:, 1]
        for epoch in count(first_step // steps):
            rng = np.random.default_rng([self._seed, epoch])
            chosen = np.resize(rng.permutation(len(self._split)), steps * self._batch_size)
            rows = rng.permutation(chosen[is_portrait[chosen].argsort(kind="stable")].reshape(steps, -1))
            sizes = rng.choice([*range(min_size, max_size, SIDE_MULTIPLE), max_size], steps)
            for row in range(max(0, first_step - epoch * steps), steps):
                step = epoch * steps + row
                use_mosaic = progress(step) < self._config.mosaic_until
                yield BatchRequest(step, rows[row, self._shard].tolist(), int(sizes[row]), use_mosaic)

    def sample_batch(self, request: BatchRequest) -> tuple[list[AugmentLayout], BatchTargets]:
        """Draw the augmentation of each image of `request`, and apply it to the annotations."""
        sizing, config = Sizing(request.size, self._max_size), self._config
        mosaic_size = pad_size(*sizing.compute_size(*self._split.sizes[request.image_indices[0]].tolist()))
        layouts, targets = [], []
        for index in request.image_indices:
            rng = np.random.default_rng([self._seed, request.step // self.steps_per_epoch, index, 1])
            if request.use_mosaic and rng.random() < config.mosaic:
                sources = [self._get_source(*each, sizing) for each in self._sample_mosaic_images(index, rng)]
                layout, image_targets = sample_mosaic(sources, mosaic_size, config, rng)
            else:
                layout, image_targets = sample_single(self._get_source(index, None, sizing), config, rng)
            layouts.append(layout)
            targets.append(image_targets)
        return layouts, stack_targets(targets, [layout.size for layout in layouts])

    def _sample_mosaic_images(self, index: int, rng: np.random.Generator) -> list[tuple[int, int | None]]:
        """Return each tile's image index and `focus_row`. One tile shows image `index`."""
        split, images = self._split, []
        is_focused = rng.random(MOSAIC_TILES) < self._config.focus
        for tile in rng.permutation(MOSAIC_TILES):
            focus_row, image = None, index if tile == 0 else int(rng.integers(len(split)))
            first, end = split.offsets[[0, -1]] if tile else split.offsets[index : index + 2]
            low, high = self._focus_weights[[first, end]]
            if is_focused[tile] and high > low:
                row = self._focus_weights.searchsorted(rng.uniform(low, high), "right") - 1
                image = int(split.offsets.searchsorted(row, "right") - 1)
                focus_row = int(row - split.offsets[image])
            images.append((image, focus_row))
        return images

    def _get_source(self, index: int, focus_row: int | None, sizing: Sizing) -> SourceImage:
        decoded_size = tuple(self.decoded_sizes[index].tolist())
        input_size = sizing.compute_size(*self._split.sizes[index].tolist())
        return SourceImage(index, decoded_size, input_size, Targets.from_split(self._split, index), focus_row)

    def _get_decoded_size(self, height: int, width: int) -> Size:
        longest = ceil(
            max(Sizing(self._size[1], self._max_size).compute_size(height, width)) * self._config.scale[1]
        )
        return Sizing(min(longest, max(height, width))).compute_size(height, width)


def _accumulate_focus_weights(split: Split) -> np.ndarray:
    """Return the (G + 1,) cumulative weights with which objects are drawn as the focus of a tile.

    A class's weight is the square root of the number of images that contain it. It is divided equally among
    those images, so that crowded images do not dominate. Ignore regions have weight 0.
    """
    rows = np.flatnonzero(~split.ignore)
    keys = split.labels[rows] * len(split) + split.objects.image_indices[rows]
    pairs, pair_index, object_counts = np.unique(keys, return_inverse=True, return_counts=True)
    image_counts = np.bincount(pairs // len(split))
    weights = np.zeros(len(split.labels) + 1)
    class_weights, labels = np.sqrt(image_counts), split.labels[rows]
    divisors = object_counts[pair_index] * class_weights[labels]
    weights[rows + 1] = 1 / divisors
    return weights.cumsum()
