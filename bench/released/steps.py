"""The steps as release 0.1 called them, each in terms of today's."""

from collections.abc import Callable
from pathlib import Path

from bench.checking import check as checking
from bench.checking import verify as verifying
from bench.cli import dry_run, progress
from bench.experiment.config import Experiment, Resources, ThreatSpec
from bench.experiment.declarations import DefenseDeclaration
from bench.experiment.defense_plugin import DefensePlugin
from bench.experiment.identity.keys import key_of
from bench.fitting import fitter, training_view
from bench.fitting.shared_work import SharedWork
from bench.measuring.accuracy import cells
from bench.models import defended
from bench.models.classifier import Passes
from bench.models.model_and_data import ModelAndData
from bench.planning.planner import conditions_of
from bench.released.session import Session
from bench.released.v0_2 import functions
from bench.reuse.evidence import Findings
from bench.reuse.redo import Redo
from bench.reuse.restorer import Restorer
from bench.running import coordinator
from bench.running.executors import local, slurm
from bench.store.cache import Cache
from bench.store.manifest import Job, Manifest, ModelFacts
from bench.store.notes import Traits
from bench.store.plan import ModelPlan, RowPlan
from bench.store.record import Record
from bench.store.states import Fitted
from bench.store.store import Store
from bench.views.mlflow.tracker import Tracker
from bench.views.status import Progress
from defenses.base import Defense, State

ESCALATION_SQUARE = "attacks.escalation:GrowingSquare"


class Share(Record):
    value: float


class Defended(defended.Defended):
    def __init__(
        self,
        session: Session,
        subject: ModelAndData,
        defense: Defense,
        state: State,
        traits: Traits | None = None,
        base_traits: Traits | None = None,
        passes: Passes | None = None,
    ) -> None:
        self.session, declared = session, DefenseDeclaration.read(defense, type(defense).__name__)
        optional = traits or Traits(), base_traits or Traits(), passes or Passes()
        super().__init__(session.parts.runtime, subject, defense, state, declared, *optional)

    def anew(self, passes: Passes | None = None) -> defended.Defended:
        parts = self.runtime, self.subject, self.defense, self.state, self.declared, self.traits, self.base_traits
        return defended.Defended(*parts, passes or Passes())


class TrainingView(training_view.TrainingView):
    def __init__(self, session: Session, subject: ModelAndData, defense: Defense, threat: ThreatSpec) -> None:
        super().__init__(_work(session, subject), DefenseDeclaration.read(defense, type(defense).__name__), threat)

    @property
    def reused_seconds(self) -> float:
        return self._work.seconds_saved


def open_session(experiment: Experiment, resources: Resources, out: Path) -> Session:
    store = Store(out)
    return Session(experiment, resources, store, coordinator.device_for(resources, store))


def run(session: Session, tracker: Tracker | None = None, detach: bool = False) -> Manifest:
    return session.parts.run(tracker, progress.monitor, detach=detach).manifest


def describe(session: Session) -> str:
    return dry_run.describe(session.parts)


def prepare(session: Session, manifest: Manifest, model: int) -> ModelPlan:
    return session.parts.planner(manifest, model).prepare()


def recall(session: Session, facts: ModelFacts, model: int) -> ModelPlan:
    return session.parts.planner(dry_run.manifest_of(session.parts, facts), model, dry=True).recall()


def assign(session: Session, facts: ModelFacts, rows: list[RowPlan], surviving: dict[str, float]) -> None:
    for row in rows:
        row.conditions = row.conditions or conditions_of(row, session.experiment, session.resources.batch_size)
    cells.assign(rows, session.parts.plugins, lambda stage: "", lambda row, cell, stage, hints: cell.key)


def fit_key(session: Session, subject: ModelAndData, defense: Defense, threat: ThreatSpec) -> str:
    plugin = DefensePlugin.of(defense, type(defense).__name__)
    train = subject.train if plugin.declared.may_use("train") else None
    fitted_for = (threat.norm, threat.radius) if plugin.declared.may_use("threat") else None
    return key_of(
        subject.fingerprint, plugin.identity, train and train.fingerprint, session.experiment.seed, fitted_for
    )


def fit(session: Session, subject: ModelAndData, defense: Defense, threat: ThreatSpec) -> Fitted:
    key = fit_key(session, subject, defense, threat)
    fitted = fitter.run_fit(DefensePlugin.of(defense, type(defense).__name__), _work(session, subject), threat).fitted
    fitted.save(session.store.state_file(key))
    return fitted


def run_job(session: Session, manifest: Manifest, job: Job, after_each: Callable[[], None] = lambda: None) -> None:
    if plan := session.store.plan(manifest, job.model):
        session.parts.job_runner(manifest).run(job, plan, after_each)


def load_defended(session: Session, manifest: Manifest, model: int, plan: ModelPlan, row: RowPlan) -> Defended:
    found = _restorer(session, manifest).restore(model, plan, row)
    return Defended(session, found.subject, found.defense, found.state, found.traits, found.base_traits)


def count_workers(session: Session, progress: Progress) -> int:
    return 1 if session.provided else local.count_workers(session.resources, session.parts.runtime, progress)


def parallelism(session: Session, workers: int) -> int:
    return min(workers, len(local.gpus(session.resources, session.parts.runtime))) or 1


def execute_locally(
    session: Session, manifest: Manifest, jobs: list[Job], workers: int, refresh: Callable[[], None]
) -> None:
    if workers == 1:
        for job in jobs:
            run_job(session, manifest, job, refresh)
        return
    session.release()
    work = [(job, plan) for job in jobs if (plan := session.store.plan(manifest, job.model))]
    functions.execute(session.store, manifest, session.parts.runtime, work, workers, refresh)


def execute_on_slurm(session: Session, manifest: Manifest, detach: bool, refresh: Callable[[], None]) -> None:
    slurm.execute(
        session.store, manifest, lambda model: session.parts.planner(manifest, model, dry=True), Redo(), detach, refresh
    )


def check(session: Session) -> list[checking.Claim]:
    session.check_all()
    return checking.check(session.parts.plugins, _work(session, session.subject(0)), session.experiment.threats[0])


def verify(session: Session, manifest: Manifest) -> Findings:
    return verifying.verify(session.store, manifest, _restorer(session, manifest))


def _work(session: Session, subject: ModelAndData) -> SharedWork:
    return SharedWork(Cache(session.store), subject, session.parts.runtime, subject.fingerprint)


def _restorer(session: Session, manifest: Manifest) -> Restorer:
    parts = session.parts
    return Restorer(session.store, manifest, parts.plugins, parts.subjects, parts.runtime)
