"""Gets one seed's jobs done, on this machine or on Slurm, and then its audit's."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from bench.errors import say
from bench.measuring.accuracy import forecast
from bench.planning import audit_rounds, time_estimate
from bench.planning.planner import Planner
from bench.reuse.redo import Redo
from bench.running.executors import local, slurm
from bench.running.loaded_experiment import LoadedExperiment
from bench.store.manifest import Job
from bench.store.plan import ModelPlan
from bench.views import results, status

# Drawing the report, and logging it to MLflow.
TRACKING_SECONDS = 5


@dataclass
class Execution(LoadedExperiment):
    watch: Callable[[], AbstractContextManager[Callable[[], None]]]
    """Yields a function to call often."""
    plans: list[ModelPlan | None] = field(default_factory=list)

    def run_on_slurm(self, dry_planner: Callable[[int], Planner], redo: Redo, detach: bool) -> None:
        with self.watch() as refresh:
            slurm.execute(self.store, self.manifest, dry_planner, redo, detach, refresh)
        self.plans = self.store.plans(self.manifest)
        if not detach:
            self.audit()

    def run_here(self, planner: Callable[[int], Planner], redo: Redo, tracking: bool) -> None:
        """The rows of slow defences wait until the others are finished and audited."""
        planned = [planner(model).prepare(redo) for model in range(len(self.manifest.models))]
        self.plans, jobs = list(planned), self.manifest.jobs()
        slow_rows = {(model, row.defense) for model, plan in enumerate(planned) for row in plan.rows if row.traits.slow}
        quick = [job for job in jobs if (job.model, job.defense) not in slow_rows]
        slow = [job for job in jobs if (job.model, job.defense) in slow_rows]
        self._announce([quick, slow], time_estimate.audit_ahead(self.manifest, self.plans), tracking)
        for wave in [quick, jobs] if slow else [jobs]:
            self._execute_here(wave)
            self.audit(wave)

    def audit(self, jobs: list[Job] | None = None, wanted: Collection[str] = ()) -> None:
        """`wanted` are the ids of rows to vouch for, even where this seed alone shows no gain over `none`."""
        jobs = self.manifest.jobs() if jobs is None else jobs
        while self.manifest.experiment.audit != "off" and self._extend_audit(jobs, wanted):
            if self.manifest.resources.executor == "slurm":
                with self.watch() as refresh:
                    slurm.execute(self.store, self.manifest, None, Redo(), False, refresh)
            else:
                self._announce([jobs], [], tracking=False)
                self._execute_here(jobs)

    def mark_finished(self) -> None:
        for model, plan in enumerate(self.plans):
            if plan:
                plan.finished = True
                self.store.save_plan(self.manifest, model, plan)

    def _extend_audit(self, jobs: list[Job], wanted: Collection[str]) -> bool:
        """Plans the audit's next rounds for the rows that `jobs` will work on, and returns whether there are any."""
        images, everything = 0, self.manifest.experiment.audit == "all"
        for model, plan in enumerate(self.plans):
            if plan is None:
                continue
            pairs = results.of_model(self.store, self.manifest, model, plan)
            defenses = {job.defense for job in jobs if job.model == model}
            added = audit_rounds.pursue_gains(pairs, self.plugins, everything, defenses)
            added = added or audit_rounds.pursue_rows(pairs, self.plugins, wanted)
            if added:
                self.store.save_plan(self.manifest, model, plan)
                images += added
        if images:
            say(f"Auditing {images:,} image(s) that have resisted so far. --no-audit skips this.")
        return images > 0

    def _announce(self, waves: list[list[Job]], audits: list[float], tracking: bool) -> None:
        """The forecast, for sets of jobs that run one after another. `audits` are seconds yet to be planned."""
        survey = status.survey(self.store, self.manifest, self.plans)
        parts = [part for part in map(survey.only, waves) if part.unfinished]
        if not parts:
            return
        counts = [self._count_workers(part) for part in parts]
        seconds = sum(map(partial(local.expected_seconds, self.manifest.resources, self.runtime), parts, counts))
        audit = forecast.makespan(sorted(audits, reverse=True), max(counts))
        seconds += audit + (TRACKING_SECONDS if tracking else 0)
        text = f"{sum(len(part.unfinished) for part in parts)} block(s) to run with {max(counts)} worker(s) on "
        text += f"{self.runtime.device.type}: expect about {status.duration(seconds)}."
        if audit > 0.1 * seconds:
            text += f" Of that, {status.duration(audit)} is a guess for the audit, which depends on the images won."
        text += time_estimate.guessed_shares(
            self.manifest, self.plans, [job for part in parts for job in part.unfinished]
        )
        say(text + time_estimate.caveats(self.plugins))
        if advice := time_estimate.quicker_command(self.manifest, self.plans, self.plugins, seconds):
            say(advice)

    def _count_workers(self, survey: status.Progress) -> int:
        if self.subjects.in_memory_only:  # it can't be sent to another process
            return 1
        large_images = any(facts.large_images for facts in self.manifest.models)
        return local.count_workers(self.manifest.resources, self.runtime, survey, large_images)

    def _execute_here(self, jobs: list[Job]) -> None:
        survey = status.survey(self.store, self.manifest, self.plans).only(jobs)
        if not survey.unfinished:
            return
        workers = self._count_workers(survey)
        work = [(job, plan) for job in survey.unfinished if (plan := self.plans[job.model])]
        with self.watch() as refresh:
            if workers > 1:
                self.subjects.release()
                work = local.execute(self.store, self.manifest, self.runtime, work, workers, refresh)
            runner = self.job_runner()
            for job, plan in work:
                runner.run(job, plan, refresh)
