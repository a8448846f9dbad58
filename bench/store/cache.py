"""Fits, probes and timings, kept for later runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from bench.store import states
from bench.store.record import Record
from bench.store.states import Fitted
from bench.store.store import RecordT, Store


class Cache:
    """Reads and writes a store's notes and fitted states, and keeps a list of the files used, for `verify`.

    Args:
        store: The results folder.
        writes: False in a dry run, which reads what is cached and changes nothing.
    """

    def __init__(self, store: Store, writes: bool = True) -> None:
        self.store = store
        self.writes = writes
        self._used: set[Path] = set()

    @property
    def used(self) -> list[str]:
        """The files that were loaded or saved through this cache, relative to the results folder."""
        return sorted(str(path.relative_to(self.store.root)) for path in self._used)

    def load(self, name: str, kind: type[RecordT]) -> RecordT | None:
        """Reads the record `name` as a `kind`, and lists its file as used. None if it is missing or damaged."""
        record = self.store.load(name, kind)
        if record is not None:
            self._used.add(self.store.path(name))
        return record

    def save(self, name: str, record: Record) -> None:
        """Stores `record` under `name`, and lists its file as used. A dry run does neither."""
        if self.writes:
            self.store.save(name, record)
            self._used.add(self.store.path(name))

    def discard(self, name: str) -> None:
        """Deletes the record `name`, so that it will be computed again. A dry run leaves it."""
        if self.writes:
            self.store.path(name).unlink(missing_ok=True)
            self._used.discard(self.store.path(name))

    def load_or_compute(self, name: str, kind: type[RecordT], compute: Callable[[], RecordT]) -> RecordT:
        """The cached record `name`, of the class `kind`. If there is none, `compute` makes it and it is stored."""
        record = self.load(name, kind)
        if record is None:
            record = compute()
            self.save(name, record)
        return record

    def load_state(self, key: str, device: torch.device) -> Fitted | None:
        """Loads the fitted state stored under `key` onto `device`, and lists its file as used. None if unreadable."""
        file = self.store.state_file(key)
        fitted = states.load(file, device)
        if fitted is not None:
            self._used.add(file)
        return fitted

    def save_state(self, key: str, fitted: Fitted) -> None:
        """Stores a defence's `fitted` state under `key`, and lists its file as used. A dry run does neither."""
        if self.writes:
            file = self.store.state_file(key)
            fitted.save(file)
            self._used.add(file)

    def unreadable(self, files: list[str]) -> list[Path]:
        """The paths of the cached `files` that are missing or damaged. They are named as `used` names them."""
        return [self.store.root / file for file in files if not self._is_readable(file)]

    def lock(self, name: str) -> AbstractContextManager[object]:
        """A lock, so that only one process computes the entry `name`. A dry run takes none, as a lock is a file."""
        return self.store.lock(name) if self.writes else nullcontext()

    def _is_readable(self, file: str) -> bool:
        """Whether a record or a fitted state, given by its path in the results folder, exists and is undamaged."""
        if file.endswith(".json"):
            return self.store.load(file.removesuffix(".json"), Record) is not None
        return states.load(self.store.root / file, torch.device("cpu")) is not None
