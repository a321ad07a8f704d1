"""The HTML report of a comparison."""

import numpy as np
from matplotlib.ticker import MaxNLocator

from assignkit.analysis.compare.metrics import RunScorer
from assignkit.analysis.compare.results import Comparison
from assignkit.analysis.html_report import write_html
from assignkit.data import Dataset
from assignkit.evaluation.groups import group_by_size

_MAX_CLASS_CELLS = 8000
_MAX_PAIRED_ENTRIES = 24


def write_report(comparison: Comparison, dataset: Dataset, scorer: RunScorer) -> None:
    """Write `comparison.page`. `scorer` is the one that computed its metrics."""
    split, methods = comparison.split, comparison.methods
    first_trials, best = next(iter(comparison.trials.values())), next(iter(methods.values()))
    class_counts = np.bincount(split.labels[~split.ignore], minlength=len(dataset.classes)).tolist()
    classes = dict(zip(dataset.classes, class_counts, strict=True))
    frequent_classes = sorted(best.ap_by_class, key=lambda name: -classes[name])[
        : _MAX_CLASS_CELLS // len(methods)
    ]
    groups = dict(group_by_size(scorer.input_boxes[~split.ignore]).iterate_groups()) | scorer.groups

    # The axis covers every run, and as much of the intervals as leaves the runs a third of it.
    values = [x for result in methods.values() for x in result.overall["ap"].values if x is not None]
    bounds = [bound for result in methods.values() for bound in result.interval]
    margin = max(max(values) - min(values), 0.01)
    low = max(min(bounds), min(values) - margin)
    high = max(min(max(bounds), max(values) + margin), low + 0.001)
    write_html(
        "compare",
        comparison.page,
        comparison=comparison,
        methods=methods,
        best=best,
        data=dataset.path.name,
        config=first_trials[0].config,
        input_size=scorer.sizing.size,
        seed_count=len(first_trials),
        group_counts={name: len(rows) for name, rows in groups.items()},
        classes={name: classes[name] for name in frequent_classes},
        paired=list(methods)[:_MAX_PAIRED_ENTRIES],
        axis=list(MaxNLocator(5, steps=[1, 2, 5]).tick_values(low, high)),
    )
