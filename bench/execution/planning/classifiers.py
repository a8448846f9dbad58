"""Works out which classifier a model and a defence make today, and so which stored results are its own.

A stored classifier is the same one if it has the same cache key, gives the same outputs on the probe images, and still
gives its stored predictions.
"""

from dataclasses import dataclass, replace

from attacks.effort import FULL_EFFORT
from bench.config.defense_plugin import DefensePlugin
from bench.config.experiment import ThreatSpec
from bench.config.hashing import content
from bench.config.hashing.keys import key_of
from bench.evaluation import behaviour_probe, control, memory_probe, preflight, replay, slowness
from bench.execution.run import Run
from bench.fitting.fitter import Fit, Fitter
from bench.fitting.shared_work import SharedWork
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store import redo, upgrade
from bench.store.behaviour import DISTANCES
from bench.store.cache import Cache
from bench.store.cache_key import CacheKey
from bench.store.notes import Probe, Traits
from reports.constants import BLOCK


@dataclass(frozen=True)
class IdentifiedModel:
    """A fitted and probed model, with the key that identifies it."""

    model: DefendedModel
    key: CacheKey
    fit: Fit
    confirmed: bool
    """False where the fit was taken from the store, though only fitting again can show that it still holds."""


class ClassifierFinder:
    """Fits, probes and identifies the defences of one of a run's models. The undefended model must come first.

    Args:
        run: The experiment.
        model_index: Which of its models.
        cache: Where fits and probes are kept. With one that doesn't write, nothing that takes work is fitted.
        shared_fits: Collects the fits that serve every seed.
    """

    def __init__(self, run: Run, model_index: int, cache: Cache, shared_fits: dict[str, Fit]) -> None:
        self._runtime = run.runtime
        self._model_and_data = run.loader[model_index]
        self._facts = run.manifest.models[model_index]
        self._cache = cache
        self._shared_fits = shared_fits
        self._baseline: IdentifiedModel | None = None
        self._fitter = self._fitter_on(self._facts.weights)
        self._by_fit: dict[str, IdentifiedModel | None] = {}

    def find(self, plugin: DefensePlugin, threat: ThreatSpec) -> IdentifiedModel | None:
        """The model under this defence. None where that would take a fit, and fitting isn't allowed."""
        key = self._key_before_fit(plugin, threat)
        if key.fit not in self._by_fit:
            self._by_fit[key.fit] = self._identify(plugin, threat, key)
        identified = self._by_fit[key.fit]
        if self._baseline is None and identified:
            self._baseline = identified
            self._fitter = self._fitter_on(identified.key.classifier)
        return identified

    def _fitter_on(self, base_model_id: str) -> Fitter:
        """A fitter whose shared work, such as the training features, is stored under this id of the base model."""
        work = SharedWork(self._cache, self._model_and_data, self._runtime, base_model_id)
        return Fitter(self._cache, work, self._shared_fits)

    def _key_before_fit(self, plugin: DefensePlugin, threat: ThreatSpec) -> CacheKey:
        """The cache key with all that the fit of this defence depends on."""
        train = self._model_and_data.train if plugin.declared.may_use("train") else None
        is_defended = self._baseline is not None and plugin.identity != self._baseline.key.defense
        return CacheKey(
            redone=redo.generation(self._cache, self._facts.weights, plugin.identity),
            weights=self._facts.tensors,
            model=self._facts.weights,
            data=self._facts.data,
            seed=self._runtime.seed,
            baseline=self._baseline.key.classifier if self._baseline and is_defended else "",
            defense_code=plugin.code,
            defense=plugin.identity,
            train="" if train is None else train.fingerprint,
            fitted_for=f"{threat.norm} {threat.radius}" if plugin.declared.may_use("threat") else "",
        )

    def _identify(self, plugin: DefensePlugin, threat: ThreatSpec, key: CacheKey) -> IdentifiedModel | None:
        """Fits a defence, runs the preflight on the result, and completes `key` with the classifier's id."""
        self._model_and_data.announce(f"fitting and probing {plugin.label}")
        fit, confirmed = self._fit(plugin, threat, key)
        if fit is None:
            return None
        model = DefendedModel(self._runtime, self._model_and_data, fit.defense, fit.fitted.state, plugin.declared)
        key = key.but(state=fit.fitted.fingerprint)
        serves_every_seed = fit.note.seedless
        # A built-in's version stands for what it builds, so that its code can change.
        if not plugin.built_in:
            key = key.but(wrapped=_hash_of_wrap(model, self._runtime.seed))
            serves_every_seed = serves_every_seed and key.wrapped == _hash_of_wrap(model, self._runtime.seed + 1)
        if upgrade.has_superseded_results(self._cache.store.root, key.classifier_prefix):
            key = key.but(redone=key_of(key.redone, "afresh"))
        if self._baseline:
            model = replace(model, base_traits=self._baseline.model.traits)
        model = replace(model, traits=self._traits_for_probing(plugin, key, model))
        # A built-in defence depends on nothing but the base model and its key.
        classifier = self._recognise(key, model, replays=self._baseline is None or not plugin.built_in)
        model = replace(model, traits=self._preflight(classifier, model))
        if fit.note.in_place:
            plugin.fitted_instances[classifier] = fit.defense
        across_seeds = classifier if serves_every_seed else key.random_fit_across_seeds(list(fit.note.files.values()))
        return IdentifiedModel(model, key.but(classifier=classifier, across_seeds=across_seeds), fit, confirmed)

    def _fit(self, plugin: DefensePlugin, threat: ThreatSpec, key: CacheKey) -> tuple[Fit | None, bool]:
        """A defence's fit, and whether it is known to hold. A dry run has only a stored fit, or None."""
        if plugin.detector:
            return self._fit_control(plugin, plugin.detector, threat)
        needs_no_work = plugin.built_in and not plugin.declared.may_use("train")
        if self._cache.writes or needs_no_work:
            return self._fitter.fit(plugin, threat, key), True
        stored = self._fitter.stored(plugin, self._fitter.note_name(key))
        if stored is None or stored.note.in_place:
            return None, False
        return stored, self._fitter.can_trust(plugin, stored)

    def _fit_control(
        self, plugin: DefensePlugin, detector_plugin: DefensePlugin, threat: ThreatSpec
    ) -> tuple[Fit | None, bool]:
        """As `_fit`, for the `confidence` row that refuses as many clean images as a detector does."""
        detector = self.find(detector_plugin, threat)
        if detector is None:
            return None, False
        fit = self._fitter.fit_afresh(plugin, lambda: control.matched_state(detector.model.with_own_network()))
        is_detector_seedless = detector.key.across_seeds == detector.key.classifier
        fit.note.seedless = is_detector_seedless and not detector.model.traits.randomized
        return fit, detector.confirmed

    def _traits_for_probing(self, plugin: DefensePlugin, key: CacheKey, model: DefendedModel) -> Traits:
        """The two traits that decide how a model may be probed: whether it is slow, and whether it remembers."""
        if plugin.built_in:
            return Traits(slow=self._is_slow(key, model), memory="copied" if plugin.declared.remembers else "")
        slow = self._is_slow(key, memory_probe.isolated(model))
        return Traits(slow=slow, memory=memory_probe.memory_kind(replace(model, traits=Traits(slow=slow))))

    def _is_slow(self, key: CacheKey, model: DefendedModel) -> bool:
        """Whether a model gets low effort. The clock decides once, and then its stored probe, so no busy day does."""
        if stored := self._stored_probes(key):
            return any(each.behaviour.brief for each in stored.values())
        return self._model_and_data.is_expensive or (self._baseline is not None and slowness.is_slow(model))

    def _stored_probes(self, key: CacheKey) -> dict[str, Probe]:
        """The probe of each stored classifier that has this key, by the classifier's id."""
        store = self._cache.store
        ids = sorted(file.stem for file in store.root.glob(f"probes/{key.classifier_prefix}-*.json"))
        return {classifier: found for classifier in ids if (found := store.load(f"probes/{classifier}", Probe))}

    def _recognise(self, key: CacheKey, model: DefendedModel, replays: bool) -> str:
        """The id of the stored classifier that has this key and behaves as `model` does, or else a new id.

        With `replays`, that classifier's stored predictions must hold too. The probe's few images can miss a change
        that they show.
        """
        behaviour = behaviour_probe.observe(model)
        with self._cache.lock(f"probe-{key.classifier_prefix}"):
            refuted = []
            for classifier, stored in self._stored_probes(key).items():
                if not behaviour_probe.shows_no_change(stored.behaviour, behaviour, model):
                    continue
                # Other hardware rounds differently, which can change a prediction without any change in the model.
                can_replay = replays and not stored.refuted and stored.behaviour.platform == behaviour.platform
                if can_replay and not replay.gives_stored_predictions(self._cache.store, model, classifier):
                    stored.refuted = True
                    self._cache.save(f"probes/{classifier}", stored)
                if not stored.refuted:
                    self._cache.load(f"probes/{classifier}", Probe)  # so that the plan lists the file
                    return classifier
                refuted.append(classifier)
            # The same outputs give the same id, so a lost probe loses no results.
            outputs = behaviour.model_dump(exclude={"brief": True, "readings": {DISTANCES}})
            classifier = f"{key.classifier_prefix}-{key_of(outputs, *refuted)[:8]}"
            self._cache.save(f"probes/{classifier}", Probe(behaviour=behaviour))
        return classifier

    def _preflight(self, classifier: str, model: DefendedModel) -> Traits:
        """All of a model's traits: those that are stored for this classifier, or else those of a new preflight."""
        model_and_data = self._model_and_data
        n = model_and_data.n

        def compute() -> Traits:
            with devices.seeded(self._runtime.seed):
                traits = preflight.find_traits(model.with_own_network())
                return traits if self._baseline else preflight.probe_accuracy(replace(model, traits=traits))

        sizes = min(model.batch_size, n, BLOCK), min(n, FULL_EFFORT.accuracy_images)
        name = key_of("traits", preflight.VERSION, classifier, sizes, model.traits.memory)
        traits = self._cache.load_or_compute(f"notes/{name}", Traits, compute)
        if self._baseline:
            return traits
        # These aren't stored with the others, as they depend on n.
        flags = [*traits.flags, "skewed-sample"] if model_and_data.is_sample_skewed(n) else traits.flags
        starts_skewed = model_and_data.is_sample_skewed(min(n, BLOCK))
        return traits.model_copy(update={"flags": flags, "starts_skewed": starts_skewed})


def _hash_of_wrap(model: DefendedModel, seed: int) -> str:
    """A hash of the module that a defence's `wrap` builds under that seed, and of the defence itself."""
    module = replace(model.with_own_network(), runtime=replace(model.runtime, seed=seed)).as_written()
    return content.of_state([module, model.defense], model.defense)
