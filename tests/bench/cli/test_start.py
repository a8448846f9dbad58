"""What a command does before and after its work."""

import resource
import subprocess
import sys

import pytest

from bench.cli import listing
from bench.config import registry
from tests import helpers, stores
from tests.helpers import finish, start


def test_reading_commands_import_no_torch():
    stores.unpack("format-3")
    commands = "[['list'], ['list', 'experiments'], ['report'], ['status']]"
    script = f"import sys; from bench.cli.main import app\nfor each in {commands}: app(each, standalone_mode=False)\n"
    result = subprocess.run(
        [sys.executable, "-c", script + "print('torch' in sys.modules)"],
        capture_output=True,
        text=True,
        env={"PYTHONPATH": helpers.ROOT},
    )
    assert "Worst case" in result.stdout, result.stderr
    assert result.stdout.split()[-1] == "False", result.stderr


@pytest.mark.parametrize("names", [registry.DEFENSES, registry.ATTACKS], ids=["defenses", "attacks"])
def test_list_reads_from_the_source_what_importing_would_give(names):
    for name, target in names.built_in.items():
        (summary, parameters) = listing._read(target)
        (imported_summary, imported) = listing._load(names, name)
        assert summary.splitlines()[0] == imported_summary.splitlines()[0], name
        assert parameters == imported, name


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_does_not_fit_on_the_disk_is_an_error(unbuffered):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    with open("listing.txt", "w") as file:
        variables = {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
        result = finish(start("list", stdout=file, preexec_fn=limit, env=variables))
    assert result.status == 1, result
    assert result.err.splitlines()[0].startswith("Error: "), result
    assert len(result.err.splitlines()) == 1, result


def test_without_timing_the_cost_columns_are_empty_and_the_next_run_fills_them(toy, no_forecast):
    flags = [*toy, "--n", 10, "--attacks", "pgd@steps=1"]
    row = helpers.run(*flags, "--no-timing")["none"]
    before = helpers.attacked()
    assert row["timing"] is None
    assert row["overhead"] is None
    assert row["latency_ms"] is None
    assert row["failed"] == {}
    assert helpers.run(*flags)["none"]["overhead"] == 1
    assert helpers.attacked() == before
