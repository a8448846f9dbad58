import contextlib
import os
import sys


def main() -> None:
    # Last, not first: the working folder's modules stay importable without shadowing any library.
    sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())] + [os.getcwd()]
    from bench.cli.main import run_cli
    from bench.machine import crashes

    if sys.argv[1:2] in (["run"], ["check"], ["verify"], ["export"]):  # these run users' code
        crashes.supervise()
    # Buffered even under PYTHONUNBUFFERED, where Python ignores a short write. Tables hold ± and users' labels.
    with contextlib.redirect_stdout(open(1, "w", 1, sys.stdout.encoding, "backslashreplace", closefd=False)):
        run_cli()


if __name__ == "__main__":
    main()
