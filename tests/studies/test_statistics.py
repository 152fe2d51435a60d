"""The estimates, against SciPy on the same numbers, and their intervals' coverage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from commarl.studies import statistics


def sample_strata(seed, *sizes):
    """Return one stratum of each size, with different means, as tasks have."""
    generator = np.random.default_rng(seed)
    return [generator.beta(2 + 3 * task, 3, size) for task, size in enumerate(sizes)]


def test_mean_of_one_stratum_has_students_interval():
    (stratum,) = sample_strata(0, 3)
    estimate = statistics.estimate_mean([stratum])
    assert estimate.value == pytest.approx(stratum.mean())
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(stratum, 0).confidence_interval())
    clipped = statistics.estimate_mean([[0.9, 1.0, 0.1]], is_rate=True)
    assert (clipped.low, clipped.high) == (0, 1)


@pytest.mark.parametrize("sizes", [(10,), (5, 5, 5), (3, 6, 4, 5)])
def test_means_and_interquartile_means_agree_with_scipy(sizes):
    strata = sample_strata(0, *sizes)
    assert statistics.estimate_mean(strata).value == pytest.approx(np.mean([stratum.mean() for stratum in strata]))
    assert statistics.estimate_interquartile_mean(strata).value == pytest.approx(
        stats.trim_mean(np.concatenate(strata), 0.25)
    )


def test_probability_of_improvement_agrees_with_mann_and_whitney():
    first, second = (
        [task.round(1) for task in sample_strata(seed, *sizes)] for seed, sizes in [(1, (7, 8)), (2, (9, 7))]
    )
    expected = [stats.mannwhitneyu(x, y).statistic / (len(x) * len(y)) for x, y in zip(first, second, strict=True)]
    assert statistics.estimate_improvement_probability(first, second).value == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("seed_count", [3, 4, 5, 10])
@pytest.mark.parametrize("task_count", [1, 4])
@pytest.mark.parametrize(
    "distribution", [stats.norm(0.5, 0.1), stats.beta(8, 2), stats.beta(3, 5)], ids=["normal", "high", "low"]
)
def test_intervals_cover_the_true_value_in_93_percent_of_trials(distribution, task_count, seed_count):
    trials = distribution.rvs((2, 1000, task_count, seed_count), random_state=0)
    quartiles = distribution.ppf([0.25, 0.75])
    interquartile_mean = distribution.expect(lb=quartiles[0], ub=quartiles[1], conditional=True)
    cases = [
        (distribution.mean(), map(statistics.estimate_mean, trials[0])),
        (interquartile_mean, map(statistics.estimate_interquartile_mean, trials[0])),
        (0.5, map(statistics.estimate_improvement_probability, *trials)),
    ]
    for expected, estimates in cases:
        assert np.mean([estimate.low <= expected <= estimate.high for estimate in estimates]) >= 0.93


def test_tasks_of_one_run_count_as_one_sample():
    (stratum,) = sample_strata(0, 3)
    assert statistics.estimate_interquartile_mean([np.tile(stratum[:, None], 4)]).high > stratum.max()


def test_a_band_uses_at_each_point_the_runs_that_reach_it():
    first, second = sample_strata(3, (6, 4), (5, 4))
    first[4:, 1:] = np.nan
    first[1:, 2:] = np.nan
    first[:, 3] = np.nan

    band = statistics.estimate_band([first, second])

    assert band.seed_counts.tolist() == [5, 4, 1, 0]
    for point, run_count in enumerate([6, 4]):
        strata = [first[:run_count, point], second[:, point]]
        margins = [np.ptp(stats.ttest_1samp(stratum, 0).confidence_interval()) / 2 for stratum in strata]
        assert band.value[point] == pytest.approx(np.mean([stratum.mean() for stratum in strata]))
        assert band.high[point] - band.low[point] == pytest.approx(np.hypot(*margins))
    assert band.value[2] == pytest.approx((first[0, 2] + second[:, 2].mean()) / 2)
    assert np.isnan([band.low[2], band.high[2], band.value[3]]).all()


def test_one_seed_on_any_task_gives_no_interval_and_no_probability_of_improvement():
    assert statistics.estimate_mean([[0.2], [0.4, 0.8]]) == (pytest.approx(0.4), None, None, 1)
    assert statistics.estimate_improvement_probability([[0.5, 0.7]], [[0.5]]) is None


@given(st.lists(st.lists(st.integers(0, 32), min_size=2, max_size=4), min_size=1, max_size=2))
def test_interval_contains_its_estimate_and_ignores_the_order_of_runs(strata):
    estimate = statistics.estimate_interquartile_mean(strata)

    assert estimate.low <= estimate.value <= estimate.high
    assert estimate == pytest.approx(statistics.estimate_interquartile_mean([stratum[::-1] for stratum in strata]))
