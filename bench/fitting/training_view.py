"""The training split as a defence's `fit` sees it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from attacks.base import Context, Threat
from attacks.fast import Fast
from attacks.target import Target
from attacks.transfer import HighestLoss
from bench.config.declarations import DefenseDeclaration, Need
from bench.config.experiment import ThreatSpec
from bench.config.hashing import content
from bench.config.hashing.keys import key_of
from bench.data.split import Split, require_memory
from bench.errors import InputError
from bench.evaluation.judge import Judge
from bench.fitting.shared_work import SharedWork
from bench.machine import bars
from defenses.base import Model, Shape, State, T


class TrainingView:
    """What a defence's `fit` gets as `train`. It implements `defenses.base.Train`.

    Args:
        work: The model and its data, and what other fits on them have computed.
        declared: The defence's `needs`. It may read only what they name, as only that is in its fit's cache key.
        threat: The norm and eps that it is fitted for.
    """

    def __init__(self, work: SharedWork, declared: DefenseDeclaration, threat: ThreatSpec) -> None:
        self._work = work
        self._declared = declared
        self._threat = threat

    @cached_property
    def images(self) -> Tensor:
        """All the training images in float32, on the CPU. They are refused if they wouldn't fit in memory."""
        values = len(self._split) * math.prod(self._split.shape)
        require_memory(values * torch.float32.itemsize, "The training set, as `train.images`,")
        return self._split.images()

    def images_at(self, rows: Tensor) -> Tensor:
        """The training images at `rows` alone, on the model's device."""
        return self._split.images(rows).to(self.device)

    @cached_property
    def labels(self) -> Tensor:
        """The training labels: a copy, so that a careless defence can't change the next one's."""
        return self._split.labels.clone()

    @cached_property
    def features(self) -> Tensor:
        """The input of the model's last layer for every training image. It is extracted once for all defences."""
        return torch.cat(list(self.feature_batches()))

    def feature_batches(self) -> Iterator[Tensor]:
        """The training features in order, a part at a time, for a training set too large to hold."""
        return self._work.feature_batches(self._split)

    @property
    def image_shape(self) -> Shape:
        """The shape of one image. It is read off the test set, so it is known even without a training split."""
        return self._work.model_and_data.test.shape

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return self._work.model_and_data.device

    @property
    def threat(self) -> tuple[str, float]:
        """The norm and eps that the defence is fitted for. Its `needs` must include "threat"."""
        self._require("threat")
        return self._threat.norm, self._threat.radius

    def progress(self, steps: Sequence[T], name: str) -> Iterable[T]:
        """Yields `steps`, and moves the fit's progress bar, which calls them `name`."""
        return bars.track(steps, name)

    def seen_by(self, model: Model) -> "TrainingView":
        """The same training images with the features of `model`, which is the inner defence of a chain."""
        return _OuterDefenseView(self, model)

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        """The result of `compute`, which runs once for each model and run, whichever defence asks under this `name`."""
        threat = self.threat if self._declared.may_use("threat") else None
        # Its closure is in the key too: two defences whose `compute` reads their own parameters share nothing.
        key = key_of(name, content.of_state(compute, ignoring=[self]), threat)
        return self._work.once(key, compute)

    def count_robust(self, candidates: Sequence[nn.Module], rows: Tensor) -> list[int]:
        """How many of the training images at `rows` are robust to the `fast` attack, for each candidate defended model.

        One search of the undefended model gives the transfer examples from which every candidate's attack starts.
        """
        model_and_data = self._work.model_and_data
        runtime = self._work.runtime
        threat = Threat(*self.threat)
        batch_size = model_and_data.batch_size(runtime)
        base = model_and_data.as_target(batch_size)
        counts = [0] * len(candidates)
        for block in rows.split(model_and_data.span_size(runtime)):
            images = self.images_at(block)
            labels = self.labels[block].to(self.device)
            context = Context(threat, runtime.seed, model_and_data.classes)
            transfer_examples = HighestLoss().run(base, images, labels, context)
            for index, candidate in enumerate(bars.track(candidates, "candidates attacked")):
                target = Target([candidate], batch_size)
                counts[index] += _count_robust_to_fast(target, images, labels, transfer_examples, context)
        return counts

    @property
    def _split(self) -> Split:
        """The training split, for a defence whose `needs` allow it. Any other is refused, as it is if there is none."""
        self._require("train")
        if self._work.model_and_data.train is None:
            raise InputError("it needs a training split, and there is none. Add train.npz")
        return self._work.model_and_data.train

    def _require(self, need: Need) -> None:
        """Refuses a fit that reads something which its defence hasn't declared: its cache key wouldn't cover that."""
        if not self._declared.may_use(need):
            raise InputError(f'its `needs` must include "{need}", so that its cached fit depends on that')


class _OuterDefenseView(TrainingView):
    """The training split for an outer defence of a chain. Its `model` is its own, so nothing is stored or shared."""

    def __init__(self, view: TrainingView, model: Model) -> None:
        super().__init__(view._work, view._declared, view._threat)
        self._model = model

    @cached_property
    def features(self) -> Tensor:
        """The features of every training image, as the chain's inner defence gives them."""
        return self._work.outputs([self._model.features], self._split, torch.arange(len(self._split)))

    def feature_batches(self) -> Iterator[Tensor]:
        """The inner defence's features in a single batch, as they aren't stored in parts."""
        yield self.features

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        """The result of `compute`, which is not shared after all: no other defence has this one's inner model."""
        return compute()


def _count_robust_to_fast(
    target: Target, images: Tensor, labels: Tensor, transfer_examples: Tensor, context: Context
) -> int:
    """How many `images` the `target` gets right, both clean and after `fast` has attacked from `transfer_examples`."""
    judge = Judge(target)
    is_correct = judge.predict(images, labels) == labels
    if not is_correct.any():
        return 0
    context = Context(context.threat, context.seed, context.classes, hints=tuple(transfer_examples[:, is_correct]))
    examples = Fast().run(target, images[is_correct], labels[is_correct], context)
    verdicts = judge.assess(examples, images[is_correct], labels[is_correct], context.threat)
    return int((verdicts.predictions == labels[is_correct]).sum())
