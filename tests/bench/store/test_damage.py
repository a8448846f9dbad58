"""A results folder that is damaged, incomplete or read-only."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bench.store.cell_folder import Block
from bench.store.store import Store
from tests import helpers, stores
from tests.helpers import cli, flip_a_byte, run, samples

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
FLAGS = ["--n", 30, "--attacks", "apgd-ce,transfer", "--no-audit", "--defenses", "rfi"]


def cut_short(file):
    file.write_bytes(file.read_bytes()[:20])


def files_by_kind():
    """By what each file is, never by its place among the hashes."""
    store = Store(Path("results"))
    manifest = store.latest()
    plan = store.plan(manifest, 0)
    row = plan.rows[1]
    used = [store.root / name for name in plan.files]

    def block(cell):
        return store.cell(cell.key).file((0, 30))

    def holding(text):
        return next(file for file in used if file.suffix == ".json" and text in file.read_text())

    return {
        "header": store.path("store"),
        "manifest": store.path(f"experiments/{manifest.id}/manifest"),
        "plan": store.path(store.plan_name(manifest, 0)),
        "baseline's clean block": block(plan.baseline.columns["clean"][0]),
        "defence's clean block": block(row.columns["clean"][0]),
        "attack's block": block(row.columns["apgd-ce"][0]),
        "transfer examples' block": block(row.transfer_examples),
        "examples": block(row.columns["apgd-ce"][0]).with_suffix(".examples.parquet"),
        "transfer examples": block(row.transfer_examples).with_suffix(".examples.parquet"),
        "fitted state": store.state_file(row.state_key),
        "fit's note": holding(row.state_key),
        "probe": store.path(f"probes/{row.classifier}"),
        "traits": holding("forward_passes"),
        "timing": holding("median_ms"),
    }


SHOWN_IN_TABLES = ["header", "manifest", "plan", "baseline's clean block", "defence's clean block", "attack's block"]


@pytest.mark.parametrize("damage", [flip_a_byte, cut_short, Path.unlink])
@pytest.mark.slow
def test_each_kind_of_damaged_file_is_named_and_made_again_with_the_same_verdicts(toy, damage):
    run(*toy, "--n", 10, "--attacks", "none", "--split", "val")  # an older experiment, which must never stand in
    run(*toy, *FLAGS)
    whole = samples()
    for kind in files_by_kind():
        file = files_by_kind()[kind]
        damage(file)
        verified = cli("verify")
        reported = cli("report")
        assert verified.status != 0, kind
        assert str(file) in verified.out + verified.err, kind
        if kind in SHOWN_IN_TABLES:
            assert reported.status == 2, kind
            assert str(file) in reported.err, kind
            assert "n = 10" not in reported.out, kind
            assert cli("status").status == 2, kind
            assert cli("report", "--format", "json").status == 2, kind
        run(*toy, *FLAGS)
        assert samples().equals(whole), kind
        assert cli("verify").status == 0, kind
        assert cli("report").status == 0, kind


def test_a_change_to_any_byte_of_a_block_is_noticed():
    folder = Store(Path("results")).cell("key")
    labels = np.arange(3)
    folder.write((0, 3), Block(labels, labels), None)
    whole = folder.file((0, 3)).read_bytes()
    assert folder.read_if_undamaged(0, 3) is not None
    for place in range(len(whole)):
        folder.file((0, 3)).write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        assert folder.read_if_undamaged(0, 3) is None, place


def test_no_worst_case_or_verdict_rests_on_a_damaged_block(toy):
    run(*toy, *FLAGS)
    flip_a_byte(files_by_kind()["baseline's clean block"])
    assert "<html" in cli("report", "--format", "html").out
    base, row = helpers.records()
    assert base["pending"] == ["clean"]
    assert "worst" not in base["correct"]
    assert row["verdict"] is None


def test_a_changed_digit_in_a_record_is_damage_and_not_another_result(toy):
    run(*toy, *FLAGS)
    manifest = files_by_kind()["manifest"]
    manifest.write_text(manifest.read_text().replace('"n": 30', '"n": 20'))
    assert "manifest.json is damaged" in helpers.refusal("report")


@pytest.mark.parametrize("lost", ["manifest", "plan", "clean block"])
def test_damage_to_a_store_of_format_1_is_named(lost):
    stores.unpack("format-1")
    (folder,) = Path("results/experiments").iterdir()
    clean = json.loads((folder / "model-0.json").read_text())["rows"][0]["columns"]["clean"][0]["key"]
    files = {"manifest": folder / "manifest.json", "plan": folder / "model-0.json"}
    file = files.get(lost, Path("results/cells", clean, "0-20.parquet"))
    file.unlink()
    result = cli("report")
    assert result.status == 2
    assert str(file) in result.err
    assert cli("verify").status != 0


def test_verify_does_not_pass_a_run_that_stopped_early(toy, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    for step in ("bench.execution.planning.planner.Planner.prepare", "bench.execution.tasks.run_job"):
        with monkeypatch.context() as patch:
            patch.setattr(step, interrupt)
            assert cli("run", *toy, *FLAGS, "--no-tracking").status == 130
        assert cli("report").status == 0
        assert cli("verify").status == 1


@pytest.mark.slow
def test_a_read_only_folder_can_be_reported_synced_and_verified(toy, tmp_path):
    # A mount, as permissions don't hold for root.
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mounted += ['mount --bind results results && mount -o remount,bind,ro results && exec "$@"', "sh"]
    run(*toy, *FLAGS)
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    before = sorted(Path("results").rglob("*"))
    elsewhere = f"sqlite:///{tmp_path}/elsewhere.db"
    for arguments, expected in [
        (["report", "--format", "html"], "</html>"),
        (["sync"], "holds 2 finished"),
        (["sync", "--tracking-uri", elsewhere], "holds 2 finished"),
        (["status"], "2 done"),
        (["verify"], "0 problem"),
    ]:
        result = helpers.finish(helpers.start(*arguments, prefix=mounted, env={"TMPDIR": str(tmp_path)}))
        assert result.status == 0, result
        assert expected in result.out, result
    assert len(helpers.mlflow_runs(elsewhere)[1]) == 2
    assert sorted(Path("results").rglob("*")) == before
