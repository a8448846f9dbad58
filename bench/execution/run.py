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
        """Starts each model with no plan, which is its list of attacks to run. The executor fills these in."""
        self.plans = [None] * len(self.experiment.models)

    @classmethod
    def draft(cls, store: Store, experiment: Experiment, resources: Resources, device: torch.device) -> "Run":
        """A run made from the user's options, before any model is loaded or checked.

        It has no id and no hashes yet, so it must go through `validation.validate` before it can store results.
        """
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
        """Makes the `Run` through which this process works on an experiment. Plugins and models load on first use.

        Args:
            store: The results folder.
            manifest: The experiment.
            device: Where this process runs models.
            cores: How many CPU cores it may use.
            data: A function from a model's index to its images, to use in place of the experiment's data set.
        """
        experiment = manifest.experiment
        runtime = Runtime.of(experiment, manifest.resources, device, cores)
        return cls(store, manifest, runtime, Plugins(experiment), ModelLoader(experiment, device, data=data))

    @property
    def experiment(self) -> Experiment:
        """The settings that decide the results: models, defences, attacks, eps and seed."""
        return self.manifest.experiment

    def for_seed(self, seed: int) -> "Run":
        """This run under another of the command's seeds. It shares the plugins and models, so none is loaded twice."""
        return replace(self, manifest=self.manifest.for_seed(seed), runtime=replace(self.runtime, seed=seed))

    def model_and_data(self, model_index: int) -> ModelAndData:
        """Loads one of the experiment's models with its data.

        It refuses if its weights or test images have changed since the experiment began, so that results aren't mixed.
        """
        return self.loader.load_unchanged(model_index, self.manifest.models[model_index])

    def planned_models(self) -> list[tuple[int, ModelPlan]]:
        """The index and the plan (the attacks to run) of each model, skipping those that aren't planned yet."""
        return [(model_index, plan) for model_index, plan in enumerate(self.plans) if plan]
