from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reports.analysis import summary
from tests.helpers import row_of
from tests.reports.sample import synthetic_table3


def test_a_published_figure_belongs_to_the_zoos_model_at_the_papers_eps():
    base = synthetic_table3()[0]
    rows = [base, replace(base, eps="0.031", radius=0.031), replace(base, eps="other", from_zoo=False)]
    assert [record["published"] is not None for record in summary.summarise(rows)] == [True, False, False]
    assert summary.summarise([base])[0]["flags"] == []
    base.predictions["clean"][:400] = 1
    assert summary.summarise([base])[0]["flags"] == ["far-from-published"]


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=30))
def test_the_worst_case_is_never_above_another_column(outcomes):
    (record,) = summary.summarise([row_of("none", **dict(zip(["clean", *"abc"], np.array(outcomes).T, strict=True)))])
    assert record["correct"]["worst"] == sum(map(all, outcomes)) <= min(record["correct"].values())


def test_no_worst_case_is_given_while_an_attack_is_missing():
    row = row_of("none", clean=[True], pgd=[True])
    row.pending = ["autoattack"]
    assert "worst" not in summary.summarise([row])[0]["correct"]


def test_with_no_true_difference_at_most_one_table_in_twenty_has_a_verdict():
    generator = np.random.default_rng(0)
    false_tables = 0
    everyone = np.ones(400, bool)
    for _ in range(1000):
        ease = generator.beta(0.3, 0.3, 400)
        rows = [row_of(name, clean=everyone, pgd=generator.random(400) < ease) for name in ("none", *"abcd")]
        false_tables += any(record["verdict"] in ("better", "worse") for record in summary.summarise(rows))
    assert 0 < false_tables <= 50
