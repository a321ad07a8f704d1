"""The charts of an error analysis, and the HTML report of `eval`."""

from pathlib import Path
from typing import Any

import numpy as np

from assignkit.analysis.html_report import write_html
from assignkit.evaluation.error_analysis import ErrorAnalysis
from assignkit.evaluation.scores import Scores

_MAX_CURVES = 10
_MAX_MATRIX_CLASSES = 20
_MAX_TABLE_CLASSES = 100


def prepare_error_charts(analysis: ErrorAnalysis) -> dict[str, Any]:
    """Return the chart data for the macros of errors.html, limited to the classes with the most errors."""
    groups = analysis.groups["class"]
    error_counts = {
        name: sum(g.misses.values()) + sum(g.false_positives.values()) for name, g in groups.items()
    }
    ranked = sorted(groups, key=lambda name: -error_counts[name])
    in_matrix = set(ranked[:_MAX_MATRIX_CLASSES])
    return {
        "curves": {
            name: analysis.pr_curves[name] for name in [n for n in ranked if groups[n].objects][:_MAX_CURVES]
        },
        "mean_curve": np.mean(list(analysis.pr_curves.values()), 0).tolist(),
        "matrix_classes": [name for name in groups if name in in_matrix],
        "matrix": {(cell.actual, cell.predicted): cell.count for cell in analysis.confusion},
        "table_classes": ranked[:_MAX_TABLE_CLASSES],
    }


def write_evaluation_report(path: Path, scores: Scores, **context: Any) -> None:
    """Write the report of `scores`, which `evaluate` returned. `context` has its `model`, `data` and `split`."""
    assert scores.error_analysis is not None
    charts = prepare_error_charts(scores.error_analysis)
    write_html("eval", path, scores=scores, analysis=scores.error_analysis, charts=charts, **context)
