"""Every kind of result. The planner, the executors and the views loop over these."""

from bench.measuring.accuracy.kind import Accuracy
from bench.measuring.kind import Kind
from bench.measuring.timing.kind import Timing

KINDS: list[Kind] = [Accuracy(), Timing()]
