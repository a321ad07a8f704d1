"""COCO's average precision and recall, of boxes and of masks."""

import msgspec
import numpy as np

from assignkit.data import Dataset, Split
from assignkit.evaluation.coco import compute_coco_scores
from assignkit.evaluation.results import Results, check_results
from assignkit.evaluation.scores import Scores
from assignkit.inference.limits import compute_max_detections, resolve_max_detections


def coco_metrics(
    dataset: Dataset,
    split: Split | str,
    detections: Results | np.ndarray,
    *,
    max_detections: int | None = None,
) -> Scores:
    """Score detections by the COCO protocol, and their masks if both they and the split have masks.

    Every ignore region is treated as a COCO crowd. For mask AP, so is an object without a mask.

    Args:
        split: A split of `dataset`, or its name.
        detections: (D, 7) rows of image id, x1, y1, x2, y2 in pixels, score and label. For a dataset read with
            `oriented=True`, (D, 8) rows with cx, cy, w, h and angle as the box; the IoU is then exact.
        max_detections: The limit per class and image. None: 100, or the largest number of objects per image.

    Returns:
        COCO's twelve metrics and the AP of each class, from 0 to 1.
    """
    split = dataset.split(split) if isinstance(split, str) else split
    max_detections = resolve_max_detections(max_detections, compute_max_detections(split))
    results = check_results(detections, dataset, split)
    scores = compute_coco_scores(dataset.classes, split, Results(results.rows), max_detections)
    if results.masks is None or not split.truth.has_mask.any():
        return scores
    mask_scores = compute_coco_scores(dataset.classes, split, results, max_detections)
    return msgspec.structs.replace(
        scores, mask_ap=mask_scores.ap, mask_ap50=mask_scores.ap50, masks=mask_scores
    )
