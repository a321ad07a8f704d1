"""Batched detection on images, with optional test-time augmentation (TTA) and tiling."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from assignkit.data.augment import Size, Sizing, pad_size
from assignkit.data.box_geometry import scale_boxes
from assignkit.data.collate import stack_images, stack_proposals
from assignkit.data.dataset import Split
from assignkit.data.images import read_image
from assignkit.data.pixel_format import PixelFormat
from assignkit.data.render import copy_to_device
from assignkit.data.targets import flip_boxes
from assignkit.errors import InputError
from assignkit.inference.frameworks.base import FrameworkDetector
from assignkit.inference.tiling import check_tile_size, compute_tiles, merge_tiles, move_to_image
from assignkit.models.config import DetectConfig
from assignkit.models.detection_limit import UncappedDetectConfig, expand_detection_limit
from assignkit.models.detections import Detections, apply_soft_voting
from assignkit.models.fused_conv import FoldedKernels
from assignkit.ops.boxes import iou
from assignkit.runs.device import create_autocast, select_dtype
from assignkit.runs.memory import check_inference_memory
from assignkit.runs.run import Run
from assignkit.structures.oriented import is_oriented

_TTA_SCALES = (0.8, 1.0, 1.25, 1.5)
_MAX_CPU_TILE_BATCH_PIXELS = 1 << 19  # On a CPU, a larger batch needs more memory and is no faster.
_MASK_MERGE_IOU = 0.65  # The masks of the TTA views that overlap a merged box by this much are averaged.


@dataclass(frozen=True)
class ImageSource:
    """An image to detect objects in: the file at `path`, or `pixels`.

    Attributes:
        size: The (height, width) that the coordinates of its detections refer to.
        proposals: (P, 5) normalized xyxy and score, for a model that needs proposals.
        pixels: The upright RGB image, if it is already in memory.
    """

    path: Path | None
    size: tuple[int, int]
    proposals: np.ndarray | None = None
    pixels: Image.Image | None = None

    @classmethod
    def from_split(cls, split: Split, index: int) -> "ImageSource":
        return cls(
            split.get_path(index), tuple(split.sizes[index].tolist()), split.get_normalized_proposals(index)
        )

    def read(self, pixel_format: PixelFormat, min_long_side: int | None = None) -> Image.Image:
        """Return the upright RGB image. A JPEG file may be decoded smaller, down to `min_long_side`."""
        if self.pixels is not None:
            return self.pixels
        assert self.path is not None
        return read_image(self.path, min_long_side, pixel_format=pixel_format, expected_size=self.size)


class DetectorInputs(NamedTuple):
    """The arguments of `Detector.detect` for one batch. Only `images` may be on the device."""

    images: Tensor
    image_size: Tensor
    proposals: Tensor | None


def detect_images(
    run: Run,
    sources: Iterable[ImageSource],
    max_detections: int,
    *,
    tta: bool = False,
    tile: int | None = None,
) -> Iterator[Detections]:
    """Yield the detections of each image, on the CPU and in the pixels of `ImageSource.size`.

    Args:
        max_detections: The limit per image.
        tta: Run each image at four sizes, with and without a horizontal flip, and merge by soft voting.
        tile: Detect at full resolution, in overlapping square tiles of this many pixels.
    """

    def raise_error(error: InputError) -> None:
        raise error

    results = detect_readable(run, sources, max_detections, raise_error, tta=tta, tile=tile)
    return (detections for _, detections in results)


def detect_readable[S: ImageSource](
    run: Run,
    sources: Iterable[S],
    max_detections: int,
    on_error: Callable[[InputError], None],
    *,
    tta: bool = False,
    tile: int | None = None,
) -> Iterator[tuple[S, Detections]]:
    """Yield (source, detections) like `detect_images`, but pass the error of an unreadable image to `on_error`."""
    if tile is None:
        yield from _detect_resized(run, sources, max_detections, on_error, tta=tta)
        return
    check_tile_size(tile)
    if run.model.needs_proposals:
        raise InputError(
            f"tile is not supported for {run.config.model}, whose proposals refer to whole images."
        )
    for source in sources:
        try:
            image = source.read(run.metadata.pixel_format)
        except InputError as error:
            on_error(error)
            continue
        detections = _detect_tiled(run, image, max_detections, tile, tta=tta)
        detections = _resize_detections(detections, (image.height, image.width), source.size)
        del image  # Only one full-resolution image is in memory at a time.
        yield source, detections


def _detect_tiled(
    run: Run, image: Image.Image, max_detections: int, tile_size: int, *, tta: bool
) -> Detections:
    tiles = compute_tiles((image.height, image.width), tile_size)
    width, height = tiles[0].crop[2:]
    config = msgspec.structs.replace(run.config, eval_size=max(height, width), max_size=None)
    if run.device.type == "cpu":
        batch_size = min(config.batch_size, max(1, _MAX_CPU_TILE_BATCH_PIXELS // (height * width)))
        config = msgspec.structs.replace(config, batch_size=batch_size)
    tile_run = replace(run, config=config)
    if isinstance(run.model, FrameworkDetector):
        tile_run = replace(tile_run, model=run.model.replace(size=tile_size))
    crops = (ImageSource(None, (height, width), pixels=image.crop(tile.crop)) for tile in tiles)
    parts = list(map(move_to_image, detect_images(tile_run, crops, max_detections, tta=tta), tiles))
    merged = merge_tiles(parts, tiles)
    return merged if isinstance(run.config.detect, UncappedDetectConfig) else merged[:max_detections]


def _detect_resized[S: ImageSource](
    run: Run, sources: Iterable[S], max_detections: int, on_error: Callable[[InputError], None], *, tta: bool
) -> Iterator[tuple[S, Detections]]:
    """Resize each image to the input size of `run`. Two batches of images are in memory at a time."""
    scales = _TTA_SCALES if tta else (1.0,)
    is_framework = isinstance(run.model, FrameworkDetector)
    if tta and is_framework:
        raise InputError("tta is not supported for a framework's model, which resizes its images itself.")

    def iterate_batches() -> Iterator[Sequence[S]]:
        for batch in batched(sources, run.config.batch_size):
            if not is_framework:
                check_inference_memory(run, [source.size for source in batch], max(scales))
            yield batch

    kernels = FoldedKernels(run.model)

    def detect_view(
        images: Sequence[Image.Image], proposals: Sequence[np.ndarray | None], sizes: Sequence[Size]
    ) -> list[Detections]:
        with kernels:
            return _detect_grouped(run, images, proposals, sizes, max_detections)

    for decoded in read_ahead(partial(_read_views, run, scales), iterate_batches()):
        batch, resized_views = [], []
        for source, resized in decoded:
            if isinstance(resized, InputError):
                on_error(resized)
            else:
                batch.append(source)
                resized_views.append(resized)
        views, proposals, sizes = (
            [],
            [source.proposals for source in batch],
            [source.size for source in batch],
        )
        for images in zip(*resized_views, strict=True):
            views.append(detect_view(images, proposals, sizes))
            if tta:
                flipped_proposals = [None if rows is None else flip_boxes(rows) for rows in proposals]
                flipped_detections = detect_view(list(map(ImageOps.mirror, images)), flipped_proposals, sizes)
                views.append(list(map(_flip_detections, flipped_detections, (width for _, width in sizes))))
        for source, *image_views in zip(batch, *views, strict=True):
            detections = Detections.cat(image_views) if tta else image_views[0]
            yield source, _merge_views(detections, run.config.detect, max_detections) if tta else detections


def read_ahead[S, T](read: Callable[[S], T], batches: Iterable[Sequence[S]]) -> Iterator[list[tuple[S, T]]]:
    """Yield each batch with the result of `read` for each source. Threads read one batch ahead."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        submitted = ([(source, pool.submit(read, source)) for source in batch] for batch in batches)
        next_batch = next(submitted, None)
        while next_batch is not None:
            current, next_batch = next_batch, next(submitted, None)
            yield [(source, future.result()) for source, future in current]


