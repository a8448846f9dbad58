import importlib
import re
import subprocess
import sys

import pytest

from tests import helpers


def test_every_name_in_the_declared_api_exists():
    page = (helpers.ROOT / "docs/api.md").read_text().partition("## Supported names")[2]
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", page, re.MULTILINE)
    names = [(module, name) for module, listed in rows for name in re.findall(r"`(\w+)`", listed)]
    assert ("bench", "evaluate") in names
    assert [(module, name) for module, name in names if not hasattr(importlib.import_module(module), name)] == []


def test_an_old_path_of_reports_works_as_a_programs_first_import():
    command = [sys.executable, "-c", "from reports.statistics import mcnemar; print(mcnemar(0, 2))"]
    assert subprocess.check_output(command, env={"PYTHONPATH": helpers.ROOT}, text=True) == "0.5\n"


def test_a_renamed_argument_is_still_taken_by_its_keyword(tmp_path):
    from bench.store.notebook import Notebook

    from bench.execution.planning import redo
    from bench.store.store import Store

    notebook = Notebook(Store(tmp_path))
    redo.renew(notebook=notebook, model="m", plugin="p")
    assert redo.generation(notebook=notebook, model="m", plugin="p") != redo.generation(notebook, "m", "other") == ""


@pytest.mark.parametrize("package", ["attacks", "bench", "defenses", "reports"])
def test_each_package_ships_its_types(package):
    assert (helpers.ROOT / package / "py.typed").exists()
