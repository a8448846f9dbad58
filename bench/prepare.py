"""All that comes before the attacks on one model: fit, preflight and timing. Each is done once and cached."""

import platform
from collections.abc import Callable
from importlib import metadata
from typing import TypeVar

import torch

import bench
from attacks.base import Threat
from bench import cells, devices, fingerprints, fitting, preflight, timing
from bench.config import ThreatSpec
from bench.defended import Defended
from bench.errors import InputError, one_line, say
from bench.files import is_disk_trouble
from bench.keys import key_of
from bench.plan import Manifest, ModelFacts, ModelPlan, Record, RowPlan, Timing, Traits
from bench.registry import parameters_of
from bench.session import Session
from bench.subject import Subject
from reports import flags, published

R = TypeVar("R", bound=Record)
LIBRARIES = ("pyautoattack", "robustbench", "torchdiffeq")


class Share(Record):
    value: float


def prepare(session: Session, manifest: Manifest, model: int) -> ModelPlan:
    subject = session.same_subject(manifest, model)
    preparation = _Preparation(session, subject, compute=True)
    with devices.using(session.device, session.store.root):
        rows = preparation.rows()
        shares = preparation.surviving_shares(rows)
    _warn(session, manifest, model, rows)
    preparation.add_timings(rows)
    cells.assign(session, manifest.models[model], rows, shares)
    installed = {name: metadata.version(name) for name in LIBRARIES if any(metadata.distributions(name=name))}
    versions = {
        "defense-bench": bench.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    plan = ModelPlan(rows=rows, versions=versions | installed)
    if damaged := session.store.discard_damaged(plan):
        say(f"{damaged} damaged block(s) of {subject.label} will be computed again.")
    session.store.save_plan(manifest, model, plan)
    return plan


def recall(session: Session, facts: ModelFacts, model: int) -> ModelPlan:
    """The plan as far as the store already knows it. Computes and writes nothing."""
    preparation = _Preparation(session, session.subject(model), compute=False)
    rows = preparation.rows()
    preparation.add_timings(rows)
    cells.assign(session, facts, rows, preparation.surviving_shares(rows))
    return ModelPlan(rows=rows, versions={})


class _Preparation:
    def __init__(self, session: Session, subject: Subject, compute: bool) -> None:
        self.session, self.subject, self.compute = session, subject, compute
        self.fitted: dict[str, fitting.Fitted] = {}

    def rows(self) -> list[RowPlan]:
        experiment = self.session.experiment
        rows = [
            self._row(defense, threat) for threat in experiment.threats for defense in range(len(experiment.defenses))
        ]
        if rows[0].error:
            raise InputError(f"{self.subject.label} fails on its own: {rows[0].error}")
        return rows

    def surviving_shares(self, rows: list[RowPlan]) -> dict[str, float]:
        shares = {}
        for row in rows:
            if row.defense == 0 and row.defended and self.session.experiment.attacks:
                threat = Threat(row.threat.norm, row.threat.radius)
                share = self._note(
                    Share,
                    (row.defended, threat.norm, threat.eps),
                    lambda row=row, threat=threat: Share(value=preflight.surviving_share(self._defended(row), threat)),  # type: ignore[misc]
                )
                shares[row.threat.model_dump_json()] = share.value if share else 1
        return shares

    def add_timings(self, rows: list[RowPlan]) -> None:
        """Latency is kept per hardware and software, and never reused across them."""
        session, store = self.session, self.session.store
        hardware = devices.describe(session.device, session.cores)
        setting = hardware, str(torch.__version__), session.resources.batch_size, self.subject.probe.shape[1:]
        named = [(f"notes/{key_of('timing', row.defended, setting)}", row) for row in rows if row.defended]
        missing = {name: row for name, row in named if store.load(name, Timing) is None}
        if missing and self.compute:
            for name, result in zip(missing, self._time(rows[0], list(missing.values()), hardware), strict=True):
                if result:
                    store.save(name, result)
        for name, row in named:
            row.timing = store.load(name, Timing)

    def _time(self, base_row: RowPlan, rows: list[RowPlan], hardware: str) -> list[Timing | None]:
        session = self.session
        base = self._defended(base_row).module()
        modules = [base if row.defense == 0 else self._defended(row).module() for row in rows]
        try:
            with devices.using(session.device, session.store.root, alone=True), devices.arithmetic(session.cores):
                return list(timing.measure(base, modules, self.subject.probe, session.resources.batch_size, hardware))
        except Exception as error:
            if len(rows) > 1:
                return [self._time(base_row, [row], hardware)[0] for row in rows]
            rows[0].error = f"timing: {one_line(error)}"
            return [None]

    def _row(self, index: int, threat: ThreatSpec) -> RowPlan:
        defense, label = self.session.defenses[index], self.session.experiment.defenses[index].label
        key = fitting.fit_key(self.session, self.subject, defense, threat)
        row = RowPlan(defense=index, threat=threat, params=parameters_of(defense), fit_key=key)
        try:
            self._fit_and_probe(row, label)
        except InputError as error:
            raise InputError(f"Can't apply {label} to {self.subject.label}: {error}.") from None
        except Exception as error:
            if is_disk_trouble(error):
                raise
            row.error = one_line(error)
        return row

    def _fit_and_probe(self, row: RowPlan, label: str) -> None:
        session, defense = self.session, self.session.defenses[row.defense]
        fitted = self.fitted.get(row.fit_key) or fitting.load(session.store.state_file(row.fit_key), session.device)
        if fitted is None and self.compute:
            if "train" in getattr(defense, "needs", ()):
                say(f"Fitting {label} on {self.subject.label}")
            fitted = fitting.fit(session, self.subject, defense, row.threat)
        if fitted is None:
            return
        self.fitted[row.fit_key], row.fit_seconds = fitted, fitted.seconds
        scalars = {name: value.item() for name, value in fitted.state.items() if value.dim() == 0}
        row.fitted = {name: value for name, value in scalars.items() if name not in row.params}
        row.params |= {name: value for name, value in scalars.items() if name in row.params}
        defended = key_of(
            self.subject.fingerprint, fingerprints.of_instance(defense), fitted.fingerprint, session.experiment.seed
        )
        traits = self._note(Traits, (defended, len(self.subject.probe)), lambda: preflight.probe(self._defended(row)))
        if traits is None:
            return
        row.defended, row.traits = defended, traits
        if row.defense == 0:
            identity = defended, "accuracy", min(self.subject.n, preflight.ACCURACY_IMAGES)
            row.traits = self._note(Traits, identity, lambda: preflight.probe_accuracy(self._defended(row))) or traits

    def _note(self, kind: type[R], identity: object, compute: Callable[[], R]) -> R | None:
        name = f"notes/{key_of(kind.__name__, identity, self.subject.test.fingerprint)}"
        record = self.session.store.load(name, kind)
        if record is None and self.compute:
            with devices.seeded(self.session.experiment.seed):
                record = compute()
            self.session.store.save(name, record)
        return record

    def _defended(self, row: RowPlan) -> Defended:
        defense = self.session.defenses[row.defense]
        return Defended(self.session, self.subject, defense, self.fitted[row.fit_key].state, row.traits)


def _warn(session: Session, manifest: Manifest, model: int, rows: list[RowPlan]) -> None:
    spec, messages = session.experiment.models[model], []
    for row in rows:
        names = list(row.traits.flags)
        figures = published.lookup(spec.dataset, spec.label, "none", "Linf", 8 / 255) if row.defense == 0 else None
        if figures and flags.far_from_published(row.traits.correct, row.traits.probed, figures["clean"]):
            names += ["far-from-published"] * (manifest.models[model].from_zoo and row.threat.norm == "Linf")
        where = f"{spec.label} / {session.experiment.defenses[row.defense].label}"
        messages += [f"Preflight, {where}: {name}. {flags.EXPLANATIONS[name]}" for name in names]
        messages += [f"{where} failed: {row.error}"] * bool(row.error)
    for message in dict.fromkeys(messages):
        say(message)
