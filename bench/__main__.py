"""The entry point of `python -m bench` and of `defense-bench`."""

import os
import sys

COMMANDS_THAT_RUN_USERS_CODE = ("run", "check", "verify", "export")


def main() -> None:
    """Runs the command that the arguments name.

    One that runs users' defences or models gets a child process, which is started again if their code crashes it.
    """
    # Last, not first: the working folder's modules stay importable without shadowing any library.
    sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())] + [os.getcwd()]
    from bench.cli.start import run_command
    from bench.machine import crashes

    if len(sys.argv) > 1 and sys.argv[1] in COMMANDS_THAT_RUN_USERS_CODE:
        crashes.run_supervised(run_command)
    else:
        run_command()


if __name__ == "__main__":
    main()
