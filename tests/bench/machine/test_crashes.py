"""A supervised process, on calls that end it in each way."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest

from bench.machine import crashes
from tests import crashing, helpers


@pytest.fixture
def process(monkeypatch):
    monkeypatch.syspath_prepend(helpers.ROOT)
    process = crashes.SupervisedProcess()
    yield process
    process.kill()


def finish(process, call):
    process.submit(call, name="the whole call")
    helpers.wait_for(lambda: crashes.wait_for_any([process]))
    process.raise_error()


def test_what_a_call_raises_reaches_the_parent(process):
    with pytest.raises(FileNotFoundError):
        finish(process, partial(os.stat, "absent"))


@pytest.mark.parametrize(("number", "tries"), [(signal.SIGSEGV, 1), (signal.SIGKILL, 3)])
def test_a_step_that_keeps_killing_the_process_raises_in_its_place_and_the_call_goes_on(process, number, tries):
    finish(process, partial(crashing.die_in_a_step, number))
    assert Path("tries").read_text() == "x" * tries
    assert Path("outcome").read_text() == f"it killed the process ({number.name})"


def test_a_death_outside_any_step_fails_the_call_and_the_next_call_runs(process):
    with pytest.raises(crashes.CrashError, match="exit status 7"):
        finish(process, partial(os._exit, 7))
    finish(process, Path("next").touch)
    assert Path("next").exists()


def test_users_code_starts_processes_as_it_would_in_a_script(process):
    finish(process, crashing.note_start_method)
    assert Path("outcome").read_text() == "None"
