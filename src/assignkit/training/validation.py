"""Detection on the validation split during training, with its inputs cached across epochs."""

from collections.abc import Iterator
from itertools import batched
from math import prod

from PIL import Image

from assignkit.data import Split
from assignkit.data.augment import Sizing, pad_size
from assignkit.data.render import copy_to_device, fits_on_device
from assignkit.evaluation.results import Results
from assignkit.inference.detection import (
    DetectorInputs,
    ImageSource,
    detect_batch,
    group_by_padded_size,
    read_ahead,
    stack_inputs,
)
from assignkit.models.fused_conv import FoldedKernels
from assignkit.runs.run import Run


class Validator:
    """Computes the results of `detect_split` on `split`, for successive weights of one run.

    Images of equal padded size are batched across the whole split. The stacked inputs are cached on the
    model's device if all of them fit there, and otherwise on the CPU.

    Args:
        max_detections: The limit for one image.
        cache_bytes: The capacity of the cache on the CPU. 0 also disables the cache on the device.
    """

    def __init__(self, split: Split, max_detections: int, *, cache_bytes: int = 0) -> None:
        self._split, self._max_detections, self._cache_bytes = split, max_detections, cache_bytes
        self._cache: list[tuple[tuple[int, ...], DetectorInputs]] = []

    def detect(self, run: Run) -> Results:
        """Return the detections on every image, in the order of the split."""
        results = {}
        with FoldedKernels(run.model):
            for indices, inputs in self._iterate_inputs(run):
                sizes = self._split.sizes[list(indices)].tolist()
                detected = detect_batch(run, inputs, sizes, self._max_detections)
                for index, detections in zip(indices, detected, strict=True):
                    results[index] = Results.from_detections(detections, self._split, index)
        return Results.cat([results[index] for index in range(len(self._split))])

    def _iterate_inputs(self, run: Run) -> Iterator[tuple[tuple[int, ...], DetectorInputs]]:
        """Yield the image indices and the inputs of each batch. The cache holds the first batches."""
        yield from self._cache
        split, config, device = self._split, run.config, run.device
        sizing = Sizing(config.inference_size, config.max_size)
        sizes = [sizing.compute_size(*size) for size in split.sizes.tolist()]
        batches = [
            batch for group in group_by_padded_size(sizes) for batch in batched(group, config.batch_size)
        ]
        uncached_batches = batches[len(self._cache) :]
        if not uncached_batches:
            return
        total_bytes = sum(3 * prod(pad_size(*size)) for size in sizes)
        on_device = self._cache_bytes > 0 and fits_on_device(total_bytes, device)
        used_bytes = sum(inputs.images.nbytes for _, inputs in self._cache)

        def read_source(source: ImageSource) -> Image.Image:
            height, width = sizing.compute_size(*source.size)
            image = source.read(run.metadata.pixel_format, max(height, width))
            return image.resize((width, height), Image.Resampling.BILINEAR)

        sources = (
            [ImageSource.from_split(split, index) for index in indices] for indices in uncached_batches
        )
        for indices, decoded in zip(uncached_batches, read_ahead(read_source, sources), strict=True):
            inputs = stack_inputs(
                [image for _, image in decoded], [source.proposals for source, _ in decoded]
            )
            used_bytes += inputs.images.nbytes
            if on_device:
                inputs = inputs._replace(images=copy_to_device(inputs.images, device))
            if on_device or used_bytes <= self._cache_bytes:
                self._cache.append((indices, inputs))
            yield indices, inputs
