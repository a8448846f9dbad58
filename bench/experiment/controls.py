"""The `confidence` row that a run adds for each detector. Its threshold refuses as many clean images."""

from bench.experiment.config import Named

CONTROL = "confidence"
_SOURCE = f"{CONTROL}@like="


def for_detector(place: int, detector: Named) -> Named:
    """`place` is the detector's among the experiment's defences."""
    title = detector.title and f"{CONTROL} (like {detector.title})"
    return Named(label=f"{CONTROL} (like {detector.label})", source=f"{_SOURCE}{place}", title=title)


def detector_of(named: Named) -> int | None:
    """The place of the detector that this row is the control for."""
    is_control = named.source.startswith(_SOURCE) and named.label.startswith(f"{CONTROL} (like ")
    return int(named.source.removeprefix(_SOURCE)) if is_control else None
