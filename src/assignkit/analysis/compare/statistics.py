"""Confidence intervals over paired seeds, and significance tests of differences."""

from dataclasses import dataclass
from functools import cache
from itertools import combinations
from math import inf, sqrt

import numpy as np
from scipy import stats

CONFIDENCE_LEVEL = 0.95

Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One entry minus another, on the seeds that both finished.

    Attributes:
        mean: None if they share no seed.
        interval: The simultaneous 95% confidence interval over all pairs of entries.
        detectable: The difference is statistically significant: the interval excludes 0.
    """

    mean: float | None
    interval: Interval
    detectable: bool


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One metric of one entry, from 0 to 1.

    Attributes:
        interval: Student's 95% confidence interval of the mean over seeds. With one seed, 0 to 1.
        values: The metric of each seed; None for a failed run.
        behind: The difference from the entry with the highest mean. None for that entry.
    """

    mean: float
    interval: Interval
    values: list[float | None]
    behind: Difference | None


def compute_estimates(values: np.ndarray) -> list[Estimate]:
    """Return each entry's estimate from (entries, seeds) `values`. Failed runs are NaN, and no row may be all NaN."""
    means = np.nanmean(values, 1)
    best_index, differences = int(means.argmax()), compute_differences(values)
    estimates = []
    for index, row in enumerate(values):
        mean, (variance, count) = float(means[index]), _compute_variance(row)
        margin = _compute_critical_value(2, count - 1) * sqrt(variance / count) if count > 1 else inf
        estimates.append(
            Estimate(
                mean=mean,
                interval=(max(0.0, mean - margin), min(1.0, mean + margin)),
                values=[None if np.isnan(value) else value for value in row.tolist()],
                behind=None if index == best_index else differences[index, best_index],
            )
        )
    return estimates


def compute_differences(values: np.ndarray) -> dict[tuple[int, int], Difference]:
    """Return entry a minus entry b for each (a, b), by Tukey's test with the seeds as blocks.

    For two entries that is the paired t-test. More entries pool their variance, which gives few seeds more power.
    Each pair uses the larger of its own and the pooled variance, because entries that learn nothing have no variance.
    """
    paired = {(a, b): values[a] - values[b] for a, b in combinations(range(len(values)), 2)}
    variances = {pair: _compute_variance(row) for pair, row in paired.items()}
    weighted = [(variance, count - 1) for variance, count in variances.values() if count > 1]
    pooled = sum(variance * weight for variance, weight in weighted) / max(1, sum(w for _, w in weighted))
    is_finished = ~np.isnan(values)
    degrees_of_freedom = max(1, int(is_finished.sum() - len(values) - is_finished.any(0).sum() + 1))
    differences = {}
    for (a, b), (variance, count) in variances.items():
        mean, margin = float(np.nanmean(paired[a, b])) if count else 0.0, inf
        if count > 1:
            margin = _compute_critical_value(len(values), degrees_of_freedom) * sqrt(
                max(variance, pooled) / count
            )
        for pair, signed_mean in (((a, b), mean), ((b, a), 0 - mean)):  # -mean could print as -0.000
            differences[pair] = Difference(
                mean=signed_mean if count else None,
                interval=(max(-1.0, signed_mean - margin), min(1.0, signed_mean + margin)),
                detectable=abs(signed_mean) > margin,
            )
    return differences


def _compute_variance(values: np.ndarray) -> tuple[float, int]:
    """Return the sample variance of the values that are not NaN, and their count."""
    finite = values[~np.isnan(values)]
    return float(finite.var(ddof=1)) if len(finite) > 1 else 0.0, len(finite)


@cache
def _compute_critical_value(entry_count: int, degrees_of_freedom: int) -> float:
    """Return the number of standard errors that the range of `entry_count` equal means stays below."""
    if entry_count == 2:
        return float(stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, degrees_of_freedom))
    return float(stats.studentized_range.ppf(CONFIDENCE_LEVEL, entry_count, degrees_of_freedom)) / sqrt(2)
