"""Runs one job: attack a block, judge it, store it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attacks.base import Context, Threat
from bench import devices, fitting
from bench.blocks import Block, DamagedError, Examples, Ints, Span
from bench.cells import CLEAN
from bench.defended import Defended
from bench.errors import one_line
from bench.files import is_disk_trouble
from bench.judge import Verdicts, as_batches, perturbed
from bench.plan import Cell, Job, Manifest, ModelPlan, RowPlan
from bench.session import Session, stages_of
from bench.status import unfinished_cells

Costs = dict[str, float]
ORIGINALS_KEPT = 2


def run_job(session: Session, manifest: Manifest, job: Job, after_each: Callable[[], None] = lambda: None) -> None:
    """A cell that raises is recorded as failed, and the others go on."""
    store = session.store
    plan = store.plan(manifest, job.model)
    if plan is None:
        return
    with store.job_lock(manifest, job), devices.arithmetic():
        runner = _Runner(session, manifest, job, plan)
        failures = store.failures(manifest, job)
        while todo := unfinished_cells(store, plan, job, failures):
            row, cell = todo[0]
            try:
                runner.complete(row, cell)
            except Exception as error:
                if is_disk_trouble(error):
                    raise
                if not (isinstance(error, DamagedError) and store.discard_damaged(plan)):
                    failures[cell.key] = one_line(error)
                    store.save_failures(manifest, job, failures)
            after_each()


def block_seed(seed: int, start: int) -> int:
    """The first block uses the seed itself, and so draws the same noise as the library would."""
    return seed + 1_000_003 * start


def load_defended(session: Session, manifest: Manifest, model: int, plan: ModelPlan, row: RowPlan) -> Defended:
    subject, defense = session.same_subject(manifest, model), session.defenses[row.defense]
    fitted = fitting.load(session.store.state_file(row.fit_key), session.device)
    if fitted is None:
        raise DamagedError("the defence's fitted state is missing or damaged; run the same command again")
    return Defended(session, subject, defense, fitted.state, row.traits, plan.rows[0].traits)


class _Runner:
    def __init__(self, session: Session, manifest: Manifest, job: Job, plan: ModelPlan) -> None:
        self.session, self.manifest, self.job, self.plan, self.store = session, manifest, job, plan, session.store
        self._models: dict[str, Defended] = {}

    def complete(self, row: RowPlan, cell: Cell) -> None:
        folder, is_hints = self.store.cell(cell.key), cell is row.hints
        # Whoever comes first computes a cell that jobs share; the others wait and find it done.
        with self.store.lock(f"{cell.key}-{self.job.start}"):
            for span in folder.gaps(self.job.start, self.job.stop):
                model = self._model(self.plan.rows[0] if is_hints else row)
                with devices.using(self.session.device, self.store.root):
                    folder.write(span, *self._compute(model, row, cell, span))

    def _model(self, row: RowPlan) -> Defended:
        if row.defended not in self._models:
            self._models[row.defended] = load_defended(self.session, self.manifest, self.job.model, self.plan, row)
        return self._models[row.defended]

    def _compute(self, model: Defended, row: RowPlan, cell: Cell, span: Span) -> tuple[Block, Examples | None]:
        images, labels = model.subject.batch(slice(*span))
        seed = block_seed(self.manifest.experiment.seed, span[0])
        context = Context(Threat(row.threat.norm, row.threat.radius), seed, model.subject.classes)
        if cell.attack == CLEAN:
            costs: Costs = {}
            with _metered(model, seed, costs):
                predictions = model.judge.predict(images, labels)
            return Block(_numpy(labels), _numpy(predictions), costs), None
        if cell is row.hints:
            points, costs = self._propose(model, cell, images, labels, context)
            indices = np.tile(np.arange(*span), len(points))
            hints = Examples(indices, _numpy((points - images).flatten(0, 1)), _numpy(images[:0]))
            return Block(_numpy(labels), _numpy(labels), costs), hints
        return self._attack(model, row, cell, span, context)

    def _attack(
        self, model: Defended, row: RowPlan, cell: Cell, span: Span, context: Context
    ) -> tuple[Block, Examples | None]:
        before = self.store.cell(cell.after or "").read(*span)
        if before is None:
            raise DamagedError("the stage before this one is missing")
        standing = np.flatnonzero(before.predictions == before.labels)
        if not len(standing) or context.threat.eps == 0:
            return Block(before.labels, before.predictions), None
        images, labels = model.subject.batch(torch.from_numpy(standing + span[0]))
        if cell.uses_hints and row.hints:
            hints = tuple(perturbed(images, deltas) for deltas in self._hints(row.hints, standing + span[0]).to(images))
            context = replace(context, hints=hints)
        candidates, costs = self._propose(model, cell, images, labels, context)
        with _metered(model, context.seed + 1, costs):  # the judge's draws are not the attack's
            verdicts = model.judge.assess(candidates, images, labels, context.threat)
        before.predictions[standing] = _numpy(verdicts.predictions)
        block = Block(before.labels, before.predictions, costs | {"rejected": verdicts.rejected})
        return block, _evidence(
            verdicts, images, labels, standing + span[0]
        ) if self.manifest.experiment.evidence else None

    def _propose(
        self, model: Defended, cell: Cell, images: Tensor, labels: Tensor, context: Context
    ) -> tuple[Tensor, Costs]:
        if context.threat.eps == 0:
            return images[None], {}
        attack = stages_of(cell.attack)[cell.stage]
        target = model.target(getattr(attack, "gradients", None))
        costs: Costs = {}
        with (
            _metered(model, context.seed, costs),
            devices.arithmetic(tf32=self.manifest.experiment.precision == "tf32"),
        ):
            # Copies, so that the judge's images are beyond the attack's reach.
            return as_batches(attack.run(target, images.clone(), labels.clone(), context), images), costs

    def _hints(self, cell: Cell, indices: Ints) -> Tensor:
        """Deltas of shape (points, images, ...)."""
        folder, parts = self.store.cell(cell.key), []
        for start, stop in folder.covering(indices[0], indices[-1] + 1):
            examples = folder.examples((start, stop))
            assert examples is not None
            deltas = torch.from_numpy(examples.deltas).unflatten(0, (-1, stop - start))
            parts.append(deltas[:, indices[(start <= indices) & (indices < stop)] - start])
        return torch.cat(parts, 1)


@contextmanager
def _metered(model: Defended, seed: int, costs: Costs) -> Iterator[None]:
    """Seeds a piece of work, and adds its time and passes to `costs`."""

    def read() -> Costs:
        devices.synchronize(model.subject.device)
        return {"seconds": time.perf_counter(), "forward": model.passes.forward, "backward": model.passes.backward}

    before = read()
    with devices.seeded(seed):
        yield
    for name, value in read().items():
        costs[name] = costs.get(name, 0) + value - before[name]


def _evidence(verdicts: Verdicts, images: Tensor, labels: Tensor, indices: Ints) -> Examples:
    broken = verdicts.predictions != labels
    return Examples(indices[_numpy(broken)], _numpy(verdicts.deltas[broken]), _numpy(images[broken][:ORIGINALS_KEPT]))


def _numpy(tensor: Tensor) -> NDArray[Any]:
    return tensor.cpu().numpy()
