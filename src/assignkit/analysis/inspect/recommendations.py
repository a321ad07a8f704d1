"""The recommendation for a cause of errors other than label assignment."""

from pathlib import Path

import numpy as np

from assignkit.analysis.commands import Recommendation, can_retrain, format_command, format_compare_command
from assignkit.analysis.inspect.diagnosis import Finding
from assignkit.evaluation.error_causes import CAUSES, Errors
from assignkit.evaluation.matching import get_image_indices
from assignkit.inference.frameworks.base import FrameworkDetector
from assignkit.models.postprocess import uses_variance_voting
from assignkit.runs.run import Run

_LABEL_CHANGES = {
    "class": "Review the labels of these classes. Correct swapped ones, or merge classes that look alike.",
    "localization": "Review the annotated boxes, and correct displaced or loose ones. If they are right, train longer.",
    "background": "Review these detections. Label those that are objects, and add images of the other backgrounds.",
}
_ADDED_NMS_IOU = 0.7  # for one of our models that does not use NMS by default


def recommend_for_finding(
    finding: Finding | None, errors: Errors, run: Run, data: Path, split: str
) -> Recommendation:
    """Return what to do about `finding`, the main cause of `errors`, which is not an assignment problem.

    Args:
        finding: None if there are no errors.
        errors: The model's errors.
        run: The model.
        data: The dataset's path.
        split: The name of the inspected split.
    """
    if finding is None:
        return Recommendation(
            change="Change nothing.", evidence="The model makes no errors here.", command=None
        )
    evidence, data, command = (
        f"Another assigner would not fix this. {finding.evidence}",
        data.absolute(),
        None,
    )
    if finding.cause in _LABEL_CHANGES:
        change = f"{_LABEL_CHANGES[finding.cause]} The command shows the image with the most such errors."
        detections = errors.detections[errors.detection_causes == CAUSES.index(finding.cause)]
        image = errors.split.get_path(int(np.bincount(get_image_indices(errors.split, detections)).argmax()))
        if run.path is None:
            change = f"{_LABEL_CHANGES[finding.cause]} Start with {image}."
        else:
            command = format_command(
                "inspect", run.path, image, "--data", data, "--min-score", f"{errors.threshold:.3g}"
            )
    elif nms_change := _select_nms_change(finding.cause, run):
        change, nms_iou = nms_change
        if run.path is not None:
            command = format_command(
                "eval", run.path, data, "--split", split, "--set", f"detect.nms_iou={nms_iou}"
            )
    else:
        change = "Train longer, or on more images like the missed ones."
        if finding.cause == "duplicate":
            reason = "This model has no NMS" if _get_nms_iou(run) is None else "The IoU threshold of NMS is 0"
            change = f"Train longer. {reason}, so the model itself must learn to suppress duplicates."
        if can_retrain(run):
            method = run.config.method
            command = format_compare_command(
                data, run, {}, [method, f"{method}+{_format_longer_budget(run)}"]
            )
    return Recommendation(change=change, evidence=evidence, command=command)


def _get_nms_iou(run: Run) -> float | None:
    """Return the IoU threshold of the NMS that `run` applies, or None if it applies none."""
    config = run.config.detect
    if isinstance(run.model, FrameworkDetector):
        return run.model.get_nms_iou(config)
    if run.config.nms_free:
        return None
    head = getattr(run.model, "_head_spec", None)  # A DETR has none.
    if config.nms_iou is not None or head is None or (head.variances and uses_variance_voting(config)):
        return config.nms_iou
    return head.nms_iou


def _select_nms_change(cause: str, run: Run) -> tuple[str, float] | None:
    """Return the change against `cause` in words and its `detect.nms_iou`, or None if no threshold would help."""
    if cause not in ("duplicate", "removed_by_nms"):
        return None
    if (current := _get_nms_iou(run)) is None:
        if isinstance(run.model, FrameworkDetector) or run.config.nms_free:  # It ignores `detect.nms_iou`.
            return None
        change = (
            f"This model runs without hard NMS. Enable it at IoU {_ADDED_NMS_IOU}, which needs no training."
        )
        return change, _ADDED_NMS_IOU
    verb, nms_iou = ("Lower", current * 2 / 3) if cause == "duplicate" else ("Raise", (current + 1) / 2)
    if (nms_iou := float(f"{nms_iou:.2g}")) == current:
        return None
    return (
        f"{verb} the IoU threshold of NMS from {current:g} to {nms_iou:g}, which needs no training.",
        nms_iou,
    )


def _format_longer_budget(run: Run) -> str:
    if isinstance(run.model, FrameworkDetector):
        return f"epochs={3 * run.model.network.args.epochs}"
    config = run.config
    return f"steps={3 * config.steps}" if config.steps else f"epochs={3 * (config.epochs or 50)}"
