"""Replays a loss computation as a CUDA graph inside a training loop that is otherwise eager."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from assignkit import cuda_graph
from assignkit.ops import get_backend_name
from assignkit.structures import Grid, Objects

EAGER_CALL_COUNT = 2  # eager calls before a shape is captured, so that rare shapes are never captured
MAX_CAPTURE_COUNT = 8  # Each capture keeps a copy of its inputs.
TOLERANCE = 1e-3  # relative to the largest element; atomic additions make two runs differ

logger = logging.getLogger(__name__)

StaticFunction = Callable[..., Sequence[Tensor]]


class _Capture(NamedTuple):
    graph: cuda_graph.SegmentedGraph
    objects: Objects
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


class ReplayedFunction:
    """Runs a function of padded objects and tensors by graph replay, without gradient. A copy starts empty.

    The first replay of each graph is compared with eager execution. After a difference or an error, the reason is
    logged and all calls return None.
    """

    def __init__(self) -> None:
        self._pool: cuda_graph.GraphPool | None = None
        self._captures: dict[Hashable, _Capture] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._remaining_captures = MAX_CAPTURE_COUNT

    @torch.no_grad()
    def __call__(
        self, function: StaticFunction, objects: Objects, grid: Grid, *inputs: Tensor
    ) -> list[Tensor] | None:
        """Return copies of `function(padded_objects, *inputs)`, or None if the caller must compute eagerly.

        Args:
            function: Must have static shapes, and run the same operations for equal `grid` and input shapes.
            objects: On the CPU. Padding must keep their indices, so the result is None if they are unsorted, or
                include ignore regions or degenerate boxes.
            grid: The grid that `function` reads, which the graph keeps alive.
        """
        device = inputs[0].device
        if get_backend_name(device) != "triton" or objects.assignable_rows is not None or not len(objects):
            return None
        key = grid, *((x.shape, x.dtype) for x in inputs)
        capture, capacity = self._captures.get(key), objects.get_capacity()
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            if capture is None or len(objects) > len(capture.objects):
                self._call_counts[key] += bool(self._remaining_captures)
                if self._call_counts[key] <= EAGER_CALL_COUNT or not self._remaining_captures:
                    return None
                self._remaining_captures -= 1
                try:
                    capture = self._captures[key] = self._capture(function, objects.pad(capacity), inputs)
                except Exception as error:  # A capture fails with many types; a real error recurs eagerly.
                    logger.warning("The loss runs without a CUDA graph: %s", error)
                    self._captures, self._remaining_captures = {}, 0
                    return None
            assert capture.objects.capacity is not None
            capture.objects.copy_(objects.pad(capture.objects.capacity))
            for static, value in zip(capture.inputs, inputs, strict=True):
                static.copy_(value)
            capture.graph.replay()
            return [output.clone() for output in capture.outputs]

    def _capture(self, function: StaticFunction, padded: Objects, inputs: Sequence[Tensor]) -> _Capture:
        pool = self._pool = self._pool or cuda_graph.GraphPool(inputs[0].device)
        objects, static_inputs = padded.to(inputs[0].device), [x.clone() for x in inputs]
        with pool.use_stream():
            expected = function(objects, *static_inputs)  # also compiles the kernels
        objects.revalidate()  # drops derived tensors, so that the graph computes them
        graph, outputs = pool.capture(lambda: function(objects, *static_inputs))
        graph.replay()
        for index, (actual, reference) in enumerate(zip(outputs, expected, strict=True)):
            actual, reference = actual.double().nan_to_num(0, 0, 0), reference.double().nan_to_num(0, 0, 0)
            if (actual - reference).abs().max() > TOLERANCE * reference.abs().max():
                raise RuntimeError(f"output {index} differs between the replay and eager execution")
        return _Capture(graph, objects, static_inputs, outputs)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ReplayedFunction, ()
