"""A stored experiment, with all that it takes to run its models in this process."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from bench.experiment.plugins import Plugins
from bench.models.model_loader import Data, ModelLoader
from bench.models.runtime import Runtime
from bench.reuse.restorer import Restorer
from bench.running.job_runner import JobRunner
from bench.store.manifest import Manifest
from bench.store.store import Store


@dataclass
class LoadedExperiment:
    store: Store
    manifest: Manifest
    runtime: Runtime
    plugins: Plugins
    subjects: ModelLoader

    @property
    def restorer(self) -> Restorer:
        return Restorer(self.store, self.manifest, self.plugins, self.subjects, self.runtime)

    def for_seed(self, seed: int) -> "LoadedExperiment":
        """Another of the same command's experiments, with the models that are loaded already."""
        return replace(self, manifest=self.manifest.for_seed(seed), runtime=replace(self.runtime, seed=seed))

    def job_runner(self) -> JobRunner:
        return JobRunner(self.store, self.manifest, self.plugins, self.restorer)


def load_experiment(
    store: Store, manifest: Manifest, device: torch.device, cores: int, data: Callable[[int], Data] | None = None
) -> LoadedExperiment:
    """Its plugins and models are read when they are first used."""
    experiment = manifest.experiment
    runtime = Runtime.of(experiment, manifest.resources, device, cores)
    return LoadedExperiment(store, manifest, runtime, Plugins(experiment), ModelLoader(experiment, device, data=data))
