"""Replays a training step as CUDA graphs, one per image shape, each verified against eager execution."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from assignkit.cuda_graph import GraphPool, SegmentedGraph, intercept_all_reduce
from assignkit.data.loader import Batch
from assignkit.ops import get_backend_name
from assignkit.structures import Grid, ObjectCapacity, Scene
from assignkit.training.optimizer import Schedule
from assignkit.training.snapshot import Snapshot
from assignkit.training.train_metrics import Scalars

_RELATIVE_TOLERANCE = 0.02  # Atomic additions in half precision make two runs of a step differ.
_ABSOLUTE_TOLERANCE = 1e-4


class GraphError(RuntimeError):
    """Capture or verification failed. The training state is unchanged, and no collective was run."""


class CapturableStep(Protocol):
    """A training step whose operators depend only on the shapes of its inputs."""

    def compute_step(self, batch: Batch, schedule: Schedule) -> tuple[Scalars, Mapping[str, Scene]]:
        """Update the training state in place, and return the step's metrics and scenes."""

    def compute_statistics(self, scenes: Mapping[str, Scene]) -> Scalars:
        """Return the metrics that are needed only at some steps."""

    def get_state_tensors(self) -> Iterable[Tensor]:
        """Return every tensor that `compute_step` changes."""


class _Graph(NamedTuple):
    graph: SegmentedGraph
    outputs: Scalars


@dataclass(frozen=True)
class _CapturedStep:
    capacity: ObjectCapacity
    batch: Batch  # the static inputs
    step: _Graph
    statistics: _Graph  # reads the memory of the scenes that the last replay of `step` left in the pool
    priors: list[Any]  # keeps alive the grid tables that the graphs read


class GraphRunner:
    """Runs `step` on `device` by graph replay.

    Args:
        get_grid: Return the model's grid for images of a (height, width), or None if it has no grid.
    """

    def __init__(
        self, step: CapturableStep, get_grid: Callable[[int, int], Grid | None], device: torch.device
    ) -> None:
        self._step, self._get_grid, self._device = step, get_grid, device
        self._pool = GraphPool(device)
        self._captured: dict[torch.Size, _CapturedStep] = {}
        self._images = torch.empty(0, dtype=torch.uint8, device=device)
        self._schedule = torch.zeros(len(Schedule._fields), device=device)
        self._max_capacity = ObjectCapacity(0, 0, 0)
        self.capture_count = 0

    def run(self, batch: Batch, schedule: Schedule, *, with_statistics: bool) -> list[Scalars]:
        """Enqueue one step on `batch`, whose objects are on the CPU. The next call overwrites the results.

        Raises:
            GraphError: The step did not run, and must run eagerly instead.
        """
        shape = batch.images.shape
        capacity = batch.objects.get_capacity(self._get_grid(*shape[2:]))
        self._max_capacity = ObjectCapacity(*map(max, capacity, self._max_capacity))
        self._schedule.copy_(self._pin_memory(torch.tensor(schedule)), non_blocking=True)
        if self._captured and batch.images.numel() > len(self._images):
            # A larger shape cannot reuse the pool's blocks, so a new pool keeps the memory at that of one shape.
            self._captured, self._pool = {}, GraphPool(self._device)
        captured = self._captured.get(shape)
        if captured is None or any(map(int.__gt__, capacity, captured.capacity)):
            captured = self._captured[shape] = self._capture_verified(batch)
        else:
            self._copy_batch(batch, captured.batch, captured.capacity)
        graphs = [captured.step, captured.statistics] if with_statistics else [captured.step]
        for graph, _ in graphs:
            graph.replay()
        return [outputs for _, outputs in graphs]

    def _pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if self._device.type == "cuda" else tensor

    def _copy_batch(self, batch: Batch, static_batch: Batch, capacity: ObjectCapacity) -> None:
        static_batch.images.copy_(batch.images, non_blocking=True)
        static_batch.image_size.copy_(self._pin_memory(batch.image_size), non_blocking=True)
        static_batch.objects.copy_(batch.objects.pad(capacity))

    def _create_static_batch(self, batch: Batch) -> Batch:
        """Return a padded copy of `batch` on the device. Graphs share the image buffer where it is large enough."""
        count, channels, height, width = batch.images.shape
        if len(self._images) < batch.images.numel():
            self._images = batch.images.new_empty(batch.images.numel(), device=self._device)
        images = self._images[: batch.images.numel()].view(count, height, width, channels).permute(0, 3, 1, 2)
        return Batch(
            images.copy_(batch.images),
            batch.image_size.to(self._device, copy=True),
            batch.objects.pad(self._max_capacity).to(self._device),
        )

    def _capture_verified(self, batch: Batch) -> _CapturedStep:
        """Capture the step for the shape of `batch`, and leave the training state as it was."""
        static_batch = self._create_static_batch(batch)
        snapshot = Snapshot(self._step.get_state_tensors())
        try:
            with self._fork_rng(), self._pool.use_stream(), intercept_all_reduce(lambda _: None):
                expected = self._run_eagerly(static_batch)  # also compiles kernels and builds grid tables
            snapshot.restore()
            if get_backend_name(self._device) != "triton":
                raise GraphError("the Triton backend is not available")
            # This drops what the objects cached during the eager run, so that the graph computes it again.
            self._copy_batch(batch, static_batch, self._max_capacity)
            with self._fork_rng():
                captured = self._capture_step(static_batch)
            with self._fork_rng():
                captured.step.graph.replay(communicate=False)
            check_metrics_close(captured.step.outputs, expected)
        except Exception as error:  # A capture fails with many error types; a real error recurs eagerly.
            raise GraphError(str(error).partition("\n")[0] or type(error).__name__) from error
        finally:
            snapshot.restore()
        self.capture_count += 1
        return captured

    def _fork_rng(self) -> Any:
        return torch.random.fork_rng([self._device] if self._device.type == "cuda" else [])

    def _run_eagerly(self, batch: Batch) -> Scalars:
        metrics, scenes = self._step.compute_step(batch, Schedule(*self._schedule))
        self._step.compute_statistics(scenes)
        return metrics

    def _capture_step(self, batch: Batch) -> _CapturedStep:
        schedule = Schedule(*self._schedule)
        graph, (metrics, scenes) = self._pool.capture(lambda: self._step.compute_step(batch, schedule))
        statistics = _Graph(*self._pool.capture(lambda: self._step.compute_statistics(scenes)))
        priors = [scene.priors for scene in scenes.values()]
        return _CapturedStep(self._max_capacity, batch, _Graph(graph, metrics), statistics, priors)


def check_metrics_close(actual: Scalars, expected: Scalars) -> None:
    """Raise if a replayed metric differs from the eager one. Non-finite values are equal to each other."""
    replayed, eager = (x.values.cpu().nan_to_num(-1, -1, -1) for x in (actual, expected))
    is_close = torch.isclose(replayed, eager, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)
    for index in (~is_close).nonzero().flatten().tolist():
        raise GraphError(
            f"{actual.names[index]} is {actual.values[index]:.6g} when replayed, "
            f"but {expected.values[index]:.6g} when run eagerly"
        )
