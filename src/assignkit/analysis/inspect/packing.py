"""Prior layers as the report's script reads them: columns of 16-bit numbers, within one budget for the report."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from assignkit.analysis.html_report import truncate_name
from assignkit.analysis.plot_data import PriorLayer

_MISSING = 65535
_COORDINATE_RANGE = (-8192, 24576)  # pixels, so that one outlier does not coarsen its whole column
_MAX_VALUE_COLUMNS = 16


def pack_layers(layers: Sequence[PriorLayer], budget: int) -> list[dict[str, Any]]:
    """Return each layer's packed columns. To fit `budget` numbers, each object's lowest weights are dropped."""
    tables, ranks = [_get_columns(layer) for layer in layers], [_rank_priors(layer) for layer in layers]
    lengths = [len(layer.gt_index) for layer in layers]
    costs = np.repeat([len(table) for table in tables], lengths)
    order, is_kept = np.concatenate(ranks).argsort(kind="stable"), np.zeros(len(costs), bool)
    is_kept[order] = costs[order].cumsum() <= budget
    return [
        {"total": len(mask), "columns": {name: pack_column(column[mask]) for name, column in table.items()}}
        for table, mask in zip(tables, np.split(is_kept, np.cumsum(lengths)[:-1]), strict=True)
    ]


def pack_column(column: np.ndarray) -> list[Any]:
    """Quantize `column`. Return its minimum, the step, and in base64 each value's uint16 steps above the minimum."""
    is_finite, is_integer = np.isfinite(column), column.dtype.kind != "f"
    low, high = (float(reduce(column[is_finite])) if is_finite.any() else 0.0 for reduce in (np.min, np.max))
    step = 1.0 if is_integer and high - low < _MISSING else (high - low) / (_MISSING - 1) or 1.0
    steps = np.where(is_finite, ((column.astype(np.float64) - low) / step).round(), _MISSING).astype("<u2")
    return [low, step, base64.b64encode(steps.tobytes()).decode()]


def _get_columns(layer: PriorLayer) -> dict[str, np.ndarray]:
    coordinates = {"x": layer.points[:, 0], "y": layer.points[:, 1]}
    coordinates |= {
        f"{name}.{side}": boxes[:, side]
        for name, boxes in layer.boxes.items()
        for side in range(boxes.shape[1])
    }
    values = {f"={truncate_name(name)}": x for name, x in list(layer.values.items())[:_MAX_VALUE_COLUMNS]}
    clipped = {name: column.clip(*_COORDINATE_RANGE) for name, column in coordinates.items()}
    return {"gtIndex": layer.gt_index, "level": layer.level} | clipped | values


def _rank_priors(layer: PriorLayer) -> np.ndarray:
    """Return each prior's rank by weight within its object. Priors without weights get random ranks."""
    if "weight" not in layer.values:
        return 64 * np.random.default_rng(0).random(len(layer.gt_index))
    order, ranks = np.lexsort((-layer.values["weight"], layer.gt_index)), np.zeros(len(layer.gt_index))
    ranks[order] = np.arange(len(order)) - layer.gt_index[order].searchsorted(layer.gt_index[order])
    return ranks
