"""The HTML report of an inspection. The limits of its parts together keep it under 10 MB."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from math import sqrt
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from assignkit.analysis.crops import Crop, compute_crop_window
from assignkit.analysis.error_report import prepare_error_charts
from assignkit.analysis.html_report import encode_image, truncate_name, write_html
from assignkit.analysis.inspect.inference_pass import SupervisionPass, select_examples
from assignkit.analysis.inspect.packing import pack_column, pack_layers
from assignkit.analysis.inspect.results import Inspection
from assignkit.analysis.inspect.views import View
from assignkit.analysis.model_inputs import read_input_image
from assignkit.analysis.plot_data import COLORMAP, HUE_STEP
from assignkit.data import Split
from assignkit.data.box_geometry import get_sides
from assignkit.evaluation.error_causes import CAUSES, NO_ERROR, Errors
from assignkit.evaluation.matching import get_image_indices
from assignkit.inference.layout import compute_layouts
from assignkit.inference.loading import get_preprocessor
from assignkit.runs.run import Run

_MAX_PIXELS = 3_000_000  # of all images; noise takes a byte per pixel
_MAX_NUMBERS = 1_000_000  # of all layers, at 2.7 bytes each
_MAX_OBJECTS = 9000  # of all images
_MAX_COUNTS = 250_000  # objects times views
_MAX_CLASS_NAMES = 300
_MAX_ELLIPSES = 60


@dataclass(frozen=True, kw_only=True)
class ReportData:
    """The data that the report draws in addition to the `Inspection`.

    Attributes:
        assigned: The supervision, with one row for each object of `errors.split` except the ignore regions.
        viewer_split: The images of `errors.split`, with or without the ignore regions.
        views: By the index of each image in the viewer.
    """

    run: Run
    errors: Errors
    assigned: SupervisionPass
    viewer_split: Split
    views: dict[int, list[View]]


def write_report(result: Inspection, report_data: ReportData, own_name: str, **context: Any) -> None:
    """Write `result.page`. `own_name` is the name of the model's own method."""
    run, split = report_data.run, report_data.errors.split
    read_image = lru_cache(maxsize=4)(
        partial(
            read_input_image,
            split,
            preprocessor=get_preprocessor(run),
            pixel_format=run.metadata.pixel_format,
        )
    )
    images = _describe_images(report_data, read_image, own_name, is_annotated=result.annotated)
    labels = sorted({item["label"] for image in images for item in image["objects"]})[:_MAX_CLASS_NAMES]
    center_priors = _get_center_priors(run)
    class_counts = np.bincount(split.labels[~split.ignore], minlength=len(run.classes))
    frequent_labels = (-class_counts).argsort(kind="stable")[:_MAX_ELLIPSES] if center_priors else ()
    analysis = result.error_analysis
    write_html(
        "inspect",
        result.page,
        result=result,
        run=run,
        own_name=own_name,
        viewer_data={
            "images": images,
            "ownName": truncate_name(own_name),
            "classes": {label: truncate_name(run.classes[label]) for label in labels},
            "centerPriors": {label: center_priors[label] for label in labels} if center_priors else {},
            "colors": (255 * colormaps[COLORMAP](np.linspace(0, 1, 64))[:, :3]).astype(int).tolist(),
            "hueStep": HUE_STEP,
        },
        ellipses=[(run.classes[label], center_priors[label]) for label in frequent_labels],
        charts=prepare_error_charts(analysis) if analysis else None,
        examples=_describe_examples(report_data, read_image) if analysis else [],
        **context,
    )


