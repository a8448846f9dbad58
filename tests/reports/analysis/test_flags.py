import numpy as np
import pytest

from reports.analysis.flags import is_skewed


@pytest.mark.parametrize(("classes", "each", "n"), [(10, 50, 30), (2, 500, 20), (1000, 5, 100), (100, 100, 5000)])
def test_a_sample_is_skewed_where_the_set_is_sorted_by_class_and_not_where_it_is_shuffled(classes, each, n):
    labels = np.repeat(np.arange(classes), each)
    assert is_skewed(labels, n)
    assert not is_skewed(labels, len(labels))
    assert not is_skewed(np.tile(np.arange(classes), each), n)
    assert not any(is_skewed(np.random.RandomState(seed).permutation(labels), n) for seed in range(3))
