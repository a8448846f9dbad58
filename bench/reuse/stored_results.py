"""What a results folder already holds for one model: all that the planner asks of this package."""

import itertools

from bench.errors import say
from bench.experiment.attack_plugin import Stage
from bench.experiment.plugins import Plugins
from bench.fitting.fitter import Fit
from bench.measuring.accuracy import attack_files
from bench.measuring.accuracy.cells import identity_of
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from bench.released.adoption import Adoption
from bench.reuse import changes, earlier_attacks, redo
from bench.reuse.classifier_finder import ClassifierFinder
from bench.store.cache import Cache
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan


class StoredResults:
    def __init__(
        self,
        cache: Cache,
        manifest: Manifest,
        model: int,
        subject: ModelAndData,
        runtime: Runtime,
        fits: dict[str, Fit],
    ) -> None:
        self._cache, self._manifest, self._facts, self._subject = cache, manifest, manifest.models[model], subject
        self._adoption = Adoption(cache, manifest.experiment.models[model], subject, runtime.seed)
        self.find = ClassifierFinder(cache, subject, self._facts, runtime, self._adoption, fits).find
        self.rekey = self._adoption.rekey

    def renew(self, again: redo.Redo, plugins: Plugins) -> None:
        identities = [plugin.identity for plugin in plugins.defenses if plugin.label in again.defenses]
        identities += [
            stage.identity for each in plugins.attacks if each.label in again.attacks for stage in each.stages
        ]
        for identity in identities:
            redo.renew(self._cache, self._facts.weights, identity, again.generation)

    def generation(self, stage: Stage) -> str:
        """What tells a stage's results apart besides the stage itself: `--redo`, its source model, and its files."""
        first = redo.generation(self._cache, self._facts.weights, stage.identity)
        if source := stage.declared.source_model:
            first += self._subject.source(source).fingerprint
        store, folder = self._cache.store, self._manifest.experiment.folder
        candidates = itertools.chain([first], (f"{first} files {count}" for count in itertools.count()))
        return next(
            each for each in candidates if not attack_files.have_changed(store, identity_of(stage, each), folder)
        )

    def add_earlier_attacks(self, plan: ModelPlan, plugins: Plugins) -> None:
        store, auditing = self._cache.store, self._manifest.experiment.audit != "off"
        stored = changes.rows_by_classifier(store)
        for row in plan.rows:
            adopted = self._adoption.rows_of(row.defended)
            earlier = [*stored.get(row.defended, []), *adopted]
            earlier_attacks.carry_over(store, plan, row, earlier, plugins, self._facts.n, auditing)
            if (
                auditing
                and self._cache.writes
                and not row.is_baseline
                and earlier_attacks.has_only_an_old_audit(row, earlier)
            ):
                name = self._manifest.experiment.defenses[row.defense].shown
                say(
                    f"What {self._subject.label} / {name} wins is audited afresh: the earlier audit could overstate it."
                )
            if row.traits.randomized and adopted:
                row.traits = row.traits.model_copy(update={"flags": [*row.traits.flags, "lucky-draws"]})
