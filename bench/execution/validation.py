"""Loads and checks everything that an experiment names. Every refusal comes here, before any long work."""

import math
import time
from dataclasses import replace
from pathlib import Path

from bench.config import model_specs, normalization, prompts
from bench.config.defense_plugin import DefensePlugin
from bench.config.experiment import Experiment
from bench.config.hashing.keys import key_of
from bench.errors import InputError, say
from bench.evaluation import corruptions, given_examples, mismatch
from bench.execution.run import Run
from bench.fitting.suitability import why_unsuited
from bench.machine import cuda, devices
from bench.models.model_and_data import ModelAndData
from bench.store.manifest import Manifest, ModelFacts
from reports.constants import BLOCK


def validate(draft: Run) -> Run:
    """Loads and checks all that a new run names, so that bad input is refused before any long work.

    It also claims the GPU, and adds a confidence threshold to compare each detector with. The run that it returns has
    the hashes of its models and plugins, and its id. Nothing is written to the store.

    Raises:
        InputError: A model, a plugin or the data can't be used.
    """
    cuda.claim(draft.runtime.device)
    with devices.arithmetic():  # this undoes any PyTorch settings that users' files change as they load
        experiment = draft.plugins.add_controls()
        # With Slurm, the nodes may have a GPU though this machine has none.
        runs_here = draft.manifest.resources.executor == "local"
        if experiment.precision == "tf32" and runs_here and draft.runtime.device.type != "cuda":
            raise InputError("--precision tf32 exists only on CUDA. Use float32 or bf16.")
        # An `identity` is a hash of a plugin's code and arguments.
        defenses = [defense.identity for defense in draft.plugins.defenses]
        attacks = [attack.identity for attack in draft.plugins.attacks]
        models = _check_models(draft)
    checked = {"experiment": experiment, "models": models, "defenses": defenses, "attacks": attacks}
    manifest = draft.manifest.model_copy(update=checked)
    # Each seed is stored as an experiment of its own, and `siblings` lets it find the others.
    ids = {each.seed: _experiment_id(draft, manifest, each) for each in experiment.for_each_seed()}
    manifest.id = ids[experiment.seed]
    manifest.siblings = ids if experiment.seeds else {}
    manifest.started = time.time()
    return replace(draft, manifest=manifest)


def check_model(run: Run, model_index: int) -> ModelFacts:
    """Loads a model with its data, says what images it has, and refuses the defences that can't apply to it.

    Returns the hashes and sizes that the experiment's manifest keeps, by which a later change is noticed.
    """
    model_and_data = run.loader[model_index]
    # With `skip_unsuited`, a defence that can't apply is left out later, and nothing is refused here.
    required = [] if run.experiment.skip_unsuited else run.plugins.defenses
    _refuse_unsuited(required, model_and_data)
    needs_train = any(defense.declared.requires("train") for defense in required)
    say(model_and_data.describe_images(with_train=needs_train))
    # The images of `--corruptions` must match the test set too. Without that option, this is empty.
    corruption_hashes = corruptions.check_inputs(run.experiment, model_and_data)
    in_whole_blocks = BLOCK * math.ceil(model_and_data.n / BLOCK)
    facts = ModelFacts(
        weights=model_and_data.fingerprint,
        data=model_and_data.test.fingerprint,
        n=model_and_data.n,
        classes=model_and_data.classes,
        from_zoo=run.loader.is_from_zoo(model_index),
        tensors=model_and_data.weights,
        large_images=model_and_data.has_large_images,
        inputs={"corrupted": corruption_hashes} if corruption_hashes else {},
        indices=[] if model_and_data.order is None else model_and_data.order[:in_whole_blocks].tolist(),
    )
    facts.tried = _require_match(run, model_index, facts)
    return facts


