import numpy as np
import pytest
from scipy import stats

from assignkit.analysis.compare.statistics import compute_differences, compute_estimates


def test_two_entries_get_the_paired_t_test():
    values = np.random.default_rng(0).normal(0.5, 0.02, (2, 4))
    assert compute_differences(values)[0, 1].interval == pytest.approx(
        stats.ttest_rel(*values).confidence_interval()
    )
    assert compute_estimates(values)[0].interval == pytest.approx(
        stats.ttest_1samp(values[0], 0).confidence_interval()
    )


@pytest.mark.parametrize(("equal_count", "untrained_count"), [(2, 0), (5, 0), (3, 2)])
def test_false_positive_rate_is_near_five_percent(equal_count, untrained_count):
    """Also beside entries that learn nothing, and so have no variance."""
    rng, false_positive_count = np.random.default_rng(1), 0
    for _ in range(400):
        values = 0.5 + rng.normal(0, 0.015, (equal_count + untrained_count, 3)) + rng.normal(0, 0.005, 3)
        values[equal_count:] = 0
        false_positive_count += any(
            difference.detectable
            for pair, difference in compute_differences(values).items()
            if max(pair) < equal_count
        )
    assert false_positive_count <= 0.07 * 400


def test_pairing_detects_difference_smaller_than_seed_variance():
    better, worse = compute_estimates(np.array([[0.31, 0.371, 0.34], [0.30, 0.36, 0.331]]))
    assert better.behind is None and worse.behind.detectable and worse.interval[1] > better.interval[0]


def test_one_seed_and_failed_runs_are_not_significant():
    best, single_seed, disjoint = compute_estimates(
        np.array([[0.9, 0.91, np.nan], [0.1, np.nan, np.nan], [np.nan, np.nan, 0.2]])
    )
    assert best.values == [0.9, 0.91, None] and single_seed.interval == (0, 1)
    assert (single_seed.behind.mean, single_seed.behind.detectable) == (pytest.approx(-0.8), False)
    assert (disjoint.behind.mean, disjoint.behind.detectable) == (None, False)
