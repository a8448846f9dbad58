from pathlib import Path

import pytest

from reports.render import page
from tests.browser import open_page
from tests.helpers import cli, run
from tests.reports.sample import NASTY, nasty_rows, synthetic_table3

pytestmark = pytest.mark.usefixtures("no_forecast")


@pytest.mark.parametrize(("rows", "plots"), [(synthetic_table3, 3), (nasty_rows, 2)])
@pytest.mark.slow
def test_the_page_needs_no_network_and_raises_no_error(rows, plots):
    rows = rows()
    file = Path("report.html").absolute()
    file.write_bytes(page.bundle(rows, {NASTY: NASTY})["report.html"])
    with open_page(file.as_uri()) as (shown, errors, requests):
        assert shown.locator("table").first.locator("tbody tr:has(td)").count() == len(rows)
        assert shown.locator(".plot img").count() >= plots
        assert shown.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert shown.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert NASTY in shown.inner_text("body")
        assert (errors, [url for url in requests if not url.startswith("data:")]) == ([], [file.as_uri()])


@pytest.mark.slow
def test_sweeps_are_plotted_only_where_they_were_run(toy):
    run(*toy, "--n", 40, "--attacks", "pgd", "--defenses", "rfi@k=1,rfi@k=5", "--eps", "0.01,0.03")
    html = cli("report", "--format", "html").out
    plots = {"tradeoff", "stages", "eps-sweep", "k-sweep", "spectrum"}
    assert {file.stem for file in Path("results/report").glob("*.pdf")} == plots
    assert (html.count('class="plot"'), html.count('alt="adversarial image"')) == (5, 8)
    run(*toy, "--n", 40, "--attacks", "pgd")
    cli("report", "--format", "html")
    assert {file.stem for file in Path("results/report").glob("*.png")} == {"tradeoff", "stages"}
