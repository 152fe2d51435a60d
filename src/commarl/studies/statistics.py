"""Estimates over seeds, with 95% confidence intervals that are valid for three or more seeds.

Bootstrap intervals are not: they stay within the range of the scores, which for three seeds covers the mean with
probability 0.75. A stratum holds the scores of independent runs, such as the seeds on one task.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from commarl.utils.arrays import IntArray
from commarl.utils.intervals import compute_wilson_interval

Float64Array = NDArray[np.float64]
UPPER_QUANTILE = 0.975


class Estimate(NamedTuple):
    value: float
    low: float | None  # None for a single seed
    high: float | None
    seed_count: int  # in the smallest stratum


class ConfidenceBand(NamedTuple):
    """An estimate at each of P points. A value or bound is NaN where there are too few runs."""

    value: Float64Array
    low: Float64Array
    high: Float64Array
    seed_counts: IntArray


class SampleMean(NamedTuple):
    value: float
    margin: float  # the half-width of its 95% interval; NaN if there is none
    seed_count: int


def compute_sample_mean(scores: ArrayLike) -> SampleMean:
    """The mean of one stratum, with the margin of `estimate_mean`."""
    band = estimate_band([np.asarray(scores, float)[:, None]])
    return SampleMean(band.value.item(), (band.high - band.value).item(), band.seed_counts.item())


def estimate_difference(first: SampleMean, second: SampleMean, is_rate: bool = False) -> Estimate:
    """`first` minus `second`, which are independent. Their margins add in squares, as in `_compute_margin`."""
    value = first.value - second.value
    margin = math.hypot(first.margin, second.margin)
    seed_count = min(first.seed_count, second.seed_count)
    if math.isnan(margin):
        return Estimate(value, None, None, seed_count)
    limit = 1.0 if is_rate else math.inf
    return Estimate(value, max(value - margin, -limit), min(value + margin, limit), seed_count)


def estimate_recovered_fraction(score: SampleMean, baseline: SampleMean, reference: SampleMean) -> Estimate | None:
    """(score - baseline) / (reference - baseline) of three independent means, with Fieller's interval.

    The interval holds each r for which that of score - (1 - r) baseline - r reference contains 0. It is bounded only
    if the denominator's interval excludes 0. Returns None unless that interval, or else the value, is above 0.
    """
    numerator = score.value - baseline.value
    denominator = reference.value - baseline.value
    # The bounds are the roots of quadratic * r^2 - 2 * linear * r + constant.
    quadratic = denominator**2 - baseline.margin**2 - reference.margin**2
    linear = numerator * denominator - baseline.margin**2
    constant = numerator**2 - baseline.margin**2 - score.margin**2
    if denominator <= 0 or quadratic <= 0:
        return None
    seed_count = min(score.seed_count, baseline.seed_count, reference.seed_count)
    discriminant = linear**2 - quadratic * constant
    if math.isnan(discriminant):
        return Estimate(numerator / denominator, None, None, seed_count)
    root = math.sqrt(max(discriminant, 0))
    return Estimate(numerator / denominator, (linear - root) / quadratic, (linear + root) / quadratic, seed_count)


def estimate_mean(strata: Sequence[ArrayLike], is_rate: bool = False) -> Estimate:
    """The mean of the strata's means, with Student's t interval. If `is_rate`, it is clipped to [0, 1]."""
    return _convert_to_estimate(estimate_band([np.asarray(stratum, float)[:, None] for stratum in strata], is_rate))


def estimate_interquartile_mean(strata: Sequence[ArrayLike], is_rate: bool = False) -> Estimate:
    """The mean of the middle half of all scores, with Yuen's t interval from the winsorized scores.

    A stratum is [runs], or [runs,tasks] if each run has a score on several tasks, which are then not independent.
    """
    tables = [np.asarray(stratum, float).reshape(len(np.asarray(stratum)), -1) for stratum in strata]
    scores = np.sort(np.concatenate(tables, axis=None))
    trim_count = len(scores) // 4
    middle = scores[trim_count : len(scores) - trim_count]
    # Each run's contribution to the statistic, scaled so that the mean of the strata's means has its variance.
    contributions = [
        table.clip(middle[0], middle[-1]).sum(1, keepdims=True) * len(table) * len(tables) / len(middle)
        for table in tables
    ]
    run_counts = np.array([[len(table)] for table in tables])
    kept_fraction = len(middle) / len(scores)
    degrees_of_freedom = run_counts - 1.0
    if len(scores) == len(tables[0]):
        # Trimming removes whole runs. Yuen counts 2 degrees of freedom per pair, which covers only 92% with five runs.
        degrees_of_freedom = np.maximum(1, degrees_of_freedom - 2.5 * trim_count)
    # Yuen divides the winsorized sum of squares by h(h - 1), for h kept scores, in place of h^2 (n - 1) / n.
    correction = np.sqrt(kept_fraction * (len(scores) - 1) / max(1, len(middle) - 1))
    margin = correction * _compute_margin(contributions, degrees_of_freedom)
    return _convert_to_estimate(_make_band(middle.mean(keepdims=True), margin, run_counts.min(0), is_rate))


def estimate_improvement_probability(first: Sequence[ArrayLike], second: Sequence[ArrayLike]) -> Estimate | None:
    """The probability that a run of `first` outscores one of `second` on a random task. A tie counts half.

    Its variance is at most that of a proportion over the smallest number of seeds, so it has Wilson's interval.
    Returns None if a side has a single seed on some task.
    """
    seed_count = min(np.size(stratum) for stratum in (*first, *second))
    if seed_count < 2:
        return None
    signs = [np.sign(np.subtract.outer(x, y)).mean() for x, y in zip(first, second, strict=True)]
    probability = float(1 + np.mean(signs)) / 2
    return Estimate(probability, *compute_wilson_interval(probability * seed_count, seed_count), seed_count)


def estimate_band(strata: Sequence[Float64Array], is_rate: bool = False) -> ConfidenceBand:
    """`estimate_mean` at every point. Each stratum is [runs,P], with NaN where a run has no score."""
    run_counts = np.array([np.isfinite(scores).sum(0) for scores in strata])  # [strata,P]
    with np.errstate(invalid="ignore"):
        value = (np.array([np.nansum(scores, 0) for scores in strata]) / run_counts).mean(0)
    return _make_band(value, _compute_margin(strata, run_counts - 1), run_counts.min(0), is_rate)


def _compute_margin(strata: Sequence[Float64Array], degrees_of_freedom: NDArray[np.number]) -> Float64Array:
    """Return the half-width [P] for the mean of the strata's means, from their `degrees_of_freedom` [strata,P].

    Each stratum's t quantile weights its variance (Banerjee, 1961), which covers for any ratio of the variances.
    """
    squared_margins = []
    with np.errstate(invalid="ignore", divide="ignore"):
        for scores, stratum_dof in zip(strata, degrees_of_freedom, strict=True):
            count = np.isfinite(scores).sum(0)
            variance = np.nansum((scores - np.nansum(scores, 0) / count) ** 2, 0) / (count - 1)
            squared_margins.append(stdtrit(stratum_dof, UPPER_QUANTILE) ** 2 * variance / count)
    return np.sqrt(np.sum(squared_margins, axis=0)) / len(strata)


def _make_band(value: Float64Array, margin: Float64Array, seed_counts: IntArray, is_rate: bool) -> ConfidenceBand:
    low = value - margin
    high = value + margin
    if is_rate:
        low = low.clip(0, 1)
        high = high.clip(0, 1)
    return ConfidenceBand(value, low, high, seed_counts)


def _convert_to_estimate(band: ConfidenceBand) -> Estimate:
    """Convert a band with a single point."""
    seed_count = band.seed_counts.item()
    if seed_count <= 1:
        return Estimate(band.value.item(), None, None, seed_count)
    return Estimate(band.value.item(), band.low.item(), band.high.item(), seed_count)
