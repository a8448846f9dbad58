"""What `export` adds to a results folder, and how `verify` uses it in place of the author's files."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from bench.config.experiment import Named
from bench.data.split import Split
from bench.errors import InputError
from bench.machine import files_read
from bench.models.model_loader import Data
from bench.store.manifest import Manifest
from bench.store.record import Record
from bench.store.store import Store, missing_or_damaged

NAME = "bundle"


class Contents(Record):
    """bundle.json. Paths without a leading / are relative to the bundle."""

    experiments: list[str] = []
    places: dict[str, str] = {}
    """Where each of the author's files and folders lies now."""
    sources: dict[str, str] = {}
    """For a model or plugin that went by a name, the author's file that it stood for."""
    import_roots: list[str] = []
    images: dict[str, str] = {}
    """By the fingerprint of a whole split: the file that holds its first images."""
    training: dict[str, str] = {}
    """By an experiment's id and a model's place, for defences that must be fitted again."""
    checksums: dict[str, str] = {}
    caches: list[str] = []
    """Files that the plans list, but that only a new fit would need."""


@dataclass(frozen=True)
class PackedSplit(Split):
    """The first images of a split, which stand for all of it."""

    whole: str

    @cached_property
    def fingerprint(self) -> str:
        return self.whole


@dataclass(frozen=True)
class Unpacked:
    root: Path
    contents: Contents

    @classmethod
    def at(cls, store: Store) -> "Unpacked | None":
        if not store.path(NAME).exists():
            return None
        if (contents := store.load(NAME, Contents)) is None:
            raise InputError(f"{store.path(NAME)} is damaged. Unpack the bundle again.")
        return cls(store.root, contents)

    def damage(self) -> list[str]:
        paths = {self.root / name: checksum for name, checksum in self.contents.checksums.items()}
        changed = [path for path, checksum in paths.items() if files_read.digest(str(path)) != checksum]
        return [f"{path} is {missing_or_damaged(path)}" for path in changed]

    def relocated(self, manifest: Manifest) -> Manifest:
        """With the bundle's own files as its sources."""

        def moved(source: str) -> str:
            name = source.partition("@")[0]
            source = self.contents.sources.get(name, name) + source.removeprefix(name)
            return self._absolute_paths.sub(lambda match: self._local(match[0]), source)

        def relocate(named: Named) -> Named:
            return named.model_copy(update={"source": moved(named.source), "parts": tuple(map(moved, named.parts))})

        experiment = manifest.experiment
        update = {name: tuple(map(relocate, getattr(experiment, name))) for name in ("models", "defenses")}
        # Published weights are fetched where the reviewer works.
        folders = {"folder": self._local(experiment.folder), "model_dir": str(self.root / "models")}
        return manifest.model_copy(update={"experiment": experiment.model_copy(update=update | folders)})

    @contextlib.contextmanager
    def redirected(self, manifest: Manifest) -> Iterator[None]:
        """As if in the author's working folder, with the author's files where they were."""
        folder = self._local(manifest.experiment.folder)
        before = list(sys.path)
        sys.path += [self._local(root) for root in self.contents.import_roots]
        try:
            with contextlib.chdir(folder if os.path.isdir(folder) else self.root), files_read.through(self._file):
                yield
        finally:
            sys.path[:] = before

    def data(self, manifest: Manifest) -> Callable[[int], Data]:
        def load(model: int) -> Data:
            whole = manifest.models[model].data
            training = self.contents.training.get(f"{manifest.id}/{model}")
            if whole not in self.contents.images:
                raise InputError(
                    f"This bundle lacks the images of {manifest.experiment.models[model].shown}: see README.txt."
                )
            test = PackedSplit(*self._arrays(self.contents.images[whole]), whole)
            return test, lambda: Split(*self._arrays(training)) if training else None

        return load

    def _arrays(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        if files_read.digest(str(self.root / name)) != self.contents.checksums[name]:
            raise InputError(f"{self.root / name} is {missing_or_damaged(self.root / name)}. Unpack the bundle again.")
        with np.load(self.root / name) as arrays:
            return torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"])

    def _local(self, path: str) -> str:
        return str(self.root / self.contents.places[path]) if path in self.contents.places else path

    def _file(self, path: str) -> str:
        """Only files move: the author's folders may be the reviewer's too."""
        place = self.contents.places.get(os.path.normpath(path))
        return str(self.root / place) if place in self.contents.checksums else path

    @cached_property
    def _absolute_paths(self) -> re.Pattern[str]:
        """Where one stands in a source: as its file or folder, or as a parameter's value."""
        known = "|".join(map(re.escape, sorted(self.contents.places, key=len, reverse=True))) or "(?!)"
        return re.compile(f"(?:^|(?<==)|(?<=^hf:)|(?<=^zero-shot:))(?:{known})(?=/?(?:$|[:@]))")
