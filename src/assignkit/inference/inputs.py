"""The inputs of `predict`: image files, directories, videos and in-memory images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from assignkit.data.dataset import ProposalTable
from assignkit.data.images import find_images, read_header
from assignkit.data.pixel_format import PixelFormat
from assignkit.errors import InputError, require_extra
from assignkit.inference.arrays import MemoryImage, convert_image
from assignkit.inference.detection import ImageSource
from assignkit.inference.video import FrameInfo, is_video, read_frames

type PredictInputs = str | Path | MemoryImage | Iterable[str | Path | MemoryImage]


@dataclass(frozen=True, kw_only=True)
class NumberedSource(ImageSource):
    """An image or a video frame, with its `image_id` and the fraction of all inputs that is done after it."""

    image_id: int
    progress: float
    frame: FrameInfo | None = None


def list_inputs(inputs: PredictInputs) -> list[Path | MemoryImage]:
    """Return each file once and each in-memory image, with directories and 4-d batches expanded."""
    is_single = isinstance(inputs, str | bytes | np.ndarray | Tensor) or not isinstance(inputs, Iterable)
    items: dict[Path | int, Path | MemoryImage] = {}
    for item in [inputs] if is_single else inputs:  # type: ignore[union-attr]
        if isinstance(item, str | Path):
            items |= {path: path for path in find_images(item)}
        elif isinstance(item, Image.Image | np.ndarray | Tensor):
            is_batch = not isinstance(item, Image.Image) and item.ndim == 4
            items |= enumerate(list(item) if is_batch else [item], len(items))  # type: ignore[arg-type]
        else:
            raise InputError(
                f"images must be paths, PIL images, arrays or tensors, got {type(item).__name__}."
            )
    if not items:
        raise InputError("No images were given.")
    if any(isinstance(item, Path) and is_video(item) for item in items):
        require_extra("video", "av")
    return list(items.values())


def iterate_sources(
    items: Sequence[Path | MemoryImage],
    pixel_format: PixelFormat,
    proposals: ProposalTable | None,
    on_error: Callable[[InputError], None],
) -> Iterator[NumberedSource]:
    """Yield a source for each image and each video frame of `items`. `on_error` receives each unreadable file."""
    image_ids = count(1)
    for index, item in enumerate(items):
        progress = (index + 1) / len(items)
        if not isinstance(item, Path):
            image = convert_image(item, pixel_format)
            yield NumberedSource(
                None, image.size[::-1], pixels=image, image_id=next(image_ids), progress=progress
            )
            continue
        try:
            if is_video(item):
                for image, frame in read_frames(item):
                    progress = (index + frame.progress) / len(items)
                    yield NumberedSource(
                        item,
                        image.size[::-1],
                        pixels=image,
                        image_id=next(image_ids),
                        progress=progress,
                        frame=frame,
                    )
            else:
                image_id, size = next(image_ids), read_header(item)[:2]
                boxes = None if proposals is None else proposals.get_normalized(index, size)
                yield NumberedSource(item, size, boxes, image_id=image_id, progress=progress)
        except InputError as error:
            on_error(error)
