"""The rows that others are compared with: the baseline that a user names, and each detector's control."""

from collections.abc import Callable, Iterable

from bench.config.experiment import Named
from bench.config.registry import squash
from bench.errors import InputError, unknown

CONTROL = "confidence"
_SOURCE = f"{CONTROL}@like="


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


def control_for(place: int, detector: Named) -> Named:
    """A threshold on confidence that refuses as many clean images as the defence at that `place`."""
    title = detector.title and f"{CONTROL} (like {detector.title})"
    return Named(label=f"{CONTROL} (like {detector.label})", source=f"{_SOURCE}{place}", title=title)


def detector_of(named: Named) -> int | None:
    """The place of the detector that this row is the control for."""
    is_control = named.source.startswith(_SOURCE) and named.label.startswith(f"{CONTROL} (like ")
    return int(named.source.removeprefix(_SOURCE)) if is_control else None
