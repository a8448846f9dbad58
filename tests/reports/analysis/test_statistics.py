import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from reports.analysis import statistics


@given(st.lists(st.integers(-3, 3), max_size=9))
def test_the_joint_p_value_counts_every_way_to_flip_the_signs(differences):
    sums = [abs(np.dot(signs, differences)) for signs in itertools.product((1, -1), repeat=len(differences))]
    expected = np.mean(np.array(sums) >= abs(sum(differences)))
    assert statistics.sign_flip(np.array(differences, int)) == pytest.approx(expected)


@given(st.integers(0, 40), st.integers(1, 340))
def test_the_wilson_interval_agrees_with_scipy(correct, wrong):
    n = correct + wrong
    expected = stats.binomtest(correct, n).proportion_ci(method="wilson")
    assert statistics.wilson(correct, n) == pytest.approx(tuple(expected))


@given(st.integers(0, 40), st.integers(0, 40))
def test_mcnemars_test_agrees_with_scipy(won, lost):
    expected = stats.binomtest(won, won + lost).pvalue if won + lost else 1
    assert statistics.mcnemar(won, lost) == pytest.approx(expected)


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 300))
def test_the_paired_interval_holds_the_observed_change_and_is_symmetric(won, lost, same):
    n = won + lost + same
    low, high = statistics.paired_interval(won, lost, n)
    assert -1 <= low < (won - lost) / n < high <= 1
    assert statistics.paired_interval(lost, won, n) == pytest.approx((-high, -low))


def test_the_paired_interval_covers_the_true_change():
    draws = np.random.default_rng(0).multinomial(300, [0.05, 0.02, 0.93], 2000)
    lows, highs = np.array([statistics.paired_interval(won, lost, 300) for won, lost, _ in draws]).T
    true_change = 0.03
    coverage = ((lows <= true_change) & (highs >= true_change)).mean()
    assert 0.935 < coverage < 0.97


def test_the_paired_interval_reaches_1_where_every_image_is_won():
    _, high = statistics.paired_interval(5, 0, 5)
    assert high == 1


def test_holms_correction_scales_each_p_value_by_its_rank():
    assert statistics.holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
