import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.experiment import suite
from tests import helpers
from tests.helpers import MODELS, PLUGINS, cli, refusal, run


def test_help_imports_neither_torch_nor_mlflow():
    result = helpers.finish(helpers.start("run", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}))
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "--defenses" in result.out
    assert "typer" in imported
    assert not imported & {"torch", "mlflow", "pandas", "numpy"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--defenses sodeff", "Did you mean sodef"),
        ("--defenses rfi@kk=2", "Did you mean k"),
        ("--defenses rfi@k=ten", "k can't be 'ten'"),
        ("--defenses rfi@k=0", "k must be above 0"),
        ("--defenses rfi@k", "@key=value"),
        ("--defenses rfi@k=1@k=2", "twice"),
        ("--defenses sodef@solver=euler", "'rk4' or 'dopri5'"),
        ("--defenses missing.py:Mine", "No such file"),
        (f"--defenses {PLUGINS}:Detatch", "Did you mean Detach"),
        (f"--defenses {PLUGINS}:Fgsm", "is no defense"),
        ("--attacks apgd-cee", "Did you mean apgd-ce"),
        ("--models Carmon2019Unlabelled", "Did you mean Carmon2019Unlabeled"),
        ("--models Debenedetti2022Light_XCiT-S12,Addepalli2022Efficient_RN19", "Addepalli2022Efficient_RN18"),
        ("--models weights.pt", "FILE.py:function"),
        ("--models pgd.safetensors", "train --recipe"),
        (f"--models {MODELS}:toy_data", "failed to build"),
        ("--suite table4", "Did you mean table"),
        ("--eps 8", "Did you mean 8/255"),
        ("--eps -1", "from 0 up"),
        ("--eps nan", "from 0 up"),
        ("--eps 1/0", "from 0 up"),
        ("--eps ,", "from 0 up"),
        ("--n 0", "1,200 images"),
        ("--n 1201", "1,200 images"),
        ("--norm L0", "'Linf', 'L2' or 'L1'"),
        ("--device gpu", "Unknown device"),
        ("--device cuda:99", "CUDA devices"),
        ("--device cpu --precision tf32", "only on CUDA"),
        ("--batch-size 0", "batch_size"),
        ("--data nowhere", "not a folder"),
        ("--slurm-partition a;b", "slurm.partition"),
        ("--detach", "--executor slurm"),
        ("--out toy/test.npz", "is a file"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_input_is_refused_before_anything_is_written(toy, flags, message, monkeypatch):
    monkeypatch.setattr("bench.models.loaders.zoo.ZooModel.load", lambda self: pytest.fail("a download began"))
    assert message in refusal("run", *toy, *flags.split())
    assert not Path("results").exists()


@pytest.mark.parametrize("command", ["report", "status", "sync", "verify", "ui"])
def test_reading_an_empty_folder_is_refused(command):
    assert "No results" in refusal(command)


def test_names_are_read_as_people_type_them():
    experiment, _ = suite.resolve("demo", {"defenses": " RFI, Anti-adv,,rfi,None,", "attacks": "APGD_CE", "norm": "l2"})
    assert [named.label for named in experiment.defenses] == ["none", "rfi", "antiadv"]
    assert [named.label for named in experiment.attacks] == ["apgd-ce"]
    assert [(threat.norm, threat.eps) for threat in experiment.threats] == [("L2", "0.5")]


def test_nearly_equal_radii_stay_apart(toy):
    run(*toy, "--n", 20, "--attacks", "pgd", "--eps", "8/255, 0.031, 16/510")
    assert [row["eps"] for row in helpers.records()] == ["0.031", "8/255"]


@pytest.mark.parametrize(("cuda", "chosen", "other"), [(False, "demo", "table3"), (True, "table3", "demo")])
def test_the_first_line_says_which_suite_was_chosen(monkeypatch, cuda, chosen, other):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    first = cli("run", "--eps", "nan").err.splitlines()[0]
    assert first.startswith(f"Suite {chosen}, since")
    assert f"--suite {other}" in first


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig"}, {"newline": "\r\n"}])
def test_a_suite_file_is_read_however_it_was_saved_and_flags_override_it(toy, saved):
    folder = Path("mes expériences")
    shutil.copytree("toy", folder / "données")
    shutil.copy(MODELS, folder / "my nets.py")
    text = 'models = ["my nets.py:linear"]\ndata = "données"\nattacks = "pgd"\neps = 0.03\nn = 99\n'
    (folder / "suite.toml").write_text(text, **saved)
    row = run("--suite", folder / "suite.toml", "--n", 30, out="résultats 1")["none"]
    assert row["correct"] == run(*toy, "--attacks", "pgd", "--n", 30)["none"]["correct"]
    assert row["model"] == "my nets.py:linear"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('defences = ["rfi"]', "Did you mean defenses"),
        ('[slurm]\npartion = "gpu"', "Did you mean partition"),
        ('models = [{ nmae = "x" }]', "Did you mean name"),
        ("eps = 8/255", "not valid TOML"),
        ('n = "many"', "valid integer"),
        ("n = 5", "No models"),
        ("#" * 2**20 + "\n", "limit of 1 MiB"),
        (f"models = {[f'm{i}' for i in range(300)]}\neps = {[i / 1000 for i in range(100)]}", "limit is 100,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_suite_file_is_refused(text, message):
    Path("suite.toml").write_text(text)
    assert message in refusal("run", "--suite", "suite.toml")


@pytest.mark.slow
def test_the_working_folder_cannot_shadow_us_and_its_own_modules_still_load(toy):
    for name in ("attacks.py", "defenses/__init__.py", "reports/__init__.py", "statistics.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("raise RuntimeError('the wrong one')")
    shutil.copy(PLUGINS, "mine.py")
    flags = ["--n", 10, "--attacks", "pgd", "--defenses", "mine:Chatty", "--no-tracking", "--workers", 2]
    result = helpers.finish(helpers.start("run", *toy, *flags))
    assert result.status == 0, result.err
    assert "mine:Chatty" in result.out
    assert "chatter" in result.err
    assert "chatter" not in result.out


def test_list_shows_every_name():
    listing = cli("list").out
    assert all(f"\n  {name} " in listing for name in ("rfi-opt", "sodef", "autoattack", "fast", "table3"))
    assert "Carmon2019Unlabeled" in cli("list", "models").out


def test_a_dry_run_says_what_is_cached_and_what_to_download_and_writes_nothing(toy):
    flags = [*toy, "--attacks", "pgd", "--n", 20]
    assert "nothing cached; about" in cli("run", *flags, "--dry-run").out
    assert not Path("results").exists()
    run(*flags)
    before = sorted(Path("results").rglob("*"))
    plan = cli("run", *flags, "--defenses", "rfi", "--dry-run").out
    assert "none, Linf 0.03, n = 20: all cached" in plan
    assert "rfi, Linf 0.03, n = 20: nothing cached" in plan
    assert "50% of the results cached" in cli("run", *flags, "--n", 40, "--dry-run").out
    assert sorted(Path("results").rglob("*")) == before
    plan = cli("run", "--models", "Rice2020Overfitting", "--dataset", "cifar100", "--dry-run").out
    assert all(part in plan for part in ("Linf/Rice2020Overfitting.pt", "cifar-100-python", "Expected cost"))


@pytest.mark.parametrize("name", ["rfi", "antiadv", "hedge", "fast", "transfer", f"{PLUGINS}:HonestNoise"])
def test_check_passes_what_keeps_to_the_interface(name):
    result = cli("check", name)
    assert (result.status, "FAIL" in result.out, "ok " in result.out) == (0, False, True), result


@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("Vandal", "leaves the model alone"),
        ("Noise", "is deterministic"),
        ("Detach", "lets gradients flow"),
        ("BatchMean", "is independent of the batch"),
        ("Softmax", "returns finite logits"),
        ("BrokenFit", "runs without an error"),
        ("Fgsm@overshoot=2", "stays inside"),
    ],
)
def test_check_names_the_one_broken_rule(name, claim):
    result = cli("check", f"{PLUGINS}:{name}")
    (failure,) = [line for line in result.out.splitlines() if line.startswith("FAIL")]
    assert (result.status, claim in failure) == (1, True)


@pytest.mark.slow
def test_the_built_wheel_and_the_example_plugin_install_and_run(tmp_path):
    plugin = shutil.copytree(helpers.ROOT / "examples/plugin", tmp_path / "plugin")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-q"]
    subprocess.run([*install, "--target", "site", helpers.ROOT, plugin], check=True, capture_output=True)
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    flags = ["--suite", "demo", "--n", 20, "--defenses", "blur", "--attacks", "fgsm", "--no-tracking"]
    for arguments in (["run", *flags], ["report", "--format", "html"]):
        result = helpers.finish(helpers.start(*arguments, env=installed))
        assert (result.status, "blur" in result.out) == (0, True), result.err
    base, blurred = helpers.records()
    assert base["correct"]["fgsm"] < base["correct"]["clean"]
    assert blurred["params"] == {"sigma": 0.5}
    assert (tmp_path / "site/bin/defense-bench").exists()
