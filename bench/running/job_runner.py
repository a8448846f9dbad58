"""Runs one job: each cell that it lacks, by that cell's kind, into the store."""

import math
import time
from collections.abc import Callable

from bench.errors import PLUGIN_ERRORS, one_line
from bench.experiment.plugins import Plugins
from bench.machine import crashes, cuda, devices
from bench.machine.files import is_disk_trouble
from bench.measuring import kinds
from bench.measuring.kind import Task
from bench.models.defended import Defended
from bench.reuse.restorer import ChangedError, Restorer
from bench.store.cell_folder import DamagedError, Span
from bench.store.manifest import Job, Manifest
from bench.store.plan import Cell, ModelPlan, RowPlan
from bench.store.store import Store
from bench.views.status import unfinished_cells

# So that an interruption costs a slow row little. With fewer, a search has too few images to measure its gains on.
SLOW_SPAN = 20


class JobRunner:
    def __init__(self, store: Store, manifest: Manifest, plugins: Plugins, restorer: Restorer) -> None:
        self.store, self.manifest, self._plugins, self._restorer = store, manifest, plugins, restorer
        self._models: dict[str, Defended] = {}
        self._changed: dict[str, ChangedError] = {}

    def run(
        self,
        job: Job,
        plan: ModelPlan,
        after_each: Callable[[], None] = lambda: None,
        cheap_only: bool = False,
        deadline: float = math.inf,
    ) -> None:
        """A cell that raises is recorded as failed, and the others go on. It stops once it stores a result late."""
        store, manifest = self.store, self.manifest
        with store.job_lock(manifest, job), devices.arithmetic():
            failures = store.failures(manifest, job)
            while todo := unfinished_cells(store, plan, job, failures, cheap_only=cheap_only):
                row, cell = todo[0]
                where = f"{manifest.row_name(job.model, job.defense)} / {cell.attack} {cell.stage} at {row.threat.eps}"
                try:
                    with crashes.step(where):
                        self._complete(job, plan, row, cell, deadline)
                except crashes.DeviceLostError as error:
                    raise crashes.DeviceLostError(error.args[0], cell.key) from error
                except PLUGIN_ERRORS as error:
                    if is_disk_trouble(error) or isinstance(error, cuda.BusyError):
                        raise
                    if not (isinstance(error, DamagedError) and store.discard_damaged(plan)):
                        failures[cell.key] = one_line(error)
                        store.save_failures(manifest, job, failures)
                after_each()
                if time.time() > deadline:
                    break
        self._models.clear()

    def _complete(self, job: Job, plan: ModelPlan, row: RowPlan, cell: Cell, deadline: float) -> None:
        attacked = plan.baseline if row.runs_undefended(cell) else row
        if attacked.defended in self._changed:
            raise self._changed[attacked.defended]
        try:
            # Whoever comes first computes a cell that jobs share; the others wait and find it done.
            with self.store.lock(f"{cell.key}-{job.start}"):
                for span in self._spans(job, row, cell):
                    with devices.using(self._restorer.device, self.store.root):
                        model = self._model(job.model, plan, attacked)
                        self._run_task(Task(self.store, self.manifest, self._plugins, row, cell, span, model), attacked)
                    if time.time() > deadline:
                        break
        except ChangedError as error:
            self._changed[attacked.defended] = error  # so that its other cells fail at once
            raise

    def _run_task(self, task: Task, attacked: RowPlan) -> None:
        with devices.seeded(task.seed):
            block, examples = kinds.named(task.cell.kind).run(task)
        has_run = block.costs or task.cell in task.row.further.values()
        if has_run and not self._plugins.defenses[attacked.defense].built_in:
            # `wrap` has just run again, and may have read a checkpoint that is being retrained.
            self._restorer.require_unchanged(task.model, attacked)
        self.store.cell(task.cell.key).write(task.span, block, examples)

    def _spans(self, job: Job, row: RowPlan, cell: Cell) -> list[Span]:
        """What the cell lacks, in pieces whose images fit in memory."""
        gaps, audit_round = self.store.cell(cell.key).gaps(job.start, job.stop), row.round_of(cell)
        if not gaps or (audit_round and audit_round.is_checks):  # its tests need their few images together
            return gaps
        size = self._restorer.images_at_once(job.model)
        if row.traits.slow and not row.runs_undefended(cell):
            size = min(size, SLOW_SPAN)
        return [(first, min(first + size, stop)) for start, stop in gaps for first in range(start, stop, size)]

    def _model(self, model: int, plan: ModelPlan, row: RowPlan) -> Defended:
        if row.defended not in self._models:
            if row.ingredients and row.ingredients.defense_code != self._plugins.defenses[row.defense].code:
                raise ChangedError("the defence's code was edited after the run began")
            self._models[row.defended] = self._restorer.restore(model, plan, row)
        return self._models[row.defended]
