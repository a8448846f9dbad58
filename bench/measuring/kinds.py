"""Every kind of result. The planner, the executors and the views loop over these."""

from bench.measuring.accuracy.kind import Accuracy
from bench.measuring.kind import Kind
from bench.measuring.poisoning.kind import Poisoning
from bench.measuring.timing.kind import Timing

KINDS: list[Kind] = [Accuracy(), Poisoning(), Timing()]


def named(name: str) -> Kind:
    return next(kind for kind in KINDS if kind.name == name)
