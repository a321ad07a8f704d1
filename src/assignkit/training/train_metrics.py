"""Training metrics besides the losses: `Loss.report` and the statistics of the assignment."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from assignkit.methods import Loss
from assignkit.structures import Grid, Scene

_MAX_PRINTED_REPORTS = 3

MetricSums = dict[str, tuple[float, float]]  # metric name -> (numerator, denominator)


class Scalars(NamedTuple):
    """Named scalars in one float32 tensor, so that one device-to-host copy transfers them all."""

    names: tuple[str, ...]
    values: Tensor

    @classmethod
    def stack(cls, scalars: Mapping[str, Tensor], device: torch.device) -> "Scalars":
        """Stack one-element tensors on `device`."""
        values = [value.detach().to(device, torch.float32).view(()) for value in scalars.values()]
        return cls(tuple(scalars), torch.stack(values) if values else torch.empty(0, device=device))

    def is_finite(self) -> bool:
        """Return whether the loss terms and the gradient norms are finite. It synchronizes."""
        values = zip(self.names, self.values.tolist(), strict=True)
        return all(isfinite(value) for name, value in values if name.startswith(("loss.", "norm.")))


class StepMetrics(NamedTuple):
    """A step's loss terms, averaged over all processes, and this process's other metrics."""

    losses: dict[str, float]
    metric_sums: MetricSums


class StepResult:
    """The metrics of a step that the device may still be running. Construction does not synchronize.

    Args:
        object_count: The number of objects in the step's batch.
    """

    def __init__(self, parts: Sequence[Scalars], object_count: int) -> None:
        values = torch.cat([part.values for part in parts])
        self._event = None
        if values.is_cuda:
            values = values.to("cpu", non_blocking=True)
            self._event = torch.cuda.current_stream().record_event()
        self._metrics = Scalars(tuple(name for part in parts for name in part.names), values)
        self._object_count = object_count

    def read(self) -> StepMetrics | None:
        """Wait for the step. Return None if it was skipped because a loss or a gradient was not finite."""
        if self._event is not None:
            self._event.synchronize()
        if not self._metrics.is_finite():
            return None
        values = dict(zip(self._metrics.names, self._metrics.values.tolist(), strict=True))
        losses = {name.removeprefix("loss."): x for name, x in values.items() if name.startswith("loss.")}
        return StepMetrics(losses, create_metric_sums(values, self._object_count))


def accumulate_metrics(total: MetricSums, part: MetricSums) -> None:
    """Add the finite values of `part` to `total`, in place."""
    for name, (numerator, count) in part.items():
        if isfinite(numerator):
            previous = total.get(name, (0.0, 0.0))
            total[name] = (previous[0] + numerator, previous[1] + count)


def reduce_metrics(total: MetricSums) -> dict[str, float]:
    """Return the sum of each "count." metric, and the mean of every other metric."""
    return {
        name: numerator if name.startswith("count.") else numerator / count
        for name, (numerator, count) in total.items()
        if count
    }


def prefix_report(report: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a loss's report under its logged names: "report.NAME" for floats, "count.NAME" for integers."""
    return {f"{'report' if x.is_floating_point() else 'count'}.{name}": x for name, x in report.items()}


def create_metric_sums(values: Mapping[str, float], object_count: int) -> MetricSums:
    """Pair the `values` of `prefix_report` and `compute_assignment_statistics` with their denominators."""
    metric_sums: MetricSums = {}
    for name, value in values.items():
        prefix, _, key = name.rpartition(".")
        if name.startswith(("report.", "count.")):
            metric_sums[name] = (value, 1.0)
        elif name.startswith("assign.") and key == "assigned":
            metric_sums[f"{prefix}.unassigned"] = (object_count - value, object_count)
        elif name.startswith("assign.") and key in ("positives", "rescued"):
            metric_sums[name] = (value, object_count)
        elif name.startswith("assign."):
            level_prefix = name[: name.rindex(".stride") + len(".stride")]
            metric_sums[name] = (
                value,
                sum(x for other, x in values.items() if other.startswith(level_prefix)),
            )
    return metric_sums


@torch.no_grad()
def compute_assignment_statistics(loss: Loss, scenes: Mapping[str, Scene]) -> dict[str, Tensor]:
    """Return sums over each stage's assignment. Of the stages "decoder.0", "decoder.1"... only the last is used.

    For a loss with static shapes it does not synchronize.
    """
    stages = {name.partition(".")[0]: name for name in scenes}
    sums: dict[str, Tensor] = {}
    for short_name, name in stages.items():
        prefix = "assign" if len(stages) == 1 else f"assign.{short_name}"
        with suppress(NotImplementedError):  # `Loss.assign` is optional.
            stage_sums = _compute_stage_statistics(loss.get_stage(name), scenes[name])
            sums |= {f"{prefix}.{key}": value for key, value in stage_sums.items()}
    return sums


def _compute_stage_statistics(loss: Loss, scene: Scene) -> dict[str, Tensor]:
    """Return the totals of positives, objects with a fallback, assigned objects, and positive weight per stride.

    With soft weights w, an object counts as having (sum of w)^2 / (sum of w^2) positives.
    """
    assignment = loss.assign(scene)
    pairs, is_valid = assignment.padded_pairs, assignment.padded_pairs.mask
    weight = (
        assignment.padded_weight.flatten().float().where(is_valid, 0) if assignment.soft else is_valid.float()
    )

    def sum_per_object(values: Tensor) -> Tensor:
        return values.new_zeros(len(scene.objects)).index_add_(0, pairs.owner, values)

    positives = sum_per_object(weight).square() / sum_per_object(weight.square()).clamp(min=1e-30)
    if assignment.padded_rescued is not None:
        has_fallback = sum_per_object((assignment.padded_rescued.flatten() & is_valid).float()) > 0
    elif assignment.soft and loss.method.min_positives:  # A soft method does not mark fallbacks.
        without_fallback = replace(loss.method, min_positives=0)(scene)
        has_fallback = without_fallback.positives < assignment.positives.clamp(max=loss.method.min_positives)
    else:
        has_fallback = torch.zeros_like(positives)
    sums = {
        "positives": positives.sum(),
        "rescued": has_fallback.sum(),
        "assigned": (assignment.positives > 0).sum(),
    }
    if isinstance(grid := scene.priors, Grid):
        level = grid.level[pairs.prior]
        for index, (stride, _) in enumerate(grid.strides):
            sums[f"stride{stride:g}"] = weight.where(level == index, 0).sum()
    return sums


def format_epoch(row: dict[str, float]) -> str:
    """Return the console line for a row of the history."""
    reports = [name for name in row if name.startswith("report.")][:_MAX_PRINTED_REPORTS]
    names = [name for name in ("loss", "ap", "ap50", "mask_ap", *reports) if name in row]
    values = "  ".join(f"{name.removeprefix('report.')} {row[name]:.3f}" for name in names)
    line = f"epoch {row['epoch']:<5.4g} {row['seconds']:5.0f} s  {values}"
    if unmatched := row.get("count.unmatched_objects"):
        line += (
            f"\n{row.get('count.overfull_images', 0):.0f} images had more objects than the model has queries, "
            f"so {unmatched:.0f} objects were not matched. Raise detr.queries."
        )
    return line
