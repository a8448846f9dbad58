"""Every kind of result. The planner, the executors and the views loop over these."""

from bench.measuring.accuracy.kind import Accuracy
from bench.measuring.all_norms import AllNorms
from bench.measuring.certificates import Certificates
from bench.measuring.corruptions import Corruptions
from bench.measuring.curve.kind import Curve
from bench.measuring.kind import Kind
from bench.measuring.poisoning.kind import Poisoning
from bench.measuring.timing.kind import Timing

KINDS: list[Kind] = [Accuracy(), Certificates(), Curve(), AllNorms(), Corruptions(), Poisoning(), Timing()]


def named(name: str) -> Kind:
    return next(kind for kind in KINDS if kind.name == name)
