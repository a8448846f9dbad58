"""Makes one model's plan: its rows are fitted, probed and timed, and given their cells."""

import platform
from importlib import metadata

import torch

import bench
from attacks.base import Threat
from bench.errors import PLUGIN_ERRORS, InputError, one_line, say
from bench.experiment.attack_plugin import Stage
from bench.experiment.config import Experiment
from bench.experiment.identity.ingredients import Conditions
from bench.experiment.plugins import Plugins
from bench.fitting.fitter import Fit
from bench.fitting.suitability import why_unsuited
from bench.machine import crashes, cuda, devices
from bench.machine.files import is_disk_trouble
from bench.measuring.accuracy import cells, forecast
from bench.measuring.timing.timekeeper import Timekeeper
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from bench.reuse import changes, earlier_attacks, redo
from bench.reuse.adoption import Adoption
from bench.reuse.classifier_finder import ClassifierFinder, Found
from bench.reuse.redo import Redo
from bench.store.cache import Cache
from bench.store.manifest import Manifest
from bench.store.plan import CLEAN, ModelPlan, RowPlan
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
        self._experiment, self._facts = manifest.experiment, manifest.models[model]
        self._subject, self._runtime, self._cache = subject, runtime, Cache(store, writes=not dry)
        self._adoption = Adoption(self._cache, self._experiment.models[model], subject, runtime.seed)
        fits = {} if fits is None or dry else fits
        self._finder = ClassifierFinder(self._cache, subject, self._facts, runtime, self._adoption, fits)
        self._found: dict[str, Found] = {}

    def prepare(self, again: Redo = Redo()) -> ModelPlan:
        """Plans, tells the user what was found, and stores the plan."""
        earlier = changes.earlier_rows(self._store, self._manifest, self._subject.label)
        self._renew(again)
        with devices.using(self._runtime.device, self._store.root):
            plan = self._identify_rows()
        for line in _warnings(self._manifest, self._model, plan.rows):
            say(line)
        for line in changes.describe(self._store, self._manifest, self._model, plan.rows, earlier):
            say(line)
        if damaged := self._store.discard_damaged(plan):
            say(f"{damaged} damaged block(s) of {self._subject.label} will be computed again.")
        self._add_costs(plan, again.timing)
        plan.versions, plan.files = _versions(), self._cache.used
        self._store.save_plan(self._manifest, self._model, plan)
        return plan

    def recall(self) -> ModelPlan:
        plan = self._identify_rows()
        self._add_costs(plan, redo_timing=False)
        return plan

    def is_confirmed(self, row: RowPlan) -> bool:
        """False where only fitting again can show that the row's stored results hold."""
        return row.defended in self._found and self._found[row.defended].confirmed

    def _renew(self, again: Redo) -> None:
        identities = [plugin.identity for plugin in self._plugins.defenses if plugin.label in again.defenses]
        for attack in self._plugins.attacks:
            if attack.label in again.attacks:
                identities += [stage.identity for stage in attack.stages]
        for identity in identities:
            redo.renew(self._cache, self._facts.weights, identity)

    def _identify_rows(self) -> ModelPlan:
        plan = ModelPlan.blank(self._experiment)
        for row in plan.rows:
            self._identify(row)
            if row.is_baseline and row.error:
                raise InputError(f"{self._subject.label} fails on its own: {row.error}")
        cells.assign(
            plan.rows,
            self._plugins,
            self._generation,
            self._adoption.rekey,
            self._searches_in_tf32,
            named_only=self._experiment.audit == "off",
        )
        stored = changes.rows_by_classifier(self._store)
        for row in plan.rows:
            earlier = [*stored.get(row.defended, []), *self._adoption.rows_of(row.defended)]
            auditing = self._experiment.audit != "off"
            earlier_attacks.carry_over(self._store, plan, row, earlier, self._plugins, self._facts.n, auditing)
            if row.traits.randomized and self._adoption.rows_of(row.defended):
                row.traits = row.traits.model_copy(update={"flags": [*row.traits.flags, "lucky-draws"]})
        return plan

    def _searches_in_tf32(self, float32_key: str, tf32_key: str) -> bool:
        """Under `auto`, what is stored in either form is taken up. Otherwise the device decides."""
        if self._experiment.precision != "auto" or self._store.cell(float32_key).spans():
            return False
        return bool(self._store.cell(tf32_key).spans()) or cuda.has_tf32(self._runtime.device)

    def _generation(self, stage: Stage) -> str:
        """What tells a stage's results apart besides the stage itself."""
        redone = redo.generation(self._cache, self._facts.weights, stage.identity)
        source = stage.declared.source_model
        return redone + (self._subject.source(source).fingerprint if source else "")

    def _identify(self, row: RowPlan) -> None:
        plugin = self._plugins.defenses[row.defense]
        row.params = plugin.params
        row.skipped = why_unsuited(plugin, self._subject) if self._experiment.skip_unsuited else None
        if row.skipped:
            return
        try:
            with crashes.step(f"fitting and probing {self._manifest.row_name(self._model, row.defense)}"):
                found = self._finder.find(plugin, row.threat)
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

    def _add_costs(self, plan: ModelPlan, redo_timing: bool) -> None:
        models = {classifier: found.defended for classifier, found in self._found.items()}
        Timekeeper(self._cache, models, plan.baseline.defended).add_to(plan.rows, redo_timing)
        for row in plan.rows:
            if any(self._store.cell(cell.key).gaps(0, self._facts.n) for cell in row.cells()):
                name = self._manifest.row_name(self._model, row.defense)
                try:
                    with crashes.step(f"forecasting {name}"), devices.seeded(0):
                        self._add_forecast(row, plan.baseline)
                except PLUGIN_ERRORS:
                    continue  # the attacks will meet it too, and report it

    def _add_forecast(self, row: RowPlan, baseline: RowPlan) -> None:
        attacked, n = len(row.columns) > 1, self._facts.n
        threat = Threat(row.threat.norm, row.threat.radius if attacked else 0)
        model, base = (self._found[each.defended].defended for each in (row, baseline))
        row.pace = pace = forecast.measure_pace(model, threat, base)
        row.columns[CLEAN][0].expected_seconds = forecast.clean_seconds(pace, row.traits)
        if not threat.eps:
            return
        for cell in (cell for stages in row.columns.values() for cell in stages if cell.attack != CLEAN):
            declared = self._plugins.stage(cell.attack, cell.stage).declared
            cell.expected_seconds = forecast.attack_seconds(pace, row.traits, declared, n)
        if row.hints:
            every_image = forecast.measure_pace(base, threat, base).model_copy(update={"surviving": 1})
            row.hints.expected_seconds = forecast.attack_seconds(
                every_image, base.traits, self._plugins.hints.declared, n
            )


def _fill_in(row: RowPlan, found: Found, experiment: Experiment) -> None:
    fit, traits = found.fit, found.defended.traits
    scalars = {name: value.item() for name, value in sorted(fit.fitted.state.items()) if value.dim() == 0}
    row.fitted = {name: value for name, value in scalars.items() if name not in row.params}
    row.params = row.params | {name: value for name, value in scalars.items() if name in row.params}
    row.fit_key, row.fit_seconds, row.fits_in_place = fit.note.state, fit.fitted.seconds, fit.note.in_place
    row.defended, row.ingredients, row.traits = found.id, found.ingredients, traits
    row.conditions = conditions_of(row, experiment, found.defended.batch_size)


def conditions_of(row: RowPlan, experiment: Experiment, batch_size: int | None) -> Conditions:
    return Conditions(
        threat=(row.threat.norm, row.threat.radius),
        precision=experiment.nominal_precision,
        batch_size=batch_size if row.traits.batch_dependent else None,
        handling=row.traits.handling,
        seed=experiment.seed,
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
