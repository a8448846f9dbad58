from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from bench.data import sources
from bench.data.image_files import FileSplit
from bench.data.preprocessing import NAMED
from bench.data.split import Split
from bench.errors import InputError
from bench.experiment.config import Experiment
from bench.machine import cuda, devices
from bench.models import loading
from bench.models.subject import Subject
from bench.store.manifest import ModelFacts


class Subjects:
    """An experiment's models, with one in memory at a time. `objects` are those that have no source to load."""

    def __init__(
        self, experiment: Experiment, device: torch.device, objects: Mapping[str, Subject] | None = None
    ) -> None:
        self._experiment, self._device, self._objects = experiment, device, objects or {}
        self._loaded: dict[int, Subject] = {}

    def __getitem__(self, model: int) -> Subject:
        if model not in self._loaded:
            self._loaded.clear()
            cuda.claim(self._device)
            with devices.seeded(0), devices.arithmetic():
                self._loaded[model] = self._load(model)
        return self._loaded[model]

    @property
    def in_memory_only(self) -> bool:
        return bool(self._objects)

    def unchanged(self, model: int, facts: ModelFacts) -> Subject:
        """For loading a model again after the experiment began."""
        subject = self[model]
        if subject.test.fingerprint != facts.data or facts.tensors not in ("", subject.weights):
            raise InputError(f"{subject.label} or its data changed after this experiment began. Run it again.")
        return subject

    def is_from_zoo(self, model: int) -> bool:
        """Refuses an unknown ID."""
        spec = self._experiment.models[model]
        return spec.source not in self._objects and loading.zoo_entry(spec, self._experiment) is not None

    def release(self) -> None:
        """Leaves the device's memory to the workers."""
        self._loaded.clear()
        torch.cuda.empty_cache()

    def _load(self, model: int) -> Subject:
        spec, folder = self._experiment.models[model], Path(self._experiment.folder)
        if spec.source in self._objects:
            return self._objects[spec.source]
        network, code = loading.load(spec, self._experiment)
        wanted = (
            NAMED[spec.preprocess] if spec.preprocess else loading.own_preprocessing(spec, self._experiment, network)
        )
        test = sources.load(spec.dataset, spec.data, "test", folder, wanted)
        assert test is not None
        if spec.preprocess and not isinstance(test, FileSplit):
            raise InputError("--preprocess is for images in files. Arrays are used as they are.")

        def load_train() -> Split | None:
            as_test = test.files.preprocessing if isinstance(test, FileSplit) else None
            train, count = sources.load(spec.dataset, spec.data, "train", folder, as_test), self._experiment.train_n
            if train is None or count is None:
                return train
            if count > len(train):
                raise InputError(f"--train-n {count} is out of range: the training set has {len(train):,} images.")
            return train.subset(count)

        return Subject(
            spec.label,
            loading.frozen_copy(network, spec.label),
            code,
            test,
            load_train,
            self._experiment.n,
            self._device,
            partial(loading.load_source, dataset=spec.dataset, experiment=self._experiment),
        )
