"""Runs one job: attack a block, judge it, store it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import JsonValue
from torch import Tensor

from attacks.base import Context, Threat
from attacks.batching import is_out_of_memory
from bench.errors import PLUGIN_ERRORS, one_line
from bench.experiment.plugins import Plugins
from bench.machine import crashes, cuda, devices
from bench.machine.files import is_disk_trouble
from bench.measuring.accuracy.attack_context import with_requests
from bench.models.defended import Defended
from bench.models.judge import Verdicts, as_batches, perturbed
from bench.reuse.restorer import ChangedError, Restorer
from bench.store.cell_folder import Block, DamagedError, Examples, Ints, Span
from bench.store.manifest import Job, Manifest, block_seed
from bench.store.plan import CLEAN, Cell, ModelPlan, RowPlan
from bench.store.store import Store
from bench.views.status import unfinished_cells

Costs = dict[str, float]
ORIGINALS_KEPT = 2
# So that an interruption costs a slow row little. With fewer, a search has too few images to measure its gains on.
SLOW_SPAN = 20


class JobRunner:
    def __init__(self, store: Store, manifest: Manifest, plugins: Plugins, restorer: Restorer) -> None:
        self.store, self.manifest, self._plugins, self._restorer = store, manifest, plugins, restorer
        self._models: dict[str, Defended] = {}
        self._changed: dict[str, ChangedError] = {}

    def run(self, job: Job, plan: ModelPlan, after_each: Callable[[], None] = lambda: None) -> None:
        """A cell that raises is recorded as failed, and the others go on."""
        store, manifest = self.store, self.manifest
        with store.job_lock(manifest, job), devices.arithmetic():
            failures = store.failures(manifest, job)
            while todo := unfinished_cells(store, plan, job, failures):
                row, cell = todo[0]
                where = f"{manifest.row_name(job.model, job.defense)} / {cell.attack} {cell.stage} at {row.threat.eps}"
                try:
                    with crashes.step(where):
                        self._complete(job, plan, row, cell)
                except crashes.DeviceLostError as error:
                    raise crashes.DeviceLostError(error.args[0], cell.key) from error
                except PLUGIN_ERRORS as error:
                    if is_disk_trouble(error) or isinstance(error, cuda.BusyError):
                        raise
                    if not (isinstance(error, DamagedError) and store.discard_damaged(plan)):
                        failures[cell.key] = one_line(error)
                        store.save_failures(manifest, job, failures)
                after_each()
        self._models.clear()

    def _complete(self, job: Job, plan: ModelPlan, row: RowPlan, cell: Cell) -> None:
        folder, attacked = self.store.cell(cell.key), plan.baseline if cell is row.hints else row
        if attacked.defended in self._changed:
            raise self._changed[attacked.defended]
        # Whoever comes first computes a cell that jobs share; the others wait and find it done.
        with self.store.lock(f"{cell.key}-{job.start}"):
            for span in self._spans(job, row, cell):
                with devices.using(self._restorer.device, self.store.root), self._noting_changes(attacked):
                    model = self._model(job.model, plan, attacked)
                    block, examples = self._compute(model, row, cell, span)
                    if block.costs and not self._plugins.defenses[attacked.defense].built_in:
                        # `wrap` has just run again, and may have read a checkpoint that is being retrained.
                        self._restorer.require_unchanged(model, attacked)
                    folder.write(span, block, examples)

    def _spans(self, job: Job, row: RowPlan, cell: Cell) -> list[Span]:
        """What the cell lacks, in pieces whose images fit in memory."""
        gaps, audit_round = self.store.cell(cell.key).gaps(job.start, job.stop), row.round_of(cell)
        if not gaps or (audit_round and audit_round.is_checks):  # its tests need their few images together
            return gaps
        size = self._restorer.images_at_once(job.model)
        if row.traits.slow and cell is not row.hints:
            size = min(size, SLOW_SPAN)
        return [(first, min(first + size, stop)) for start, stop in gaps for first in range(start, stop, size)]

    @contextmanager
    def _noting_changes(self, row: RowPlan) -> Iterator[None]:
        """So that a model that has changed fails its other cells at once."""
        try:
            yield
        except ChangedError as error:
            self._changed[row.defended] = error
            raise

    def _model(self, model: int, plan: ModelPlan, row: RowPlan) -> Defended:
        if row.defended not in self._models:
            if row.ingredients and row.ingredients.defense_code != self._plugins.defenses[row.defense].code:
                raise ChangedError("the defence's code was edited after the run began")
            self._models[row.defended] = self._restorer.restore(model, plan, row)
        return self._models[row.defended]

    def _compute(self, model: Defended, row: RowPlan, cell: Cell, span: Span) -> tuple[Block, Examples | None]:
        seed = block_seed(self.manifest.experiment.seed, span[0])
        context = Context(Threat(row.threat.norm, row.threat.radius), seed, model.subject.classes)
        if cell.attack != CLEAN and cell is not row.hints:
            return self._attack(model, row, cell, span, context)
        images, labels = model.subject.batch(slice(*span))
        if cell.attack == CLEAN:
            costs: Costs = {}
            with _metered(model, seed, costs):
                if model.is_judged_in_place:
                    predictions, votes = model.draw_judge.predict(torch.arange(*span), images, labels)
                    draws = _numpy(votes) if model.traits.randomized else None
                    return Block(_numpy(labels), _numpy(predictions), costs, draws), None
                return Block(_numpy(labels), _numpy(model.judge.predict(images, labels)), costs), None
        points, costs = self._propose(model, cell, images, labels, context)
        indices = np.tile(np.arange(*span), len(points))
        hints = Examples(indices, _numpy((points - images).flatten(0, 1)), _numpy(images[:0]))
        return Block(_numpy(labels), _numpy(labels), costs), hints

    def _attack(
        self, model: Defended, row: RowPlan, cell: Cell, span: Span, context: Context
    ) -> tuple[Block, Examples | None]:
        before = self.store.cell(cell.after or "").read(*span)
        if before is None:
            raise DamagedError("the stage before this one is missing")
        standing = np.flatnonzero(before.predictions == before.labels)
        audit_round = row.round_of(cell)
        if audit_round:
            standing = standing[np.isin(standing + span[0], audit_round.images)]
        if not len(standing) or context.threat.eps == 0:
            return Block(before.labels, before.predictions, votes=before.votes), None
        images, labels = model.subject.batch(torch.from_numpy(standing + span[0]))
        if cell.uses_hints and row.hints:
            hints = tuple(perturbed(images, deltas) for deltas in self._hints(row.hints, standing + span[0]).to(images))
            context = replace(context, hints=hints)
        try:
            candidates, costs = self._propose(model, cell, images, labels, context)
        except PLUGIN_ERRORS as error:
            if (
                audit_round is None
                or is_disk_trouble(error)
                or is_out_of_memory(error)
                or crashes.spoils_process(error)
            ):
                raise
            # The audit asks things of a defence that it never promised. Its tests decide what the rest is worth.
            return Block(before.labels, before.predictions, {}, before.votes, {"error": one_line(error)}), None
        with _metered(model, context.seed + 1, costs):  # the judge's draws are not the attack's
            if model.is_judged_in_place:
                indices = torch.from_numpy(standing + span[0])
                verdicts = model.draw_judge.assess(candidates, indices, images, labels, context.threat)
            else:
                verdicts = model.judge.assess(candidates, images, labels, context.threat)
        if before.votes is not None and verdicts.votes is not None:
            before.votes[standing] = np.minimum(before.votes[standing], _numpy(verdicts.votes))
        before.predictions[standing] = _numpy(verdicts.predictions)
        block = Block(before.labels, before.predictions, costs | {"rejected": verdicts.rejected}, before.votes)
        block.findings = cast(dict[str, JsonValue], context.findings)
        if not self.manifest.experiment.evidence:
            return block, None
        return block, _evidence(verdicts, images, labels, standing + span[0])

    def _propose(
        self, model: Defended, cell: Cell, images: Tensor, labels: Tensor, context: Context
    ) -> tuple[Tensor, Costs]:
        if context.threat.eps == 0:
            return images[None], {}
        stage = self._plugins.stage(cell.attack, cell.stage)
        if cell.code not in ("", stage.code):
            raise RuntimeError("the attack's code was edited after the run began")
        model = model.with_tf32_convolutions if cell.tf32_convolutions else model
        attack, target = stage.build(), model.target(stage.declared.gradients)
        context = with_requests(context, stage.declared, model)
        costs: Costs = {}
        with (
            _metered(model, context.seed, costs),
            devices.arithmetic(1, self.manifest.experiment.precision == "tf32", cell.tf32_convolutions),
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
    with devices.seeded(seed), devices.arithmetic():
        yield
    for name, value in read().items():
        costs[name] = costs.get(name, 0) + value - before[name]


def _evidence(verdicts: Verdicts, images: Tensor, labels: Tensor, indices: Ints) -> Examples:
    broken = verdicts.predictions != labels
    return Examples(indices[_numpy(broken)], _numpy(verdicts.deltas[broken]), _numpy(images[broken][:ORIGINALS_KEPT]))


def _numpy(tensor: Tensor) -> NDArray[Any]:
    return tensor.cpu().numpy()