def _read_views(run: Run, scales: Sequence[float], source: ImageSource) -> list[Image.Image] | InputError:
    """Return the image at each of `scales` times the input size, or the error of its file."""
    height, width = Sizing(run.config.inference_size, run.config.max_size).compute_size(*source.size)
    try:
        if isinstance(run.model, FrameworkDetector):
            return [source.read(run.metadata.pixel_format)]
        image = source.read(run.metadata.pixel_format, round(max(height, width) * max(scales)))
    except InputError as error:
        return error
    shapes = [(max(1, round(width * scale)), max(1, round(height * scale))) for scale in scales]
    return [image.resize(shape, Image.Resampling.BILINEAR) for shape in shapes]


def _merge_views(views: Detections, config: DetectConfig, max_detections: int) -> Detections:
    """Merge the TTA views by soft voting. A merged box gets the score-weighted mean of the overlapping masks."""
    merged = apply_soft_voting(replace(views, masks=None))
    merged = merged.select_top(expand_detection_limit(max_detections, merged.scores, config))
    if views.masks is None or not len(views):
        return replace(merged, masks=views.masks)
    overlap = iou(merged.boxes[:, None], views.boxes) * (merged.labels[:, None] == views.labels)
    weights = (views.scores + 1e-12) * (overlap >= overlap.amax(1, keepdim=True).clamp(max=_MASK_MERGE_IOU))
    masks = torch.tensordot(weights / weights.sum(1, keepdim=True), views.masks.float(), 1)
    return replace(merged, masks=masks)


