"""The entry point of `python -m bench` and of `defense-bench`."""

import os
import sys
from pathlib import Path

COMMANDS_THAT_RUN_USERS_CODE = ("run", "check", "verify", "export", "explain")


def main() -> None:
    """The program's entry point: runs the command that `sys.argv` names.

    `run`, `check`, `verify`, `export` and `explain` get a child process, which is restarted if users' code crashes it.
    """
    # The working folder goes last in the import path, so that its modules can be imported but shadow no library.
    # A bundle's stays off it, as a library that tries an optional import would run a stranger's module of that name.
    here = Path.cwd()
    sys.path[:] = [entry for entry in sys.path if entry not in ("", str(here))]
    if not any(os.path.exists(each / "bundle.json") and (each / "cells").is_dir() for each in (here, *here.parents)):
        sys.path.append(str(here))
    from bench.cli.start import run_command
    from bench.machine import crashes

    if len(sys.argv) > 1 and sys.argv[1] in COMMANDS_THAT_RUN_USERS_CODE:
        crashes.run_supervised(run_command)
    else:
        run_command()


if __name__ == "__main__":
    main()
