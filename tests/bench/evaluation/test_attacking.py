"""What the harness makes of an attack that misbehaves, or of a run that stops."""

import io
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from attacks.audit.adaptive import Ascent
from attacks.audit.rays import RayS
from bench.execution import tasks
from tests import helpers
from tests.helpers import MODELS, PLUGINS, attacked, cli, run

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
GAIN = ["--models", f"{MODELS}:fragile", "--attacks", "pgd@steps=8", "--defenses", f"{PLUGINS}:Blinkers", "--no-timing"]
READER = """
from pathlib import Path
import torch
from safetensors.torch import load_file

class Step:
    def run(self, model, images, labels, context):
        loss = lambda logits, labels: torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return images + {size} * context.threat.eps * model.gradient(images, loss, labels)[2].sign()
"""


@pytest.fixture(autouse=True)
def _no_rays(monkeypatch):
    """It finds nothing on these rows, and takes most of their audit's time."""
    monkeypatch.setattr(RayS, "run", lambda self, model, images, labels, context: images)


def test_an_attack_whose_examples_all_lie_outside_the_ball_has_no_accuracy(toy):
    wild = f"{PLUGINS}:Fgsm@overshoot=2"
    flags = [*toy, "--n", 30, "--no-timing"]
    row = run(*flags, "--attacks", wild)["none"]
    assert row["invalid"] == {wild: 30}
    assert row["correct"] == {"clean": 30}
    assert row["flags"] == ["invalid-examples"]
    for format in ("table", "markdown", "latex"):
        assert "invalid (30)" in cli("report", "--format", format).out
    assert pd.read_csv(io.StringIO(cli("report", "--format", "csv").out))[wild][0] == "invalid"
    correct = run(*flags, "--attacks", f"{wild},pgd")["none"]["correct"]
    assert correct["worst"] == correct["pgd"]
    assert correct["pgd"] < 30


@pytest.mark.parametrize("size", ["float(Path('size.txt').read_text())", "load_file('size.safetensors')['size']"])
def test_an_attack_runs_again_when_a_file_that_it_reads_is_replaced(toy, size):
    def attack_with(value):
        """Returns how many images stay robust, and whether the run says that the file has changed."""
        Path("size.txt").write_text(str(value))
        save_file({"size": torch.tensor(value)}, "size.safetensors")
        result = cli("run", *toy, "--n", 40, "--attacks", "mine.py:Step", "--no-tracking", "--no-timing")
        return helpers.records()[0]["correct"]["mine.py:Step"], "a file that it reads" in result.err

    Path("mine.py").write_text(READER.format(size=size))
    assert attack_with(0.0) == (40, False)
    assert attack_with(0.0) == (40, False)
    robust, says_why = attack_with(1.0)
    assert robust < 40
    assert says_why
    before = attacked()
    for value, expected in [(1.0, robust), (0.0, 40)]:
        reused, _ = attack_with(value)
        assert reused == expected
    assert attacked() == before


def test_a_gain_is_unverified_where_an_attack_of_the_audit_raises(toy, monkeypatch):
    monkeypatch.setattr(Ascent, "run", lambda *_: 1 / 0)
    row = run(*toy, *GAIN, "--n", 40)["Blinkers"]
    assert row["verdict"] == "unverified"
    assert "audit-error" in row["flags"]
    assert "ZeroDivisionError" in row["audit"]["reason"]
    assert row["audit"]["pieces"]["PGD on its own gradients"] == "failed"


@pytest.mark.slow
def test_the_audits_tests_run_again_where_a_larger_n_gives_them_more_images(toy):
    def convergence_result(n):
        row = run(*toy, *GAIN, "--n", n)["Blinkers"]
        assert row["verdict"] == "better"
        return row["audit"]["checks"]["tests"]["converged"]["result"]

    assert convergence_result(30).endswith(f"of {helpers.robust()[:30].sum()} images")
    assert convergence_result(50).endswith(f"of {helpers.robust()[:50].sum()} images")


@pytest.mark.parametrize("jobs_done", [1, 2, 3])
def test_every_format_says_that_a_run_was_stopped(toy, monkeypatch, no_plots, jobs_done):
    """After 2 jobs the named attacks are done, and only the audit is left."""
    jobs = iter(range(jobs_done))
    run_job = tasks.run_job

    def run_or_stop(*arguments, **options):
        if next(jobs, None) is None:
            raise KeyboardInterrupt
        run_job(*arguments, **options)

    monkeypatch.setattr(tasks, "run_job", run_or_stop)
    assert cli("run", *toy, *GAIN, "--n", 20, "--no-tracking", "--workers", 1).status == 130
    for format in ("table", "markdown", "latex", "html", "csv", "json"):
        assert "unfinished" in cli("report", "--format", format).out, format
    assert helpers.samples().pending.notna().all()


def test_a_failure_in_another_kind_of_result_is_shown_and_leaves_the_worst_case(toy, monkeypatch):
    monkeypatch.setitem(tasks.EVALUATORS, "certified", lambda task: 1 / 0)
    flags = ["--n", 10, "--attacks", "pgd@steps=1", "--no-audit", "--no-timing"]
    row = run(*toy, *flags, "--defenses", "smoothing@draws=12", status=1)["smoothing@draws=12"]
    assert row["failed"] == {"certified": "ZeroDivisionError: division by zero"}
    assert "worst" in row["correct"]
    assert "ZeroDivisionError" in cli("report", "--format", "markdown").out
