"""experiment -> plan -> jobs -> store -> MLflow."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch

from bench.errors import say
from bench.experiment.config import Experiment, Resources
from bench.experiment.plugins import Plugins
from bench.machine import cuda, devices
from bench.models.runtime import Runtime
from bench.models.subjects import Subjects
from bench.planning import audit_rounds, forecast, validation
from bench.planning.fitter import Fit
from bench.planning.planner import Planner
from bench.planning.redo import Redo
from bench.planning.restorer import Restorer
from bench.running import outlook
from bench.running.executors import local, slurm
from bench.running.job_runner import JobRunner
from bench.store.manifest import Job, Manifest
from bench.store.plan import ModelPlan
from bench.store.store import Store
from bench.views import results, selection, status
from bench.views.tracker import Tracker
from reports import summary
from reports.rows import Row

PUBLISH_SECONDS = 120
# Drawing the report, and logging it to MLflow.
TRACKING_SECONDS = 5

Monitor = Callable[[Store, Manifest, Callable[[], None]], AbstractContextManager[Callable[[], None]]]
"""Given what to call when a job ends, it yields a function to call often."""

_Watch = Callable[[Manifest], AbstractContextManager[Callable[[], None]]]


class Finished(NamedTuple):
    manifest: Manifest
    plans: list[ModelPlan | None]
    """This run's own. Another run of the same command, on a plugin that reads something else, may store others."""


@contextmanager
def _silently(store: Store, manifest: Manifest, on_job_done: Callable[[], None]) -> Iterator[Callable[[], None]]:
    yield on_job_done


def device_for(resources: Resources, store: Store) -> torch.device:
    """On a cluster the nodes pick their device; the login node only checks the input."""
    if resources.executor == "slurm":
        slurm.require_cluster(store.root)
        return torch.device("cpu")
    return devices.pick(resources.device)


