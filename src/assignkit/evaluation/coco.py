"""COCO's average precision and recall. hotcoco computes those of upright boxes and of masks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import hotcoco
import numpy as np

from assignkit.data import Dataset, Kind, Split
from assignkit.data.masks import Mask, paste_mask
from assignkit.evaluation.oriented_coco import compute_oriented_precision_recall
from assignkit.evaluation.results import Results, check_results
from assignkit.evaluation.scores import Scores
from assignkit.inference.limits import compute_max_detections

_COCO_AREA_RANGES = [[0, 1e10], [0, 32.0**2], [32**2, 96.0**2], [96**2, 1e10]]  # all, small, medium, large

MAX_BOXES_PER_CHUNK = 200_000

_MAX_CLASSES_PER_CHUNK = 100


def compute_area_range_metrics(
    dataset: Dataset, split: Split, detections: np.ndarray, edges: Sequence[float]
) -> list[tuple[float | None, float | None]]:
    """Return (AP, recall) for each range between consecutive `edges`, which are square roots of areas in pixels."""
    area_ranges = [[low**2, high**2] for low, high in pairwise(edges)]
    results = check_results(detections, dataset, split)
    precision, recall = _compute_precision_recall(
        len(dataset.classes), split, results, [compute_max_detections(split)], area_ranges
    )
    return [
        (_average_valid(precision[..., index]), _average_valid(recall[:, :, index]))
        for index in range(len(area_ranges))
    ]


def compute_coco_scores(classes: list[str], split: Split, results: Results, max_detections: int) -> Scores:
    """Return COCO's metrics for validated `results`: of their masks if they have any, and otherwise of their boxes."""
    limits = sorted({min(1, max_detections), min(10, max_detections), max_detections})
    precision, recall = _compute_precision_recall(len(classes), split, results, limits, _COCO_AREA_RANGES)
    return Scores(
        ap=_average_valid(precision[..., 0]),
        ap50=_average_valid(precision[0, :, 0]),
        ap75=_average_valid(precision[5, :, 0]),
        ap_small=_average_valid(precision[..., 1]),
        ap_medium=_average_valid(precision[..., 2]),
        ap_large=_average_valid(precision[..., 3]),
        ar1=_average_valid(recall[..., 0, 0]),
        ar10=_average_valid(recall[..., 0, limits.index(min(10, max_detections))]),
        ar=_average_valid(recall[..., 0, -1]),
        ar_small=_average_valid(recall[..., 1, -1]),
        ar_medium=_average_valid(recall[..., 2, -1]),
        ar_large=_average_valid(recall[..., 3, -1]),
        per_class={name: _average_valid(precision[:, label, 0]) for label, name in enumerate(classes)},
        protocol="COCO",
        max_detections=max_detections,
    )


def _compute_precision_recall(
    class_count: int, split: Split, results: Results, limits: list[int], area_ranges: list[list[float]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the AP by (IoU threshold, class, area range), and the recall with a fourth axis for `limits`."""
    if split.is_oriented:
        return compute_oriented_precision_recall(class_count, split, results.rows, limits, area_ranges)
    labels = results.rows[:, 6].astype(np.int32)
    box_counts = np.bincount(labels, minlength=class_count) + np.bincount(
        split.truth.labels, minlength=class_count
    )
    # Classes are scored independently, so chunks of classes bound the memory.
    chunk_indices = (
        box_counts.cumsum() // MAX_BOXES_PER_CHUNK + np.arange(class_count) // _MAX_CLASSES_PER_CHUNK
    )
    precisions, recalls = [], []
    for chunk_index in np.unique(chunk_indices):
        chunk_labels = np.flatnonzero(chunk_indices == chunk_index)
        evaluator = _create_evaluator(
            split,
            chunk_labels,
            results.take(np.flatnonzero((labels >= chunk_labels[0]) & (labels <= chunk_labels[-1]))),
        )
        evaluator.params.max_dets = limits
        evaluator.params.area_rng = area_ranges
        evaluator.params.area_rng_lbl = list(map(str, area_ranges))
        evaluator.evaluate()
        evaluator.accumulate()
        curves = evaluator.eval or {}
        precisions.append(np.asarray(curves["precision"])[..., -1].mean(1))
        recalls.append(np.asarray(curves["recall"]))
    return np.concatenate(precisions, 1), np.concatenate(recalls, 1)


def _create_evaluator(split: Split, labels: np.ndarray, results: Results) -> hotcoco.COCOeval:
    """Return the evaluator for the `results` of the consecutive `labels`."""
    truth = split.truth
    rows = np.flatnonzero((truth.labels >= labels[0]) & (truth.labels <= labels[-1]))
    image_indices = truth.offsets.searchsorted(rows, "right") - 1
    boxes, areas, is_crowd = (
        _convert_to_xywh(truth.boxes[rows]),
        truth.areas[rows],
        truth.kinds[rows] != Kind.OBJECT,
    )
    default_areas, masks = boxes[:, 2] * boxes[:, 3], None
    if results.masks is not None:
        masks = [
            _get_target_mask(split, image, row)
            for image, row in zip(image_indices.tolist(), rows.tolist(), strict=True)
        ]
        default_areas, is_crowd = np.array([mask.area for mask in masks]), is_crowd | ~truth.has_mask[rows]
    is_used = np.isin(split.ids, results.rows[:, 0].astype(np.int64))
    is_used[image_indices] = True
    sizes = zip(split.ids[is_used].tolist(), split.sizes[is_used].tolist(), strict=True)
    ground_truth = hotcoco.COCO.from_arrays(
        [{"id": image_id, "height": height, "width": width} for image_id, (height, width) in sizes],
        [{"id": label, "name": str(label)} for label in labels.tolist()],
        split.ids[image_indices],
        truth.labels[rows],
        boxes,
        area=np.where(np.isnan(areas), default_areas, areas),
        iscrowd=is_crowd,
        segmentation=None if masks is None else [mask.to_coco() for mask in masks],
    )
    detections: Any = np.column_stack(
        [results.rows[:, 0], _convert_to_xywh(results.rows[:, 1:5]), results.rows[:, 5:]]
    )
    if results.masks:  # Without a box, a detection's area is that of its mask.
        detections = [
            {
                "image_id": int(row[0]),
                "category_id": int(row[6]),
                "score": row[5],
                "segmentation": mask.to_coco(),
            }
            for row, mask in zip(detections.tolist(), results.masks, strict=True)
        ]
    return hotcoco.COCOeval(
        ground_truth, ground_truth.load_res(detections), "bbox" if masks is None else "segm"
    )


def _get_target_mask(split: Split, image: int, row: int) -> Mask:
    """Return the mask of an object, or its filled box if it has none."""
    size, masks = tuple(split.sizes[image].tolist()), split.truth.masks
    if masks is not None and masks[row]:
        return Mask(size, masks[row])
    return Mask.from_pixels(size, *paste_mask(np.ones((1, 1)), split.truth.boxes[row].tolist(), size))


def _convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    boxes = boxes.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


def _average_valid(values: np.ndarray) -> float | None:
    """Return the mean of `values` without the -1 entries, which have no objects. None if all entries are -1."""
    values = values[values > -1]
    return float(values.mean()) if values.size else None
