import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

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

FEATURES_AT_ONCE = 2**23


class SharedWork:
    """What the fits on one model have in common. `model` identifies it, by its behaviour too."""

    def __init__(self, cache: Cache, model_and_data: ModelAndData, runtime: Runtime, model: str) -> None:
        self.model_and_data = model_and_data
        self.runtime = runtime
        self._cache = cache
        self._model = model
        self._done: dict[str, tuple[Fitted, bool]] = {}
        """Each result, and whether it drew random numbers."""
        self.seconds_saved = 0.0
        """What reused work took when it was done. A fit's time counts it, whichever fit came first."""
        self.draws = 0
        """How many pieces of work, done or reused, have drawn random numbers."""

    def features(self, train: Split) -> State:
        return {"features": torch.cat(list(self.feature_batches(train)))}

    def feature_batches(self, train: Split) -> Iterator[Tensor]:
        """Each is kept on disk, and only one is in memory."""
        width = self.model_and_data.undefended().head.in_features
        size = max(1, FEATURES_AT_ONCE // width // 1024) * 1024
        for start in range(0, len(train), size):
            rows = torch.arange(start, min(start + size, len(train)))
            key = key_of("features", self._model, train.fingerprint, start, size)
            with self._cache.lock(f"fit-{key}"):
                if fitted := self._cache.load_state(key, self.runtime.device):
                    self.seconds_saved += fitted.seconds
                else:
                    fitted = self.timed(partial(self._extract, train, rows))
                    self._cache.save_state(key, fitted)
            yield fitted.state["features"]

    def once(self, key: str, compute: Callable[[], State]) -> State:
        """Never stored: `compute` may read anything."""
        if key in self._done:
            fitted, drew = self._done[key]
            self.seconds_saved += fitted.seconds
            self.draws += drew
        else:
            before = self.draws
            fitted = self.timed(compute)
            self._done[key] = fitted, self.draws > before
        return {name: tensor.clone() for name, tensor in fitted.state.items()}

    def forget(self) -> None:
        self._done.clear()

    def is_ours(self, path: str) -> bool:
        """Whether a file lies in the results folder."""
        return Path(path).is_relative_to(self._cache.store.root)

    def timed(self, compute: Callable[[], State]) -> Fitted:
        started = time.perf_counter() + self.seconds_saved
        with devices.seeded(self.runtime.seed):
            before = devices.generator_states()
            state = compute()
            self.draws += devices.generator_states() != before
        return Fitted.of(state, time.perf_counter() + self.seconds_saved - started, self.runtime.device)

    def outputs(self, replicas: list[Logits], train: Split, rows: Tensor) -> Tensor:
        """Of one function, with a copy for each thread, on those images."""
        target = Target(replicas, self.model_and_data.batch_size(self.runtime))
        blocks = bars.track(rows.split(self.model_and_data.span_size(self.runtime)), "blocks of features")
        return torch.cat([target(train.images(block).to(self.model_and_data.device)) for block in blocks])

    def _extract(self, train: Split, rows: Tensor) -> State:
        replicas: list[Logits] = [self.model_and_data.undefended().features for _ in range(self.runtime.threads)]
        return {"features": self.outputs(replicas, train, rows)}