def _require_match(run: Run, model_index: int, facts: ModelFacts) -> int:
    """Refuses a model that doesn't suit its data, unless the user insists or an earlier run has found that it does.

    Returns on how many images that is known, for `ModelFacts.tried`.
    """
    spec = run.experiment.models[model_index]
    if spec.normalize == normalization.AS_GIVEN:
        return 0
    model_and_data = run.loader[model_index]
    if spec.classes and all(name.isdecimal() for name in model_and_data.test.folders):
        prompts.require_one_for_each_label(spec.classes, model_and_data.test.labels.tolist())
    stored = [other for manifest in run.store.readable_manifests() for other in manifest.models]
    tried = max(
        (other.tried for other in stored if (other.weights, other.data) == (facts.weights, facts.data)), default=0
    )
    needed = mismatch.images_to_try(model_and_data)
    if tried < needed:
        option = "--normalize" if len(run.experiment.models) == 1 else "its `normalize` in a suite file"
        cure = f"Set {option} to the values that it was trained with"
        mismatch.require_match(spec, model_and_data, model_and_data.batch_size(run.runtime), cure)
    return max(tried, needed)


def _check_source(run: Run, model_index: int, name: str) -> None:
    """Loads the model `name` that an attack or a defence uses, and refuses it if it doesn't suit the data."""
    source = run.loader[model_index].source(name)
    spec = run.experiment.models[model_index]
    if spec.normalize != normalization.AS_GIVEN:
        named = model_specs.name_model(name, Path(run.experiment.folder))
        as_source = spec.model_copy(update={"source": named.source, "normalize": None})
        mismatch.require_match(as_source, source, source.batch_size(run.runtime), "Put its normalisation inside it")


def _check_models(run: Run) -> list[ModelFacts]:
    """Loads and checks each of the run's models, and returns their hashes and sizes.

    The source models of transfer attacks and any files of given examples are loaded too, so that a bad one fails now,
    and not hours into the run.
    """
    model_indices = range(len(run.experiment.models))
    for model_index in model_indices:
        run.loader.is_from_zoo(model_index)  # refuses an unknown name, before the first download
    stages = [stage for attack in run.plugins.attacks for stage in attack.stages]
    sources = [stage.declared.source_model for stage in stages if stage.declared.source_model]
    sources += [name for defense in run.plugins.defenses for name in defense.source_models]
    facts = []
    for model_index in model_indices:
        facts.append(check_model(run, model_index))
        for name in sources:
            _check_source(run, model_index, name)
        given_examples.check_files(run.experiment, run.loader[model_index])
    return facts


def _refuse_unsuited(defenses: list[DefensePlugin], model_and_data: ModelAndData) -> None:
    """Raises `InputError` if the model or its data lacks something that one of these defences needs."""
    need_head = ", ".join(defense.label for defense in defenses if defense.declared.requires("head"))
    if need_head and model_and_data.head.path is None:
        raise InputError(
            f"Can't apply {need_head} to {model_and_data.label}: they need a last linear layer, but "
            f"{model_and_data.head.problem}. Other defences still run."
        )
    need_train = ", ".join(defense.label for defense in defenses if defense.declared.requires("train"))
    if need_train and model_and_data.train is None:
        raise InputError(f"No training split to fit {need_train} on. Add train.npz, or run other defences.")
    for defense in defenses:
        if reason := why_unsuited(defense, model_and_data):
            raise InputError(f"Can't apply {defense.label} to {model_and_data.label}: {reason}.")


def _experiment_id(run: Run, manifest: Manifest, experiment: Experiment) -> str:
    """The id under which one seed's `experiment` is stored: a hash of its settings, models and plugins.

    So the same command finds its folder again, and resumes. If that folder's results are in a format that can be
    reported but not resumed (superseded), the id is hashed again so that they aren't overwritten.
    """
    models = [facts.hashed_fields() for facts in manifest.models]
    experiment_id = key_of(experiment.hashed_fields(), models, manifest.defenses, manifest.attacks)
    while run.store.is_superseded(experiment_id):
        experiment_id = key_of(experiment_id, "afresh")
    return experiment_id
