"""The two sources of scenes for an audit: an untrained dense head, and a loaded model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import ceil, log
from typing import Any

import numpy as np
import torch
from torch import Tensor

from assignkit.analysis.model_inputs import assign_stage, compute_scenes, index_predictions, read_batch
from assignkit.data import Split
from assignkit.data.augment import Sizing
from assignkit.errors import InputError
from assignkit.inference.layout import Layouts, compute_layouts
from assignkit.inference.loading import get_preprocessor
from assignkit.methods import Assigner
from assignkit.models.box_coder import DistanceBoxCoder
from assignkit.runs.config import Config
from assignkit.runs.memory import require_memory
from assignkit.runs.run import Run
from assignkit.structures import Grid, Objects, Predictions, Scene
from assignkit.structures.oriented import to_oriented

_MAX_BATCH_VALUES = 1 << 22  # in the predictions
_MAX_BATCH_IMAGES = 64
_MAX_BATCH_OBJECTS = 4096  # unless one image has more
_BYTES_PER_PRIOR, _PREDICTION_BYTES_PER_PRIOR = 140, 350  # Peak memory, measured at size=3072.


class InitialScenes:
    """Scenes on the priors of `assigner`, with a dense head's initial predictions if it reads any."""

    def __init__(self, config: Config, assigner: Assigner, num_classes: int, *, is_oriented: bool) -> None:
        self.preprocessor = Sizing(config.inference_size, config.max_size)
        self.strides: tuple[int, ...] = config.network.strides
        self._head, self._has_predictions = assigner.head, assigner.requires_predictions
        self._num_classes, self._box_coder = num_classes, DistanceBoxCoder(config.network, assigner.head)
        self._predictions: Predictions | None = None
        self.is_oriented = is_oriented

    def check_memory(self, split: Split) -> None:
        """Raise InputError if the priors of the largest image of `split` cannot fit in memory."""
        padded_sizes = compute_layouts(split, self.preprocessor).padded_sizes
        prior_count = len(self._create_grid(*padded_sizes[padded_sizes.prod(1).argmax()].tolist()))
        prediction_bytes = (_PREDICTION_BYTES_PER_PRIOR + 8 * self._num_classes) * self._has_predictions
        byte_count = prior_count * (_BYTES_PER_PRIOR + prediction_bytes)
        require_memory(byte_count, torch.device("cpu"), [f"size={self.preprocessor.size}"])

    def iterate_scenes(
        self, split: Split, images: np.ndarray, max_pair_count: float
    ) -> Iterator[tuple[np.ndarray, Scene]]:
        """Yield each batch's rows in `split` and its scene, with at most `max_pair_count` (object, prior) pairs."""
        layouts = compute_layouts(split, self.preprocessor)
        boxes = layouts.transform_objects(split)
        for padded_size, members in _group_by_padded_size(layouts, images).items():
            grid, self._predictions = self._create_grid(*padded_size), None
            max_images = compute_batch_capacity(len(grid), self._num_classes * self._has_predictions)
            for batch, rows, image in _iterate_batches(
                split, members, max_images, max_pair_count / len(grid)
            ):
                batch_boxes, labels = torch.from_numpy(boxes[rows]), torch.from_numpy(split.labels[rows])
                objects = Objects(batch_boxes, labels, torch.from_numpy(image), len(batch))
                predictions = self._get_predictions(grid, len(batch)) if self._has_predictions else None
                yield (
                    rows,
                    Scene(objects, grid, predictions, torch.from_numpy(layouts.sizes[batch]), progress=0.0),
                )
        self._predictions = None

    def select_predictions(self, scene: Scene, images: Tensor) -> Predictions | None:
        """Return the predictions of these `images` of the current scene."""
        return self._get_predictions(scene.grid, len(images)) if self._has_predictions else None

    def _create_grid(self, height: int, width: int) -> Grid:
        strides, anchors = self.strides, self._box_coder.anchors
        shapes = [(ceil(height / stride), ceil(width / stride)) for stride in strides]
        return Grid(shapes, strides, self._head.offset, anchors.boxes(strides) if anchors else None)

    def _get_predictions(self, grid: Grid, image_count: int) -> Predictions:
        """Return what a dense head's biases predict, which is the same for every image."""
        if self._predictions is None:
            head, shape = self._head, (1, len(grid))
            with torch.no_grad():
                boxes, _ = self._box_coder(torch.full((*shape, 4), self._box_coder.bias), grid)
            boxes = to_oriented(boxes) if self.is_oriented else boxes
            branch: dict[str, Any] = (
                {head.branch: _fill_logits(shape, head.branch_prior)} if head.branch else {}
            )
            logits = _fill_logits((*shape, self._num_classes), head.class_prior)
            self._predictions = Predictions(logits, boxes.contiguous(), **branch)
        if len(self._predictions.boxes) < image_count:
            self._predictions = index_predictions(
                self._predictions, torch.zeros(image_count, dtype=torch.int64)
            )
        return index_predictions(self._predictions, slice(image_count))


