"""What every command returns."""

from typing import NamedTuple


class Output(NamedTuple):
    """The result of a command."""

    text: str
    """For standard output."""
    exit_status: int = 0
    """0 when done, 1 if an attack, a defence or a check failed, 2 for bad input, and 3 for a skipped check."""
