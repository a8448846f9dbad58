import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reports.analysis import flags
from reports.render import answers, page
from reports.render.plots import labels
from tests import models
from tests.browser import open_page
from tests.helpers import MODELS, PLUGINS, cli, run, verdicts
from tests.reports.sample import (
    NASTY,
    analysed,
    drawn_result,
    grid_results,
    nasty_results,
    synthetic_table3,
    table3_result,
)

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
    plots = {"tradeoff", "clean-robust", "param-sweep", "stages", "eps-sweep", "k-sweep", "spectrum"}
    assert {file.stem for file in Path("results/report").glob("*.pdf")} == plots
    assert html.count('class="plot"') == 7
    assert html.count('alt="adversarial image"') > 0
    run(*toy, "--n", 40, "--attacks", "pgd")
    cli("report", "--format", "html")
    assert {file.stem for file in Path("results/report").glob("*.png")} == {"tradeoff", "clean-robust", "stages"}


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


# The size in pixels of the smallest text that can be seen, with the titles that cells have on a phone.
SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll('body *')]
    .filter(element => element.checkVisibility() && element.innerText?.trim())
    .flatMap(element => [getComputedStyle(element), getComputedStyle(element, '::before')]
        .map(style => parseFloat(style.fontSize) * element.currentCSSZoom)))"""
PLOT_WIDTHS = "[...document.querySelectorAll('.plot img')].map(img => [img.src, img.getBoundingClientRect().width])"
EMPTY_COLUMNS = """() => [...document.querySelectorAll('table')].flatMap(table =>
    [...table.querySelectorAll('thead th')].filter((_, index) =>
        ![...table.querySelectorAll(`td:nth-child(${index + 1})`)].some(cell => cell.textContent.trim())
    ).map(title => title.textContent))"""


def text_pixels_in(uri, shown_width):
    """The size of the text in a plot that is shown so many pixels wide."""
    image = Image.open(io.BytesIO(base64.b64decode(uri.removeprefix("data:image/png;base64,"))))
    inches_wide = image.width / image.info["dpi"][0]
    return labels.POINTS / 72 * shown_width / inches_wide


def assert_sound(file):
    """Checks that a page is whole and legible, on a phone and on paper."""
    with open_page(file.as_uri()) as (shown, errors, _):
        assert shown.evaluate(EMPTY_COLUMNS) == []
        assert not re.search(r"\b(None|nan|inf)\b", shown.inner_text("body").partition("Provenance")[0])
        for media, width, least_pixels in [("screen", 400, 9), ("print", A4_INSIDE_MARGINS, 7 * 96 / 72)]:
            shown.emulate_media(media=media)
            shown.set_viewport_size({"width": width, "height": 800})
            # A page that is wider than the paper is shrunk to fit, with all its text.
            assert shown.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert shown.evaluate(OUT_OF_SIGHT) == []
            assert shown.evaluate(SMALLEST_TEXT) >= least_pixels
            assert min(text_pixels_in(*plot) for plot in shown.evaluate(PLOT_WIDTHS)) >= least_pixels
        assert errors == []


@pytest.mark.slow
def test_a_plot_of_many_models_stays_legible_on_a_phone_and_in_print():
    results = grid_results(models=[f"model {number}" for number in range(10)], defenses=["none"], overhead=None)
    file = write_page(results, {})
    assert "(part 2 of 2)" in file.read_text()
    assert_sound(file)


LONG = "A_very_long_name_" * 5
STORED_CASES = {
    "missing timing": (["--no-timing"], []),
    "another baseline": ([], ["--baseline", "antiadv"]),
    "several seeds": (["--seed", "0,1,2"], []),
    "100 classes": (["--data", "hundred", "--models", "hundred.py:net", "--n", 300], []),
    "long names": (["--models", f"{LONG}={MODELS}:linear", "--defenses", f"{LONG}=rfi@k=2+5"], []),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", STORED_CASES)
def test_stored_results_give_a_sound_page(toy, case):
    Path("hundred").mkdir()
    images, classes = models.toy_data(300, classes=100)
    np.savez("hundred/test.npz", images=images.numpy(), labels=classes.numpy())
    Path("hundred.py").write_text("from tests import models\ndef net(): return models.linear(classes=100)")
    run_flags, report_flags = STORED_CASES[case]
    run(*toy, "--n", 40, "--attacks", "pgd@steps=2", "--no-audit", "--defenses", "antiadv,bit-depth", *run_flags)
    assert cli("report", "--format", "html", *report_flags).status == 0
    assert_sound(Path("results/report/report.html").absolute())


@pytest.mark.parametrize("columns", [None, ["clean", "overhead"]])
def test_a_page_without_timings_says_nothing_of_time(no_plots, columns):
    html = page.report_files(grid_results(overhead=None), {}, columns)[page.PAGE].decode()
    assert ">Clean<" in html
    assert not re.search(r"(?i)overhead|wall-clock|\bms\b|<h2>Cost", html)


@pytest.mark.parametrize(
    ("baseline", "antiadv_overhead", "expected"),
    [
        ("none", 8, {"antiadv": "8.00 times as long", "sodef": "5.70 times as long"}),
        ("antiadv", 8, {"none": "0.12 times as long as antiadv", "sodef": "0.71 times as long as antiadv"}),
        ("antiadv", None, {"sodef": "5.70 times as long as the undefended model"}),
    ],
)
def test_the_time_in_the_answer_follows_the_baseline(baseline, antiadv_overhead, expected):
    overheads = {"none": 1, "antiadv": antiadv_overhead, "sodef": 5.7}
    results = [drawn_result(defense, overhead=overhead) for defense, overhead in overheads.items()]
    for result in results:
        result.comparison.baseline = baseline
    (sentences,) = answers.by_heading(analysed(*results)).values()
    times = {row.name: found[1] for row, text in sentences if (found := re.search(r"prediction takes (.*?) \(", text))}
    assert times == expected


def test_the_page_opens_with_a_sentence_for_each_defence_and_marks_flagged_rows(no_plots):
    html = page.report_files(synthetic_table3(rows=5), {})[page.PAGE].decode()
    opening, _, accuracies = html.partition("<h2>Does it help?")
    assert len(re.findall(r"<li[^>]*><b>[\w-]+</b> [^<]* It keeps [\d.]+% under attack, against", opening)) == 4
    assert re.findall(r">([\w-]+) <abbr[^>]*>flagged", accuracies) == ["antiadv"]


@pytest.mark.slow
def test_the_pictures_are_of_images_that_were_won_or_lost(toy, no_plots):
    flags = "--models", f"{MODELS}:fragile", "--eps", 0.02, "--n", 200, "--attacks", "pgd", "--no-audit", "--no-timing"
    run(*toy, *flags, "--defenses", f"rfi@k=1,random-subspace,{PLUGINS}:Blinkers")
    for baseline in ("none", "rfi@k=1"):
        html = cli("report", "--format", "html", "--baseline", baseline).out
        shown = re.findall(r"<b>(Won|Lost)</b> by (\S+) on .*?Image (\d+) ", html, re.DOTALL)
        assert len(shown) == html.count('alt="adversarial image"')
        assert {outcome for outcome, _, _ in shown} == {"Won", "Lost"}
        assert f"the baseline, {baseline}, reads it" in html
        for outcome, defense, index in shown:
            assert verdicts("pgd", defense)[int(index)] == (outcome == "Won")
            assert verdicts("pgd", baseline)[int(index)] == (outcome == "Lost")
