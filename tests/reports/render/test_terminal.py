from reports.render.markdown import to_markdown
from reports.render.terminal import to_terminal
from tests.reports.sample import synthetic_table3, timing_of


def words_in(text):
    """All but the rules under the columns' titles, whose length follows the width."""
    return {word for word in text.split() if word.strip("-")}


def test_the_report_fits_80_columns_and_loses_no_figure(monkeypatch):
    results = synthetic_table3(rows=5)
    results[1].flags = ["misleading-gradients", "transfer-beats-direct", "square-beats-gradients", "saturated-loss"]
    wide = to_terminal(results)
    monkeypatch.setenv("COLUMNS", "80")
    narrow = to_terminal(results)
    assert max(map(len, wide.splitlines())) > 80
    assert max(map(len, narrow.splitlines())) <= 80
    assert words_in(wide) <= words_in(narrow)


def test_the_report_ends_with_the_answer_for_each_defence(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    results = synthetic_table3(rows=5)
    _, _, last_paragraph = to_terminal(results).rpartition("\n\n")
    assert last_paragraph.startswith("The answer for")
    for result in results[1:]:
        assert f"\n{result.setup.defense} " in last_paragraph


def test_hardware_is_tied_to_rows_only_where_it_differs():
    results = synthetic_table3(rows=2)
    assert "Timed on synthetic data." in to_terminal(results)

    _, on_gpu = results
    on_gpu.cost.timing = timing_of(hardware="a GPU")
    assert f"Timed on a GPU: {on_gpu.setup.model} / {on_gpu.setup.defense} at 8/255." in to_markdown(results)
    (cost_line,) = [line for line in to_terminal(results).splitlines() if "  a GPU  " in line]
    assert cost_line.startswith(f"{on_gpu.setup.defense} ")
