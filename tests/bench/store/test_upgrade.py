"""Programs and stores from earlier releases, tested against their commits. By default, from release 0.1."""

import ast
import importlib
import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import helpers
from tests.helpers import attacked, cli, finish, start

RELEASES = {"0.1": "67d5679", "0.2": "5d6055f"}
PACKAGES = ("attacks", "bench", "defenses", "reports")

PLUGINS = """
import os
import torch

class Shift:
    def __init__(self, shift=0.0):
        self._shift = shift

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        shift = self._shift
        model.register_forward_pre_hook(lambda _, x: x[0] + shift * (x[0].flip(-1) - 0.5))
        return model

class Moody:
    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return Shift(float(os.environ.get("SHIFT", 0))).wrap(model, state)

class Step:
    def __init__(self, size=1.0):
        self._size = size

    def run(self, model, images, labels, context):
        loss = lambda logits, labels: torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return images + self._size * context.threat.eps * model.gradient(images, loss, labels)[2].sign()
"""


@pytest.fixture(scope="module")
def release(request, tmp_path_factory):
    commit = RELEASES[getattr(request, "param", "0.1")]
    archive = subprocess.run(["git", "archive", "--format=zip", commit], cwd=helpers.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit} in the history")
    folder = tmp_path_factory.mktemp("release")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return folder


def run_released(release, *flags, format=1):
    old = {"PYTHONPATH": str(release)}
    assert finish(start("run", *flags, env=old)).status == 0
    assert json.loads(Path("results/store.json").read_text())["format"] == format
    return json.loads(finish(start("report", "--format", "json", env=old)).out)


