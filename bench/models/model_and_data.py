"""One model with its data, checked and on its device."""

import copy
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from attacks.target import Target
from bench.config.hashing import content
from bench.config.hashing.keys import key_of
from bench.data.split import Split
from bench.errors import InputError, say
from bench.machine import devices
from bench.models import trials, tuning
from bench.models.classifier import Classifier, Head, Passes, find_head, shallow_copy
from bench.models.conforming import conform
from bench.models.loaders.hubs import Published
from bench.models.loaders.zero_shot import ZeroShot
from bench.models.loading import with_unregistered_modules_frozen
from bench.models.runtime import Runtime
from reports.analysis.flags import is_skewed
from reports.rows import BLOCK

PROBE_IMAGES = 16
FEWEST_PROBED = 4
TIMED_IMAGES = 128
# Pieces of this many bytes of activations stay in a CPU's cache.
CPU_BATCH_BYTES = 2**25
MAX_CPU_BATCH_BYTES = 2**28
PIXELS_AT_ONCE = 2**22
# Where layers can't be watched, in sizes of the image. A ResNet-18 has 55.
UNSEEN_ACTIVATIONS = 100
# Room for a backward pass, and for a defence that runs the model several times.
GPU_MEMORY_SHARE = 1 / 8
CLASSIFIERS_REMEMBERED = 6
# Multiplications for an image, from which a CPU core takes about half a second. A ViT-B has 17 billion.
COSTLY_PRODUCTS = 10e9
MANY_WEIGHTS = 50e6


