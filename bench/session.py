"""One process's hold on an experiment: its models, defences, device and store."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from attacks.base import Attack
from bench import devices, fingerprints, registry
from bench.config import Experiment, Resources
from bench.data import sources
from bench.errors import InputError
from bench.keys import key_of
from bench.models import loading
from bench.plan import Manifest, ModelFacts
from bench.store import Store
from bench.subject import Subject
from defenses.base import Defense

# Each thread has its own copy of the defended model, and a block has too few pieces to feed more.
MAX_THREADS = 8


@dataclass
class Session:
    experiment: Experiment
    resources: Resources
    store: Store
    device: torch.device
    cores: int = field(default_factory=devices.cores)
    provided: dict[str, Any] = field(default_factory=dict)
    """Subjects and defences that exist only in memory, by source."""
    _loaded: tuple[int, Subject] | None = None

    @classmethod
    def resume(cls, store: Store, manifest: Manifest, device: str, cores: int) -> "Session":
        """For a process other than the one that began the experiment."""
        session = cls(manifest.experiment, manifest.resources, store, devices.pick(device), cores)
        if session.fingerprints != (manifest.defenses, manifest.attacks):
            raise InputError("A defence or an attack was edited after this experiment began. Run it again.")
        return session

    @property
    def threads(self) -> int:
        return min(self.cores, MAX_THREADS) if self.device.type == "cpu" else 1

    @cached_property
    def defenses(self) -> list[Defense]:
        sources = [named.source for named in self.experiment.defenses]
        return [
            self.provided[source] if source in self.provided else registry.DEFENSES.build(source) for source in sources
        ]

    @cached_property
    def fingerprints(self) -> tuple[list[str], list[str]]:
        attacks = [registry.ATTACKS.build(named.source) for named in self.experiment.attacks]
        return [fingerprints.of_instance(item) for item in self.defenses], [
            fingerprints.of_instance(item) for item in attacks
        ]

    def batch_size(self, subject: Subject) -> int:
        return self.resources.batch_size or subject.fitted_batch_size

    def subject(self, model: int) -> Subject:
        """Only the last model stays in memory."""
        if self._loaded is None or self._loaded[0] != model:
            self._loaded = None
            with devices.seeded(0):
                self._loaded = model, self._load(model)
        return self._loaded[1]

    def release(self) -> None:
        """Leaves the device's memory to the workers."""
        self._loaded = None
        torch.cuda.empty_cache()

    def same_subject(self, manifest: Manifest, model: int) -> Subject:
        subject, facts = self.subject(model), manifest.models[model]
        if (subject.fingerprint, subject.test.fingerprint) != (facts.weights, facts.data):
            raise InputError(f"{subject.label} or its data changed after this experiment began. Run it again.")
        return subject

    def check_model(self, model: int) -> ModelFacts:
        """Loads a model, and refuses the defences that it can't serve."""
        subject, spec = self.subject(model), self.experiment.models[model]
        labels = [named.label for named in self.experiment.defenses]
        needing = {
            need: ", ".join(label for label, item in zip(labels, self.defenses, strict=True) if need in needs(item, ()))
            for need in ("head", "train")
        }
        if needing["head"] and subject.head.path is None:
            raise InputError(
                f"Can't apply {needing['head']} to {spec.label}: they need a last linear layer, but "
                f"{subject.head.problem}. Other defences still run."
            )
        if needing["train"] and subject.train is None:
            raise InputError(f"No training split to fit {needing['train']} on. Add train.npz, or run other defences.")
        return ModelFacts(
            weights=subject.fingerprint,
            data=subject.test.fingerprint,
            n=subject.n,
            classes=subject.classes,
            from_zoo=spec.source not in self.provided and loading.zoo_entry(spec, self.experiment) is not None,
        )

    def check_all(self) -> Manifest:
        """Every refusal comes here, before any long work."""
        if self.experiment.precision == "tf32" and self.device.type != "cuda" and self.resources.executor == "local":
            raise InputError("--precision tf32 exists only on CUDA. Use float32 or bf16.")
        defenses, attacks = self.fingerprints
        for spec in self.experiment.models:
            if spec.source not in self.provided:
                loading.zoo_entry(spec, self.experiment)  # every name, before the first download
        models = [self.check_model(model) for model in range(len(self.experiment.models))]
        return Manifest(
            id=key_of(self.experiment.model_dump(), [facts.model_dump() for facts in models], defenses, attacks),
            started=time.time(),
            experiment=self.experiment,
            resources=self.resources,
            models=models,
            defenses=defenses,
            attacks=attacks,
        )

    def _load(self, model: int) -> Subject:
        spec, experiment = self.experiment.models[model], self.experiment
        if spec.source in self.provided:
            subject: Subject = self.provided[spec.source]
            return subject
        network, code = loading.load(spec, experiment)
        folder = Path(experiment.folder)
        test = sources.load(spec.dataset, spec.data, "test", folder)
        assert test is not None
        return Subject(
            spec.label,
            loading.frozen_copy(network, spec.label),
            code,
            test,
            lambda: sources.load(spec.dataset, spec.data, "train", folder),
            experiment.n,
            self.device,
        )


def needs(defense: Defense, undeclared: Collection[str] = ("train",)) -> Collection[str]:
    """A defence that declares nothing may read the training split."""
    return getattr(defense, "needs", undeclared)


def stages_of(source: str) -> dict[str, Attack]:
    attack = registry.ATTACKS.build(source)
    name = registry.split(source)[0].rpartition(":")[2]
    stages: dict[str, Attack] = attack.stages() if hasattr(attack, "stages") else {name: attack}
    return stages
