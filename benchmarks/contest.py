"""Runs one attack through our harness, or through the unmodified library, and says what it left and cost."""

import copy
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas  # noqa: F401  (pyarrow imports it at its first write, which is no part of an attack)
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from attacks.base import Threat
from bench.config import suite
from bench.execution import tasks, validation
from bench.execution.loop import run_experiment
from bench.execution.planning.planner import Planner
from bench.execution.run import Run
from bench.machine import devices
from bench.models.classifier import Classifier, Head, Passes
from bench.models.defended import DefendedModel
from bench.results import reading
from bench.store.store import Store
from reports.analysis import summary
from reports.records import Record

Peer = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
"""The model, images, labels and eps -> examples."""
PEER_BATCH = 250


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

    def draft(self, **flags: Any) -> Run:
        """On an empty store, so that nothing is reused."""
        store = Store(Path(tempfile.mkdtemp(dir=self._folder.name)))
        experiment, resources = suite.resolve(None, self.flags | {"workers": 1} | flags)
        return Run.draft(store, experiment, resources, devices.pick(resources.device))

    def finished(self, **flags: Any) -> Run:
        """A whole run, on an empty store."""
        return run_experiment(validation.validate(self.draft(**flags))).runs[0]

    def describe(self) -> str:
        """The device, and what `fast` explores in there."""
        run = self.draft()
        undefended = DefendedModel(run.runtime, run.loader[0], run.plugins.defenses[0].instance, {})
        precision = "bf16" if undefended.target("direct").rough else run.runtime.precision
        return f"{devices.describe(run.runtime.device, run.runtime.cores)}; fast explores in {precision}"

    def records(self, **flags: Any) -> list[Record]:
        run = self.finished(**flags)
        return summary.summarise(reading.load(run.store, run.manifest))

    def ours(self, attack: str, **flags: Any) -> Score:
        """The time includes tuning the model, judging, and storing the evidence."""
        devices.keep_freed_memory()  # from here on it speeds up the library too
        run = validation.validate(self.draft(attacks=attack, **flags))
        manifest = run.manifest
        run.store.begin(manifest)
        with devices.arithmetic():
            plan = Planner(run, 0).prepare()
        del run.loader[0].tuned
        started = self.clock()
        for job in manifest.jobs():
            tasks.run_job(run, job, plan)
        seconds = self.clock() - started
        (record,) = summary.summarise(reading.load(run.store, manifest))
        if record["failed"]:
            raise RuntimeError(record["failed"])
        return Score(record["correct"][attack], sum(record["passes"][attack].values()), seconds)

    def library(self, attack: str, tf32: bool = False) -> Score:
        """As its README has it: the model as it was loaded, PyTorch's default arithmetic, and batches of 250."""
        run = self.draft()
        passes = Passes()
        model_and_data = run.loader[0]
        threat = run.experiment.threats[0]
        model = Classifier(copy.deepcopy(model_and_data.network).requires_grad_(), Head(None), passes)
        protocol = {} if attack == "autoattack" else {"version": "custom", "attacks": [attack]}
        peer = AutoAttack(model, norm=threat.norm, eps=threat.radius, seed=0, device=run.runtime.device, **protocol)
        if protocol:
            peer.apgd.n_restarts = 1
        images, labels = model_and_data.batch(slice(model_and_data.n))
        with devices.arithmetic(run.runtime.cores, tf32, tf32_convolutions=True), devices.seeded(0):
            started = self.clock()
            _, predictions = peer.run_standard_evaluation(images, labels, batch_size=PEER_BATCH)
            robust = int((predictions == labels).sum())
            return Score(robust, passes.forward + passes.backward, self.clock() - started)

    def other(self, peer: Peer) -> Score:
        """Another library's attack, under the same conditions. It gets the images that are right when clean."""
        return self.radii(peer)[1]

    def radii(self, peer: Peer) -> tuple[Tensor, Score]:
        """Also the length of each of its examples: infinite for one that isn't misclassified."""
        run = self.draft()
        passes = Passes()
        model_and_data = run.loader[0]
        spec = run.experiment.threats[0]
        model = Classifier(copy.deepcopy(model_and_data.network).requires_grad_(), Head(None), passes)
        images, labels = model_and_data.batch(slice(model_and_data.n))
        with devices.arithmetic(run.runtime.cores, tf32_convolutions=True), devices.seeded(0):
            right = model_and_data.network(images).argmax(1) == labels
            started = self.clock()
            images = images[right]
            labels = labels[right]
            batches = zip(images.split(PEER_BATCH), labels.split(PEER_BATCH), strict=True)
            points = torch.cat([peer(model, *batch, spec.radius).detach() for batch in batches])
            wrong = model_and_data.network(points).argmax(1) != labels
            threat = Threat(spec.norm, spec.radius)
            robust = int((~(wrong & threat.admits(points, images))).sum())
            score = Score(robust, passes.forward + passes.backward, self.clock() - started)
            return threat.distance(points, images).masked_fill(~wrong, torch.inf), score
