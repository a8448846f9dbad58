from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn

from bench.config.experiment import Experiment, ModelSpec
from bench.data import sources
from bench.data.image_files import FileSplit
from bench.data.preprocessing import NAMED
from bench.data.split import Split
from bench.errors import InputError
from bench.machine import cuda, devices
from bench.models import loading
from bench.models.loaders.zero_shot import ZeroShot, on_own_pixels
from bench.models.model_and_data import ModelAndData
from bench.store.manifest import ModelFacts

MAX_VALIDATION = 5000
# A run comes back to each model for each block. Loading a larger one again costs little beside that block.
MAX_KEPT = 4
MAX_KEPT_WEIGHTS = 2**22

Data = tuple[Split, Callable[[], Split | None]]
"""The images to evaluate on, and how to load those to fit on."""


class ModelLoader:
    """An experiment's models, with one large one in memory at a time. `objects` have no source to load."""

    def __init__(
        self,
        experiment: Experiment,
        device: torch.device,
        objects: Mapping[str, ModelAndData] | None = None,
        data: Callable[[int], Data] | None = None,
    ) -> None:
        """`data` gives each model's images, where they aren't to be read from the experiment's folders."""
        self._data = data
        self.experiment = experiment
        self._device = device
        self._objects = objects or {}
        self._loaded: dict[int, ModelAndData] = {}

    def __getitem__(self, model: int) -> ModelAndData:
        if model not in self._loaded:
            self._loaded = dict([pair for pair in self._loaded.items() if _is_small(pair[1])][:MAX_KEPT])
            cuda.claim(self._device)
            with devices.seeded(0), devices.arithmetic():
                self._loaded[model] = self._load(model)
        return self._loaded[model]

    @property
    def in_memory_only(self) -> bool:
        return bool(self._objects)

    def unchanged(self, model: int, facts: ModelFacts) -> ModelAndData:
        """For loading a model again after the experiment began."""
        model_and_data = self[model]
        if model_and_data.test.fingerprint != facts.data or facts.tensors not in ("", model_and_data.weights):
            raise InputError(f"{model_and_data.label} or its data changed after this experiment began. Run it again.")
        return model_and_data

    def is_from_zoo(self, model: int) -> bool:
        """Refuses an unknown ID."""
        spec = self.experiment.models[model]
        return spec.source not in self._objects and loading.zoo_entry(spec, self.experiment) is not None

    def release(self) -> None:
        """Leaves the device's memory to the workers."""
        self._loaded.clear()
        torch.cuda.empty_cache()

    def _load(self, model: int) -> ModelAndData:
        spec = self.experiment.models[model]
        if spec.source in self._objects:
            return self._objects[spec.source]
        with devices.arithmetic():  # so that what its file sets ends here
            network, code = loading.load(spec, self.experiment)
        test, load_train = self._data(model) if self._data else self._read_data(spec, network)
        if isinstance(network, ZeroShot):
            network.name_classes(spec, test)
        load_source = partial(loading.load_source, dataset=spec.dataset, experiment=self.experiment)

        def on(images: Split) -> ModelAndData:
            frozen = loading.frozen_copy(network, spec.label)
            n = self.experiment.n
            return ModelAndData(spec.label, frozen, code, images, load_train, n, self._device, load_source)

        try:
            return on(test)
        except InputError:
            # Image files don't say whether the model takes grey pictures with one channel or three.
            if recoloured := test.recoloured():
                with suppress(InputError):
                    return on(recoloured)
            raise

    def _read_data(self, spec: ModelSpec, network: nn.Module) -> Data:
        folder = Path(self.experiment.folder)
        wanted = (
            NAMED[spec.preprocess] if spec.preprocess else loading.own_preprocessing(spec, self.experiment, network)
        )
        test = sources.load(spec.dataset, spec.data, "test", folder, wanted)
        assert test is not None
        if spec.preprocess and not isinstance(test, FileSplit):
            raise InputError("--preprocess is for images in files. Arrays are used as they are.")
        if spec.is_zero_shot and not spec.preprocess:
            test = on_own_pixels(test)

        as_test = test.files.preprocessing if isinstance(test, FileSplit) else None
        read_train = partial(sources.load, spec.dataset, spec.data, "train", folder, as_test)
        if self.experiment.split == "val":
            test, rest = hold_out(read_train(), self.experiment.n)

        def load_train() -> Split | None:
            train = rest if self.experiment.split == "val" else read_train()
            count = self.experiment.train_n
            if train is None or count is None:
                return train
            if count > len(train):
                raise InputError(f"--train-n {count} is out of range: the training set has {len(train):,} images.")
            return train.subset(count)

        return test, load_train


def _is_small(model_and_data: ModelAndData) -> bool:
    weights = sum(
        tensor.numel() for tensor in model_and_data.network.state_dict().values() if isinstance(tensor, torch.Tensor)
    )
    return weights <= MAX_KEPT_WEIGHTS and not model_and_data.has_large_images


def hold_out(train: Split | None, n: int | None) -> tuple[Split, Split]:
    """The validation images, and those that are left for fits."""
    if train is None or len(train) < 2:
        raise InputError("--split val needs training images, and there are none. Add train.npz or a train/ folder.")
    if n is not None and not 1 <= n <= len(train) // 2:
        raise InputError(f"--n {n} is out of range: --split val takes 1 to {len(train) // 2:,} of the training images.")
    return train.hold_out(max(n or 1, min(len(train) // 5, MAX_VALIDATION)))
