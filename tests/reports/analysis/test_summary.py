import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reports.render.json_format import to_json_list
from tests.reports.sample import analysed, result_of, synthetic_table3, table3_result


@pytest.mark.parametrize(
    ("changes", "is_published"), [({}, True), ({"eps": "0.031", "radius": 0.031}, False), ({"from_zoo": False}, False)]
)
def test_a_published_figure_belongs_to_the_zoos_model_at_the_papers_eps(changes, is_published):
    (result,) = analysed(table3_result(**changes))
    assert (result.accuracy.published is not None) == is_published


def test_a_clean_accuracy_far_from_the_published_one_is_flagged():
    (result,) = analysed(table3_result())
    assert result.flags == []
    result.accuracy.predictions["clean"][:400] = 1
    analysed(result)
    assert result.flags == ["far-from-published"]


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=30))
def test_the_worst_case_counts_the_images_that_are_correct_in_every_column(outcomes_by_image):
    correct = dict(zip(["clean", "a", "b", "c"], np.array(outcomes_by_image).T, strict=True))
    (result,) = analysed(result_of("none", correct))
    counts = result.accuracy.counts
    assert counts["worst"] == sum(map(all, outcomes_by_image))
    assert counts["worst"] == min(counts.values())


def test_no_worst_case_is_given_while_an_attack_is_missing():
    result = result_of("none", {"clean": [True], "pgd": [True]})
    result.pending = ["autoattack"]
    analysed(result)
    assert "worst" not in result.accuracy.counts


def test_analysing_results_again_changes_nothing():
    results = synthetic_table3(rows=5)
    before = to_json_list(results)
    assert to_json_list(analysed(*results)) == before


def test_with_no_true_difference_at_most_one_table_in_twenty_has_a_verdict():
    generator = np.random.default_rng(0)
    n = 400
    false_tables = 0
    for _ in range(1000):
        ease = generator.beta(0.3, 0.3, n)
        results = [
            result_of(name, {"clean": np.ones(n, bool), "pgd": generator.random(n) < ease})
            for name in ("none", "a", "b", "c", "d")
        ]
        false_tables += any(result.comparison.verdict in ("better", "worse") for result in analysed(*results))
    assert 0 < false_tables <= 50
