from dataclasses import replace

import pytest

from reports.analysis import summary
from reports.render import formats, plots
from tests.reports.sample import synthetic_table3


def test_it_fits_80_columns_loses_no_figure_and_ends_with_the_answer(monkeypatch):
    rows = synthetic_table3()[:5]
    rows[1].flags = ["misleading-gradients", "transfer-beats-direct", "square-beats-gradients", "saturated-loss"]
    wide = formats.terminal(rows)
    monkeypatch.setenv("COLUMNS", "80")
    narrow = formats.terminal(rows)
    assert max(map(len, narrow.splitlines())) <= 80 < max(map(len, wide.splitlines()))
    assert {word for word in wide.split() if word.strip("-")} <= set(narrow.split())
    answer = narrow.rpartition("\n\n")[2]
    assert answer.startswith("The answer for")
    assert all(f"\n{row.defense} " in answer for row in rows[1:])


def test_hardware_is_tied_to_rows_where_it_differs():
    base, other = synthetic_table3()[:2]
    assert "Timed on synthetic data." in formats.terminal([base, other])
    other.timing = other.timing | {"hardware": "a GPU"}
    assert f"Timed on a GPU: {other.model} / {other.defense} at 8/255." in formats.markdown([base, other])
    assert [line.split()[0] for line in formats.terminal([base, other]).splitlines() if "  a GPU  " in line] == [
        other.defense
    ]


@pytest.mark.parametrize(("attacks", "is_drawn"), [("pgd", True), ("fast", False)])
def test_the_eps_plot_joins_only_points_that_faced_the_same_attacks(attacks, is_drawn):
    first = synthetic_table3()[0]
    second = replace(first, id="second", eps="4/255", radius=4 / 255)
    first.identity = first.key._replace(attacks="pgd")
    second.identity = second.key._replace(attacks=attacks)
    drawn = plots.draw_all(summary.summarise([first, second]), [first, second])
    assert ("eps-sweep" in [plot.name for plot in drawn]) == is_drawn