def public_definitions(body):
    for node in body:
        if isinstance(node, ast.ImportFrom):  # `import name as name` offers it
            yield from ((each.name, node) for each in node.names if each.asname == each.name)
        targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
        names = [name.id for target in filter(None, targets) for name in ast.walk(target) if isinstance(name, ast.Name)]
        for name in [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else names:
            if not name.startswith("_") or name == "__init__":
                yield name, node


def broken_promises(owner, body, where):
    for name, node in public_definitions(body):
        if isinstance(node, ast.AnnAssign) and isinstance(owner, type):
            is_declared = any(name in inspect.get_annotations(each) for each in owner.__mro__)
            if not (hasattr(owner, name) or is_declared or name in inspect.signature(owner).parameters):
                yield f"{where}.{name} is gone"
        elif not hasattr(owner, name):
            yield f"{where}.{name} is gone"
        elif isinstance(node, ast.ClassDef):
            yield from broken_promises(getattr(owner, name), node.body, f"{where}.{name}")
        elif isinstance(node, ast.FunctionDef) and inspect.isfunction(inspect.unwrap(now := getattr(owner, name))):
            old = [argument.arg for argument in node.args.args + node.args.kwonlyargs]
            parameters = [each for each in inspect.signature(now).parameters.values() if each.kind not in (2, 4)]
            added_without_default = any(each.default is each.empty for each in parameters[len(old) :])
            if [each.name for each in parameters[: len(old)]] != old or added_without_default:
                yield f"{where}.{name} takes other arguments"


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_every_released_name_still_imports_and_takes_the_same_arguments(release):
    broken = []
    for file in (file for package in PACKAGES for file in sorted((release / package).rglob("*.py"))):
        module = ".".join(file.relative_to(release).with_suffix("").parts).removesuffix(".__init__")
        broken += broken_promises(importlib.import_module(module), ast.parse(file.read_text()).body, module)
    assert broken == []


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_the_releases_own_benchmark_script_still_runs(release, toy):
    shutil.copytree(release / "benchmarks", "benchmarks")
    command = [sys.executable, "-m", "benchmarks.compare", *map(str, toy), "--n", "6", "--device", "cpu"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": helpers.ROOT}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len({line[28:35] for line in result.stdout.splitlines()[2:]}) == 1  # all three leave as many images


@pytest.mark.slow
def test_a_store_that_the_release_wrote_verifies_and_only_changed_attacks_run_again(release, toy, monkeypatch):
    Path("mine.py").write_text(PLUGINS)
    defenses = "rfi,rfi-opt,antiadv,hedge@steps=1,mine.py:Shift@shift=0.2"
    flags = [
        *toy,
        "--n",
        20,
        "--eps",
        "0.02,0.03",
        "--attacks",
        "apgd-ce,transfer,mine.py:Step",
        "--defenses",
        defenses,
    ]
    then = run_released(release, *flags, "--workers", 1)
    before = attacked()
    assert cli("verify").status == 0
    monkeypatch.setattr("bench.execution.planning.audit.pursue_gains", lambda *arguments: 0)  # the release had no audit
    assert cli("run", *flags).status == 0
    assert attacked().items() > before.items()
    # Only `eot`, which is added for the random defence at each eps, has changed since.
    assert len({file.parent for file in attacked().keys() - before.keys()}) == 2
    before = attacked()
    for old, new in zip(then, helpers.records(), strict=True):
        keys = ("fitted",) if "randomized" in new["flags"] else ("correct", "passes", "fitted", "id")
        assert [new[key] for key in keys] == [old[key] for key in keys]
        assert new["correct"]["apgd-ce"] == old["correct"]["apgd-ce"]
    assert [row["defense"] for row in helpers.records() if "lucky-draws" in row["flags"]] == ["hedge@steps=1"] * 2
    assert cli("verify").status == 0
    assert cli("sync").status == 0
    assert len(helpers.mlflow_runs()[1]) == len(then) + 2
    assert cli("run", *flags, "--n", 24, "--no-tracking").status == 0
    assert {file.name.partition(".")[0] for file in attacked().keys() - before.keys()} == {"20-24"}


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2"], indirect=True)
def test_a_store_of_release_0_2_reports_the_same_verifies_and_resumes_with_nothing_attacked(release, toy):
    Path("mine.py").write_text(PLUGINS)
    defenses = f"Ours=bit-depth+rfi,mine.py:Shift@shift=0.2,{helpers.PLUGINS}:Blinkers,{helpers.PLUGINS}:Noise"
    flags = [*toy, "--models", f"{helpers.MODELS}:fragile", "--n", 30, "--eps", "0.02,0.03", "--seed", "0,1"]
    flags += ["--attacks", "pgd,mine.py:Step", "--defenses", defenses, "--workers", 1]
    then = run_released(release, *flags, format=3)
    before = attacked()
    assert "better" in {row["verdict"] for row in then}

    def assert_as_then():
        for old, new in zip(then, helpers.records(), strict=True):
            new["audit"] = new["audit"] and {key: new["audit"][key] for key in old["audit"]}
            same = old.keys() - {"versions", "seconds", "flags", "timing", "latency_ms", "overhead"}
            assert {key: new[key] for key in same} == {key: old[key] for key in same}
        assert cli("verify").status == 0

    assert_as_then()
    result = cli("run", *flags)
    assert result.status == 0
    assert "afresh" not in result.err
    assert attacked() == before
    assert_as_then()
    assert len(helpers.mlflow_runs()[1]) == len(then)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2"], indirect=True)
def test_a_gain_of_release_0_2_behind_hidden_gradients_is_audited_again_once(release, toy):
    flags = [
        *toy,
        "--models",
        f"{helpers.MODELS}:fragile",
        "--n",
        30,
        "--attacks",
        "pgd",
        "--no-tracking",
        "--workers",
        1,
    ]
    flags += ["--defenses", f"{helpers.PLUGINS}:HardBlinkers"]
    assert run_released(release, *flags, format=3)[1]["verdict"] == "better"
    assert ["audited afresh" in cli("run", *flags).err for _ in range(2)] == [True, False]
    row = helpers.records()[1]
    assert row["verdict"] == "better"
    assert row["audit"]["checks"]["goes_on"]


@pytest.mark.slow
@pytest.mark.parametrize(("release", "format"), [("0.1", 1), ("0.2", 3)], indirect=["release"])
def test_a_row_that_depends_on_the_batch_is_judged_afresh_and_says_why(release, format, toy):
    flags = [*toy, "--n", 20, "--attacks", "pgd", "--defenses", f"rfi,{helpers.PLUGINS}:BatchMean", "--no-tracking"]
    then = run_released(release, *flags, format=format)
    assert [row["correct"] for row in helpers.records()] == [row["correct"] for row in then]
    verified = cli("verify")
    assert verified.status == 0
    assert "only for their bounds" in verified.out
    (line,) = [line for line in cli("run", *flags).err.splitlines() if "afresh" in line]
    assert "BatchMean afresh" in line
    assert "depends on the batch" in line
    assert "rfi" not in line
    verified = cli("verify")
    assert verified.status == 0
    assert "only for their bounds" not in verified.out


@pytest.mark.slow
@pytest.mark.parametrize(("release", "format"), [("0.1", 1), ("0.2", 3)], indirect=["release"])
def test_the_releases_weaker_fast_is_run_again_and_its_examples_still_count(release, format, toy):
    flags = [*toy, "--n", 40, "--attacks", "apgd-ce,fast", "--workers", 1, "--no-tracking"]
    (then,) = run_released(release, *flags, format=format)
    before = attacked()
    assert ("afresh: fast has changed since" if format == 1 else "the attack fast changed") in cli("run", *flags).err
    assert len({file.parent for file in attacked().keys() - before.keys()}) == 1
    assert helpers.records()[0]["correct"] == then["correct"]


@pytest.mark.slow
def test_stale_and_borrowed_results_of_the_release_are_not_taken_over(release, toy, monkeypatch):
    Path("mine.py").write_text(PLUGINS)
    flags = [*toy, "--n", 40, "--no-tracking", "--workers", 1, "--attacks", "mine.py:Step@size=0,mine.py:Step"]
    flags += ["--defenses", "mine.py:Shift@shift=0,mine.py:Shift@shift=0.9,mine.py:Moody"]
    then = run_released(release, *flags)
    assert len({count for row in then for count in row["correct"].values()}) == 1  # its faults: one number for all
    monkeypatch.setenv("SHIFT", "0.9")
    assert cli("verify").status == 1
    assert "can't be shown to hold" in cli("run", *flags).err
    helpers.run(*flags, out="fresh")
    assert helpers.samples().equals(helpers.samples("fresh"))
