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
# The AutoAttack library's default batch size. Every other library gets it too.
PEER_BATCH_SIZE = 250


class Score(NamedTuple):
    """The images that an attack left robust, and its cost. A pass is one image, forward or backward."""

    robust: int
    passes: int
    seconds: float


def records_of(run: Run) -> list[dict[str, Any]]:
    """A run's stored results for a benchmark to read, as `report --format json` gives them.

    There is a dict for each defence, and the undefended model's comes first.
    """
    return to_json_list(reading.load(run.store, run.manifest))


def robust_before_audit(record: dict[str, Any], records: list[dict[str, Any]]) -> int:
    """How many images a defence kept under the attacks in --attacks alone: the robustness that it would claim.

    The harness then adds adaptive attacks (the "audit"), so this adds what they broke back to the final count. `record`
    is the defence's results, and `records` those of all defences on its model, the undefended one first.
    """
    if record["audit"]:
        # "taken" holds how many more images each adaptive attack broke, and each that another run had stored.
        broken_by_audit = sum(record["audit"]["taken"].values())
    elif record is records[0]:
        # The undefended model has no "audit" entry, but each defence's says how many images the audit took from that
        # model. Those may be the same images, so we use the largest count and not the sum.
        broken_by_audit = max((other["audit"]["taken_from_baseline"] for other in records if other["audit"]), default=0)
    else:
        broken_by_audit = 0
    return record["correct"]["worst"] + broken_by_audit  # "worst": the images that resisted every attack


def threat_of(run: Run) -> Threat:
    """A run's first norm and eps as a `Threat`, so that an attack outside the harness gets the same limit as ours."""
    spec = run.experiment.threats[0]
    return Threat(spec.norm, spec.radius)


