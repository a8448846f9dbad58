import errno
import os

import pytest

from tests import helpers
from tests.helpers import cli, run, samples, written

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
QUICK = ["--attacks", "pgd@steps=5,transfer", "--no-audit"]


def test_a_repeat_computes_nothing(toy, monkeypatch):
    first = run(*toy, *QUICK, "--n", 50, "--defenses", "rfi")
    files = written()
    for step in (
        "evaluation.timing.stopwatch.measure_latency",
        "evaluation.preflight.find_traits",
        "fitting.fitter.run_fit",
    ):
        monkeypatch.setattr(f"bench.{step}", lambda *arguments: pytest.fail("computed again"))
    assert run(*toy, *QUICK, "--n", 50, "--defenses", "rfi") == first
    assert written() == files


@pytest.mark.parametrize(("fewer", "more", "new"), [(500, 1000, {"500-1000"}), (70, 600, {"70-500", "500-600"})])
def test_a_larger_n_or_one_more_defence_computes_only_what_is_new(toy, fewer, more, new):
    run(*toy, *QUICK, "--n", fewer)
    first = samples()
    before = written()
    run(*toy, *QUICK, "--n", more)
    assert written().items() >= before.items()
    assert {file.name.partition(".")[0] for file in written().keys() - before.keys()} == new
    assert samples().query("index < @fewer").reset_index(drop=True).equals(first)
    before = written()
    run(*toy, *QUICK, "--n", more, "--defenses", "rfi")
    assert written().items() > before.items()
    before = written()
    assert run(*toy, *QUICK, "--n", 30)["none"]["n"] == 30
    assert written() == before


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(*helpers.toy_flags(folder / "toy"), *QUICK, "--n", 30, "--defenses", "rfi", out=folder / "results")
    return folder / "results"


@pytest.mark.parametrize("writes", [1, 3, 6, 13, 17, 22])
def test_a_full_disk_stops_the_run_clearly_and_loses_nothing(toy, unbroken, monkeypatch, writes):
    flags = [*toy, *QUICK, "--n", 30, "--defenses", "rfi", "--no-tracking"]
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = cli("run", *flags)
    assert result.status == 1
    assert "No space left" in result.err
    before = written()
    run(*flags)
    assert samples().equals(samples(unbroken))
    assert all(written()[file] == time for file, time in before.items() if "examples" not in file.name)
