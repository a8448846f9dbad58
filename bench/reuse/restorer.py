from dataclasses import replace

from bench.errors import PLUGIN_ERRORS
from bench.experiment.defense_plugin import DefensePlugin
from bench.experiment.identity.behaviour import Behaviour
from bench.experiment.plugins import Plugins
from bench.fitting.fitter import run_fit
from bench.fitting.shared_work import SharedWork
from bench.machine import devices
from bench.models.defended import Defended
from bench.models.model_loader import ModelLoader
from bench.models.runtime import Runtime
from bench.reuse import probe
from bench.store import states
from bench.store.cache import Cache
from bench.store.cell_folder import DamagedError
from bench.store.manifest import Manifest
from bench.store.notes import Probe
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store, missing_or_damaged


class ChangedError(Exception):
    pass


class Restorer:
    """Builds the defended model that a row was planned with, in any process, and makes sure that it is that one."""

    def __init__(
        self, store: Store, manifest: Manifest, plugins: Plugins, subjects: ModelLoader, runtime: Runtime
    ) -> None:
        self._store, self._manifest, self._plugins = store, manifest, plugins
        self._subjects, self._runtime, self.device = subjects, runtime, runtime.device

    def restore(self, model: int, plan: ModelPlan, row: RowPlan) -> Defended:
        subject = self._subjects.unchanged(model, self._manifest.models[model])
        plugin, file = self._plugins.defenses[row.defense], self._store.state_file(row.fit_key)
        fitted = states.load(file, self._runtime.device)
        if fitted is None:
            raise DamagedError(f"{file} is {missing_or_damaged(file)}; the same `run` command makes it again")

        batch_size = row.conditions.batch_size if row.conditions else None
        runtime = replace(self._runtime, batch_size=batch_size or self._runtime.batch_size)

        def build() -> Defended:
            defense = plugin.fitted_instances.get(row.defended, plugin.instance)
            base_traits = plan.baseline.traits
            defended = Defended(runtime, subject, defense, fitted.state, plugin.declared, row.traits, base_traits)
            return replace(defended, learned=subject.learned_about((row.defended, runtime.precision, batch_size)))

        unfitted = row.fits_in_place and row.defended not in plugin.fitted_instances
        if not plugin.built_in:
            if not unfitted and self._behaves_as_planned(build(), row):
                return build()
            # It may also have kept something in a global, which only the probe shows.
            self._fit_again(plugin, build(), plan, row)
        self.require_unchanged(build(), row)
        return build()

    def images_at_once(self, model: int) -> int:
        return self._subjects[model].span_size(self._runtime)

    def require_unchanged(self, defended: Defended, row: RowPlan) -> None:
        planned = self._planned_behaviour(row)
        if planned and not probe.shows_no_change(planned, probe.observe(defended), defended):
            raise ChangedError(
                "it no longer gives the outputs that it gave when the run began, so its code or something that it "
                "reads has changed, or its fit doesn't repeat"
            )

    def _behaves_as_planned(self, defended: Defended, row: RowPlan) -> bool:
        try:
            self.require_unchanged(defended, row)
        except PLUGIN_ERRORS:
            return False
        return True

    def _planned_behaviour(self, row: RowPlan) -> Behaviour | None:
        """None where there is nothing to hold it to: its probe may be missing, and noise may differ by design."""
        stored = self._store.load(f"probes/{row.defended}", Probe)
        if stored is None or not stored.behaviour.repeatable or row.traits.memory == "leaks":
            return None
        other_generator = stored.behaviour.platform != devices.platform_of(self._runtime.device)
        return None if row.traits.randomized and other_generator else stored.behaviour

    def _fit_again(self, plugin: DefensePlugin, defended: Defended, plan: ModelPlan, row: RowPlan) -> None:
        work = SharedWork(Cache(self._store, writes=False), defended.subject, self._runtime, plan.baseline.defended)
        plugin.fitted_instances[row.defended] = run_fit(plugin, work, row.threat).defense
