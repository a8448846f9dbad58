import re

import pytest

from reports.analysis import flags
from reports.render import page
from reports.render.markdown import to_markdown
from reports.render.terminal import to_terminal
from tests.reports.sample import analysed, drawn_result, grid_results, synthetic_table3, timing_of


def words_in(text):
    """All but the rules under the columns' titles, whose length follows the width."""
    return {word for word in text.split() if word.strip("-")}


def test_the_detailed_report_fits_80_columns_and_loses_no_figure(monkeypatch):
    results = synthetic_table3(rows=5)
    results[1].flags = ["misleading-gradients", "transfer-beats-direct", "square-beats-gradients", "saturated-loss"]
    wide = to_terminal(results, details=True)
    monkeypatch.setenv("COLUMNS", "80")
    narrow = to_terminal(results, details=True)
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
    (cost_line,) = [line for line in to_terminal(results, details=True).splitlines() if "  a GPU  " in line]
    assert cost_line.startswith(f"{on_gpu.setup.defense} ")


def count_tables(text):
    return len(re.findall(r"^-+  -", text, re.MULTILINE))


@pytest.mark.parametrize("results", [synthetic_table3(rows=10), grid_results(seeds=(0, 1))], ids=["table 3", "seeds"])
def test_one_table_has_the_worst_case_the_time_and_the_verdict_in_80_columns(results):
    text = to_terminal(results, width=80)
    assert count_tables(text) == 1
    assert max(map(len, text.splitlines())) <= 80
    assert re.search(r"^Defence .* case +\(ms\)  Verdict$", text, re.MULTILINE)


def test_an_attack_that_there_is_no_room_for_is_named():
    defended = drawn_result("mine")
    predictions = defended.accuracy.predictions
    predictions |= {f"my_attacks.py:Attack{number}": predictions["pgd"] for number in range(4)}
    text = to_terminal(analysed(drawn_result("none"), defended), width=80)
    assert count_tables(text) == 1
    assert "my_attacks.py:Attack3" in text.partition("no room")[2]


def test_an_answer_gives_both_changes_the_cost_and_what_to_do():
    answer = to_terminal(grid_results()).splitlines()[-1]
    assert re.search(r"a change of [+-][\d.]+ points \(95% interval .*Clean accuracy (falls|rises) from", answer)
    assert "3.00 times as long (95% interval 2.70 to 3.30, in batches of 256)" in answer
    assert re.search("Detecting a change|Check its parameters|Run the same command", answer)


@pytest.mark.parametrize("details", [False, True])
def test_untimed_results_have_no_word_of_time_and_no_empty_column(details):
    text = to_terminal(grid_results(overhead=None), details=details)
    assert not re.search(r"(?i)wall-clock|overhead|\bms\b|Peak MB|Flags", text)


def test_being_random_is_no_warning():
    results = grid_results()
    results[1].flags = ["randomized"]
    assert "Warning" not in to_terminal(results)


@pytest.mark.parametrize("flag", [flag for flag in flags.EXPLANATIONS if flag != "randomized"])
@pytest.mark.parametrize("rows", [[0], [1], [0, 1]], ids=["baseline", "defence", "both"])
def test_every_other_flag_is_named_and_explained_once(flag, rows):
    results = analysed(drawn_result("none"), drawn_result("mine"))
    for row in rows:
        results[row].flags = [flag]
    assert to_terminal(results).count(f"({flag}): {flags.EXPLANATIONS[flag]}") == 1


def test_a_reports_files_do_not_depend_on_the_terminals_width(monkeypatch, no_plots):
    wide = page.report_files(synthetic_table3(rows=5), {})
    monkeypatch.setenv("COLUMNS", "80")
    assert page.report_files(synthetic_table3(rows=5), {}) == wide
    assert b"Won/lost" in wide["table.txt"]
