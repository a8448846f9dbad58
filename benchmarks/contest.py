"""Runs one attack through our harness, or through the unmodified library, and says what it left and cost."""

import copy
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pyautoattack import AutoAttack

from bench.experiment import suite
from bench.machine import devices
from bench.models.classifier import Classifier, Head, Passes
from bench.running.coordinator import Coordinator
from bench.store.store import Store
from bench.views import results
from reports.analysis import summary
from reports.records import Record


class Score(NamedTuple):
    robust: int
    passes: int
    seconds: float


@dataclass
class Contest:
    flags: suite.Flags
    """As `run` takes them."""
    clock: Callable[[], float] = time.perf_counter

    def __post_init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()

    def coordinator(self, **flags: Any) -> Coordinator:
        """On an empty store, so that nothing is reused."""
        store = Store(Path(tempfile.mkdtemp(dir=self._folder.name)))
        return Coordinator.of(*suite.resolve(None, self.flags | {"workers": 1} | flags), store)

    def records(self, **flags: Any) -> list[Record]:
        run = self.coordinator(**flags)
        return summary.summarise(results.load(run.store, run.run().manifest))

    def ours(self, attack: str, **flags: Any) -> Score:
        """The time includes tuning the model, judging, and storing the evidence."""
        devices.keep_freed_memory()  # from here on it speeds up the library too
        run = self.coordinator(attacks=attack, **flags)
        manifest = run.check()
        run.store.begin(manifest)
        with devices.arithmetic():
            plan = run.planner(manifest, 0).prepare()
        del run.subjects[0].tuned
        started, runner = self.clock(), run.job_runner(manifest)
        for job in manifest.jobs():
            runner.run(job, plan)
        seconds = self.clock() - started
        (record,) = summary.summarise(results.load(run.store, manifest))
        if record["failed"]:
            raise RuntimeError(record["failed"])
        return Score(record["correct"][attack], sum(record["passes"][attack].values()), seconds)

    def library(self, attack: str, tf32: bool = False) -> Score:
        """As its README has it: the model as it was loaded, PyTorch's default arithmetic, and batches of 250."""
        run, passes = self.coordinator(), Passes()
        subject, threat = run.subjects[0], run.experiment.threats[0]
        model = Classifier(copy.deepcopy(subject.network).requires_grad_(), Head(None), passes)
        protocol = {} if attack == "autoattack" else {"version": "custom", "attacks": [attack]}
        peer = AutoAttack(model, norm=threat.norm, eps=threat.radius, seed=0, device=run.runtime.device, **protocol)
        if protocol:
            peer.apgd.n_restarts = 1
        images, labels = subject.batch(slice(subject.n))
        with devices.arithmetic(run.runtime.cores, tf32, tf32_convolutions=True), devices.seeded(0):
            started = self.clock()
            _, predictions = peer.run_standard_evaluation(images, labels, batch_size=250)
            robust = int((predictions == labels).sum())
            return Score(robust, passes.forward + passes.backward, self.clock() - started)
