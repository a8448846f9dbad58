import errno
import io
import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from bench.store.store import FORMAT, Store
from tests import helpers
from tests.helpers import PLUGINS, cli, flip_a_byte, refusal, run, samples, written

QUICK = ["--attacks", "apgd-ce,transfer", "--no-audit"]
RELEASED = sorted((helpers.ROOT / "tests/stores").glob("format-*"))


def test_a_repeat_computes_nothing(toy, monkeypatch):
    first, files = run(*toy, *QUICK, "--n", 50, "--defenses", "rfi"), written()
    for costly in ("measuring.timing.stopwatch.measure_one", "measuring.preflight.probe", "fitting.fitter.run_fit"):
        monkeypatch.setattr(f"bench.{costly}", lambda *arguments: pytest.fail("computed again"))
    assert run(*toy, *QUICK, "--n", 50, "--defenses", "rfi") == first
    assert written() == files


@pytest.mark.parametrize(("fewer", "more", "new"), [(500, 1000, {"500-1000"}), (70, 600, {"70-500", "500-600"})])
def test_a_larger_n_or_one_more_defence_computes_only_what_is_new(toy, fewer, more, new):
    run(*toy, *QUICK, "--n", fewer)
    first, before = samples(), written()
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


@pytest.mark.parametrize("writes", [1, 3, 6, 13, 17, 22])
def test_a_full_disk_stops_the_run_clearly_and_loses_nothing(toy, monkeypatch, writes):
    flags, room = [*toy, *QUICK, "--n", 30, "--defenses", "rfi", "--no-tracking"], iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = cli("run", *flags)
    assert (result.status, "No space left" in result.err) == (1, True)
    before = written()
    run(*flags)
    run(*flags, out="unbroken")
    assert samples().equals(samples("unbroken"))
    assert all(written()[file] == time for file, time in before.items() if "examples" not in file.name)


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


@pytest.mark.parametrize(("scale", "complaint"), [(1.5, "outside"), (0, "prediction"), (None, "was changed")])
def test_verify_catches_a_tampered_image(toy, scale, complaint):
    run(*toy, "--n", 50, "--attacks", "pgd")
    assert cli("verify").status == 0
    (file,) = Path("results").glob("cells/*/*.examples.parquet")
    folder = Store(Path("results")).cell(file.parent.name)
    examples = folder.examples((0, 50))
    if scale is None:
        flip_a_byte(file)
    else:
        # With fresh checksums, as a forger would.
        examples.deltas[3] *= scale
        folder.write((0, 50), folder.read(0, 50), examples)
    result = cli("verify")
    assert (result.status, complaint in result.out, ": 1 problem" in result.out) == (1, True, True)
    assert scale is None or f"image {examples.indices[3]} " in result.out


def test_evidence_can_be_switched_off(toy):
    run(*toy, "--n", 50, "--attacks", "pgd", "--no-evidence")
    assert not list(Path("results").rglob("*.examples.parquet"))
    assert "--no-evidence" in refusal("verify")


def test_a_newer_format_is_refused(toy):
    Path("results").mkdir()
    Path("results/store.json").write_text('{"format": 99}')
    assert "format 99" in refusal("run", *toy)


@pytest.mark.parametrize("stored", RELEASED, ids=lambda path: path.name)
def test_results_of_every_released_format_open_whole(stored):
    shutil.copytree(stored / "results", "results")
    assert samples().equals(pd.read_csv(io.StringIO((stored / "samples.csv").read_text())))
    for now, then in zip(helpers.records(), json.loads((stored / "table.json").read_text()), strict=True):
        for key in ("defense", "params", "fitted", "eps", "correct", "passes", "seconds", "latency_ms", "flags"):
            assert now[key] == then[key]
        assert now["verdict"] == then["verdict"]
    assert "adversarial image" in cli("report", "--format", "html").out
    assert "0 failed, 0 left" in cli("status").out
    assert cli("sync").status == 0
    assert len(helpers.mlflow_runs()[1]) == len(helpers.records())


def test_the_current_format_has_a_kept_store():
    assert f"format-{FORMAT}" in [path.name for path in RELEASED]
