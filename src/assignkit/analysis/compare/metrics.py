"""The metrics of one run of a comparison, from its validation detections."""

from dataclasses import replace

import numpy as np

from assignkit.analysis.compare.configs import EntryConfig
from assignkit.analysis.compare.yolo_config import YoloConfig
from assignkit.data import Dataset
from assignkit.data.augment import Sizing
from assignkit.engine.metrics import coco_metrics
from assignkit.evaluation.coco import compute_area_range_metrics
from assignkit.evaluation.error_causes import classify_errors
from assignkit.evaluation.groups import (
    SIZE_EDGES,
    SIZE_NAMES,
    compute_short_sides,
    group_by_aspect_ratio,
    group_by_crowding,
)
from assignkit.evaluation.matching import get_image_indices
from assignkit.inference.layout import compute_layouts

type Metrics = dict[tuple[str, str], float | None]  # by (table, column)

_YOLO_FINEST_STRIDE = 8


class RunScorer:
    """Scores detections on the validation split of `dataset`. Sizes are measured at the input of `reference`.

    Attributes:
        sizing: How `reference` resizes images.
        input_boxes: (G, 4) or (G, 5) the objects at that input.
        groups: The rows of the objects of each column of "recall_by_group".
    """

    def __init__(self, dataset: Dataset, reference: EntryConfig) -> None:
        self._dataset, self._split = dataset, dataset.split("val")
        if isinstance(reference, YoloConfig):
            self.sizing, stride = Sizing(reference.size), _YOLO_FINEST_STRIDE
        else:
            self.sizing, stride = (
                Sizing(reference.inference_size, reference.max_size),
                reference.network.strides[0],
            )
        self._layouts = compute_layouts(self._split, self.sizing)
        self.input_boxes = boxes = self._layouts.transform_objects(self._split)
        groups = {f"thinner than {stride} px": np.flatnonzero(compute_short_sides(boxes) < stride)}
        groups |= {
            f"aspect ratio {name}": rows for name, rows in group_by_aspect_ratio(boxes).iterate_groups()
        }
        groups |= group_by_crowding(self._split).iterate_groups()
        groups = {name: rows[~self._split.ignore[rows]] for name, rows in groups.items()}
        self.groups = {name: rows for name, rows in groups.items() if len(rows)}

    def compute_metrics(self, detections: np.ndarray) -> Metrics:
        """Return the metrics of (D, 7) or oriented (D, 8) `detections`. A size or class without objects gets None."""
        split, truth = self._split, self._split.truth
        scores = coco_metrics(self._dataset, split, detections)
        metrics: Metrics = {("overall", "ap"): scores.ap, ("overall", "ap50"): scores.ap50}
        metrics["overall", "recall"] = scores.ar
        boxes, resized = self._layouts.transform_boxes(truth.boxes, truth.image_indices), detections.copy()
        resized[:, 1:-2] = self._layouts.transform_boxes(
            detections[:, 1:-2], get_image_indices(split, detections)
        )
        resized_split = replace(split, truth=replace(truth, boxes=boxes, areas=np.full(len(boxes), np.nan)))
        by_size = compute_area_range_metrics(self._dataset, resized_split, resized, SIZE_EDGES)
        for name, (ap, recall) in zip(SIZE_NAMES, by_size, strict=True):
            metrics["ap_by_size", name], metrics["recall_by_size", name] = ap, recall
        is_missed = classify_errors(split, detections).is_missed
        metrics |= {
            ("recall_by_group", name): 1 - float(is_missed[rows].mean()) for name, rows in self.groups.items()
        }
        return metrics | {("ap_by_class", name): ap for name, ap in scores.per_class.items()}
