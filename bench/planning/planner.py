"""Makes one model's plan: its rows are fitted and probed, and each kind of result adds its work."""

import platform
from importlib import metadata

import torch

import bench
from bench.data import class_names
from bench.errors import PLUGIN_ERRORS, InputError, one_line, say
from bench.experiment import baselines
from bench.experiment.config import Experiment
from bench.experiment.identity.ingredients import Conditions
from bench.experiment.plugins import Plugins
from bench.fitting.fitter import Fit
from bench.fitting.suitability import why_unsuited
from bench.machine import crashes, devices
from bench.machine.files import is_disk_trouble
from bench.measuring.kind import Planning
from bench.measuring.kinds import KINDS
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from bench.reuse import changes
from bench.reuse.classifier_finder import Found
from bench.reuse.redo import Redo
from bench.reuse.stored_results import StoredResults
from bench.store.cache import Cache
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store
from defenses.base import UnsuitedError
from reports.analysis import flags, published

LIBRARIES = ("pyautoattack", "robustbench", "torchdiffeq")


class Planner:
    """With `dry`, it plans as far as the store already knows, and fits, times and writes nothing.

    `fits` is shared by the seeds of one command.
    """

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        model: int,
        subject: ModelAndData,
        plugins: Plugins,
        runtime: Runtime,
        dry: bool = False,
        fits: dict[str, Fit] | None = None,
    ) -> None:
        self._store, self._manifest, self._model, self._plugins = store, manifest, model, plugins
        self._experiment, self._subject, self._device = manifest.experiment, subject, runtime.device
        self._cache = Cache(store, writes=not dry)
        self._stored = StoredResults(
            self._cache, manifest, model, subject, runtime, {} if fits is None or dry else fits
        )
        self._found: dict[str, Found] = {}

    def prepare(self, again: Redo = Redo()) -> ModelPlan:
        """Plans, tells the user what was found, and stores the plan."""
        earlier = changes.earlier_rows(self._store, self._manifest, self._subject.label)
        self._stored.renew(again, self._plugins)
        with devices.using(self._device, self._store.root):
            planning = self._plan_rows(again.timing)
        plan = planning.plan
        for line in _warnings(self._manifest, self._model, plan.rows):
            say(line)
        for line in changes.describe(self._store, self._manifest, self._model, plan.rows, earlier):
            say(line)
        if damaged := self._store.discard_damaged(plan):
            say(f"{damaged} damaged block(s) of {self._subject.label} will be computed again.")
        for kind in KINDS:
            kind.prepare(planning)
        plan.versions, plan.files = _versions(), self._cache.used
        plan.class_names = self._subject.class_names or class_names.of(
            self._experiment.models[self._model].dataset, self._subject.test.folders, self._subject.classes
        )
        stored = self._store.plan(self._manifest, self._model)
        if stored and stored.baseline.defended == plan.baseline.defended:
            pairs = zip(stored.before_failures().rows, plan.rows, strict=True)
            plan.last_results = [then for then, now in pairs if then.columns and not now.columns]
        self._store.save_plan(self._manifest, self._model, plan)
        return plan

    def recall(self) -> ModelPlan:
        planning = self._plan_rows(redo_timing=False)
        for kind in KINDS:
            kind.prepare(planning)
        return planning.plan

    def is_confirmed(self, row: RowPlan) -> bool:
        """False where only fitting again can show that the row's stored results hold."""
        return row.defended in self._found and self._found[row.defended].confirmed

    def _plan_rows(self, redo_timing: bool) -> Planning:
        plan = ModelPlan.blank(self._experiment)
        for row in plan.rows:
            self._identify(row, plan)
            if row.is_baseline and row.error:
                raise InputError(f"{self._subject.label} fails on its own: {row.error}")
        planning = Planning(
            manifest=self._manifest,
            model=self._model,
            plan=plan,
            plugins=self._plugins,
            cache=self._cache,
            classifiers={name: found.defended for name, found in self._found.items()},
            generation=self._stored.generation,
            rekey=self._stored.rekey,
            redo_timing=redo_timing,
        )
        for kind in KINDS:
            kind.add_cells(planning)
        self._stored.add_earlier_attacks(plan, self._plugins)
        return planning

    def _identify(self, row: RowPlan, plan: ModelPlan) -> None:
        plugin = self._plugins.defenses[row.defense]
        row.params = plugin.params
        row.skipped = why_unsuited(plugin, self._subject) if self._experiment.skip_unsuited else None
        if (place := baselines.detector_of(self._experiment.defenses[row.defense])) is not None:
            detector = next(each for each in plan.rows if (each.defense, each.threat) == (place, row.threat))
            row.skipped = detector.skipped and "so is its detector"
            row.error = detector.error and "its detector failed"
        if row.skipped or row.error:
            return
        try:
            with crashes.step(f"fitting and probing {self._manifest.row_name(self._model, row.defense)}"):
                found = self._stored.find(plugin, row.threat)
        except InputError as error:
            raise InputError(f"Can't apply {plugin.label} to {self._subject.label}: {error}.") from None
        except PLUGIN_ERRORS as error:
            if is_disk_trouble(error):
                raise
            if isinstance(error, UnsuitedError) and self._experiment.skip_unsuited:
                row.skipped = str(error)
            else:
                row.error = one_line(error)
            return
        if found:
            self._found[found.id] = found
            _fill_in(row, found, self._experiment)


def _fill_in(row: RowPlan, found: Found, experiment: Experiment) -> None:
    fit, traits = found.fit, found.defended.traits
    scalars = {name: value.item() for name, value in sorted(fit.fitted.state.items()) if value.dim() == 0}
    row.fitted = {name: value for name, value in scalars.items() if name not in row.params}
    row.params = row.params | {name: value for name, value in scalars.items() if name in row.params}
    row.fit_key, row.fit_seconds, row.fits_in_place = fit.note.state, fit.fitted.seconds, fit.note.in_place
    row.defended, row.ingredients, row.traits = found.id, found.ingredients, traits
    row.recipe, row.conditions = found.recipe, conditions_of(row, experiment, found.defended.batch_size)


def conditions_of(row: RowPlan, experiment: Experiment, batch_size: int | None) -> Conditions:
    return Conditions(
        threat=(row.threat.norm, row.threat.radius),
        precision=experiment.nominal_precision,
        batch_size=batch_size if row.traits.depends_on_others else None,
        handling=row.traits.handling,
        seed=experiment.seed,
        replayable=row.traits.depends_on_others,
        remembers=bool(row.traits.memory),
        tries=experiment.tries if row.traits.randomized else None,
    )


def _versions() -> dict[str, str]:
    ours = {"defense-bench": bench.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return ours | {name: metadata.version(name) for name in LIBRARIES if any(metadata.distributions(name=name))}


def _warnings(manifest: Manifest, model: int, rows: list[RowPlan]) -> list[str]:
    spec, lines = manifest.experiment.models[model], []
    for row in rows:
        names, where = list(row.traits.flags), manifest.row_name(model, row.defense)
        if row.is_baseline and manifest.has_published_figures(model):
            figures = published.lookup(spec.dataset, spec.label, "none", row.threat.norm, published.RADIUS)
            if figures and flags.far_from_published(row.traits.correct, row.traits.probed, figures["clean"]):
                names.append("far-from-published")
        lines += [f"Preflight, {where}: {name}. {flags.EXPLANATIONS[name]}" for name in names]
        if row.skipped:
            lines.append(f"{where} is left out: {row.skipped}.")
        if row.error:
            lines.append(f"{where} failed: {row.error}")
    return list(dict.fromkeys(lines))
