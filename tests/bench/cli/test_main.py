import pytest
import torch

from tests import helpers
from tests.helpers import cli


def test_help_imports_neither_torch_nor_mlflow():
    result = helpers.finish(helpers.start("run", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}))
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "--defenses" in result.out
    assert "typer" in imported
    assert not imported & {"torch", "mlflow", "pandas", "numpy"}


@pytest.mark.parametrize(("cuda", "chosen", "other"), [(False, "demo", "table3"), (True, "table3", "demo")])
def test_the_first_line_says_which_suite_was_chosen(monkeypatch, cuda, chosen, other):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    first = cli("run", "--eps", "nan").err.splitlines()[0]
    assert first.startswith(f"Suite {chosen}, since")
    assert f"--suite {other}" in first


def test_list_shows_every_name():
    listing = cli("list").out
    assert all(f"\n  {name} " in listing for name in ("rfi-opt", "sodef", "autoattack", "fast", "table3"))
    assert "Carmon2019Unlabeled" in cli("list", "models").out
