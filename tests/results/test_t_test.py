"""The two-sample t-test that compares groups of training runs."""

import pytest
import scipy.stats

from foveate.results.statistics import compare_groups


def test_t_tests_match_scipy():
    first, second = [3.1, 4.0, 5.2], [1.0, 2.5, 2.0, 1.1]
    actual, expected = compare_groups(first, second), scipy.stats.ttest_ind(first, second)
    assert (actual.p_value, actual.low, actual.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
