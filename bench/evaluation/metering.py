"""Counts what evaluating a block costs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from bench.machine import devices
from bench.models.defended import DefendedModel

Costs = dict[str, float]
"""A block's totals by name, such as its seconds and its passes through the base model."""


@contextmanager
def metered(model: DefendedModel, seed: int, costs: Costs) -> Iterator[None]:
    """Runs the enclosed attack or prediction under `seed` and our float32 settings, and adds its cost to `costs`.

    The cost, for reports, is its seconds, and how many images went forward and backward through `model`'s classifier.
    """

    def read_counters() -> Costs:
        """The clock and the model's counts of passes, once a GPU has caught up. A cost is the change in these."""
        devices.synchronize(model.model_and_data.device)
        return {"seconds": time.perf_counter(), "forward": model.passes.forward, "backward": model.passes.backward}

    before = read_counters()
    with devices.seeded(seed), devices.arithmetic():
        yield
    for name, value in read_counters().items():
        costs[name] = costs.get(name, 0) + value - before[name]
