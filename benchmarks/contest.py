"""Runs an attack through our harness, or through another library, and says what it left robust and what it cost."""

import copy
import tempfile
import time
from collections.abc import Callable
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
from reports.render.json_format import to_json_list

PeerAttack = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
"""Another library's attack. It takes the model, images, labels and eps, and returns adversarial examples."""
# The batch size in the AutoAttack library's README. Every other library gets it too.
PEER_BATCH_SIZE = 250


class Score(NamedTuple):
    """The images that an attack left robust, and its cost. A pass is one image, forward or backward."""

    robust: int
    passes: int
    seconds: float


def records_of(run: Run) -> list[dict[str, Any]]:
    """A run's stored results, as `report --format json` gives them: a dict for each row, the undefended one first."""
    return to_json_list(reading.load(run.store, run.manifest))


def robust_before_audit(record: dict[str, Any], records: list[dict[str, Any]]) -> int:
    """How many images a row had left after the attacks that the command named. `records` are all rows of its model."""
    if record["audit"]:
        broken_by_audit = sum(record["audit"]["taken"].values())
    elif record is records[0]:
        # The undefended row has no account of the audit. Those of the other rows say what it lost.
        broken_by_audit = max((other["audit"]["taken_from_baseline"] for other in records if other["audit"]), default=0)
    else:
        broken_by_audit = 0
    return record["correct"]["worst"] + broken_by_audit


def threat_of(run: Run) -> Threat:
    """The first norm and eps of a run's experiment, in the form that attacks take."""
    spec = run.experiment.threats[0]
    return Threat(spec.norm, spec.radius)


class Contest:
    """Runs attacks, ours and other libraries', on the same model and images.

    Args:
        flags: Options of `run`, which name the model, the data and the threat. A method's own `flags` add to them.
        clock: What attacks are timed by.
    """

    def __init__(self, flags: suite.Flags, clock: Callable[[], float] = time.perf_counter) -> None:
        self.flags = flags
        self._clock = clock
        self._stores = tempfile.TemporaryDirectory()

    def draft(self, **flags: Any) -> Run:
        """A run that has not started, for its model, images and plugins. Its store is empty, so nothing is reused."""
        store = Store(Path(tempfile.mkdtemp(dir=self._stores.name)))
        experiment, resources = suite.resolve(None, self.flags | {"workers": 1} | flags)
        return Run.draft(store, experiment, resources, devices.pick(resources.device))

    def finished(self, **flags: Any) -> Run:
        """Does a whole run as the `run` command would, on an empty store, and returns it."""
        return run_experiment(validation.validate(self.draft(**flags))).runs[0]

    def records(self, **flags: Any) -> list[dict[str, Any]]:
        """Does a whole run, and returns its rows in the JSON format."""
        return records_of(self.finished(**flags))

    def describe(self) -> str:
        """A line that names the device, and the precision that `fast` explores in there."""
        run = self.draft()
        undefended = DefendedModel(run.runtime, run.loader[0], run.plugins.defenses[0].instance, {})
        precision = "bf16" if undefended.target("direct").rough else run.runtime.precision
        return f"{devices.describe(run.runtime.device, run.runtime.cores)}; fast explores in {precision}"

    def ours(self, attack: str, **flags: Any) -> Score:
        """Scores our attack of this name on the undefended model.

        The time includes tuning the model, judging, and storing the evidence. It leaves out loading and planning.
        """
        devices.keep_freed_memory()  # from here on it speeds up the library too
        run = validation.validate(self.draft(attacks=attack, **flags))
        run.store.begin(run.manifest)
        with devices.arithmetic():
            plan = Planner(run, 0).prepare()
        del run.loader[0].tuned  # planning has cached the tuned network
        started = self._clock()
        for job in run.manifest.jobs():
            tasks.run_job(run, job, plan)
        seconds = self._clock() - started
        (record,) = records_of(run)
        if record["failed"]:
            raise RuntimeError(record["failed"])
        return Score(record["correct"][attack], sum(record["passes"][attack].values()), seconds)

    def library(self, attack: str, **flags: Any) -> Score:
        """Scores the unmodified AutoAttack library: all of it for "autoattack", or else its one attack of this name.

        It runs as its README has it: on the model as that was loaded, in PyTorch's default arithmetic.
        """
        run = self.draft(**flags)
        model, passes = _counted_copy_of_model(run)
        threat = threat_of(run)
        settings = {"norm": threat.norm, "eps": threat.eps, "seed": 0, "device": run.runtime.device}
        if attack == "autoattack":
            library = AutoAttack(model, **settings)
        else:
            library = AutoAttack(model, version="custom", attacks=[attack], **settings)
            library.apgd.n_restarts = 1  # as in the standard version
        model_and_data = run.loader[0]
        images, labels = model_and_data.batch(slice(model_and_data.n))
        with devices.arithmetic(run.runtime.cores, tf32_convolutions=True), devices.seeded(0):
            started = self._clock()
            _, predictions = library.run_standard_evaluation(images, labels, batch_size=PEER_BATCH_SIZE)
            robust = int((predictions == labels).sum())
            return Score(robust, passes.forward + passes.backward, self._clock() - started)

    def peer(self, attack: PeerAttack) -> tuple[Score, Tensor]:
        """Runs another library's attack on the images that are correct when clean, under the same conditions as ours.

        Returns its score, and the norm of each perturbation: infinite where the example isn't misclassified.
        """
        run = self.draft()
        model, passes = _counted_copy_of_model(run)
        threat = threat_of(run)
        model_and_data = run.loader[0]
        images, labels = model_and_data.batch(slice(model_and_data.n))
        with devices.arithmetic(run.runtime.cores, tf32_convolutions=True), devices.seeded(0):
            is_correct = model_and_data.network(images).argmax(1) == labels
            images = images[is_correct]
            labels = labels[is_correct]
            started = self._clock()
            batches = zip(images.split(PEER_BATCH_SIZE), labels.split(PEER_BATCH_SIZE), strict=True)
            examples = torch.cat([attack(model, *batch, threat.eps).detach() for batch in batches])
            is_misclassified = model_and_data.network(examples).argmax(1) != labels
            is_broken = is_misclassified & threat.admits(examples, images)
            score = Score(int((~is_broken).sum()), passes.forward + passes.backward, self._clock() - started)
            return score, threat.distance(examples, images).masked_fill(~is_misclassified, torch.inf)


def _counted_copy_of_model(run: Run) -> tuple[nn.Module, Passes]:
    """A copy of a run's network for another library to attack, and the counter of the passes through it.

    Its weights require gradients, as those of a freshly loaded model do.
    """
    passes = Passes()
    network = copy.deepcopy(run.loader[0].network).requires_grad_()
    return Classifier(network, Head(None), passes), passes
