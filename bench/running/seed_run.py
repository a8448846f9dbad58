"""One seed's experiment as it is worked through: its plans, its blocks and its audit."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from bench.errors import say
from bench.planning import audit_rounds
from bench.running.loaded_experiment import LoadedExperiment
from bench.store.manifest import BLOCK, Job
from bench.store.plan import ModelPlan
from bench.views import results


@dataclass
class SeedRun(LoadedExperiment):
    execute: Callable[["SeedRun", list[Job], bool], None]
    """Gets these jobs done, or only their cheap columns. Raises `OutOfTimeError`."""
    plans: list[ModelPlan | None] = field(init=False)

    def __post_init__(self) -> None:
        self.plans = [None] * len(self.manifest.models)

    def stages(self, start: int) -> list[list[Job]]:
        """A block's jobs: first without the slow defences, whose rows wait until the others are audited."""
        jobs = [job for job in self.manifest.jobs() if job.start == start]
        slow = {(model, row.defense) for model, plan in self._planned() for row in plan.rows if row.traits.slow}
        return [[job for job in jobs if (job.model, job.defense) not in slow], *([jobs] if slow else [])]

    def run_cheap_columns(self) -> None:
        """Those of the first block, where it has dear ones too."""
        if any(cell.dear for _, plan in self._planned() for row in plan.rows for cell in row.cells()):
            self.execute(self, self.stages(0)[0], True)

    def run_block(self, start: int) -> None:
        for jobs in self.stages(start):
            self.execute(self, jobs, False)
            self.audit_blocks(jobs)
            # For these, the block is the whole test set.
            self.audit([job for job in jobs if self.manifest.models[job.model].n <= BLOCK])

    def audit_blocks(self, jobs: Sequence[Job]) -> None:
        """Each block of `jobs` by itself."""
        while self._extend_blocks(jobs):
            self.execute(self, list(jobs), False)

    def audit(self, jobs: list[Job] | None = None, wanted: Collection[str] = ()) -> None:
        """The final audit. `wanted` are ids of rows to vouch for, even if this seed alone shows no gain over `none`."""
        jobs = self.manifest.jobs() if jobs is None else jobs
        while self.manifest.experiment.audit != "off" and self._extend_audit(jobs, wanted):
            self.execute(self, jobs, False)

    def mark_finished(self) -> None:
        for model, plan in self._planned():
            plan.finished = True
            self.store.save_plan(self.manifest, model, plan)

    def _planned(self) -> list[tuple[int, ModelPlan]]:
        return [(model, plan) for model, plan in enumerate(self.plans) if plan]

    def _extend_blocks(self, jobs: Sequence[Job]) -> bool:
        is_extended = False
        for model, plan in self._planned():
            own = [job for job in jobs if job.model == model and audit_rounds.goes_by_blocks(self.manifest, model)]
            defenses = {job.defense for job in own}
            if sum(
                audit_rounds.pursue_block(self.store, self.manifest, model, plan, self.plugins, block, defenses)
                for block in sorted({job.span for job in own})
            ):
                self.store.save_plan(self.manifest, model, plan)
                is_extended = True
        return is_extended

    def _extend_audit(self, jobs: list[Job], wanted: Collection[str]) -> bool:
        """Plans the audit's next rounds for the rows that `jobs` will work on, and returns whether there are any."""
        images, everything = 0, self.manifest.experiment.audit == "all"
        for model, plan in self._planned():
            if not (defenses := {job.defense for job in jobs if job.model == model}):
                continue
            pairs = results.of_model(self.store, self.manifest, model, plan)
            added = audit_rounds.pursue_gains(pairs, self.plugins, everything, defenses)
            added = added or audit_rounds.pursue_rows(pairs, self.plugins, wanted)
            if added:
                self.store.save_plan(self.manifest, model, plan)
                images += added
        if images:
            say(f"Auditing {images:,} image(s) that have resisted so far, over all rows. --no-audit skips this.")
        return images > 0
