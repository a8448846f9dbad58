import re
from pathlib import Path

import pytest

from reports.analysis import flags
from reports.render import page
from tests.browser import open_page
from tests.helpers import MODELS, PLUGINS, cli, run, verdicts
from tests.reports.sample import NASTY, analysed, nasty_results, synthetic_table3, table3_result

pytestmark = pytest.mark.usefixtures("no_forecast")


def write_page(results, provenance):
    file = Path("report.html").absolute()
    file.write_bytes(page.report_files(results, provenance)[page.PAGE])
    return file


@pytest.mark.parametrize(("make_results", "plots"), [(synthetic_table3, 3), (nasty_results, 2)])
@pytest.mark.slow
def test_the_page_needs_no_network_and_raises_no_error(make_results, plots):
    results = make_results()
    file = write_page(results, {NASTY: NASTY})
    with open_page(file.as_uri()) as (shown, errors, requests):
        assert shown.locator("table").first.locator("tbody tr:has(td)").count() == len(results)
        assert shown.locator(".plot img").count() >= plots
        assert shown.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert shown.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert NASTY in shown.inner_text("body")
        assert errors == []
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]


@pytest.mark.slow
def test_sweeps_are_plotted_only_where_they_were_run(toy):
    run(*toy, "--n", 40, "--attacks", "pgd", "--defenses", "rfi@k=1,rfi@k=5", "--eps", "0.01,0.03")
    html = cli("report", "--format", "html").out
    plots = {"tradeoff", "stages", "eps-sweep", "k-sweep", "spectrum"}
    assert {file.stem for file in Path("results/report").glob("*.pdf")} == plots
    assert html.count('class="plot"') == 5
    assert html.count('alt="adversarial image"') > 0
    run(*toy, "--n", 40, "--attacks", "pgd")
    cli("report", "--format", "html")
    assert {file.stem for file in Path("results/report").glob("*.png")} == {"tradeoff", "stages"}


def crowded_results():
    """Results with long names, many flags and many attacks."""
    defended = [table3_result(index) for index in range(1, 5)]
    for result in defended:
        predictions = result.accuracy.predictions
        predictions |= {f"my_attacks.py:Attack{number}": predictions["autoattack"] for number in range(8)}
        result.names.defense += "@" + "a_long_parameter=0.001@" * 4
        result.observed_flags = list(flags.EXPLANATIONS)[:9]
        result.cost.seconds = dict.fromkeys(predictions, 123456.7)
    return analysed(table3_result(0), *defended)


# The cells whose text lies outside the page, or outside a box that could hide it.
OUT_OF_SIGHT = """() => [...document.querySelectorAll('td, th, li, dd, figcaption')].filter(cell => {
    const range = document.createRange(); range.selectNodeContents(cell);
    const text = range.getBoundingClientRect();
    const box = (cell.closest('.scroll') ?? document.body).getBoundingClientRect();
    return text.width && (text.left < box.left - 1 || text.right > Math.min(box.right, innerWidth) + 1);
}).map(cell => cell.innerText)"""
A4_INSIDE_MARGINS = round((210 - 2 * 14) / 25.4 * 96)


@pytest.mark.slow
@pytest.mark.parametrize("make_results", [synthetic_table3, crowded_results])
def test_no_cell_is_cut_off_in_print_or_on_a_phone_in_light_or_dark(make_results):
    file = write_page(make_results(), {"command": "x" * 300})
    with open_page(file.as_uri()) as (shown, _, _):
        cells = shown.locator("td:not(:empty)").count()
        for media, width in [("print", A4_INSIDE_MARGINS), ("screen", 400)]:
            for scheme in ("light", "dark"):
                shown.emulate_media(media=media, color_scheme=scheme)
                shown.set_viewport_size({"width": width, "height": 800})
                assert shown.evaluate(OUT_OF_SIGHT) == []
                assert shown.locator("td:not(:empty):visible").count() == cells
                is_white = shown.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
                assert is_white == (media == "print" or scheme == "light")


def test_the_page_opens_with_a_sentence_for_each_defence_and_marks_flagged_rows(no_plots):
    html = page.report_files(synthetic_table3(rows=5), {})[page.PAGE].decode()
    opening, _, accuracies = html.partition("<h2>Does it help?")
    assert len(re.findall(r"<li[^>]*><b>[\w-]+</b> [^<]* It keeps [\d.]+% under attack, against", opening)) == 4
    assert re.findall(r">([\w-]+) <abbr[^>]*>flagged", accuracies) == ["antiadv"]


@pytest.mark.slow
def test_the_pictures_are_of_images_that_were_won_or_lost(toy, no_plots):
    flags = "--models", f"{MODELS}:fragile", "--eps", 0.02, "--n", 200, "--attacks", "pgd", "--no-audit", "--no-timing"
    run(*toy, *flags, "--defenses", f"rfi@k=1,random-subspace,{PLUGINS}:Blinkers")
    html = cli("report", "--format", "html").out
    shown = re.findall(r"<b>(Won|Lost)</b> by (\S+) on .*?Image (\d+) ", html, re.DOTALL)
    assert len(shown) == html.count('alt="adversarial image"')
    assert {outcome for outcome, _, _ in shown} == {"Won", "Lost"}
    for outcome, defense, index in shown:
        assert verdicts("pgd", defense)[int(index)] == (outcome == "Won")
        assert verdicts("pgd", "none")[int(index)] == (outcome == "Lost")
