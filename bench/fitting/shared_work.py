"""Work that several defences' fits on one model would each repeat, such as extracting the training features."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from attacks.target import Logits, Target
from bench.config.hashing.keys import key_of
from bench.data.split import Split
from bench.machine import bars, devices
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from bench.store.cache import Cache
from bench.store.states import Fitted
from defenses.base import State


class _Computed(NamedTuple):
    """The result of a shared computation, and whether it drew random numbers."""

    fitted: Fitted
    is_random: bool


class SharedWork:
    """Does once what the fits on one model have in common, and accounts for its time and randomness in each of them.

    Args:
        cache: Where the training features are stored.
        model_and_data: The model, with its training images.
        runtime: Gives the seed, the device and the threads.
        base_model_id: Identifies the model in the keys of stored features, by its behaviour too.

    Attributes:
        random_computations: How many computations so far, whether done or reused, have drawn random numbers. A fit
            that leaves it unchanged serves every seed.
    """

    def __init__(self, cache: Cache, model_and_data: ModelAndData, runtime: Runtime, base_model_id: str) -> None:
        self.model_and_data = model_and_data
        self.runtime = runtime
        self.random_computations = 0
        self._cache = cache
        self._base_model_id = base_model_id
        self._computed: dict[str, _Computed] = {}
        self._seconds_reused = 0.0

    def feature_batches(self, train: Split, values_at_once: int = 2**23) -> Iterator[Tensor]:
        """The model's features of the `train` images, in order, in batches of about `values_at_once` numbers.

        Each batch is extracted once and kept on disk, and only one is in memory.
        """
        width = self.model_and_data.undefended().head.in_features
        size = max(1, values_at_once // width // 1024) * 1024
        for start in range(0, len(train), size):
            rows = torch.arange(start, min(start + size, len(train)))
            key = key_of("features", self._base_model_id, train.fingerprint, start, size)
            with self._cache.lock(f"fit-{key}"):
                if fitted := self._cache.load_state(key, self.runtime.device):
                    self._seconds_reused += fitted.seconds
                else:
                    fitted = self.timed(partial(self._extract_features, train, rows))
                    self._cache.save_state(key, fitted)
            yield fitted.state["features"]

    def once(self, key: str, compute: Callable[[], State]) -> State:
        """A copy of the tensors that `compute` returns. It is called only the first time that `key` is asked for.

        The result is never stored on disk, as `compute` may read anything.
        """
        if key in self._computed:
            fitted, is_random = self._computed[key]
            self._seconds_reused += fitted.seconds
            if is_random:
                self.random_computations += 1
        else:
            random_before = self.random_computations
            fitted = self.timed(compute)
            self._computed[key] = _Computed(fitted, is_random=self.random_computations > random_before)
        return {name: tensor.clone() for name, tensor in fitted.state.items()}

    def forget(self) -> None:
        """Drops the results that `once` has kept, so that the next fit computes them again."""
        self._computed.clear()

    def is_in_results_folder(self, path: str) -> bool:
        """Whether a file lies in the results folder, and so is our own and no input of a fit."""
        return Path(path).is_relative_to(self._cache.store.root)

    def timed(self, compute: Callable[[], State]) -> Fitted:
        """Calls `compute` under the run's seed, notes if it drew random numbers, and returns its state with its time.

        That time includes what any reused work took when it was first done, so it is the same whichever fit came first.
        """
        started = time.perf_counter()
        reused_before = self._seconds_reused
        with devices.seeded(self.runtime.seed):
            generators_before = devices.generator_states()
            state = compute()
            if devices.generator_states() != generators_before:
                self.random_computations += 1
        seconds = time.perf_counter() - started + (self._seconds_reused - reused_before)
        return Fitted.of(state, seconds, self.runtime.device)

    def outputs(self, replicas: list[Logits], train: Split, rows: Tensor) -> Tensor:
        """A function's outputs on the `train` images at `rows`. `replicas` has a copy of it for each thread."""
        target = Target(replicas, self.model_and_data.batch_size(self.runtime))
        blocks = bars.track(rows.split(self.model_and_data.span_size(self.runtime)), "blocks of features")
        return torch.cat([target(train.images(block).to(self.model_and_data.device)) for block in blocks])

    def _extract_features(self, train: Split, rows: Tensor) -> State:
        """The input of the base model's last layer for the `train` images at `rows`, as a state that can be stored."""
        replicas: list[Logits] = [self.model_and_data.undefended().features for _ in range(self.runtime.threads)]
        return {"features": self.outputs(replicas, train, rows)}
