"""Release 0.1 passed one `Session` to every step. This one holds the parts that took its place."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from bench.experiment.config import Experiment, Resources
from bench.experiment.plugins import Plugins
from bench.machine import devices
from bench.models.model_and_data import ModelAndData
from bench.models.model_loader import ModelLoader
from bench.models.runtime import Runtime
from bench.planning import validation
from bench.running.coordinator import Coordinator
from bench.store.manifest import Manifest, ModelFacts
from bench.store.store import Store
from defenses.base import Defense


@dataclass
class Session:
    experiment: Experiment
    resources: Resources
    store: Store
    device: torch.device
    cores: int = field(default_factory=devices.cores)
    provided: dict[str, Any] = field(default_factory=dict)
    """ModelLoader and defences that exist only in memory, by source."""

    @classmethod
    def resume(cls, store: Store, manifest: Manifest, device: str, cores: int) -> "Session":
        return cls(manifest.experiment, manifest.resources, store, devices.pick(device), cores)

    @cached_property
    def parts(self) -> Coordinator:
        experiment, runtime = self.experiment, Runtime.of(self.experiment, self.resources, self.device, self.cores)
        plugins, subjects = Plugins(experiment, self.provided), ModelLoader(experiment, self.device, self.provided)
        return Coordinator(experiment, self.resources, self.store, runtime, plugins, subjects)

    @property
    def threads(self) -> int:
        return self.parts.runtime.threads

    @property
    def defenses(self) -> list[Defense]:
        return [plugin.instance for plugin in self.parts.plugins.defenses]

    @property
    def fingerprints(self) -> tuple[list[str], list[str]]:
        plugins = self.parts.plugins
        return [defense.identity for defense in plugins.defenses], [attack.identity for attack in plugins.attacks]

    def batch_size(self, subject: ModelAndData) -> int:
        return self.resources.batch_size or subject.fitted_batch_size

    def subject(self, model: int) -> ModelAndData:
        return self.parts.subjects[model]

    def release(self) -> None:
        self.parts.subjects.release()

    def same_subject(self, manifest: Manifest, model: int) -> ModelAndData:
        return self.parts.subjects.unchanged(model, manifest.models[model])

    def check_model(self, model: int) -> ModelFacts:
        return validation.check_model(self.parts.subjects, model, self.parts.plugins.defenses)

    def check_all(self) -> Manifest:
        return self.parts.check()


def needs(defense: Defense, undeclared: Collection[str] = ("train",)) -> Collection[str]:
    return getattr(defense, "needs", undeclared)
