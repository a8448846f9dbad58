"""Fits, probes and timings, kept for later runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from bench.store import states
from bench.store.record import Record
from bench.store.states import Fitted
from bench.store.store import R, Store


class Cache:
    """A store's notes and fitted states. It remembers which were used, for `verify`, and in a dry run writes none."""

    def __init__(self, store: Store, writes: bool = True) -> None:
        self.store = store
        self.writes = writes
        self._used: set[Path] = set()

    @property
    def used(self) -> list[str]:
        return sorted(str(path.relative_to(self.store.root)) for path in self._used)

    def load(self, name: str, kind: type[R]) -> R | None:
        record = self.store.load(name, kind)
        if record is not None:
            self._used.add(self.store.path(name))
        return record

    def save(self, name: str, record: Record) -> None:
        if self.writes:
            self.store.save(name, record)
            self._used.add(self.store.path(name))

    def discard(self, name: str) -> None:
        if self.writes:
            self.store.path(name).unlink(missing_ok=True)
            self._used.discard(self.store.path(name))

    def recall(self, name: str, kind: type[R], compute: Callable[[], R]) -> R:
        record = self.load(name, kind)
        if record is None:
            record = compute()
            self.save(name, record)
        return record

    def load_state(self, key: str, device: torch.device) -> Fitted | None:
        fitted = states.load(self.store.state_file(key), device)
        if fitted is not None:
            self._used.add(self.store.state_file(key))
        return fitted

    def save_state(self, key: str, fitted: Fitted) -> None:
        if self.writes:
            fitted.save(self.store.state_file(key))
            self._used.add(self.store.state_file(key))

    def unreadable(self, files: list[str]) -> list[Path]:
        """Those of `files`, as `used` lists them, that are missing or damaged."""

        def is_whole(path: Path) -> bool:
            if path.suffix == ".json":
                return self.store.load(str(path.relative_to(self.store.root).with_suffix("")), Record) is not None
            return states.load(path, torch.device("cpu")) is not None

        return [path for path in map(self.store.root.joinpath, files) if not is_whole(path)]

    def lock(self, name: str) -> AbstractContextManager[object]:
        return self.store.lock(name) if self.writes else nullcontext()
