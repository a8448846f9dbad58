"""Finds the row that a user names as the baseline."""

from collections.abc import Callable, Iterable

from bench.errors import InputError, unknown
from bench.experiment.config import Named
from bench.experiment.registry import squash


def find(name: str, candidates: Iterable[Named]) -> str:
    """Its `label`. It may go by its title, by the text typed for it, or else by its class's name alone."""
    choices = list(candidates)
    spellings: list[Callable[[Named], bool]] = [
        lambda named: name.strip() == named.label,
        lambda named: name.strip() == named.shown,
        lambda named: squash(name) in (squash(named.shown), squash(named.label)),
        lambda named: squash(name) == squash(named.label.rpartition(":")[2]),
    ]
    for matches in spellings:
        found = sorted({named.label for named in choices if matches(named)})
        if len(found) > 1:
            raise InputError(f"--baseline {name} could be {' or '.join(found[:3])}. Give one of these.")
        if found:
            return found[0]
    raise unknown("baseline", name, [named.shown for named in choices])