class Contest:
    """Runs attacks, ours and other libraries', on the same model and images.

    Args:
        flags: Options of `run`, which name the model, the data and the threat. A method's own `flags` add to them.
        clock: What attacks are timed by.
    """

    def __init__(self, flags: suite.Flags, clock: Callable[[], float] = time.perf_counter) -> None:
        """Sets up a comparison of attacks on the model, images and eps that `flags`, options of `run`, name.

        Attacks are timed by `clock`. Results go to a temporary folder, which is deleted with this object.
        """
        self.flags = flags
        self._clock = clock
        self._stores = tempfile.TemporaryDirectory()

    def draft(self, **flags: Any) -> Run:
        """Sets up an evaluation without starting it, for a benchmark to run, or to take the model and images from.

        `flags` are options of the `run` command, which add to this object's. The evaluation gets a new, empty results
        folder, so that no cached result makes an attack look fast.
        """
        store = Store(Path(tempfile.mkdtemp(dir=self._stores.name)))
        # No suite file, and by default one worker, so that the work is done in this process.
        experiment, resources = suite.resolve(None, self.flags | {"workers": 1} | flags)
        return Run.draft(store, experiment, resources, devices.pick(resources.device))

    def finished(self, **flags: Any) -> Run:
        """Does a whole evaluation as the `run` command would, with `flags` added and nothing cached.

        Returns the run, from which a benchmark can read the results and rebuild the defended models.
        """
        checked_run = validation.validate(self.draft(**flags))
        return run_experiment(checked_run).runs[0]  # there is one run for each seed

    def records(self, **flags: Any) -> list[dict[str, Any]]:
        """Does a whole evaluation with `flags` added, and returns each defence's results, to print or check."""
        return records_of(self.finished(**flags))

    def describe(self) -> str:
        """A heading for timings: the device, and the precision in which our attack `fast` searches there."""
        run = self.draft()
        model_and_data = run.loader[0]
        no_defense = run.plugins.defenses[0].instance
        undefended = DefendedModel(run.runtime, model_and_data, no_defense, {})
        # A "direct" target is the model as gradient attacks get it. Its `rough` is a bf16 copy for them to search on,
        # which exists if bf16 is faster here and accurate enough.
        precision = "bf16" if undefended.target("direct").rough else run.runtime.precision
        return f"{devices.describe(run.runtime.device, run.runtime.cores)}; fast explores in {precision}"

    def ours(self, attack: str, **flags: Any) -> Score:
        """Runs our attack of this name on the undefended model, to compare its robust count and cost with libraries'.

        The time includes optimising the network for speed, checking the examples, and storing them. It leaves out
        loading and planning.
        """
        devices.keep_freed_memory()  # a faster malloc for the whole process, so for other libraries too
        run = validation.validate(self.draft(attacks=attack, **flags))
        # We take the harness's steps one by one, so that the clock can start after planning.
        run.store.begin(run.manifest)
        with devices.arithmetic():  # repeatable float32, as in a real run
            plan = Planner(run, 0).prepare()  # lists the work to do on the first, and only, model
        # Planning has cached the model's optimised network (`tuned`). It is dropped, so that making it is timed.
        del run.loader[0].tuned
        started = self._clock()
        for job in run.manifest.jobs():  # each attacks up to 500 images, and stores the results
            tasks.run_job(run, job, plan)
        seconds = self._clock() - started
        (record,) = records_of(run)
        if record["failed"]:
            raise RuntimeError(record["failed"])
        return Score(record["correct"][attack], sum(record["passes"][attack].values()), seconds)

    def library(self, attack: str, **flags: Any) -> Score:
        """The robust count and cost of the unmodified AutoAttack library, which our attacks are measured against.

        `attack` is "autoattack" for all of it, or else the name of one of its attacks. It runs as its README has it: on
        the model as that was loaded, in PyTorch's default arithmetic.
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
        # PyTorch's defaults: all cores, and TF32 convolutions on a GPU.
        with devices.arithmetic(run.runtime.cores, tf32_convolutions=True), devices.seeded(0):
            started = self._clock()
            _, predictions = library.run_standard_evaluation(images, labels, batch_size=PEER_BATCH_SIZE)
            robust = int((predictions == labels).sum())
            return Score(robust, passes.forward + passes.backward, self._clock() - started)

    def peer(self, attack: PeerAttack) -> tuple[Score, Tensor]:
        """Runs another library's attack on the images that are correct when clean, to compare it with ours.

        Returns its robust count and cost, and the norm of each perturbation: infinite where the example isn't
        misclassified.
        """
        run = self.draft()
        model, passes = _counted_copy_of_model(run)
        threat = threat_of(run)
        model_and_data = run.loader[0]
        images, labels = model_and_data.batch(slice(model_and_data.n))
        # PyTorch's defaults, which the library's users get: all cores, and TF32 convolutions on a GPU.
        with devices.arithmetic(run.runtime.cores, tf32_convolutions=True), devices.seeded(0):
            # Our own checks call the original network, so that they don't count among the attack's passes.
            is_correct = model_and_data.network(images).argmax(1) == labels
            images = images[is_correct]
            labels = labels[is_correct]
            started = self._clock()
            batches = zip(images.split(PEER_BATCH_SIZE), labels.split(PEER_BATCH_SIZE), strict=True)
            examples = torch.cat([attack(model, *batch, threat.eps).detach() for batch in batches])
            is_misclassified = model_and_data.network(examples).argmax(1) != labels
            is_broken = is_misclassified & threat.admits(examples, images)  # an example beyond eps doesn't count
            score = Score(int((~is_broken).sum()), passes.forward + passes.backward, self._clock() - started)
            return score, threat.distance(examples, images).masked_fill(~is_misclassified, torch.inf)


def _counted_copy_of_model(run: Run) -> tuple[nn.Module, Passes]:
    """A copy of a run's network for another library to attack, and a counter of its passes, to compare costs by.

    Its weights require gradients, as those of a freshly loaded model do.
    """
    passes = Passes()
    network = copy.deepcopy(run.loader[0].network).requires_grad_()
    # `Head(None)` names no last linear layer, as the other library needs none.
    return Classifier(network, Head(None), passes), passes
