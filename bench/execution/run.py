"""An experiment as one process holds it: its store, its plugins, its models and its plans."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from bench.config.experiment import Experiment, Resources
from bench.config.plugins import Plugins
from bench.machine import devices
from bench.models.model_and_data import ModelAndData
from bench.models.model_loader import Data, ModelLoader
from bench.models.runtime import Runtime
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan
from bench.store.store import Store


@dataclass
class Run:
    """One experiment, under one seed, opened in this process. Plugins and models are loaded when first used."""

    store: Store
    manifest: Manifest
    runtime: Runtime
    plugins: Plugins
    loader: ModelLoader
    plans: list[ModelPlan | None] = field(init=False)
    """For each model, the plan that this process works by. Another run of the same command may store others."""

    def __post_init__(self) -> None:
        self.plans = [None] * len(self.experiment.models)

    @classmethod
    def draft(cls, store: Store, experiment: Experiment, resources: Resources, device: torch.device) -> "Run":
        """A new experiment, whose manifest has no id and no hashes until `validation.validate` has checked it."""
        return cls.open(store, Manifest(experiment=experiment, resources=resources), device, devices.cores())

    @classmethod
    def open(
        cls,
        store: Store,
        manifest: Manifest,
        device: torch.device,
        cores: int,
        data: Callable[[int], Data] | None = None,
    ) -> "Run":
        """Opens the experiment that `manifest` describes.

        Args:
            store: The results folder.
            manifest: The experiment.
            device: Where this process runs models.
            cores: How many CPU cores it may use.
            data: Gives each model's images by its index, in place of those that the experiment names.
        """
        experiment = manifest.experiment
        runtime = Runtime.of(experiment, manifest.resources, device, cores)
        return cls(store, manifest, runtime, Plugins(experiment), ModelLoader(experiment, device, data=data))

    @property
    def experiment(self) -> Experiment:
        return self.manifest.experiment

    def for_seed(self, seed: int) -> "Run":
        """The same command's experiment under another of its seeds. It shares the plugins and models."""
        return replace(self, manifest=self.manifest.for_seed(seed), runtime=replace(self.runtime, seed=seed))

    def model_and_data(self, model_index: int) -> ModelAndData:
        """Loads one of the experiment's models. Refuses if it or its data has changed since the experiment began."""
        return self.loader.load_unchanged(model_index, self.manifest.models[model_index])

    def planned_models(self) -> list[tuple[int, ModelPlan]]:
        """The index and the plan of each model that has one."""
        return [(model_index, plan) for model_index, plan in enumerate(self.plans) if plan]
