"""The training split as a defence's `fit` sees it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from attacks.base import Context, Threat
from attacks.search.schedule import Search
from attacks.target import Target
from attacks.transfer import HighestLoss
from bench.config.declarations import DefenseDeclaration, Need
from bench.config.experiment import ThreatSpec
from bench.config.hashing import content
from bench.config.hashing.keys import key_of
from bench.data.split import Split, require_memory
from bench.errors import InputError
from bench.fitting.shared_work import SharedWork
from bench.machine import bars
from defenses.base import Model, Shape, State, T


class TrainingView:
    """What a defence's `fit` gets as `train`. It implements `defenses.base.Train`.

    Args:
        work: The model and its data, and what other fits on them have computed.
        declared: The defence's `needs`. It may read only what they allow, as only that is in its fit's cache key.
        threat: The norm and eps that it is fitted for.
    """

    def __init__(self, work: SharedWork, declared: DefenseDeclaration, threat: ThreatSpec) -> None:
        """The `train` argument of a defence's `fit`: the training data in `work`, and the `threat` to fit for.

        The fit may read only what the `needs` that the defence has `declared` allow, as only that is in its cache key.
        """
        self._work = work
        self._declared = declared
        self._threat = threat

    @cached_property
    def images(self) -> Tensor:
        """All the training images for a defence's `fit`, in float32 on the CPU. Raises if memory can't hold them."""
        values = len(self._split) * math.prod(self._split.shape)
        require_memory(values * torch.float32.itemsize, "The training set, as `train.images`,")
        return self._split.images()

    def images_at(self, rows: Tensor) -> Tensor:
        """The training images at the indices `rows`, on the model's device, so that a `fit` needn't load them all."""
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
        """The shape of one image, for a defence's `fit`. It is the test set's, so it needs no training split."""
        return self._work.model_and_data.test.shape

    @property
    def device(self) -> torch.device:
        """The device that the model is on, where a defence's `fit` should put the tensors that it makes."""
        return self._work.model_and_data.device

    @property
    def threat(self) -> tuple[str, float]:
        """The norm and eps to fit for. The defence's `needs` must list "threat", so that each eps gets its own fit."""
        self._require("threat")
        return self._threat.norm, self._threat.radius

    def progress(self, steps: Sequence[T], name: str) -> Iterable[T]:
        """Lets a long `fit` show a progress bar: it yields `steps`, and counts them under the label `name`."""
        return bars.track(steps, name)

    def seen_by(self, model: Model) -> "TrainingView":
        """The training data for the outer of two stacked defences: these images, with the inner `model`'s features."""
        return _OuterDefenseView(self, model)

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        """Lets defences share a costly step of their fits: the `compute` of this `name` runs once per model and run."""
        # A defence that may read the norm and eps shares work only with fits for the same ones.
        threat = self.threat if self._declared.may_use("threat") else None
        # The values that `compute` closes over are in the key too, so defences share nothing if it reads parameters in
        # which they differ. `self` is left out, as each defence has its own view of the same training data.
        key = key_of(name, content.of_state(compute, ignoring=[self]), threat)
        return self._work.once(key, compute)

    def count_robust(self, candidates: Sequence[nn.Module], rows: Tensor) -> list[int]:
        """Lets a `fit` choose among `candidates`, its defended models, by how many training images each keeps robust.

        Candidates fail in nearly the same places, so each is attacked from the points that the one before it reached.
        The last goes first, from the undefended model's.
        """
        model_and_data = self._work.model_and_data
        runtime = self._work.runtime
        context = Context(Threat(*self.threat), runtime.seed, model_and_data.classes)
        batch_size = model_and_data.batch_size(runtime)
        counts = [0] * len(candidates)
        # The images are taken in parts that an attack can hold in memory.
        for block in rows.split(model_and_data.span_size(runtime)):
            images = self.images_at(block)
            labels = self.labels[block].to(self.device)
            search = _short_search(model_and_data.as_target(batch_size), images, labels, context)
            for index in bars.track(range(len(candidates))[::-1], "candidates attacked"):
                target = Target([candidates[index]], batch_size)
                search = _short_search(target, images, labels, replace(context, hints=(search.closest,)))
                counts[index] += search.robust_count
        return counts

    def attacked(self, rows: Tensor) -> Tensor:
        """The first transfer example of each of the training images `rows`: the point with the worst margin."""
        model_and_data = self._work.model_and_data
        runtime = self._work.runtime
        context = Context(Threat(*self.threat), runtime.seed, model_and_data.classes)
        target = model_and_data.as_target(model_and_data.batch_size(runtime))
        blocks = rows.split(model_and_data.span_size(runtime))
        labels = self.labels.to(self.device)
        return torch.cat([HighestLoss().run(target, self.images_at(each), labels[each], context)[0] for each in blocks])

    @property
    def _split(self) -> Split:
        """The training split. It raises if there is none, or if the defence has `needs` that leave out "train".

        All reads go through here, so that no fit depends on data that its cache key leaves out.
        """
        self._require("train")
        if self._work.model_and_data.train is None:
            raise InputError("it needs a training split, and there is none. Add train.npz")
        return self._work.model_and_data.train

    def _require(self, need: Need) -> None:
        """Raises unless the defence's `needs` allow this input, "train" or "threat", so that its cache key has it."""
        if not self._declared.may_use(need):
            raise InputError(f'its `needs` must include "{need}", so that its cached fit depends on that')


class _OuterDefenseView(TrainingView):
    """The training split for an outer defence of a chain. Its `model` is its own, so nothing is stored or shared."""

    def __init__(self, view: TrainingView, model: Model) -> None:
        """The training data of `view` for the outer of two stacked defences, with the inner `model`'s features."""
        super().__init__(view._work, view._declared, view._threat)
        self._model = model

    @cached_property
    def features(self) -> Tensor:
        """The features that the outer of two stacked defences fits on: the inner one's, for every training image."""
        return self._work.outputs([self._model.features], self._split, torch.arange(len(self._split)))

    def feature_batches(self) -> Iterator[Tensor]:
        """The features for the outer of two stacked defences, in one batch, as they aren't cached in parts."""
        yield self.features

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        """Just runs `compute`. The outer of two stacked defences can share no work, as no other has its inner model."""
        return compute()


def _short_search(target: Target, images: Tensor, labels: Tensor, context: Context) -> Search:
    """A finished short form of `fast`'s search, on three target classes. It only has to rank a fit's candidates."""
    search = Search(target, images, labels, context, caution=1, steps_per_robust_image=8, targets=3)
    search.run()
    return search
