"""Starts the command line. This module imports little, so that the process that supervises a command starts fast."""

import contextlib
import sys
from typing import NoReturn


def run_command() -> NoReturn:
    """Runs the command line and exits with its status, with stdout set up so that no output is silently lost."""
    from bench.cli.main import run_cli

    # Standard output is opened anew for two reasons. It must be buffered: under PYTHONUNBUFFERED Python ignores a short
    # write, as on a full disk. And it must escape what its encoding lacks, such as the ± in tables, and not raise.
    with (
        open(1, "w", buffering=1, encoding=sys.stdout.encoding, errors="backslashreplace", closefd=False) as stdout,
        contextlib.redirect_stdout(stdout),
    ):
        run_cli()
    sys.exit(0)
