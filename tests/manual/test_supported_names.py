import importlib
import re
import subprocess
import sys

import pytest

from tests import helpers


def supported_names():
    page = (helpers.ROOT / "docs/api.md").read_text().partition("## Supported names")[2]
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", page, re.MULTILINE)
    return [(module, name) for module, listed in rows for name in re.findall(r"`(\w+)`", listed)]


def test_every_name_in_the_declared_api_exists():
    names = supported_names()
    assert ("bench", "evaluate") in names
    assert [(module, name) for module, name in names if not hasattr(importlib.import_module(module), name)] == []


@pytest.mark.parametrize("module", ["attacks.base", "defenses.base", "reports"])
def test_the_other_packages_leave_the_harness_unloaded(module):
    command = [sys.executable, "-c", f"import sys, {module}; print('bench' in sys.modules)"]
    assert subprocess.check_output(command, env={"PYTHONPATH": helpers.ROOT}, text=True) == "False\n"


@pytest.mark.parametrize("package", ["attacks", "bench", "defenses", "reports"])
def test_each_package_ships_its_types(package):
    assert (helpers.ROOT / package / "py.typed").exists()
