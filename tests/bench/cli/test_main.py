import pytest
import torch

from tests import helpers
from tests.helpers import cli


def test_help_imports_neither_torch_nor_mlflow():
    result = helpers.finish(helpers.start("run", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}))
    # Python logs each import as "import time: self | cumulative | module".
    imported = {line.split("|")[-1].strip() for line in result.err.splitlines()}
    assert "--defenses" in result.out
    assert "typer" in imported
    assert not imported & {"torch", "mlflow", "pandas", "numpy"}


@pytest.mark.parametrize(("cuda", "chosen", "other"), [(False, "demo", "table3"), (True, "table3", "demo")])
def test_the_first_line_says_which_suite_was_chosen(monkeypatch, cuda, chosen, other):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    result = cli("run", "--eps", "nan")  # refused, so that nothing runs
    first_line = result.err.splitlines()[0]
    assert first_line.startswith(f"Suite {chosen}, since")
    assert f"--suite {other}" in first_line


def test_list_shows_defences_attacks_and_suites():
    listing = cli("list").out
    for name in ("rfi-opt", "sodef", "autoattack", "fast", "table3"):
        assert f"\n  {name} " in listing


def test_list_models_shows_robustbenchs_ids():
    assert "Carmon2019Unlabeled" in cli("list", "models").out
