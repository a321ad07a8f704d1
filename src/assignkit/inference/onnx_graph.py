"""A run's `detect` as an ONNX graph. It is traced from the code that `predict` runs, for any image size."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped]
import torch
from onnxscript import opset18
from torch import Tensor, nn

from assignkit.data.augment import PADDING, SIDE_MULTIPLE
from assignkit.errors import InputError
from assignkit.inference.onnx_batching import add_batch_axis
from assignkit.inference.onnx_translations import translate_resolve_suppressions, translate_stable_sort
from assignkit.models.detection_limit import configure_min_score
from assignkit.models.detections import Detections
from assignkit.models.nms_free import NmsFreeDetector
from assignkit.runs.run import Run
from assignkit.structures.oriented import to_long_edge

# (batch size, height, width). A trace would take a size of 1 to be fixed, on any level.
_TRACED_SHAPE = (2, 395, 531)
_CHECKED_SHAPES = ((1, 213, 320), (3, 160, 91))
_TOLERANCE = 0.01


class _Pipeline(nn.Module):
    """Resized images -> their detections: padding, the model, its post-processing and the score threshold.

    Attributes:
        is_batched: It takes any number of images, and has a last output of image indices. Otherwise it takes one.
    """

    def __init__(self, run: Run, max_detections: int, *, uncapped: bool) -> None:
        super().__init__()
        self._uncapped, self.is_batched = uncapped, isinstance(run.model, NmsFreeDetector)
        self.model, self._config, self._max_detections = run.model, run.config.detect, max_detections

    @torch.no_grad()
    def forward(self, images: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        height, width = images.shape[-2:]
        bottom, right = (
            (side + SIDE_MULTIPLE - 1) // SIDE_MULTIPLE * SIDE_MULTIPLE - side for side in (height, width)
        )
        pixels = nn.functional.pad(images, (0, right, 0, bottom), value=PADDING)
        exempt_score = min_score.where(min_score >= 0, torch.inf) if self._uncapped else None
        config = configure_min_score(self._config, min_score, exempt_score, discards_lower_scores=True)
        arguments = pixels, torch.tensor([[height, width]]), config, self._max_detections
        if isinstance(self.model, NmsFreeDetector):
            batch, is_valid = self.model.detect_padded(*arguments)
            image_indices, ranks = (is_valid & (batch.scores >= min_score)).nonzero().unbind(1)
            return *self._get_columns(batch[image_indices, ranks]), image_indices
        (detections,) = self.model.detect(*arguments)
        return self._get_columns(detections[detections.scores >= min_score])

    def _get_columns(self, detections: Detections) -> tuple[Tensor, ...]:
        boxes = to_long_edge(detections.boxes) if self.model.is_oriented else detections.boxes
        masks = [detections.masks] if self.model.learns_masks and detections.masks is not None else []
        return boxes, detections.scores, detections.labels, *masks

    @property
    def output_names(self) -> list[str]:
        optional = {"masks": self.model.learns_masks, "image_indices": self.is_batched}
        return ["boxes", "scores", "labels", *(name for name, is_present in optional.items() if is_present)]

    def create_noise_inputs(self, shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
        """Return inputs of `forward`. A negative `min_score` gives detections even on noise, up to `max_detections`."""
        batch_size, generator = shape[0] if self.is_batched else 1, torch.Generator().manual_seed(0)
        return 255 * torch.rand(batch_size, 3, *shape[1:], generator=generator), torch.tensor(-1.0)


def trace_model(run: Run, max_detections: int, min_score: float, *, uncapped: bool) -> onnx.ModelProto:
    """Return the ONNX model of a run on the CPU, verified in onnxruntime on shapes other than the traced one."""
    pipeline = _Pipeline(run, max_detections, uncapped=uncapped).eval()
    dynamic_axes = dict.fromkeys((0, 2, 3) if pipeline.is_batched else (2, 3), torch.export.Dim.DYNAMIC)
    subject = f"This run ({run.config.model}, {run.config.network.backbone}) cannot be exported"
    try:
        with _suppress_output():
            program = torch.export.export(
                pipeline, pipeline.create_noise_inputs(_TRACED_SHAPE), dynamic_shapes=(dynamic_axes, None)
            )
            converted = torch.onnx.export(
                program,
                output_names=pipeline.output_names,
                opset_version=opset18.version,
                custom_translation_table={
                    torch.ops.aten.sort.stable: translate_stable_sort,
                    torch.ops.assignkit.resolve_suppressions.default: translate_resolve_suppressions,
                },
                verbose=False,
            )
        assert converted is not None
        model = converted.model_proto
        outputs_match = _matches_pytorch(model, pipeline)
    except Exception as error:  # The exporter and the runtime have many error types and no common base.
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{subject} to ONNX for images of any shape. `predict` still runs it. Cause: {reason}"
        ) from error
    if not outputs_match:
        raise InputError(f"{subject}: in onnxruntime it gives other scores than in PyTorch.")
    _finalize_model(model, min_score)
    if not pipeline.is_batched:
        add_batch_axis(model)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def _matches_pytorch(model: onnx.ModelProto, pipeline: _Pipeline) -> bool:
    """Return whether `model` gives the scores of `pipeline`, to reject a graph specialized to the traced shape.

    Near ties may be resolved differently, so only half of the scores must match.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    for images, min_score in map(pipeline.create_noise_inputs, _CHECKED_SHAPES):
        (actual,) = session.run(["scores"], {"images": images.numpy(), "min_score": min_score.numpy()})
        expected = pipeline(images, min_score)[1].numpy()
        count = min(len(actual), len(expected))
        is_close = np.isclose(actual[:count], expected[:count], rtol=_TOLERANCE)
        if 2 * is_close.sum() < max(len(actual), len(expected)):
            return False
    return True


def _finalize_model(model: onnx.ModelProto, min_score: float) -> None:
    """Make `min_score` a constant, name the dynamic axes, and remove debug metadata, which contains local paths."""
    graph = model.graph
    graph.initializer.append(
        onnx.numpy_helper.from_array(np.array(min_score, np.float32), graph.input.pop().name)
    )
    sizes = graph.input[0].type.tensor_type.shape.dim
    sizes[2].dim_param, sizes[3].dim_param = "height", "width"
    for output in graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "detections"
    del model.metadata_props[:]
    _remove_debug_metadata(graph)


def _remove_debug_metadata(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _remove_debug_metadata(attribute.g)


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Silence logging, warnings and stderr: the exporter warns about its internals and prints the graph on failure."""
    previous_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
