"""`export`: a run as one ONNX file, including its post-processing, with its classes in the metadata."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from assignkit.data.pixel_format import describe_pixel_format
from assignkit.errors import InputError, report_out_of_memory, require_extra
from assignkit.inference.frameworks.base import FrameworkDetector
from assignkit.inference.limits import resolve_max_detections, resolve_min_score
from assignkit.models.postprocess import uses_variance_voting
from assignkit.runs.atomic_write import check_replaceable, check_suffix, write_atomically
from assignkit.runs.run import Run, load

_PRODUCER = "assignkit"
_SIGNATURE = rb"..\x12\x09assignkit"  # two bytes of IR version, then the producer's field and its length


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """The path of an ONNX file, the names of its outputs, and its metadata."""

    path: Path
    outputs: tuple[str, ...]
    metadata: dict[str, Any]


@report_out_of_memory("max_detections")
def export(
    run: str | Path | Run,
    out: str | Path | None = None,
    *,
    min_score: float | None = None,
    max_detections: int | None = None,
    **settings: Any,
) -> ExportResult:
    """Write an ONNX model that takes a batch of resized images of any shape and outputs the detections of `predict`.

    Args:
        run: A run directory, or the result of `load`.
        out: The output file. It may replace only an earlier export. None: model.onnx in the run directory.
        min_score: The confidence threshold. None: the run's stored threshold, or else 0.3.
        max_detections: The limit per image. None: every detection that reaches `min_score`.
        settings: As for `load`, if `run` is a directory.

    Returns:
        The path of the ONNX file, the names of its outputs, and its metadata.
    """
    if isinstance(run, Run):
        if isinstance(run.model, FrameworkDetector):
            raise InputError(
                f"run is {run.config.model}, a framework's model. Export it with its own framework."
            )
        if out is None or settings:
            raise InputError(
                "A loaded run needs `out`, the file to write, and takes its settings from `load`."
            )
        path, run = Path(out), replace(run, model=deepcopy(run.model).cpu())
    else:
        path = Path(run, "model.onnx") if out is None else Path(out)
        run = load(run, **settings | {"device": "cpu"})
    check_replaceable(path, _SIGNATURE, "export")
    check_suffix(path, ".onnx", "--out")
    _check_exportable(run)
    min_score = resolve_min_score(min_score, run.metadata.min_score)
    detection_limit = resolve_max_detections(max_detections, run.metadata.max_detections)
    require_extra("export", "onnx", "onnxruntime", "onnxscript")
    from assignkit.inference.onnx_graph import trace_model

    model = trace_model(run, detection_limit, min_score, uncapped=max_detections is None)
    metadata = _build_metadata(run, max_detections, min_score)
    model.producer_name, model.producer_version = _PRODUCER, ""
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    write_atomically(path, model.SerializeToString())
    return ExportResult(
        path=path, outputs=tuple(output.name for output in model.graph.output), metadata=metadata
    )


def _check_exportable(run: Run) -> None:
    """Raise InputError for a model that is known not to trace."""
    if run.model.needs_proposals:
        raise InputError(f"{run.config.model} cannot be exported: it needs proposals besides the image.")
    if run.config.model == "iou-net":
        raise InputError(
            "iou-net cannot be exported: it refines its boxes by gradient ascent during inference."
        )
    if run.method.head.variances and not run.config.nms_free and uses_variance_voting(run.config.detect):
        raise InputError(
            "This run votes with predicted variances, in a loop that cannot be exported. "
            "To export it with plain NMS, add --set detect.voting=false."
        )


def _build_metadata(run: Run, max_detections: int | None, min_score: float) -> dict[str, Any]:
    config = run.config
    size, max_size = config.inference_size, config.max_size
    box_format = "cx, cy, w, h and the clockwise angle in radians" if config.oriented else "xyxy"
    return {
        "classes": list(run.classes),
        "category_ids": list(run.metadata.category_ids),
        "preprocessing": {
            "orientation": "exif",
            "channels": "RGB",
            "range": [0, 255],
            "layout": "NCHW",
            "resize": "bilinear, antialiased, keeping the aspect ratio, to fit both sides",
            "jpeg": "decoded at the smallest of 1, 1/2, 1/4 and 1/8 that is no smaller than the result",
            **describe_pixel_format(run.metadata.pixel_format),
            "max_short_side": size,
            "max_long_side": size if max_size is None else max_size,
        },
        "boxes": f"{box_format}, in the pixels of the resized image",
        "min_score": min_score,
        "max_detections": max_detections,
        "model": config.model,
        "method": config.method,
    }