@dataclass
class Coordinator:
    experiment: Experiment
    resources: Resources
    store: Store
    runtime: Runtime
    plugins: Plugins
    subjects: Subjects
    command: list[str] = field(default_factory=list)
    _fits: dict[str, Fit] = field(default_factory=dict)

    @classmethod
    def of(cls, experiment: Experiment, resources: Resources, store: Store) -> "Coordinator":
        runtime = Runtime.of(experiment, resources, device_for(resources, store), devices.cores())
        return cls(experiment, resources, store, runtime, Plugins(experiment), Subjects(experiment, runtime.device))

    def check(self) -> Manifest:
        cuda.claim(self.runtime.device)
        with devices.arithmetic():
            return validation.check_all(self.experiment, self.resources, self.runtime, self.plugins, self.subjects)

    def planner(self, manifest: Manifest, model: int, dry: bool = False) -> Planner:
        subject = self.subjects.unchanged(model, manifest.models[model])
        return Planner(self.store, manifest, model, subject, self.plugins, self.runtime, dry, self._fits)

    def job_runner(self, manifest: Manifest) -> JobRunner:
        restorer = Restorer(self.store, manifest, self.plugins, self.subjects, self.runtime)
        return JobRunner(self.store, manifest, self.plugins, restorer)

    def run(
        self, tracker: Tracker | None = None, monitor: Monitor = _silently, redo: Redo = Redo(), detach: bool = False
    ) -> Finished:
        """For an experiment with one seed."""
        return self.run_seeds(tracker, monitor, redo, detach)[0]

    def run_seeds(
        self, tracker: Tracker | None = None, monitor: Monitor = _silently, redo: Redo = Redo(), detach: bool = False
    ) -> list[Finished]:
        """Computes whatever the store lacks, a seed at a time."""
        first, published = self.check().model_copy(update={"command": self.command}), time.monotonic()
        manifests = self.store.with_other_seeds(first)

        def publish_finished_rows() -> None:
            nonlocal published
            if tracker and time.monotonic() - published > PUBLISH_SECONDS:
                tracker.attempt(first)
                published = time.monotonic()

        def watch(manifest: Manifest) -> AbstractContextManager[Callable[[], None]]:
            return monitor(self.store, manifest, publish_finished_rows)

        self._fits.clear()
        for manifest in manifests:
            self.store.begin(manifest)
        if tracker:
            tracker.attempt()
        finished = []
        with devices.arithmetic():
            for place, manifest in enumerate(manifests):
                if len(manifests) > 1:
                    say(f"Seed {manifest.experiment.seed}, {place + 1} of {len(manifests)}. Each has its own forecast.")
                again, own = redo.after_first_seed if place else redo, self._under(manifest)
                if self.resources.executor == "slurm":
                    plans = own._run_on_slurm(manifest, watch, again, detach)
                else:
                    plans = own._run_here(manifest, watch, again, bool(tracker))
                finished.append(Finished(manifest, plans))
            if not detach:
                self._audit_joint_gains(finished, watch)
        for manifest, plans in [] if detach else finished:
            for model, plan in enumerate(plans):
                if plan:
                    self.store.save_plan(manifest, model, plan.model_copy(update={"finished": True}))
        return finished

    def rows(self, finished: list[Finished]) -> list[Row]:
        manifests, plans = zip(*finished, strict=True)
        return selection.load(self.store, [manifests], plans=plans)

    def _under(self, manifest: Manifest) -> "Coordinator":
        """For another seed. The models and plugins stay loaded."""
        experiment = manifest.experiment
        return replace(self, experiment=experiment, runtime=replace(self.runtime, seed=experiment.seed))

    def _run_on_slurm(self, manifest: Manifest, watch: _Watch, redo: Redo, detach: bool) -> list[ModelPlan | None]:
        with watch(manifest) as refresh:
            slurm.execute(self.store, manifest, partial(self.planner, manifest, dry=True), redo, detach, refresh)
        plans = self.store.plans(manifest)
        if not detach:
            self._audit(manifest, plans, manifest.jobs(), watch)
        return plans

    def _run_here(self, manifest: Manifest, watch: _Watch, redo: Redo, tracking: bool) -> list[ModelPlan | None]:
        """The rows of slow defences wait until the others are finished and audited."""
        planned = [self.planner(manifest, model).prepare(redo) for model in range(len(manifest.models))]
        slow = {(model, row.defense) for model, plan in enumerate(planned) for row in plan.rows if row.traits.slow}
        plans, quick = list[ModelPlan | None](planned), [job for job in manifest.jobs() if job[:2] not in slow]
        waves = [quick, [job for job in manifest.jobs() if job[:2] in slow]]
        self._announce(manifest, plans, waves, outlook.audit_ahead(manifest, plans), tracking)
        for jobs in [quick, manifest.jobs()] if slow else [quick]:
            self._execute_here(manifest, plans, jobs, watch)
            self._audit(manifest, plans, jobs, watch)
        return plans

    def _audit_joint_gains(self, finished: list[Finished], watch: _Watch) -> None:
        """Those that no seed's own comparison with `none` has led the audit to."""
        if len(finished) == 1 and self.experiment.baseline == "none":
            return
        audited: set[str] = set()
        # A gain that falls can, by Holm's correction or as a baseline, make another one significant.
        while wanted := summary.unverified(self.rows(finished)) - audited:
            audited |= wanted
            for manifest, plans in finished:
                self._under(manifest)._audit(manifest, plans, manifest.jobs(), watch, wanted)

    def _audit(
        self,
        manifest: Manifest,
        plans: list[ModelPlan | None],
        jobs: list[Job],
        watch: _Watch,
        wanted: Collection[str] = (),
    ) -> None:
        while self.experiment.audit != "off" and self._extend_audit(manifest, plans, wanted):
            if self.resources.executor == "slurm":
                with watch(manifest) as refresh:
                    slurm.execute(self.store, manifest, None, Redo(), False, refresh)
            else:
                self._announce(manifest, plans, [jobs], [], False)
                self._execute_here(manifest, plans, jobs, watch)

    def _extend_audit(self, manifest: Manifest, plans: list[ModelPlan | None], wanted: Collection[str]) -> bool:
        """Plans the audit's next rounds, and returns whether there are any."""
        rows, images = results.load(self.store, manifest, plans=plans), 0
        per_model = len(rows) // len(plans)
        for model, plan in enumerate(plans):
            own = rows[model * per_model : (model + 1) * per_model]
            if plan and (
                added := audit_rounds.extend(plan, own, self.plugins, self.experiment.audit == "all")
                or audit_rounds.vouch_for(plan, own, self.plugins, wanted)
            ):
                self.store.save_plan(manifest, model, plan)
                images += added
        if images:
            say(f"Auditing {images:,} image(s) that have resisted so far. --no-audit skips this.")
        return images > 0

    def _announce(
        self,
        manifest: Manifest,
        plans: list[ModelPlan | None],
        waves: list[list[Job]],
        audits: list[float],
        tracking: bool,
    ) -> None:
        """The forecast, for sets of jobs that run one after another. `audits` are seconds yet to be planned."""
        survey = status.survey(self.store, manifest, plans)
        parts = [part for part in map(survey.only, waves) if part.unfinished]
        if not parts:
            return
        counts = [self._count_workers(manifest, part) for part in parts]
        seconds = sum(map(partial(local.expected_seconds, self.resources, self.runtime), parts, counts))
        audit = forecast.makespan(sorted(audits, reverse=True), max(counts))
        seconds += audit + (TRACKING_SECONDS if tracking else 0)
        text = f"{sum(len(part.unfinished) for part in parts)} block(s) to run with {max(counts)} worker(s) on "
        text += f"{self.runtime.device.type}: expect about {status.duration(seconds)}."
        if audit > 0.1 * seconds:
            text += f" Of that, {status.duration(audit)} is a guess for the audit, which depends on the images won."
        say(text + outlook.caveats(self.plugins))
        if advice := outlook.quicker_command(manifest, plans, self.plugins, seconds):
            say(advice)

    def _count_workers(self, manifest: Manifest, survey: status.Progress) -> int:
        if self.subjects.in_memory_only:  # it can't be sent to another process
            return 1
        large_images = any(facts.large_images for facts in manifest.models)
        return local.count_workers(self.resources, self.runtime, survey, large_images)

    def _execute_here(self, manifest: Manifest, plans: list[ModelPlan | None], jobs: list[Job], watch: _Watch) -> None:
        survey = status.survey(self.store, manifest, plans).only(jobs)
        if not survey.unfinished:
            return
        workers = self._count_workers(manifest, survey)
        work = [(job, plan) for job in survey.unfinished if (plan := plans[job.model])]
        with watch(manifest) as refresh:
            if workers > 1:
                self.subjects.release()
                work = local.execute(self.store, manifest, self.runtime, work, workers, refresh)
            runner = self.job_runner(manifest)
            for job, plan in work:
                runner.run(job, plan, refresh)
