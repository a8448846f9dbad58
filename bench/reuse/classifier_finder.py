"""Works out which classifier a model and a defence make today, and so whose stored results are its own."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from bench.experiment.config import ThreatSpec
from bench.experiment.defense_plugin import DefensePlugin
from bench.experiment.identity import content
from bench.experiment.identity.behaviour import DISTANCES
from bench.experiment.identity.ingredients import Ingredients
from bench.experiment.identity.keys import key_of
from bench.fitting.fitter import Fit, Fitter
from bench.fitting.shared_work import SharedWork
from bench.machine import devices
from bench.measuring import memory_probe, preflight, slowness
from bench.models.defended import Defended
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from bench.reuse import probe, redo, underflow
from bench.store.cache import Cache
from bench.store.manifest import BLOCK, ModelFacts
from bench.store.notes import Probe, Traits

if TYPE_CHECKING:
    from bench.released.adoption import Adoption


@dataclass(frozen=True)
class Found:
    id: str
    ingredients: Ingredients
    fit: Fit
    defended: Defended
    confirmed: bool
    """False where its fit was taken from the store, though only fitting again can show that it still holds."""
    recipe: str = ""
    """Its id, unless that depends on the seed."""


class ClassifierFinder:
    """For one model. The baseline must come first. With a cache that doesn't write, nothing is fitted."""

    def __init__(
        self,
        cache: Cache,
        subject: ModelAndData,
        facts: ModelFacts,
        runtime: Runtime,
        adoption: "Adoption",
        fits: dict[str, Fit],
    ) -> None:
        self._cache, self._subject, self._facts, self._runtime = cache, subject, facts, runtime
        self._adoption, self._fits = adoption, fits
        self._baseline: Found | None = None
        self._fitter = Fitter(cache, SharedWork(cache, subject, runtime, facts.weights), fits)
        self._found: dict[str, Found | None] = {}

    def find(self, plugin: DefensePlugin, threat: ThreatSpec) -> Found | None:
        """None where it would take a fit, and fitting isn't allowed."""
        ingredients = self._ingredients(plugin, threat)
        if ingredients.fit_key not in self._found:
            self._found[ingredients.fit_key] = self._identify(plugin, threat, ingredients)
        found = self._found[ingredients.fit_key]
        if self._baseline is None and found:
            self._baseline = found
            work = SharedWork(self._cache, self._subject, self._runtime, found.id)
            self._fitter = Fitter(self._cache, work, self._fits)
        return found

    def _ingredients(self, plugin: DefensePlugin, threat: ThreatSpec) -> Ingredients:
        train = self._subject.train if plugin.declared.may_use("train") else None
        is_baseline = self._baseline is None or plugin.identity == self._baseline.ingredients.defense
        return Ingredients(
            redone=redo.generation(self._cache, self._facts.weights, plugin.identity),
            weights=self._facts.tensors,
            model=self._facts.weights,
            data=self._facts.data,
            seed=self._runtime.seed,
            baseline="" if is_baseline or self._baseline is None else self._baseline.id,
            defense_code=plugin.code,
            defense=plugin.identity,
            train="" if train is None else train.fingerprint,
            fitted_for=f"{threat.norm} {threat.radius}" if plugin.declared.may_use("threat") else "",
        )

    def _identify(self, plugin: DefensePlugin, threat: ThreatSpec, ingredients: Ingredients) -> Found | None:
        self._subject.announce(f"fitting and probing {plugin.label}")
        inherited = self._adoption.fit_for(plugin, threat, ingredients)
        needs_no_work = plugin.built_in and not plugin.declared.may_use("train")
        if plugin.detector:
            if (detector := self.find(plugin.detector, threat)) is None:
                return None
            fit, confirmed = self._fitter.match(plugin, detector.defended), detector.confirmed
            fit.note.seedless = detector.recipe == detector.id and not detector.defended.traits.randomized
        elif self._cache.writes or needs_no_work:
            fit, confirmed = self._fitter.fit(plugin, threat, ingredients, inherited), True
        elif (
            stored := self._fitter.stored(plugin, self._fitter.key_for(ingredients), inherited)
        ) and not stored.note.in_place:
            fit, confirmed = stored, self._fitter.can_trust(plugin, stored)
        else:
            return None
        defended = Defended(self._runtime, self._subject, fit.defense, fit.fitted.state, plugin.declared)
        # A built-in's version stands for what it builds, so that its code can change.
        wrapped, seedless = "", fit.note.seedless
        if not plugin.built_in:
            wrapped = _built(defended, self._runtime.seed)
            seedless = seedless and wrapped == _built(defended, self._runtime.seed + 1)
        ingredients = ingredients.model_copy(update={"state": fit.fitted.fingerprint, "wrapped": wrapped})
        base_traits = self._baseline.defended.traits if self._baseline else Traits()
        defended = self._with_first_traits(plugin, ingredients, replace(defended, base_traits=base_traits))
        identity = self._recognise(ingredients, defended)
        if defended.ends_in_logarithm and underflow.spoilt_results_of(self._cache, identity):
            ingredients = ingredients.model_copy(update={"wrapped": key_of(wrapped, "without underflow")})
            identity = self._recognise(ingredients, defended)
        defended = replace(defended, traits=self._traits(identity, defended))
        if fit.note.in_place:
            plugin.fitted_instances[identity] = fit.defense
        recipe = identity if seedless else ingredients.recipe(fit.note.files)
        found = Found(identity, ingredients, fit, defended, confirmed, recipe)
        self._adoption.consider(plugin, found.id, ingredients, defended)
        return found

    def _with_first_traits(self, plugin: DefensePlugin, ingredients: Ingredients, defended: Defended) -> Defended:
        """Those that decide how it is probed."""
        if plugin.built_in:
            traits = Traits(
                slow=self._is_slow(ingredients, defended), memory="copied" if plugin.declared.remembers else ""
            )
            return replace(defended, traits=traits)
        defended = replace(defended, traits=Traits(slow=self._is_slow(ingredients, memory_probe.isolated(defended))))
        return replace(defended, traits=Traits(slow=defended.traits.slow, memory=memory_probe.kind_of(defended)))

    def _is_slow(self, ingredients: Ingredients, defended: Defended) -> bool:
        """The clock decides once. After that the stored probe does, so that a busy day changes no result."""
        if stored := self._stored_probes(ingredients):
            return any(each.behaviour.brief for each in stored.values())
        return self._subject.is_costly or (self._baseline is not None and slowness.is_slow(defended))

    def _stored_probes(self, ingredients: Ingredients) -> dict[str, Probe]:
        store = self._cache.store
        names = sorted(file.stem for file in store.root.glob(f"probes/{ingredients.key}-*.json"))
        return {name: stored for name in names if (stored := store.load(f"probes/{name}", Probe))}

    def _recognise(self, ingredients: Ingredients, defended: Defended) -> str:
        """The id of the stored classifier that has these ingredients and behaves like this, or a new one."""
        behaviour = probe.observe(defended)
        with self._cache.lock(f"probe-{ingredients.key}"):
            for name, stored in self._stored_probes(ingredients).items():
                if probe.shows_no_change(stored.behaviour, behaviour, defended):
                    self._cache.load(f"probes/{name}", Probe)
                    return name
            # The same outputs give the same id, so a lost record loses no results.
            outputs = behaviour.model_dump(exclude={"brief": True, "readings": {DISTANCES}})
            identity = f"{ingredients.key}-{key_of(outputs)[:8]}"
            self._cache.save(f"probes/{identity}", Probe(behaviour=behaviour))
        return identity

    def _traits(self, identity: str, defended: Defended) -> Traits:
        subject = self._subject
        sizes = min(defended.batch_size, subject.n, BLOCK), min(subject.n, preflight.ACCURACY_IMAGES)

        def compute() -> Traits:
            with devices.seeded(self._runtime.seed):
                traits = preflight.probe(defended.anew())
                return traits if self._baseline else preflight.probe_accuracy(replace(defended, traits=traits))

        name = key_of("traits", preflight.VERSION, identity, sizes, defended.traits.memory)
        traits = self._cache.recall(f"notes/{name}", Traits, compute)
        if self._baseline:
            return traits
        # Not in the note, as it depends on n.
        flags = [*traits.flags, "skewed-sample"] if subject.is_sample_skewed(subject.n) else traits.flags
        starts_skewed = subject.is_sample_skewed(min(subject.n, BLOCK))
        return traits.model_copy(update={"flags": flags, "starts_skewed": starts_skewed})


def _built(defended: Defended, seed: int) -> str:
    """A hash of what `wrap` builds under that seed."""
    module = replace(defended.anew(), runtime=replace(defended.runtime, seed=seed)).as_written()
    return content.of_state([module, defended.defense], defended.defense)
