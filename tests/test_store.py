import errno
import io
import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from bench.experiment import imports
from bench.planning import timing
from bench.store.store import FORMAT, Store
from tests import helpers
from tests.helpers import MODELS, PLUGINS, cli, refusal, run, samples, written

QUICK = ["--attacks", "apgd-ce,transfer"]
RELEASED = sorted((helpers.ROOT / "tests/stores").glob("format-*"))


def test_a_repeat_computes_nothing(toy, monkeypatch):
    first, files = run(*toy, *QUICK, "--n", 50, "--defenses", "rfi"), written()
    for costly in ("bench.timing.measure", "bench.preflight.probe", "bench.fitting.fit", "bench.jobs._Runner.complete"):
        monkeypatch.setattr(costly, lambda *arguments: pytest.fail("computed again"))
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


def test_latency_is_not_reused_on_other_hardware(toy, monkeypatch):
    first = run(*toy, "--n", 10, "--attacks", "none")["none"]
    monkeypatch.setattr("bench.devices.describe", lambda device, threads: "another machine")
    second = run(*toy, "--n", 10, "--attacks", "none")["none"]
    assert second["timing"]["hardware"] == "another machine"
    assert second["latency_ms"] != first["latency_ms"]


def test_overhead_is_the_ratio_to_the_base_model_timed_beside_it(monkeypatch):
    base, slow, calls = torch.nn.Identity(), torch.nn.ReLU(), []

    def clock(model, images):
        calls.append(model)
        return len(images) * (1e-6 if model is base else 3e-6)

    monkeypatch.setattr(timing, "_clock", clock)
    plain, defended = timing.measure(base, [base, slow], torch.rand(4, 1024), 64, "test")
    assert (plain.batched.overhead, defended.batched.overhead) == (1, pytest.approx(3))
    assert (defended.single.batch, defended.batched.batch, defended.batched.median_ms) == (1, 64, pytest.approx(0.003))
    assert (plain.peak_memory_mb, defended.peak_memory_mb) == (0, 64 * 1024 * 4 / 2**20)
    assert all(base in calls[index : index + 5] for index in range(len(calls) - 4))


def test_new_weights_or_an_edited_plugin_or_its_helper_are_computed_afresh(toy):
    model = Path(shutil.copy(MODELS, "net.py"))
    Path("helper_of_mine.py").write_text("SIGN = 1\n")
    plugin = Path("mine.py")
    plugin.write_text(PLUGINS.read_text().replace("import os\n", "import os\nfrom helper_of_mine import SIGN\n"))
    flags = [*toy, "--models", "net.py:linear", "--n", 50, "--attacks", "none", "--defenses", "mine.py:Detach"]
    assert run(*flags)["Detach"]["correct"]["clean"] > 45
    before = written()
    plugin.write_text(plugin.read_text() + "# only a comment\n")
    run(*flags)
    assert written() == before
    Path("helper_of_mine.py").write_text("SIGN = 2\n")
    run(*flags)
    assert written().keys() > before.keys()
    plugin.write_text(plugin.read_text().replace("return model(images.detach())", "return -model(images.detach())"))
    assert run(*flags)["Detach"]["correct"]["clean"] == 0
    model.write_text(model.read_text().replace("weight = 4 *", "weight = -4 *"))
    assert run(*flags)["none"]["correct"]["clean"] == 0


def test_an_installed_one_file_module_does_not_count_other_projects_as_its_source():
    import isympy  # one file in site-packages, which imports all of SymPy

    assert len(imports.sources_of(isympy.main)) == 1


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 0xFF
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_byte, lambda file: file.write_bytes(file.read_bytes()[:20]), Path.unlink])
def test_any_damaged_file_is_made_again_with_the_same_verdicts(toy, damage):
    flags = [*toy, *QUICK, "--n", 30, "--defenses", "rfi"]
    run(*flags)
    whole = samples()
    for pattern in ("cells/*/*0.parquet", "cells/*/*.examples.parquet", "fitted/*", "**/*.json"):
        for file in sorted(Path("results").glob(pattern))[::2]:
            damage(file)
        assert cli("report").status in (0, 2)
        run(*flags)
        assert samples().equals(whole), pattern
        assert cli("verify").status == 0


@pytest.mark.parametrize("writes", [1, 6, 13, 17])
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
        for key in (
            "defense",
            "params",
            "fitted",
            "eps",
            "correct",
            "passes",
            "seconds",
            "latency_ms",
            "flags",
            "verdict",
        ):
            assert now[key] == then[key]
    assert "adversarial image" in cli("report", "--format", "html").out
    assert "0 failed, 0 left" in cli("status").out
    assert cli("sync").status == 0
    assert len(helpers.mlflow_runs()[1]) == len(helpers.records())


def test_the_current_format_has_a_kept_store():
    assert f"format-{FORMAT}" in [path.name for path in RELEASED]
