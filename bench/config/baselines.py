"""The rows that others are compared with: the baseline that a user names, and each detector's control."""

from collections.abc import Callable, Iterable

from bench.config import secrets
from bench.config.experiment import Named
from bench.config.registry import normalised_name, without_module
from bench.errors import InputError, unknown_name_error

CONTROL = "confidence"
"""The defence that serves as a detector's control: a plain threshold on the model's confidence."""
_CONTROL_SOURCE_PREFIX = f"{CONTROL}@like="


def find(name: str, candidates: Iterable[Named], kind: str = "baseline") -> str:
    """The label of the defence that a user means by `--baseline NAME`, which the others will be compared with.

    A label is a defence as typed, such as `rfi@k=20`, and a title (`shown`) is the user's own name for it. An exact
    label comes first, then an exact title, then either in any spelling, and last a class's name alone. Raises
    InputError if no defence matches, or several match equally well. Its message calls `name` a `kind`.
    """
    defenses = list(candidates)
    name = secrets.masked(name, read=())  # as in a label
    rules: list[Callable[[Named], bool]] = [
        lambda defense: name.strip() == defense.label,
        lambda defense: name.strip() == defense.shown,
        lambda defense: normalised_name(name) in (normalised_name(defense.shown), normalised_name(defense.label)),
        lambda defense: normalised_name(name) == normalised_name(without_module(defense.label)),
    ]
    for matches in rules:
        labels = sorted({defense.label for defense in defenses if matches(defense)})
        if len(labels) > 1:
            raise InputError(f"The {kind} {name} could be {' or '.join(labels[:3])}. Give one of these.")
        if labels:
            return labels[0]
    raise unknown_name_error(kind, name, [defense.shown for defense in defenses])


def control_for(detector_index: int, detector: Named) -> Named:
    """Names the defence that a detector is compared with: a confidence threshold that refuses as many clean images.

    Its `source`, the text that it is loaded from, holds `detector_index`, the detector's place among the experiment's
    defences, so that the two can be paired again. It gets a `title`, a user's name for tables, if the detector has one.
    """
    return Named(
        label=f"{CONTROL} (like {detector.label})",
        source=f"{_CONTROL_SOURCE_PREFIX}{detector_index}",
        title=f"{CONTROL} (like {detector.title})" if detector.title else detector.title,
    )


def detector_of(named: Named) -> int | None:
    """The index, among the experiment's defences, of the detector whose control is `named`. None if it is no control.

    A detector is a defence that may refuse inputs. It is compared with a control that we add to the run: a plain
    threshold on the model's confidence, which refuses as many clean images.
    """
    if named.source.startswith(_CONTROL_SOURCE_PREFIX) and named.label.startswith(f"{CONTROL} (like "):
        return int(named.source.removeprefix(_CONTROL_SOURCE_PREFIX))
    return None
