"""One model with its data, checked and on its device."""

import copy
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from attacks.target import Target
from bench.config import normalization
from bench.config.hashing import content
from bench.config.hashing.keys import key_of
from bench.data.split import Split
from bench.errors import InputError, say
from bench.machine import devices
from bench.models import label_order, sizing, trials, tuning
from bench.models.classifier import Classifier, Head, Mode, Passes, find_head
from bench.models.conforming import conform
from bench.models.copies import deep_copy, shallow_copy, with_unregistered_modules_frozen
from bench.models.loaders.hubs import Published
from bench.models.loaders.zero_shot import ZeroShot
from bench.models.normalized import Normalized
from bench.models.runtime import Runtime
from bench.models.tuning import Tuned
from reports.constants import BLOCK

# The most test images that a model is probed on.
PROBE_IMAGES = 16


class ModelAndData:
    """An undefended model and its images, checked against each other. Every defence of that model shares one.

    Args:
        label: The model's name in messages.
        network: The model, from `loading.frozen_copy`.
        code: A hash of the user's code that built the model, or "".
        test: The images to evaluate on.
        load_train: Reads the images to fit on, or gives None. It is called at most once, when they are first needed.
        n: How many test images are used. None for all.
        device: Where the model runs.
        load_source: Gives the `network` and `code` of another model, by its name and number of classes, for attacks
            that transfer from it.
        normalize: The value of `--normalize`, if any.
        order: If `test` was reordered, the index of each of its images in the user's data.

    Attributes:
        network: The model on its device, made to behave as a plain classifier does (see `conforming`).
        classes: How many logits it gives.
        class_names: The model's own names of its classes, where it has any.
        weights: A hash of its tensors alone.
        fingerprint: A hash of all that it holds, and of its code.
        probe_images: The first few test images, on the device, on which the model and its defences are tried out.
        probe_labels: Their labels.
    """

    def __init__(
        self,
        label: str,
        network: nn.Module,
        code: str,
        test: Split,
        load_train: Callable[[], Split | None],
        n: int | None,
        device: torch.device,
        load_source: Callable[[str, int], tuple[nn.Module, str]] | None = None,
        normalize: str | None = None,
        order: Tensor | None = None,
    ) -> None:
        """Hashes a frozen `network`, moves it to `device`, and checks it against the `test` images and their labels.

        This is done once for a model, and all its defences share the result. `label` names it in messages, `code` is a
        hash of the user's code that built it, and `n` is how many test images are used. `load_train` and `load_source`
        are called only if needed, for the training images and for other models that attacks transfer from.
        """
        self.label = label
        self.device = device
        self.order = order
        self.n = len(test) if n is None else n
        if not 1 <= self.n <= len(test):
            raise InputError(f"--n {n} is out of range: the test set has {len(test):,} images. Use 1 to {len(test)}.")

        # `weights` hashes the tensors alone. `fingerprint` covers the layers and the code too.
        self.weights = content.of_weights(network)
        self.class_names = dict(enumerate(network.names)) if isinstance(network, ZeroShot) else {}
        # A published model may have its own number for each class name, by which folders of images are labelled.
        self._class_numbers = network.class_numbers if isinstance(network, Published | ZeroShot) else None
        network = _normalized(network, normalize, test.shape[0])
        self.fingerprint = key_of(code, content.of_object(network))

        # The first few test images serve for every trial call. Here those find the model's quirks, size and classes.
        probed = slice(_count_probe_images(test))
        self.probe_images = test.images(probed).to(device)
        self.network = _conforming_network(network, self.probe_images, label)
        self._footprint = sizing.measure(self.network, self.probe_images[:2])
        self.classes = self._footprint.classes

        self.test = test.labelled_for(self.classes, self._class_numbers)
        self._fit_folder_order()
        self.test.require_labels_below(self.classes, "test")
        self.probe_labels = self.test.labels[probed].to(device)

        self._load_train = load_train
        self._load_source = load_source
        # Caches of other models, of this network's faster forms, and of what attacks have learned about its defences.
        self._sources: dict[str, ModelAndData] = {}
        self._fastest: dict[tuple[Runtime, bool], Tuned] = {}
        self._in_bf16: dict[bool, Tuned | None] = {}
        self._learned: dict[Hashable, dict[Hashable, Any]] = {}

    # The data.

    def _fit_folder_order(self) -> None:
        """Numbers the test set's class folders in the way that the model was trained with, unless it names them all."""
        if self._class_numbers and self.test.folders.keys() <= self._class_numbers.keys():
            return
        with devices.seeded(0):
            self.test = label_order.with_fitting_folder_order(self.test, self.classes, self.predictor())

    def indices_in_data(self, positions: Tensor) -> Tensor:
        """The indices that the user knows test images by, given their `positions` in the order of evaluation."""
        return positions if self.order is None else self.order[positions]

    def batch(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """The test images at the indices `rows` and their labels, on the model's device, to classify or attack."""
        return self.test.images(rows).to(self.device), self.test.labels[rows].to(self.device)

    @cached_property
    def train(self) -> Split | None:
        """The images to fit defences on, with the test images' channels and class numbers. None if there are none."""
        train = self._load_train()
        if train is None:
            return None
        # Image files can be decoded as grey or as RGB, so they are read the way that the test images were.
        has_other_channels = train.shape[0] != self.test.shape[0]
        if has_other_channels and (recoloured := train.with_other_channels()):
            train = recoloured
        train = train.labelled_for(self.classes, self.test.folders or self._class_numbers)
        train.require_labels_below(self.classes, "training")
        if train.shape != self.test.shape:
            raise InputError(f"The training images are {train.shape} but the test images are {self.test.shape}.")
        return train

    def with_test_images(self, test: Split) -> "ModelAndData":
        """The same model on other test images, such as corrupted ones. The few images for trial calls stay the same."""
        other = copy.copy(self)
        other.test = test
        return other

    def describe_images(self, with_train: bool) -> str:
        """A line that tells the user which test images were found and, if `with_train`, which training images."""
        line = f"{self.label}: found {self.test.describe()} to evaluate on"
        if self.n < len(self.test):
            classes_used = len(self.test.labels[: self.n].unique())
            used = f"the first {self.n:,} are" if self.order is None else f"a fixed sample of {self.n:,} is"
            line += f"; {used} used, in {classes_used:,} class(es)"
        if moved := [name for name, label in self.test.folders.items() if name.isdecimal() and int(name) != label]:
            line += f". The model numbers the folders otherwise: {moved[0]}/ is its class {self.test.folders[moved[0]]}"
        if with_train and self.train:
            line += f". To fit on: {self.train.describe()}"
        return f"{line}."

    # The model.

    @cached_property
    def head(self) -> Head:
        """Where the model's last linear layer is, or why it has none. Defences that work on features need it."""
        return find_head(self.network, self.probe_images[:2])

    def undefended(self) -> Classifier:
        """The model with no defence, for reading outputs and features. Its calls count towards no reported cost.

        It shares the network's own weights, so the caller must change nothing.
        """
        return self.as_base(self.network, Passes())

    def as_base(
        self, network: nn.Module, passes: Passes, mode: Mode = Mode(), kind: type[Classifier] = Classifier
    ) -> Classifier:
        """A form of this model's `network` as a defence gets it, which counts its calls in `passes`."""
        # A function, unlike a method, doesn't take this object along when the base model is copied.
        return kind(network, self.head, passes, mode, lambda name: shallow_copy(self.source(name).network))

    def as_target(self, batch_size: int | None) -> Target:
        """The sped-up, undefended network, to craft transfer examples on. Its calls count towards no reported cost."""
        model = Classifier(self.tuned.network, self.head, Passes(), self.tuned.mode)
        return Target([model], batch_size or self._default_batch_size, full_batch=self.full_batch)

    def predictor(self, batch_size: int | None = None) -> label_order.Predict:
        """A function from images to the model's logits, both on the CPU, for trials that leave no trace on the model.

        Its first call makes the copy that it runs, as a model may remember what it has seen.
        """
        get_copy = cache(lambda: Target([deep_copy(self.network)], batch_size or self._default_batch_size))
        return lambda images: get_copy()(images.to(self.device)).cpu()

    def source(self, name: str) -> "ModelAndData":
        """Another model on the same data, named as in --models, loaded once for attacks and defences."""
        if name not in self._sources:
            assert self._load_source is not None
            network, code = self._load_source(name, self.classes)
            # No defence is fitted to it, so it needs no training images.
            try:
                other = ModelAndData(name, network, code, self.test, lambda: None, self.n, self.device)
            except InputError as error:
                raise InputError(f"The source {name} doesn't suit the data. {error}") from error
            if other.classes != self.classes:
                raise InputError(f"The source {name} has {other.classes} classes, and {self.label} {self.classes}.")
            self._sources[name] = other
        return self._sources[name]

    def learned_about(self, classifier: Hashable, max_kept: int = 6) -> dict[Hashable, Any]:
        """The dict in which attacks keep what they learn about one defended model, so that later attacks can reuse it.

        `classifier` identifies that model. Only the `max_kept` most recently used dicts are kept, as they hold large
        estimates of Jacobians.
        """
        learned = self._learned.pop(classifier, {})
        oldest_first = [*self._learned.items(), (classifier, learned)]
        self._learned = dict(oldest_first[-max_kept:])
        return learned

    # Faster forms of the network, for attacks. Each is worked out once, for all defences.

    @cached_property
    def tuned(self) -> Tuned:
        """The network for attacks to run, with each speed-up (such as folding BatchNorm) that changes no result."""
        # Each speed-up is checked on a few test images, or on just one if the model is very slow.
        return tuning.tune(self.network, self.probe_images[: 1 if self.is_expensive else 8])

    def fastest(self, runtime: Runtime, tf32: bool, max_timed_images: int = 128) -> Tuned:
        """The form of the network (memory layout, compiled or not) in which attacks run fastest on this device.

        It is chosen once. Only a GPU or --compile needs timings, which are in bf16 if that is the `runtime`'s
        precision, and with TF32 convolutions if `tf32`.
        """
        if (runtime, tf32) not in self._fastest:
            count = min(self.n, self.batch_size(runtime), max_timed_images)
            images = sizing.repeated_to(self.probe_images, count)
            tuned = self.tuned.with_mode(bf16=runtime.precision == "bf16")
            with devices.arithmetic(tf32_convolutions=tf32):
                self._fastest[runtime, tf32] = trials.fastest(tuned, images, runtime.compile, self.label)
            # Only the faster layout's weights are kept.
            self.tuned = self._fastest[runtime, tf32].with_mode(bf16=False, compile=False)
        return self._fastest[runtime, tf32]

    def in_bf16(self, runtime: Runtime, tf32: bool) -> Tuned | None:
        """The network in bf16 for attacks' cheap first search, or None if it isn't worth it. Its use is announced."""
        if tf32 not in self._in_bf16:
            with devices.arithmetic(tf32_convolutions=tf32):
                self._in_bf16[tf32] = trials.in_bf16_if_faster(
                    self.fastest(runtime, tf32),
                    self.head,
                    self.probe_images,
                    min(self.full_batch, self.batch_size(runtime)),
                )
            if self._in_bf16[tf32]:
                say(f"{self.label}: fast and transfer explore in bf16 where its gradients agree, and end in float32.")
        return self._in_bf16[tf32]

    # How much work is done at a time.

    def batch_size(self, runtime: Runtime) -> int:
        """How many images the undefended model gets in one call: --batch-size, or else what suits the device."""
        return runtime.batch_size or self._default_batch_size

    @property
    def full_batch(self) -> int:
        """How many images a search should fill its batches up to, as fewer would leave a GPU idle. 0 on a CPU."""
        return self._footprint.full_gpu_batch() if self.device.type == "cuda" else 0

    def span_size(self, runtime: Runtime) -> int:
        """How many images are read, attacked and stored together: as many as an attack can hold in memory.

        It is raised to a batch if that is more, but never exceeds `BLOCK` (500).
        """
        return min(BLOCK, max(self.batch_size(runtime), sizing.images_per_attack(self.test.shape)))

    @property
    def has_large_images(self) -> bool:
        """Whether images are too large (as ImageNet's are) to attack 500 at once, so that memory must be spared."""
        return sizing.is_large_image(self.test.shape)

    @property
    def multiplications(self) -> float:
        """How many multiplications the model's convolutions and linear layers take for one image."""
        return self._footprint.multiplications

    @property
    def is_expensive(self) -> bool:
        """Whether the model is so slow on a CPU that its defences are checked, timed and attacked with less effort."""
        return self.device.type == "cpu" and self._footprint.is_slow_on_cpu()

    def announce(self, step: str) -> None:
        """Tells the user that a step begins, if the model is so slow that even a short step would look like a hang."""
        if self.is_expensive:
            say(f"{self.label}: {step}.")

    @cached_property
    def _default_batch_size(self) -> int:
        """The batch size without --batch-size. It rests on no timing or free memory, so every run finds the same."""
        if self.device.type == "cuda":
            return self._footprint.gpu_batch_size(self.device)
        return self._footprint.cpu_batch_size(self.test.shape)


def _count_probe_images(test: Split, fewest: int = 4) -> int:
    """How many test images the checks before the attacks use: `PROBE_IMAGES`, or as few as `fewest` if they are large.

    Each goes through the model about a hundred times. Between those limits, it is a sixth of what an attack can hold.
    """
    return min(PROBE_IMAGES, max(fewest, sizing.images_per_attack(test.shape) // 6))


def _normalized(network: nn.Module, normalize: str | None, channels: int) -> nn.Module:
    """`network` behind what the value `normalize` of `--normalize` asks for, on images with so many `channels`."""
    if normalize in (None, normalization.AS_GIVEN):
        return network
    wanted = normalization.parse(normalize)
    if not wanted.suits(channels):
        raise InputError(f"--normalize {normalize} is for colour images, and these are grey. Give one MEAN/STD.")
    return Normalized(network, wanted)


def _conforming_network(network: nn.Module, probe: Tensor, label: str, many_weights: float = 50e6) -> nn.Module:
    """`network` on the device of the sample images `probe`, wrapped if need be to be a plain map from images to logits.

    Its quirks are found by calling it on `probe`, or to save time on just two images if it has more than
    `many_weights`.
    """
    is_large = sum(parameter.numel() for parameter in network.parameters()) > many_weights
    images = sizing.repeated_to(probe, 2 if is_large else max(2, len(probe)))
    # `to` and `eval` miss any layers that the model keeps in a plain list or dict.
    network = with_unregistered_modules_frozen(network.to(probe.device), images[:2])
    # The trial calls go to a copy, so that they leave nothing behind on the network's layers.
    return conform(network, shallow_copy(network), images, label)
