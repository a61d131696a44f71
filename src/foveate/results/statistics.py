"""Point estimates with 95% confidence intervals, and a two-sample t-test."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

Estimate = tuple[float, float, float]  # the value, and the lower and upper end of its interval
_Z_SCORE = 1.959964


def compute_wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """Return the Wilson score interval. It is conservative for a mean of fractions in [0, 1]."""
    shrinkage = _Z_SCORE**2 / count
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    spread = math.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    low, high = center - spread / (1 + shrinkage), center + spread / (1 + shrinkage)
    return max(0.0, min(proportion, low)), min(1.0, max(proportion, high))


def estimate_accuracy(accuracies: ArrayLike) -> dict[str, float]:
    """Return `accuracy`, `low` and `high` from per-image accuracies, ignoring NaN (no example)."""
    values = _drop_nan(np.asarray(accuracies, dtype=float))
    if not len(values):
        return dict.fromkeys(("accuracy", "low", "high"), math.nan)
    low, high = compute_wilson_interval(float(values.mean()), len(values))
    return {"accuracy": float(values.mean()), "low": low, "high": high}


def estimate_paired_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """Estimate the mean of `first - second`, which are accuracies on the same images.

    Adding the differences +1 and -1 keeps the interval wide enough when few images differ.
    """
    differences = _drop_nan(np.asarray(first, dtype=float) - np.asarray(second, dtype=float))
    if not len(differences):
        return math.nan, math.nan, math.nan
    padded = np.append(differences, [1, -1])
    margin = _Z_SCORE * padded.std() / math.sqrt(len(padded))
    low, high = np.clip([padded.mean() - margin, padded.mean() + margin], -1, 1)
    return float(differences.mean()), float(low), float(high)


def _drop_nan(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def estimate_median(values: ArrayLike) -> Estimate:
    """Estimate the median, with an interval from order statistics. `values` may be infinite."""
    ordered = np.sort(np.asarray(values, dtype=float))
    if not len(ordered):
        return math.nan, math.nan, math.nan
    index = max(0, math.floor((len(ordered) - _Z_SCORE * math.sqrt(len(ordered))) / 2) - 1)
    return float(np.median(ordered)), float(ordered[index]), float(ordered[-1 - index])


def estimate_mean(values: ArrayLike) -> Estimate:
    """Estimate the mean, with Student's t interval. The interval of a single value is NaN."""
    from scipy import stats  # takes half a second to import

    sample = np.asarray(values, dtype=float)
    mean = float(sample.mean())
    if len(sample) < 2 or sample.std() < 1e-12:
        return (mean, mean, mean) if len(sample) > 1 else (mean, math.nan, math.nan)
    low, high = stats.ttest_1samp(sample, 0).confidence_interval()
    return mean, float(low), float(high)


@dataclass(frozen=True)
class GroupComparison:
    difference: float
    low: float = math.nan
    high: float = math.nan
    p_value: float = math.nan
    effect_size: float = math.nan  # Cohen's d
    effect_size_margin: float = math.nan  # half-width of its approximate interval


def compare_groups(first: ArrayLike, second: ArrayLike) -> GroupComparison:
    """Run Student's two-tailed t-test. Without variance, only `difference` is set."""
    from scipy import stats

    first, second = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    if not (len(first) and len(second)):
        return GroupComparison(math.nan)
    difference = float(first.mean() - second.mean())
    if first.std() + second.std() < 1e-12:
        return GroupComparison(difference)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a constant group
        test = stats.ttest_ind(first, second)
    inverse_size = 1 / len(first) + 1 / len(second)
    effect_size = float(test.statistic) * math.sqrt(inverse_size)
    margin = _Z_SCORE * math.sqrt(inverse_size + effect_size**2 / (2 * test.df))
    low, high = map(float, test.confidence_interval())
    return GroupComparison(difference, low, high, float(test.pvalue), effect_size, margin)
