import pytest

from tests import helpers
from tests.helpers import PLUGINS, cli, run

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
QUICK = ["--attacks", "apgd-ce,transfer", "--no-audit"]


def test_the_order_of_defences_does_not_matter_even_beside_a_vandal(toy):
    defenses = [f"{PLUGINS}:Vandal", f"{PLUGINS}:Noise@sigma=0.02", "rfi"]
    tables = []
    for out, order in (("forward", defenses), ("backward", defenses[::-1])):
        run(
            *toy,
            "--n",
            40,
            "--attacks",
            "pgd@steps=5,transfer,eot@draws=2",
            "--no-audit",
            "--defenses",
            ",".join(order),
            out=out,
        )
        tables.append(helpers.samples(out).sort_values(["defense", "attack", "index"]).reset_index(drop=True))
    assert tables[0].equals(tables[1])
    assert helpers.verdicts("clean", "none", "forward").mean() > 0.9


def test_a_failed_cell_is_shown_as_failed_and_the_others_finish(toy):
    defenses = f"{PLUGINS}:Underflows,{PLUGINS}:BrokenFit,rfi"
    rows = run(*toy, *QUICK, "--n", 30, "--defenses", defenses, status=1)
    assert rows["Underflows"]["failed"] == {"apgd-ce": "AssertionError: underflow in dt 0.0"}
    assert list(rows["Underflows"]["correct"]) == ["clean", "transfer"]
    assert rows["Underflows"]["verdict"] is None
    assert rows["BrokenFit"]["failed"]["clean"] == "RuntimeError: no convergence"
    assert "worst" in rows["rfi"]["correct"]
    assert "failed" in cli("report").out
    assert "2 done, 0 running, 2 failed, 0 left" in cli("status").out