def _describe_images(
    report_data: ReportData, read_image: Callable[[int], Image.Image], own_name: str, *, is_annotated: bool
) -> list[dict[str, Any]]:
    """Return each viewer image with its objects and views, as the report's script reads them."""
    split, views, errors = report_data.viewer_split, report_data.views, report_data.errors
    boxes = compute_layouts(split, get_preprocessor(report_data.run)).transform_objects(split)
    causes = np.full(len(boxes), NO_ERROR)
    causes[~split.ignore] = errors.object_causes[~errors.split.ignore]
    all_views = [view for image_views in views.values() for view in image_views]
    layers = iter(pack_layers([layer for view in all_views for layer in view.layers.values()], _MAX_NUMBERS))
    max_objects = min(_MAX_OBJECTS // len(views), _MAX_COUNTS // len(all_views))

    def describe_object(row: int) -> dict[str, Any]:
        status = (
            "detected" if causes[row] == NO_ERROR else f"missed ({CAUSES[causes[row]].replace('_', ' ')})"
        )
        return {
            "box": boxes[row].astype(np.float64).round(3 if split.is_oriented else 1).tolist(),
            "window": compute_crop_window(boxes[row].astype(np.float64)).round(1).tolist(),
            "label": int(split.labels[row]),
            "status": "ignored" if split.kinds[row] else status if is_annotated else "detection",
        }

    images = []
    for index, image_views in views.items():
        image = read_image(index).copy()
        size, scale = image.size, sqrt(_MAX_PIXELS / len(views) / (image.width * image.height))
        image.thumbnail((max(1.0, size[0] * scale), max(1.0, size[1] * scale)))
        images.append(
            {
                "name": truncate_name(split.get_path(index).name),
                "uri": encode_image(image),
                "size": size,
                "total": int(split.objects.counts[index]),
                "objects": list(map(describe_object, range(*split.offsets[index : index + 2])[:max_objects])),
                "views": [
                    {name: getattr(view, name) for name in ("stage", "progress", "strides", "soft")}
                    | {"method": truncate_name(view.method or own_name)}
                    | {"counts": pack_column(view.positive_counts[:max_objects])}
                    | {"layers": {name: next(layers) for name in view.layers}}
                    for view in image_views
                ],
            }
        )
    return images


def _get_center_priors(run: Run) -> list[list[float]]:
    """Return each class's mean and standard deviation in x and y, in strides, if the loss learns them."""
    for name, module in run.loss.named_modules():
        if name.endswith("center_prior") and module.mean.requires_grad:
            table = torch.cat([module.mean, module.sigma.abs()], 1).detach().cpu().double().nan_to_num()
            return table.round(decimals=3).expand(len(run.classes), 4).tolist()
    return []


def _describe_examples(
    report_data: ReportData, read_image: Callable[[int], Image.Image]
) -> list[dict[str, Any]]:
    """Return crops of missed objects, and of the false positives whose cause has no misses."""
    errors, classes, viewer_split = report_data.errors, report_data.run.classes, report_data.viewer_split
    split, detections, viewer_images = errors.split, errors.detections, list(report_data.views)
    layouts = compute_layouts(split, get_preprocessor(report_data.run))
    detection_images, boxes = get_image_indices(split, detections), layouts.transform_objects(split)
    detection_boxes = layouts.transform_boxes(detections[:, 1:-2], detection_images)

    def describe_example(cause: int, image: int, box: np.ndarray, row: int, detection: int) -> dict[str, Any]:
        crop = Crop.from_box(box, read_image(image))
        (size,) = get_sides(box[None])
        example: dict[str, Any] = {
            "cause": CAUSES[cause],
            "crop": crop,
            "file": split.get_path(image).name,
            "size": size,
        }
        if detection >= 0:
            crop.add_box("other", detection_boxes[detection])
            example["detection"] = classes[int(detections[detection, -1])], detections[detection, -2]
        if row >= 0:
            crop.add_box("object", boxes[row])
            example["name"] = classes[split.labels[row]]
        return example

    examples, positives = [], report_data.assigned.supervision.positives
    rows, viewer_rows = np.flatnonzero(~split.ignore), np.flatnonzero(~viewer_split.ignore)
    for index in select_examples(errors.object_causes[rows], boxes[rows]).tolist():
        row, image = rows[index], int(split.objects.image_indices[rows[index]])
        detection = errors.explaining_detection[row]
        if detection < 0:
            detection = next(iter(np.flatnonzero(errors.matches.gt_index == row)), -1)
        example = describe_example(errors.object_causes[row], image, boxes[row], row, detection)
        example["crop"].add_points("positive", report_data.assigned.positive_points[index])
        if image in viewer_images:
            example["target"] = (
                f"{viewer_images.index(image)},{viewer_rows[index] - viewer_split.offsets[image]}"
            )
        examples.append(example | {"positives": int(positives[index])})
    has_misses = np.isin(errors.detection_causes, errors.object_causes)
    causes = np.where(has_misses, NO_ERROR, errors.detection_causes)
    for index in select_examples(causes, detection_boxes).tolist():
        image, row = int(detection_images[index]), errors.nearest_object[index]
        examples.append(describe_example(causes[index], image, detection_boxes[index], row, index))
    return examples
