"""What a command does before and after its work."""

import resource
import subprocess
import sys

import pytest

from bench.cli import listing
from bench.experiment import registry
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
    assert ("Worst case" in result.stdout, result.stdout.split()[-1]) == (True, "False"), result.stderr


@pytest.mark.parametrize("names", [registry.DEFENSES, registry.ATTACKS], ids=["defenses", "attacks"])
def test_list_reads_from_the_source_what_importing_would_give(names):
    for name, target in names.built_in.items():
        (summary, parameters), (imported_summary, imported) = listing._read(target), listing._load(names, name)
        assert (summary.splitlines()[0], parameters) == (imported_summary.splitlines()[0], imported), name


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_does_not_fit_on_the_disk_is_an_error(unbuffered):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    with open("listing.txt", "w") as file:
        variables = {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
        result = finish(start("list", stdout=file, preexec_fn=limit, env=variables))
    assert (result.status, result.err.splitlines()[0].startswith("Error: "), len(result.err.splitlines())) == (
        1,
        True,
        1,
    ), result


def test_without_timing_the_cost_columns_are_empty_and_the_next_run_fills_them(toy, no_forecast):
    flags = [*toy, "--n", 10, "--attacks", "pgd@steps=1"]
    row, before = helpers.run(*flags, "--no-timing")["none"], helpers.attacked()
    assert (row["timing"], row["overhead"], row["latency_ms"], row["failed"]) == (None, None, None, {})
    assert (helpers.run(*flags)["none"]["overhead"], helpers.attacked()) == (1, before)