class ModelAndData:
    def __init__(
        self,
        label: str,
        network: nn.Module,
        code: str,
        test: Split,
        load_train: Callable[[], Split | None],
        n: int | None,
        device: torch.device,
        load_source: Callable[[str], tuple[nn.Module, str]] | None = None,
    ) -> None:
        self._load_source = load_source
        self._sources = dict[str, ModelAndData]()
        self._fastest: dict[tuple[Runtime, bool], tuning.Tuned] = {}
        self._learned: dict[Hashable, dict[Hashable, Any]] = {}
        self._in_bf16: dict[bool, tuning.Tuned | None] = {}
        self.label = label
        self.test = test
        self.device = device
        self._load_train = load_train
        self.n = len(test) if n is None else n
        if not 1 <= self.n <= len(test):
            raise InputError(f"--n {n} is out of range: the test set has {len(test):,} images. Use 1 to {len(test)}.")
        self.weights = content.of_weights(network)
        self.fingerprint = key_of(code, content.of_object(network))
        # Each goes through the model a hundred times before any attack starts.
        probed = min(PROBE_IMAGES, max(FEWEST_PROBED, self.images_at_once(1) // 6))
        self.probe = test.images(slice(probed)).to(device)
        self._class_numbers = network.class_numbers if isinstance(network, Published | ZeroShot) else None
        self.class_names = dict(enumerate(network.names)) if isinstance(network, ZeroShot) else {}
        """The model's own, where it has any."""
        is_large = sum(each.numel() for each in network.parameters()) > MANY_WEIGHTS
        tried = self.probe[torch.arange(2 if is_large else max(2, len(self.probe))) % len(self.probe)]
        network = with_unregistered_modules_frozen(network.to(device), tried[:2])
        self.network = conform(network, shallow_copy(network), tried, label)
        self.classes, self._activation_bytes, self.products = self._inspect()
        self.test = test.labelled_for(self.classes, self._class_numbers)
        self.test.require_labels_below(self.classes, "test")
        self.probe_labels = self.test.labels[:probed].to(device)

    def learned_about(self, classifier: Hashable) -> dict[Hashable, Any]:
        """Room for what attacks learn about a defended model. Only the last few are kept, as maps are large."""
        self._learned[classifier] = self._learned.pop(classifier, {})
        self._learned = dict(list(self._learned.items())[-CLASSIFIERS_REMEMBERED:])
        return self._learned[classifier]

    def batch(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        return self.test.images(rows).to(self.device), self.test.labels[rows].to(self.device)

    def on(self, test: Split) -> "ModelAndData":
        """The same model on other test images."""
        other = copy.copy(self)
        other.test = test
        return other

    def source(self, name: str) -> "ModelAndData":
        """Another model on the same data, named as in --models, for attacks that transfer from it."""
        if name not in self._sources:
            assert self._load_source is not None
            other = ModelAndData(name, *self._load_source(name), self.test, lambda: None, self.n, self.device)
            if other.classes != self.classes:
                raise InputError(f"The source {name} has {other.classes} classes, and {self.label} {self.classes}.")
            self._sources[name] = other
        return self._sources[name]

    def as_target(self, batch_size: int | None) -> Target:
        """The tuned network, undefended. Its passes aren't counted."""
        network, mode = self.tuned
        return Target([Classifier(network, self.head, Passes(), mode)], batch_size or self.fitted_batch_size)

    @cached_property
    def train(self) -> Split | None:
        train = self._load_train()
        if train is not None:
            if train.shape[0] != self.test.shape[0]:
                train = train.recoloured() or train
            train = train.labelled_for(self.classes, self._class_numbers)
            train.require_labels_below(self.classes, "training")
            if train.shape != self.test.shape:
                raise InputError(f"The training images are {train.shape} but the test images are {self.test.shape}.")
        return train

    def is_sample_skewed(self, n: int) -> bool:
        """Whether the classes of the first n images are far from the whole test set's."""
        return is_skewed(self.test.labels.numpy(), n)

    def describe_images(self, with_train: bool) -> str:
        found = f"{self.label}: found {self.test.describe()} to evaluate on"
        if self.n < len(self.test):
            found += f"; the first {self.n:,} are used, in {len(self.test.labels[: self.n].unique()):,} class(es)"
        return f"{found}. To fit on: {self.train.describe()}." if with_train and self.train else f"{found}."

    @cached_property
    def head(self) -> Head:
        return find_head(self.network, self.probe[:2])

    @cached_property
    def tuned(self) -> tuning.Tuned:
        return tuning.tune(self.network, self.probe[: 1 if self.is_costly else 8])

    def fastest(self, runtime: Runtime, tf32: bool) -> tuning.Tuned:
        """The tuned network, in the form that runs fastest on this device in a search's arithmetic."""
        if (runtime, tf32) not in self._fastest:
            size = min(self.n, self.batch_size(runtime), TIMED_IMAGES)
            images = self.probe[torch.arange(size) % len(self.probe)]
            network, mode = self.tuned
            with devices.arithmetic(tf32_convolutions=tf32):
                tuned = network, replace(mode, bf16=runtime.precision == "bf16")
                self._fastest[runtime, tf32] = trials.fastest(tuned, images, runtime.compile, self.label)
        return self._fastest[runtime, tf32]

    def in_bf16(self, runtime: Runtime, tf32: bool) -> tuning.Tuned | None:
        """`fastest` in bf16, if that is faster still."""
        if tf32 not in self._in_bf16:
            with devices.arithmetic(tf32_convolutions=tf32):
                self._in_bf16[tf32] = trials.in_bf16_if_faster(self.fastest(runtime, tf32), self.head, self.probe)
            if self._in_bf16[tf32]:
                say(f"{self.label}: fast and transfer explore in bf16 where its gradients agree, and end in float32.")
        return self._in_bf16[tf32]

    def batch_size(self, runtime: Runtime) -> int:
        return runtime.batch_size or self.fitted_batch_size

    def span_size(self, runtime: Runtime) -> int:
        """How many images are read, attacked and stored together."""
        return min(BLOCK, self.images_at_once(self.batch_size(runtime)))

    def undefended(self) -> Classifier:
        """On the network's own weights, for a look at it that changes nothing."""
        return Classifier(self.network, self.head, Passes())

    @cached_property
    def fitted_batch_size(self) -> int:
        """From the size of the activations, not from timing or free memory, so that it is the same in every run."""
        if self.device.type == "cuda":
            budget = torch.cuda.get_device_properties(self.device).total_memory * GPU_MEMORY_SHARE
            return int(max(1, min(BLOCK, budget // self._activation_bytes)))
        if self.has_large_images:
            return min(max(1, MAX_CPU_BATCH_BYTES // self._activation_bytes), self.images_at_once(1))
        return max(32, CPU_BATCH_BYTES // self._activation_bytes)

    def images_at_once(self, batch_size: int) -> int:
        """How many images an attack gets together. It holds some tens of copies of each."""
        fitting = (BLOCK // parts for parts in (1, 2, 5, 10, 20, 50, 100))
        return max(
            batch_size, next((size for size in fitting if size * math.prod(self.test.shape) <= PIXELS_AT_ONCE), 1)
        )

    @property
    def is_costly(self) -> bool:
        """Whether each row on it is probed, timed and attacked as a slow defence is."""
        return self.device.type == "cpu" and self.products >= COSTLY_PRODUCTS

    def announce(self, step: str) -> None:
        """On a costly model, even the short steps take long enough to look like a hang."""
        if self.is_costly:
            say(f"{self.label}: {step}.")

    @property
    def has_large_images(self) -> bool:
        return self.images_at_once(1) < BLOCK

    @torch.no_grad()
    def _inspect(self) -> tuple[int, int, float]:
        """The number of classes. For one image: the bytes of activations, and the multiplications."""
        images = self.probe[:2].clone()
        watched = shallow_copy(self.network)
        sizes = [images.nbytes]
        for layer in watched.modules():
            if not list(layer.children()) and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(lambda _, __, output: sizes.append(getattr(output, "nbytes", 0)))
        products = trials.count_products(watched)
        classes = watched(images).shape[1]
        hidden = any(isinstance(layer, torch.jit.ScriptModule) for layer in watched.modules())
        return (
            classes,
            (sum(sizes) + hidden * UNSEEN_ACTIVATIONS * sizes[0]) // len(images),
            sum(products) / len(images),
        )
