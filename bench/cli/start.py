"""Starts the command line. This module imports little, so that the process that supervises a command starts fast."""

import contextlib
import sys
from typing import NoReturn


def run_command() -> NoReturn:
    """Parses the arguments, runs the command, and exits with its status."""
    from bench.cli.main import run_cli

    # Buffered even under PYTHONUNBUFFERED, where Python ignores a short write. Tables hold ± and users' labels.
    with (
        open(1, "w", buffering=1, encoding=sys.stdout.encoding, errors="backslashreplace", closefd=False) as stdout,
        contextlib.redirect_stdout(stdout),
    ):
        run_cli()
    sys.exit(0)
