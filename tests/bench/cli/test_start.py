"""What a command does before and after its work."""

import resource
import subprocess
import sys

import pytest

from bench.cli import listing
from bench.config import registry
from tests import helpers, stores
from tests.helpers import finish, start

READING_COMMANDS = """
import sys
from bench.cli.main import app

for arguments in (["list"], ["list", "experiments"], ["report"], ["status"]):
    app(arguments, standalone_mode=False)
print("torch is imported:", "torch" in sys.modules)
"""


def test_reading_commands_import_no_torch():
    stores.unpack("format-3")
    result = subprocess.run(
        [sys.executable, "-c", READING_COMMANDS], capture_output=True, text=True, env={"PYTHONPATH": helpers.ROOT}
    )
    assert "Worst case" in result.stdout, result.stderr
    assert result.stdout.splitlines()[-1] == "torch is imported: False", result.stderr


@pytest.mark.parametrize("known", [registry.DEFENSES, registry.ATTACKS], ids=["defenses", "attacks"])
def test_list_reads_from_the_source_what_importing_would_give(known):
    for name, target in known.built_in.items():
        parsed = listing._help_from_source(target)
        imported = listing._help_by_importing(known, name)
        assert parsed.docstring.splitlines()[0] == imported.docstring.splitlines()[0], name
        assert parsed.parameters == imported.parameters, name


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_does_not_fit_on_the_disk_is_an_error(unbuffered):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    with open("listing.txt", "w") as file:
        variables = {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
        result = finish(start("list", stdout=file, preexec_fn=limit_file_size, env=variables))
    assert result.status == 1, result
    assert result.err.startswith("Error: "), result
    assert len(result.err.splitlines()) == 1, result


def test_without_timing_the_cost_columns_are_empty_and_the_next_run_fills_them(toy, no_forecast):
    flags = [*toy, "--n", 10, "--attacks", "pgd@steps=1"]
    row = helpers.run(*flags, "--no-timing")["none"]
    attacked_before = helpers.attacked()
    assert row["timing"] is None
    assert row["overhead"] is None
    assert row["latency_ms"] is None
    assert row["failed"] == {}

    timed_row = helpers.run(*flags)["none"]
    assert timed_row["overhead"] == 1
    assert helpers.attacked() == attacked_before
