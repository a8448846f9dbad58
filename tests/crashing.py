"""Calls for a supervised process. This module imports no torch, so that each new process starts quickly."""

import multiprocessing
import signal
from pathlib import Path

from bench.machine import crashes


def die_in_a_step(signal_number):
    try:
        with crashes.step("the fatal step"):
            with open("tries", "a") as tries:
                tries.write("x")
            signal.raise_signal(signal_number)
    except crashes.CrashError as error:
        Path("outcome").write_text(str(error))


def note_start_method():
    Path("outcome").write_text(str(multiprocessing.get_start_method(allow_none=True)))