class ModelScenes:
    """The scenes of the first stage of `run` that has an assignment.

    Attributes:
        sample: The scene of the first image of `split` that has an object.
        strides: Empty if the stage has no grid.
    """

    def __init__(self, run: Run, split: Split) -> None:
        self.run, self.preprocessor = run, get_preprocessor(run)
        self.is_oriented = split.is_oriented
        batch = read_batch(run, split, [int((split.objects.counts > 0).argmax())])
        for self.stage, self.sample in compute_scenes(run, batch).items():
            try:
                assign_stage(run, self.stage, self.sample)
                break
            except NotImplementedError:
                continue
        else:
            raise InputError(f"No stage of the model assigns priors with {run.config.method}.")
        self.strides = tuple(round(stride) for stride in self.sample.level_strides)

    def iterate_scenes(
        self, split: Split, images: np.ndarray, max_pair_count: float
    ) -> Iterator[tuple[np.ndarray, Scene]]:
        """As `InitialScenes.iterate_scenes`."""
        max_images, max_objects = self.run.config.batch_size, max_pair_count / self.sample.shape[1]
        groups = [images]
        if max_images > 1:
            groups = list(_group_by_padded_size(compute_layouts(split, self.preprocessor), images).values())
        for members in groups:
            for batch, rows, _ in _iterate_batches(split, members, max_images, max_objects):
                yield rows, compute_scenes(self.run, read_batch(self.run, split, batch.tolist()))[self.stage]

    def select_predictions(self, scene: Scene, images: Tensor) -> Predictions | None:
        """Return the predictions of these `images` of `scene`."""
        return index_predictions(scene.predicted, images)


def compute_batch_capacity(prior_count: int, num_classes: int) -> int:
    """Return how many images to assign at once. `num_classes` is 0 for scenes without predictions."""
    value_count = prior_count * (num_classes + 5 if num_classes else 1)
    return min(_MAX_BATCH_IMAGES, max(1, _MAX_BATCH_VALUES // value_count))


def isolate_objects(source: InitialScenes | ModelScenes, scene: Scene, rows: Tensor) -> Scene:
    """Return a scene in which each object in `rows` is alone in a copy of its image."""
    objects, images = scene.objects, scene.objects.image[rows]
    image_size = scene.image_size
    if isinstance(image_size, Tensor) and image_size.dim() == 2:
        image_size = image_size[images.to(image_size.device)]
    return replace(
        scene,
        objects=Objects(objects.boxes[rows], objects.labels[rows], torch.arange(len(rows)), len(rows)),
        predictions=source.select_predictions(scene, images),
        image_size=image_size,
        valid=None if scene.valid is None else scene.valid[images],
    )


def _fill_logits(shape: tuple[int, ...], probability: float) -> Tensor:
    return torch.full(shape, log(probability / (1 - probability)))


def _group_by_padded_size(layouts: Layouts, images: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """Group `images` by padded size. A batch has only one size, so that no result depends on the other images."""
    groups = defaultdict(list)
    for index, (height, width) in zip(images.tolist(), layouts.padded_sizes[images].tolist(), strict=True):
        groups[height, width].append(index)
    return {size: np.array(members) for size, members in groups.items()}


def _iterate_batches(
    split: Split, images: np.ndarray, max_images: int, max_objects: float
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each batch's images, its objects' rows in `split`, and their image indices in the batch.

    Images are sorted by object count, because some methods pad to the most crowded image of a batch.
    """
    counts, max_objects = split.objects.counts, min(max_objects, _MAX_BATCH_OBJECTS)
    images = images[counts[images].argsort(kind="stable")]
    images = images[counts[images] > 0]
    while len(images):
        image_count = max(1, int(counts[images[:max_images]].cumsum().searchsorted(max_objects, "right")))
        batch, images = images[:image_count], images[image_count:]
        image = np.repeat(np.arange(len(batch)), counts[batch])
        yield batch, split.offsets[batch][image] + np.arange(len(image)) - image.searchsorted(image), image
