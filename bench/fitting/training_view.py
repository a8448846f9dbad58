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
    """What `fit` gets as `train`: see `defenses.base.Train`."""

    def __init__(self, work: SharedWork, declared: DefenseDeclaration, threat: ThreatSpec) -> None:
        self._work = work
        self._declared = declared
        self._threat = threat

    @cached_property
    def images(self) -> Tensor:
        require_memory(4 * len(self._split) * math.prod(self._split.shape), "The training set, as `train.images`,")
        return self._split.images()

    def images_at(self, rows: Tensor) -> Tensor:
        return self._split.images(rows).to(self.device)

    @property
    def image_shape(self) -> Shape:
        return self._work.model_and_data.test.shape

    @property
    def device(self) -> torch.device:
        return self._work.model_and_data.device

    def progress(self, steps: Sequence[T], name: str) -> Iterable[T]:
        return bars.track(steps, name)

    def seen_by(self, model: Model) -> "TrainingView":
        return _ThroughAnother(self, model)

    @cached_property
    def labels(self) -> Tensor:
        return self._split.labels.clone()

    @cached_property
    def features(self) -> Tensor:
        return self._work.features(self._split)["features"]

    def feature_batches(self) -> Iterator[Tensor]:
        return self._work.feature_batches(self._split)

    @property
    def threat(self) -> tuple[str, float]:
        self._require("threat")
        return self._threat.norm, self._threat.radius

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        # By its closure too: two defences whose `compute` reads their own parameters share nothing.
        threat = self.threat if self._declared.may_use("threat") else None
        return self._work.once(key_of(name, content.of_state(compute, ignoring=[self]), threat), compute)

    def count_robust(self, candidates: Sequence[nn.Module], rows: Tensor) -> list[int]:
        """One search of the undefended model warm-starts every candidate."""
        model_and_data = self._work.model_and_data
        runtime = self._work.runtime
        threat = Threat(*self.threat)
        size = model_and_data.batch_size(runtime)
        base = model_and_data.as_target(size)
        counts = [0] * len(candidates)
        for block in rows.split(model_and_data.span_size(runtime)):
            images = self._split.images(block).to(model_and_data.device)
            labels = self.labels[block].to(model_and_data.device)
            hints = HighestLoss().run(base, images, labels, Context(threat, runtime.seed, model_and_data.classes))
            for index, candidate in enumerate(bars.track(candidates, "candidates attacked")):
                target = Target([candidate], size)
                judge = Judge(target)
                right = judge.predict(images, labels) == labels
                if right.any():
                    context = Context(threat, runtime.seed, model_and_data.classes, tuple(hints[:, right]))
                    points = Fast().run(target, images[right], labels[right], context)
                    verdicts = judge.assess(points, images[right], labels[right], threat)
                    counts[index] += int((verdicts.predictions == labels[right]).sum())
        return counts

    @property
    def _split(self) -> Split:
        self._require("train")
        if self._work.model_and_data.train is None:
            raise InputError("it needs a training split, and there is none. Add train.npz")
        return self._work.model_and_data.train

    def _require(self, need: Need) -> None:
        if not self._declared.may_use(need):
            raise InputError(f'its `needs` must include "{need}", so that its cached fit depends on that')


class _ThroughAnother(TrainingView):
    """For an outer defence of a chain. Its model is its own, so nothing is stored or shared."""

    def __init__(self, view: TrainingView, model: Model) -> None:
        super().__init__(view._work, view._declared, view._threat)
        self._model = model

    @cached_property
    def features(self) -> Tensor:
        return self._work.outputs([self._model.features], self._split, torch.arange(len(self._split)))

    def feature_batches(self) -> Iterator[Tensor]:
        yield self.features

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        return compute()
