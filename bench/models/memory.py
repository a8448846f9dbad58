"""Keeps a defence that remembers in the state that the clean test images before one batch have left."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bench.errors import PLUGIN_ERRORS
from bench.machine import devices
from bench.models.classifier import Passes
from defenses.base import T
from reports.rows import BLOCK

# Apart from the seeds of the attacks and of the judge's draws.
STREAM_SEED = 2**30


@dataclass
class Memory:
    build: Callable[[], nn.Module]
    """Gives the defended model before it has seen anything."""
    images: Callable[[slice], Tensor]
    size: int
    """The test set is met in order, in batches of this many."""
    seed: int
    passes: Passes
    can_copy: bool
    unchanging: Sequence[object] = ()
    """What copies may share."""
    number: int = 0
    """The batch that is next."""
    _states: dict[int, nn.Module] = field(default_factory=dict)

    def seek(self, number: int) -> None:
        self.number = number
        if self.can_copy:  # now, and not under whatever mode an attack calls it in
            with self._unwatched():
                self._state(number)

    def batch(self, number: int) -> Tensor:
        return self.images(slice(number * self.size, (number + 1) * self.size))

    def fork(self) -> nn.Module:
        """A defended model in the present state, to call once and throw away."""
        with self._unwatched():
            return self._copy(self._state(self.number)) if self.can_copy else self._fed(self.build(), 0, self.number)

    def _state(self, number: int) -> nn.Module:
        """It keeps this one, and the one at the start of its block, to which each attack comes back."""
        if number not in self._states:
            block_start = number * self.size // BLOCK * BLOCK // self.size
            for stop in dict.fromkeys([block_start, number]):
                start = max((each for each in self._states if each <= stop), default=None)
                if start != stop:
                    earlier = self.build() if start is None else self._copy(self._states[start])
                    self._states[stop] = self._fed(earlier, start or 0, stop)
            self._states = {each: self._states[each] for each in (block_start, number)}
        return self._states[number]

    def _fed(self, module: nn.Module, start: int, stop: int) -> nn.Module:
        for number in range(start, stop):
            with devices.seeded(STREAM_SEED + 7919 * self.seed + number), devices.arithmetic():
                module(self.batch(number))
        return module

    def _copy(self, module: nn.Module) -> nn.Module:
        return copy.deepcopy(module, {id(each): each for each in self.unchanging})

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """An attack doesn't see how the state came about."""
        with self.passes.recording(), torch.no_grad():
            yield


class Forgetting(nn.Module):
    """Answers each call from the memory's present state, and keeps nothing of it.

    A call with fewer images than `fewest` is filled up with clean ones, whose statistics the deployed batch has too.
    """

    def __init__(self, memory: Memory, fewest: int = 0) -> None:
        super().__init__()
        self.memory = memory
        self.fewest = fewest

    def forward(self, images: Tensor) -> Tensor:
        count = len(images)
        if count < self.fewest:
            images = torch.cat([images, self.memory.batch(self.memory.number)[count : self.fewest]])
        logits: Tensor = self.memory.fork()(images)
        return logits[:count]


def copy_if_possible(value: T) -> T:
    try:
        return copy.deepcopy(value)
    except PLUGIN_ERRORS:
        return value
