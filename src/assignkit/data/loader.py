"""Training batches: workers draw the augmentation and decode images, and the training device resamples them."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from assignkit.data.augment import AugmentConfig, AugmentLayout
from assignkit.data.collate import BatchTargets
from assignkit.data.dataset import Split
from assignkit.data.images import read_resized
from assignkit.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from assignkit.data.render import SideStream, copy_to_device, crop_pixels, fits_on_device, render_images
from assignkit.data.sampler import BatchRequest, BatchSampler
from assignkit.errors import InputError
from assignkit.structures import Objects

_CPU = torch.device("cpu")


class Batch(NamedTuple):
    """(B, 3, H, W) uint8 images, their (B, 2) heights and widths without padding, and their objects.

    `proposals` are (B, P, 4) pixel xyxy, by descending score and padded with zeros.
    """

    images: Tensor
    image_size: Tensor
    objects: Objects
    proposals: Tensor | None = None

    def to(self, device: torch.device) -> "Batch":
        proposals = None if self.proposals is None else self.proposals.to(device)
        return Batch(self.images.to(device), self.image_size.to(device), self.objects.to(device), proposals)


class TrainingBatches:
    """An endless stream of augmented batches, with `images` on `device` and all other fields on the CPU.

    Images are decoded when a batch first needs them. They are cached on `device` if all of them fit there.
    Otherwise the first `cache_bytes` of them are cached on the CPU, and each batch uploads its crops.

    Args:
        size: The range from which each batch draws its `Sizing.size`.
        batch_size: The global batch size. It is divided among `processes`, of which this one is `rank`.
        cache_bytes: The capacity of the cache on the CPU. 0 also disables the cache on the device.
    """

    def __init__(
        self,
        split: Split,
        config: AugmentConfig,
        *,
        size: tuple[int, int],
        max_size: int | None = None,
        batch_size: int,
        seed: int,
        cache_bytes: int = 0,
        rank: int = 0,
        processes: int = 1,
        device: torch.device = _CPU,
        pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT,
    ) -> None:
        self._split, self._device, self._pixel_format = split, device, pixel_format
        self._sampler = BatchSampler(
            split,
            config,
            size=size,
            max_size=max_size,
            batch_size=batch_size,
            seed=seed,
            rank=rank,
            processes=processes,
        )
        self.steps_per_epoch = self._sampler.steps_per_epoch
        total_bytes = (3 * self._sampler.decoded_sizes.prod(1)).cumsum()
        if cache_bytes and fits_on_device(int(total_bytes[-1]), device):
            self._cache_device, self._cacheable_count = device, len(split)
        else:
            self._cache_device, self._cacheable_count = _CPU, int((total_bytes <= cache_bytes).sum())
        self._cache: dict[int, Tensor] = {}
        self._side_stream = SideStream(device)

    def iterate_batches(
        self, step: int, progress: Callable[[int], float], workers: int = 0
    ) -> Generator[Batch, None, None]:
        """Yield the batches from `step` on. `progress` maps a step to the fraction of the run before it."""
        delivery_steps = torch.full((self._cacheable_count,), torch.iinfo(torch.int64).max)
        delivery_steps[list(self._cache)] = -1
        if workers:
            delivery_steps.share_memory_()
        loader: DataLoader = DataLoader(
            _BatchDecoder(self._split, self._sampler, self._pixel_format, delivery_steps),
            batch_size=None,
            sampler=self._sampler.iterate_requests(step, progress),
            num_workers=workers,
            collate_fn=_return_unchanged,
            # Forked workers share the annotations; with any other start method, each worker gets a copy.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            worker_init_fn=_ignore_termination_signals,
            generator=torch.Generator(),  # The default would advance the global generator.
        )
        for decoded in loader:
            if isinstance(decoded, InputError):
                raise decoded
            with self._side_stream.enter_stream():
                images = render_images(decoded.layouts, self._collect_crops(decoded), self._device)
            yield Batch(self._side_stream.transfer_tensor(images), *decoded.targets.to_tensors())

    def _collect_crops(self, decoded: "_DecodedBatch") -> list[Tensor]:
        """Add the new images of `decoded` to the cache, and return the crop of each of its tiles."""
        arrays = iter(decoded.unpack_pixels())
        for index in decoded.new_indices:
            pixels = next(arrays)
            if index not in self._cache:
                # A view would keep the whole buffer of the batch alive.
                on_cpu = self._cache_device == _CPU
                self._cache[index] = pixels.clone() if on_cpu else copy_to_device(pixels, self._cache_device)
        return [
            crop_pixels(self._cache[tile.image_index], tile.crop)
            if tile.image_index < self._cacheable_count
            else next(arrays)
            for layout in decoded.layouts
            for tile in layout.tiles
        ]


class _DecodedBatch(NamedTuple):
    """A worker's result.

    Attributes:
        new_indices: The indices of the cacheable images that no earlier batch delivers.
        pixels: The images of `new_indices`, then the crop of each tile whose image is not cacheable, in one flat
            tensor, because each tensor costs a file descriptor between processes. None if it would be empty.
        shapes: The (h, w, 3) shape of each array in `pixels`.
    """

    layouts: list[AugmentLayout]
    targets: BatchTargets
    new_indices: list[int]
    pixels: Tensor | None
    shapes: list[tuple[int, ...]]

    def unpack_pixels(self) -> list[Tensor]:
        parts = [] if self.pixels is None else self.pixels.split([prod(shape) for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


class _BatchDecoder(torch.utils.data.Dataset):
    """The CPU work of a batch, which may run in a worker.

    Args:
        delivery_steps: For each cacheable image, a step whose batch delivers it to the cache. Workers share
            the tensor without a lock: batches are consumed in order, so a race only decodes an image twice.
    """

    def __init__(
        self, split: Split, sampler: BatchSampler, pixel_format: PixelFormat, delivery_steps: Tensor
    ) -> None:
        self._pixel_format = pixel_format
        self._split, self._sampler, self._delivery_steps = split, sampler, delivery_steps

    def __getitem__(self, request: BatchRequest) -> _DecodedBatch | InputError:
        layouts, targets = self._sampler.sample_batch(request)
        tiles = [tile for layout in layouts for tile in layout.tiles]
        indices = list(dict.fromkeys(tile.image_index for tile in tiles))
        delivery_steps = self._delivery_steps.numpy()
        cacheable_count = len(delivery_steps)
        new_indices = [i for i in indices if i < cacheable_count and delivery_steps[i] > request.step]
        delivery_steps[new_indices] = request.step
        missing = new_indices + [index for index in indices if index >= cacheable_count]
        try:
            # Without workers, the training threads are idle during decoding, and Pillow releases the GIL.
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                images = dict(zip(missing, pool.map(self._decode_image, missing), strict=True))
        except InputError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.
        arrays = [images[index] for index in new_indices]
        arrays += [
            crop_pixels(images[t.image_index], t.crop) for t in tiles if t.image_index >= cacheable_count
        ]
        pixels = torch.cat([array.flatten() for array in arrays]) if arrays else None
        return _DecodedBatch(layouts, targets, new_indices, pixels, [tuple(each.shape) for each in arrays])

    def _decode_image(self, index: int) -> Tensor:
        size, stated_size = (
            tuple(each[index].tolist()) for each in (self._sampler.decoded_sizes, self._split.sizes)
        )
        image = read_resized(self._split.get_path(index), size, self._pixel_format, stated_size)
        return torch.from_numpy(np.array(image))


def _return_unchanged[T](value: T) -> T:
    return value


def _ignore_termination_signals(_worker_index: int) -> None:
    """Keep a worker alive while the trainer saves: terminals and schedulers signal every process of a job."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_parent_sigterm, daemon=True).start()


def _exit_on_parent_sigterm() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
