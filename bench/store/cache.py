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
        writes: False to read what is cached and change nothing, as in a dry run.
    """

    def __init__(self, store: Store, writes: bool = True) -> None:
        """Opens the results folder's cache of fitted defences, timings and trial outputs, which saves later runs work.

        It lists the files used, so that the `verify` command can check them. A dry run sets `writes` to False, and then
        nothing is changed.
        """
        self.store = store
        self.writes = writes
        self._used: set[Path] = set()

    @property
    def used(self) -> list[str]:
        """The files that were loaded or saved through this cache, relative to the results folder.

        A model's plan keeps this list, so that `verify` can check the files that its results rest on.
        """
        return sorted(str(path.relative_to(self.store.root)) for path in self._used)

    def load(self, name: str, kind: type[RecordT]) -> RecordT | None:
        """Reads the cached JSON record `name` as a `kind`.

        None if it is missing or damaged. Its file is listed among those that the run's results rest on, which `verify`
        checks.
        """
        record = self.store.load(name, kind)
        if record is not None:
            self._used.add(self.store.path(name))
        return record

    def save(self, name: str, record: Record) -> None:
        """Caches `record` under `name` for later runs, and lists its file for `verify`. A dry run does neither."""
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
        """Loads the tensors that a defence's fit stored under `key`, so that it needn't be fitted again.

        They go onto `device`, and their file is listed for `verify` to check. None if it is missing or damaged.
        """
        file = self.store.state_file(key)
        fitted = states.load(file, device)
        if fitted is not None:
            self._used.add(file)
        return fitted

    def save_state(self, key: str, fitted: Fitted) -> None:
        """Stores the tensors of a defence's fit under `key`, for worker processes and later runs.

        Their file is listed for `verify` to check. A dry run does neither.
        """
        if self.writes:
            file = self.store.state_file(key)
            fitted.save(file)
            self._used.add(file)

    def unreadable(self, files: list[str]) -> list[Path]:
        """The paths of those cached `files` that are missing or damaged.

        `files` are those that a model's results rest on, such as fitted defences, relative to the results folder.
        """
        return [self.store.root / file for file in files if not self._is_readable(file)]

    def lock(self, name: str) -> AbstractContextManager[object]:
        """A lock, so that only one process computes the entry `name`. A dry run takes none, as a lock is a file."""
        return self.store.lock(name) if self.writes else nullcontext()

    def _is_readable(self, file: str) -> bool:
        """Whether a cached JSON record or file of fitted tensors exists and passes its checksum.

        `file` is its path in the results folder.
        """
        if file.endswith(".json"):
            return self.store.load(file.removesuffix(".json"), Record) is not None
        return states.load(self.store.root / file, torch.device("cpu")) is not None
