import numpy as np
import pytest

from reports.analysis.flags import is_skewed


@pytest.mark.parametrize(("classes", "per_class", "n"), [(10, 50, 30), (2, 500, 20), (1000, 5, 100), (100, 100, 5000)])
def test_a_sample_is_skewed_only_where_it_is_the_start_of_a_set_sorted_by_class(classes, per_class, n):
    by_class = np.repeat(np.arange(classes), per_class)
    in_turns = np.tile(np.arange(classes), per_class)
    assert is_skewed(by_class, n)
    assert not is_skewed(by_class, len(by_class))
    assert not is_skewed(in_turns, n)
    for seed in range(3):
        shuffled = np.random.RandomState(seed).permutation(by_class)
        assert not is_skewed(shuffled, n)
