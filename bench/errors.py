"""Refusals, and messages for people."""

import difflib
import sys
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and the cure; the command exits with status 2."""


PLUGIN_ERRORS = (Exception, SystemExit)
"""What users' code may raise. Its `sys.exit` must not end our run."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    names = {candidate.lower(): candidate for candidate in known}
    nearest = [names[match] for match in difflib.get_close_matches(name.lower(), names, cutoff=0.5)]
    if nearest:
        return InputError(f"Unknown {kind} {name!r}. Did you mean {', '.join(nearest)}?")
    choices = ", ".join(list(names.values())[:12]) + (", ..." if len(names) > 12 else "")
    return InputError(f"Unknown {kind} {name!r}. Known: {choices or 'none'}.")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
