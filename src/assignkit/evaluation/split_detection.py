"""Detection on every image of a split."""

from collections.abc import Callable

import numpy as np

from assignkit.data import Split
from assignkit.evaluation.results import Results
from assignkit.inference.detection import ImageSource, detect_images
from assignkit.models.detections import Detections
from assignkit.runs.run import Run


def detect_split(
    run: Run,
    split: Split,
    max_detections: int,
    *,
    tta: bool = False,
    tile: int | None = None,
    show: Callable[[float], None] = lambda _: None,
    on_detections: Callable[[int, Detections], None] = lambda *_: None,
) -> Results:
    """Return the detections on every image of `split`, in its pixels and with the labels of `run`.

    Args:
        max_detections: The limit per image.
        tta: Use test-time augmentation.
        tile: Detect at full resolution, in overlapping square tiles of this many pixels.
        show: Called after each image with the fraction of the images that are done.
        on_detections: Called with each image's index and its detections, which have their NMS candidates.
    """
    sources = (ImageSource.from_split(split, index) for index in range(len(split)))
    rows, masks = bytearray(), []  # `rows` grows in place; concatenating arrays would need twice the memory.
    for index, detections in enumerate(detect_images(run, sources, max_detections, tta=tta, tile=tile)):
        on_detections(index, detections)
        results = Results.from_detections(detections, split, index)
        rows += results.rows.tobytes()
        masks += results.masks or []
        show((index + 1) / len(split))
    return Results(
        np.frombuffer(rows).reshape(-1, split.boxes.shape[1] + 3), masks if run.model.learns_masks else None
    )
