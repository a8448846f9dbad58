"""Works out which classifier a model and a defence make today, and so which stored results are its own.

A stored classifier is the same one if it has the same cache key, and `StoredClassifiers` finds no change in it.
"""

from dataclasses import dataclass, replace

from attacks.effort import FULL_EFFORT
from bench.config.defense_plugin import DefensePlugin
from bench.config.experiment import ThreatSpec
from bench.config.hashing import content, inputs
from bench.config.hashing.keys import key_of
from bench.config.hashing.texts import Texts
from bench.evaluation import behaviour_probe, control, memory_probe, preflight, slowness
from bench.execution.planning.stored_classifiers import StoredClassifiers
from bench.execution.run import Run
from bench.fitting.fitter import Fit, Fitter, input_hashes
from bench.fitting.shared_work import SharedWork
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store import redo, upgrade
from bench.store.cache import Cache
from bench.store.cache_key import CacheKey
from bench.store.notes import Traits
from reports.constants import BLOCK

_BUILDERS = ("__init__", "fit", "wrap")
"""The methods whose effects are hashed, so that what they name needn't be watched."""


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
        """Prepares to fit one model's defences, and to match each defended model with its stored results.

        `_baseline` is the undefended model, which `find` must be asked for first. `_by_fit` keeps each answer, so that
        a defence that is the same at every eps is fitted once. `shared_fits` does the like across seeds.
        """
        self._runtime = run.runtime
        self._model_and_data = run.loader[model_index]
        self._facts = run.manifest.models[model_index]
        self._cache = cache
        self._stored = StoredClassifiers(cache, run.experiment.folder)
        self._shared_fits = shared_fits
        self._baseline: IdentifiedModel | None = None
        self._fitter = self._fitter_on(self._facts.weights)
        self._by_fit: dict[str, IdentifiedModel | None] = {}

    def find(self, plugin: DefensePlugin, threat: ThreatSpec) -> IdentifiedModel | None:
        """The model under this defence, fitted and tried on a few images, with the key to store its results under.

        The first call must be for the undefended model, as the others' keys include its id. None in a dry run, where
        the defence would have to be fitted.
        """
        key = self._key_before_fit(plugin, threat)
        if key.fit not in self._by_fit:  # a fit that ignores eps is made once for all of them
            self._by_fit[key.fit] = self._identify(plugin, threat, key)
        identified = self._by_fit[key.fit]
        # The first is the undefended model. From now on, what the defences' fits share, such as its features of the
        # training images, is cached under its id.
        if self._baseline is None and identified:
            self._baseline = identified
            self._fitter = self._fitter_on(identified.key.classifier)
        return identified

    def _fitter_on(self, base_model_id: str) -> Fitter:
        """A fitter of defences, which caches what they share, such as training features, under `base_model_id`.

        Until the undefended model has run, that id is the hash of its weights and code. Then it also covers its outputs
        on a few images. `_shared_fits` collects the fits that draw no random number, for other seeds to reuse.
        """
        work = SharedWork(self._cache, self._model_and_data, self._runtime, base_model_id)
        return Fitter(self._cache, work, self._shared_fits)

    def _key_before_fit(self, plugin: DefensePlugin, threat: ThreatSpec) -> CacheKey:
        """The cache key as far as it is known before fitting: all that the fit depends on, to look a stored one up by.

        The training set and the threat count only if the defence may read them, so that it isn't refitted in vain.
        """
        train = self._model_and_data.train if plugin.declared.may_use("train") else None
        # `_baseline` is the undefended model, once that is known. It is asked for again at each eps, and mustn't get
        # its own id into its key.
        is_defended = self._baseline is not None and plugin.identity != self._baseline.key.defense
        sources = [self._model_and_data.source(name).fingerprint for name in plugin.source_models]
        return CacheKey(
            redone=redo.generation(self._cache, self._facts.weights, plugin.identity),  # the last `--redo`'s token
            weights=self._facts.tensors,  # a hash of the tensors alone
            model=self._facts.weights,  # a hash of the tensors, settings and code
            data=self._facts.data,
            seed=self._runtime.seed,
            baseline=self._baseline.key.classifier if self._baseline and is_defended else "",
            defense_code=plugin.code,  # a hash of the user's source files behind it
            # A hash of all that it holds, such as its arguments, and of any second model.
            defense=key_of(plugin.identity, sources) if sources else plugin.identity,
            train="" if train is None else train.fingerprint,
            fitted_for=f"{threat.norm} {threat.radius}" if plugin.declared.may_use("threat") else "",
        )

    def _identify(self, plugin: DefensePlugin, threat: ThreatSpec, key: CacheKey) -> IdentifiedModel | None:
        """Fits a defence, and works out the id under which the defended model's results are stored.

        The id goes into `key`. The model is also tried on a few images for randomness and gradient masking, which
        decide its attacks. None in a dry run, where the defence would have to be fitted.
        """
        self._model_and_data.announce(f"fitting and probing {plugin.label}")
        parts = plugin.parts or [plugin]
        owners = [self._model_and_data.network, *(part.instance for part in parts)]
        with inputs.watching(owners, ["build"]) as read_to_build:
            fit, confirmed = self._fit(plugin, threat, key)  # not confirmed: a stored fit that may be outdated
            if fit is None:
                return None
            model = DefendedModel(self._runtime, self._model_and_data, fit.defense, fit.fitted.state, plugin.declared)
            key = key.but(state=fit.fitted.fingerprint)
            serves_every_seed = fit.note.seedless  # the fit drew no random number
            # Hash the module that a user's defence builds, under two seeds to see whether that is random. A built-in
            # has a version number instead, so that its code can change.
            if plugin.built_in:
                code = Texts(None if self._baseline else self._model_and_data.network, skipping=_BUILDERS)
            else:
                wrapped, code = _inspect_wrap(model, self._runtime.seed)
                key = key.but(wrapped=wrapped)
                serves_every_seed = serves_every_seed and wrapped == _inspect_wrap(model, self._runtime.seed + 1)[0]
        # What `fit` and `wrap` read shows in those two hashes, unless they have left it in a global.
        if read_to_build and all(content.of_object(part.instance) == part.identity for part in parts):
            read_to_build = {}
        if upgrade.has_superseded_results(self._cache.store.root, key.classifier_prefix):
            # Results from a faulty older store format lie under this key. Take another, so that none is reused.
            key = key.but(redone=key_of(key.redone, "afresh"))
        if self._baseline:
            # Attacks also use the undefended model, and need to know if it has gradients or gives probabilities.
            model = replace(model, base_traits=self._baseline.model.traits)
        with inputs.watching(owners, ["predict"], inputs.named_in(code)) as read:
            model = replace(model, traits=self._traits_for_probing(plugin, key, model))
            behaviour = behaviour_probe.observe(model)
        # A built-in defence is spared the replay, as it depends on nothing but the base model and its key.
        n = 0 if self._baseline and plugin.built_in else _images_to_replay(model, code.has_users_code)
        classifier = self._stored.id_of(model, key, behaviour, read_to_build | read, images_to_replay=n)
        model = replace(model, traits=self._preflight(classifier, model))
        # The fit kept what it learned on the defence object, so keep that object for this process's attacks.
        if fit.note.in_place:
            plugin.fitted_instances[classifier] = fit.defense
        # The id by which reports pool this defence's seeds. If each seed gives another model, it is a hash of what the
        # fit starts from, with the files and variables that it read.
        across_seeds = classifier if serves_every_seed else key.random_fit_across_seeds(input_hashes(fit.note))
        return IdentifiedModel(model, key.but(classifier=classifier, across_seeds=across_seeds), fit, confirmed)

    def _fit(self, plugin: DefensePlugin, threat: ThreatSpec, key: CacheKey) -> tuple[Fit | None, bool]:
        """Fits a defence or loads its stored fit, and says whether fitting today is sure to give the same.

        A dry run does no fit that takes work. It gets the stored one, which for a user's defence may be outdated, or
        None.
        """
        # `plugin.detector` is set only on the confidence threshold that a detector is compared with, to that detector.
        if plugin.detector:
            return self._fit_control(plugin, plugin.detector, threat)
        needs_no_work = plugin.built_in and not plugin.declared.may_use("train")
        if self._cache.writes or needs_no_work:  # only a dry run's cache doesn't write
            return self._fitter.fit(plugin, threat, key), True
        # `note` is the stored record of a fit, which is looked up by a name made from the key.
        stored = self._fitter.stored(plugin, self._fitter.note_name(key))
        if stored is None or stored.note.in_place:  # a fit that changes the defence object can't be loaded
            return None, False
        return stored, self._fitter.can_trust(plugin, stored)

    def _fit_control(
        self, plugin: DefensePlugin, detector_plugin: DefensePlugin, threat: ThreatSpec
    ) -> tuple[Fit | None, bool]:
        """Fits the confidence threshold that a detector is compared with, to refuse as many clean images as it does.

        Also returns whether the detector's own fit is sure to be up to date (`confirmed`). The fit is None in a dry run
        that has no fit for the detector.
        """
        detector = self.find(detector_plugin, threat)
        if detector is None:
            return None, False
        fit = self._fitter.fit_afresh(plugin, lambda: control.matched_state(detector.model.with_own_network()))
        # The threshold can be reused for every seed (`seedless`) if the detector predicts the same under each. The id
        # by which reports pool its seeds (`across_seeds`) equals its own only if every seed gives it the same fit.
        is_detector_seedless = detector.key.across_seeds == detector.key.classifier
        fit.note.seedless = is_detector_seedless and not detector.model.traits.randomized
        return fit, detector.confirmed

    def _traits_for_probing(self, plugin: DefensePlugin, key: CacheKey, model: DefendedModel) -> Traits:
        """Finds out whether a defended model is very slow, and whether it keeps state between calls.

        Both must be known before any other test: a slow model gets fewer images, and test calls must not change one
        with state. A built-in defence's own word on its state is trusted, but not the model's.
        """
        if plugin.built_in:
            traits = Traits(slow=self._is_slow(key, model))
            return Traits(slow=traits.slow, memory=memory_probe.memory_kind_of_built_in(replace(model, traits=traits)))
        # It is counted on a copy, since the test for state needs a model that has never been called.
        slow = self._is_slow(key, memory_probe.isolated(model))
        return Traits(slow=slow, memory=memory_probe.memory_kind(replace(model, traits=Traits(slow=slow))))

    def _is_slow(self, key: CacheKey, model: DefendedModel) -> bool:
        """Whether a defended model is very slow, so that attacks and checks get smaller budgets.

        An earlier run's answer shows in its outputs on a few fixed images, which are `brief` for a slow model. Full
        effort is kept. So is low effort that a CPU would get, as a run may have moved from there to a GPU.
        """
        stored = self._stored.probes(key)
        if not all(each.behaviour.brief for each in stored.values()):
            return False
        return slowness.is_slow(model, as_on_cpu=bool(stored))

    def _preflight(self, classifier: str, model: DefendedModel) -> Traits:
        """What a trial on a few images shows of a defended model, such as randomness or gradient masking.

        That decides which attacks it needs, and is cached under its id, `classifier`. For the undefended model, which
        comes while `_baseline` is still None, it also has a first clean accuracy.
        """
        model_and_data = self._model_and_data
        n = model_and_data.n

        def compute() -> Traits:
            """Runs the trial under the run's seed, for a model with none cached.

            It runs on a copy of the network. For the undefended model, which comes while `_baseline` is still None, it
            also measures a first clean accuracy.
            """
            with devices.seeded(self._runtime.seed):
                traits = preflight.find_traits(model.with_own_network())
                return traits if self._baseline else preflight.probe_accuracy(replace(model, traits=traits))

        # The findings depend on the trial's batch size (at most 500, `BLOCK`), on the images for its accuracy, and on
        # how a defence's state is kept from changing between calls (`memory`). So those are in the name.
        sizes = min(model.batch_size, n, BLOCK), min(n, FULL_EFFORT.accuracy_images)
        name = key_of("traits", preflight.VERSION, classifier, sizes, model.traits.memory)
        return self._cache.load_or_compute(f"notes/{name}", Traits, compute)


def _images_to_replay(model: DefendedModel, has_users_code: bool) -> int:
    """On how many test images a model must repeat its stored predictions, before those are reused.

    A user's code may have a branch that few images take, so it gets them all, unless it is slow. Libraries' layers
    get as many as are attacked together.
    """
    model_and_data = model.model_and_data
    n = model_and_data.n if has_users_code else min(model_and_data.n, model_and_data.span_size(model.runtime))
    return min(n, model.traits.effort.images_per_task or n)


def _inspect_wrap(model: DefendedModel, seed: int) -> tuple[str, Texts]:
    """The hash of the module that a user's defence builds around the model under `seed`, and the texts in it.

    The hash covers the defence too, and catches what the fit doesn't show, such as weights that `wrap` loads or draws.
    """
    # It is built on a copy of the network, with no wrapper of ours, and is never called.
    module = replace(model.with_own_network(), runtime=replace(model.runtime, seed=seed)).as_written()
    # The second argument has the code in the defence's package hashed by its source, even if that is installed.
    return content.of_state([module, model.defense], model.defense), Texts(module, model.defense, _BUILDERS)
