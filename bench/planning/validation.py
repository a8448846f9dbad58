"""Loads and checks everything that an experiment names. Every refusal comes here, before any long work."""

import time

from bench.errors import InputError, say
from bench.experiment.config import Experiment, Resources
from bench.experiment.defense_plugin import DefensePlugin
from bench.experiment.identity.keys import key_of
from bench.experiment.plugins import Plugins
from bench.fitting.suitability import why_unsuited
from bench.measuring.accuracy import given_examples
from bench.measuring.kinds import KINDS
from bench.models.model_loader import ModelLoader
from bench.models.runtime import Runtime
from bench.store.manifest import Manifest, ModelFacts


def check_all(
    experiment: Experiment, resources: Resources, runtime: Runtime, plugins: Plugins, subjects: ModelLoader
) -> Manifest:
    if experiment.precision == "tf32" and runtime.device.type != "cuda" and resources.executor == "local":
        raise InputError("--precision tf32 exists only on CUDA. Use float32 or bf16.")
    defenses = [defense.identity for defense in plugins.defenses]
    attacks = [attack.identity for attack in plugins.attacks]
    for model in range(len(experiment.models)):
        subjects.is_from_zoo(model)  # every name, before the first download
    sources = [stage.declared.source_model for attack in plugins.attacks for stage in attack.stages]
    models = []
    for model in range(len(experiment.models)):
        models.append(check_model(subjects, model, [] if experiment.skip_unsuited else plugins.defenses))
        for source in filter(None, sources):
            subjects[model].source(source)
        given_examples.check_files(experiment, subjects[model])
    ids = {
        each.seed: key_of(each.for_its_id(), [facts.for_an_id() for facts in models], defenses, attacks)
        for each in experiment.for_each_seed()
    }
    return Manifest(
        id=ids[experiment.seed],
        siblings=ids if experiment.seeds else {},
        started=time.time(),
        experiment=experiment,
        resources=resources,
        models=models,
        defenses=defenses,
        attacks=attacks,
    )


def check_model(subjects: ModelLoader, model: int, defenses: list[DefensePlugin]) -> ModelFacts:
    """Loads a model, and refuses the defences that it can't serve."""
    subject = subjects[model]
    need_head = ", ".join(defense.label for defense in defenses if defense.declared.requires("head"))
    need_train = ", ".join(defense.label for defense in defenses if defense.declared.requires("train"))
    if need_head and subject.head.path is None:
        raise InputError(
            f"Can't apply {need_head} to {subject.label}: they need a last linear layer, but "
            f"{subject.head.problem}. Other defences still run."
        )
    if need_train and subject.train is None:
        raise InputError(f"No training split to fit {need_train} on. Add train.npz, or run other defences.")
    for defense in defenses:
        if reason := why_unsuited(defense, subject):
            raise InputError(f"Can't apply {defense.label} to {subject.label}: {reason}.")
    say(subject.describe_images(with_train=bool(need_train)))
    return ModelFacts(
        weights=subject.fingerprint,
        data=subject.test.fingerprint,
        n=subject.n,
        classes=subject.classes,
        from_zoo=subjects.is_from_zoo(model),
        tensors=subject.weights,
        large_images=subject.has_large_images,
        inputs={kind.name: found for kind in KINDS if (found := kind.check_inputs(subjects.experiment, subject))},
    )
