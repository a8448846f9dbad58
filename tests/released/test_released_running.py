"""The adapters for released names in `bench.running` behave as those names did."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

from bench.running.execution import Execution

from bench.experiment import suite
from bench.reuse.redo import Redo
from bench.running.coordinator import Coordinator
from bench.store.store import Store
from tests import helpers


def test_an_execution_runs_one_seed_to_its_end(toy, no_forecast):
    flags = {"models": toy[1], "data": toy[3], "eps": toy[5], "n": 200, "attacks": "fast", "timing": False}
    run = Coordinator.of(*suite.resolve(None, flags), Store(Path("results")))
    run.store.begin(manifest := run.check())
    seed = Execution(run.store, manifest, run.runtime, run.plugins, run.subjects, lambda: nullcontext(lambda: None))
    seed.run_here(partial(run.planner, manifest), Redo(), False)
    seed.audit()
    seed.mark_finished()
    (row,) = helpers.records()
    assert (row["correct"]["worst"], row["pending"], seed.plans[0].finished) == (helpers.robust().sum(), [], True)