def _detect_grouped(
    run: Run,
    images: Sequence[Image.Image],
    proposals: Sequence[np.ndarray | None],
    sizes: Sequence[Size],
    max_detections: int,
) -> list[Detections]:
    """Return each image's detections, in the pixels of its (height, width) in `sizes`."""
    results: dict[int, Detections] = {}
    for indices in group_by_padded_size([(image.height, image.width) for image in images]):
        inputs = stack_inputs([images[i] for i in indices], [proposals[i] for i in indices])
        detected = detect_batch(run, inputs, [sizes[i] for i in indices], max_detections)
        results.update(zip(indices, detected, strict=True))
    return [results[index] for index in range(len(images))]


def group_by_padded_size(sizes: Iterable[Size]) -> list[list[int]]:
    """Group the indices of `sizes` by padded size. Batching within a group keeps padding independent of the batch."""
    groups: dict[Size, list[int]] = {}
    for index, size in enumerate(sizes):
        groups.setdefault(pad_size(*size), []).append(index)
    return list(groups.values())


def stack_inputs(images: Sequence[Image.Image], proposals: Sequence[np.ndarray | None]) -> DetectorInputs:
    """Stack resized `images` and their `ImageSource.proposals` on the CPU."""
    boxes = stack_proposals(proposals, [(image.height, image.width) for image in images])
    return DetectorInputs(*stack_images(images), None if boxes is None else torch.from_numpy(boxes))


def detect_batch(
    run: Run, inputs: DetectorInputs, sizes: Sequence[Size], max_detections: int
) -> list[Detections]:
    """Return each image's detections on the CPU, in the pixels of its original (height, width) in `sizes`."""
    device = run.device
    images, image_size = copy_to_device(inputs.images, device), copy_to_device(inputs.image_size, device)
    proposals = None if inputs.proposals is None else copy_to_device(inputs.proposals, device)
    with create_autocast(device, select_dtype(run.config.precision, device)):
        detected = run.model.detect(images, image_size, run.config.detect, max_detections, proposals)
    return list(map(_resize_detections, _copy_to_cpu(detected), inputs.image_size.tolist(), sizes))


def _copy_to_cpu(batch: Sequence[Detections]) -> list[Detections]:
    """Copy the detections of a batch and their NMS candidates, with one transfer per column."""
    copies = Detections.cat(batch).cpu().split([len(detections) for detections in batch])
    candidates = [detections.candidates for detections in batch if detections.candidates is not None]
    if len(candidates) < len(batch):
        return copies
    return [replace(copy, candidates=x) for copy, x in zip(copies, _copy_to_cpu(candidates), strict=True)]


def _resize_detections(detections: Detections, size: Sequence[int], target_size: Size) -> Detections:
    """Convert `detections` and their NMS candidates from an image of (height, width) `size` to one of `target_size`."""
    boxes = scale_boxes(detections.boxes.numpy(), np.divide(target_size, size)[::-1])
    candidates = detections.candidates
    return replace(
        detections,
        boxes=torch.from_numpy(boxes).float(),
        candidates=None if candidates is None else _resize_detections(candidates, size, target_size),
    )


def _flip_detections(detections: Detections, width: int) -> Detections:
    """Return `detections` in the horizontally flipped image, which is `width` pixels wide."""
    if is_oriented(detections.boxes):
        boxes = torch.tensor([width, 0, 0, 0, 0]) + detections.boxes * torch.tensor([-1, 1, 1, 1, -1])
    else:
        boxes = torch.tensor([width, 0] * 2) + detections.boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1] * 2)
    return replace(
        detections, boxes=boxes, masks=None if detections.masks is None else detections.masks.flip(-1)
    )
