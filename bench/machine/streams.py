"""Keeps standard output for results."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

STDOUT = 1
STDERR = 2


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Covers `print`, and also C libraries and child processes, which write to the descriptor itself."""
    _flush()
    saved = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(saved, STDOUT)
        os.close(saved)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        stream.flush()
    ctypes.CDLL(None).fflush(None)
