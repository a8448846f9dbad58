"""Runs one attack through our harness, or through the unmodified library, and says what it left and cost."""

import copy
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pyautoattack import AutoAttack

from bench.machine import devices
from bench.views import results
from bench import runner
from bench.experiment import suite
from bench.jobs import run_job
from bench.models.classifier import Classifier, Head, Passes
from bench.prepare import prepare
from bench.session import Session
from reports import summary


class Score(NamedTuple):
    robust: int
    passes: int
    seconds: float


@dataclass
class Contest:
    flags: dict[str, Any]
    """As `run` takes them."""

    def __post_init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()

    def session(self, **flags: Any) -> Session:
        """On an empty store, so that nothing is reused."""
        out = Path(tempfile.mkdtemp(dir=self._folder.name))
        return runner.open_session(*suite.resolve(None, self.flags | {"workers": 1} | flags), out)

    def records(self, **flags: Any) -> list[dict[str, Any]]:
        session = self.session(**flags)
        return summary.summarise(results.load(session.store, runner.run(session)))

    def ours(self, attack: str, **flags: Any) -> Score:
        """The time includes tuning the model, judging, and storing the evidence."""
        devices.keep_freed_memory()  # from here on it speeds up the library too
        session = self.session(attacks=attack, **flags)
        with devices.arithmetic():
            manifest = session.check_all()
            session.store.begin(manifest)
            prepare(session, manifest, 0)
        del session.subject(0).tuned
        started = time.perf_counter()
        for job in manifest.jobs():
            run_job(session, manifest, job)
        seconds = time.perf_counter() - started
        (record,) = summary.summarise(results.load(session.store, manifest))
        if record["failed"]:
            raise RuntimeError(record["failed"])
        return Score(record["correct"][attack], sum(record["passes"][attack].values()), seconds)

    def library(self, attack: str, tf32: bool = False) -> Score:
        """As its README has it: the model as it was loaded, and batches of 250."""
        session, passes = self.session(), Passes()
        subject, threat = session.subject(0), session.experiment.threats[0]
        model = Classifier(copy.deepcopy(subject.network).requires_grad_(), Head(None), passes)
        protocol = {} if attack == "autoattack" else {"version": "custom", "attacks": [attack]}
        peer = AutoAttack(model, norm=threat.norm, eps=threat.radius, seed=0, device=session.device, **protocol)
        peer.apgd.n_restarts = 1
        images, labels = subject.batch(slice(subject.n))
        with devices.arithmetic(session.cores, tf32), devices.seeded(0):
            started = time.perf_counter()
            _, predictions = peer.run_standard_evaluation(images, labels, batch_size=250)
            robust = int((predictions == labels).sum())
            return Score(robust, passes.forward + passes.backward, time.perf_counter() - started)
