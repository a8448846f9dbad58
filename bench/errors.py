"""The error for bad input, and messages for people."""

import difflib
import sys
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input from the user. The message names the cause and the cure, and a command exits with status 2."""


PLUGIN_ERRORS = (Exception, SystemExit)
"""What to catch around users' code: a `sys.exit` in a plugin must not end the run."""


def unknown_name_error(kind: str, name: str, known: Iterable[str], most_listed: int = 12) -> InputError:
    """The error for a name that doesn't exist. It suggests close matches, or else lists the names that do.

    Args:
        kind: What was being named, such as "defence".
        name: What the user gave.
        known: The valid names.
        most_listed: How many of them to list where none is close.
    """
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, cutoff=0.5)
    if matches:
        suggestions = ", ".join(by_lower_case[match] for match in matches)
        return InputError(f"Unknown {kind} {name!r}. Did you mean {suggestions}?")
    names = list(by_lower_case.values())
    choices = ", ".join(names[:most_listed])
    if len(names) > most_listed:
        choices += f", and {len(names) - most_listed} more"
    return InputError(f"Unknown {kind} {name!r}. Known: {choices or 'none'}.")


def say(message: str) -> None:
    """Prints a message for the user on standard error, since standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)
