"""A bundle: a results folder with copies of the author's files and images, which `verify` uses in their place."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bench.config.experiment import Named
from bench.config.hashing.keys import key_of
from bench.data.split import Split
from bench.errors import InputError
from bench.export import image_arrays
from bench.machine import files_read
from bench.models.model_loader import Data
from bench.store.manifest import Manifest
from bench.store.record import Record
from bench.store.store import BUNDLE_INDEX, Store, describe_unreadable


class BundleIndex(Record):
    """What `export` added to a results folder. Paths without a leading / are relative to the bundle."""

    experiments: list[str] = []
    """The ids of the experiments that were exported. A reviewer may run others in the same folder."""
    reported: str = ""
    """The id of the experiment that report/ shows."""
    drawn_with: dict[str, str] = {}
    """The versions of what made that report."""
    places: dict[str, str] = {}
    """By the renamed path of each of the author's files and folders: where its copy lies."""
    home: str = ""
    """The renamed path of the author's home folder."""
    sources: dict[str, str] = {}
    """For a model or plugin that went by a name, the author's file or module that it stood for."""
    import_roots: list[str] = []
    """The author's folders from which modules were imported."""
    images: dict[str, str] = {}
    """By the hash of a whole test set: the file that holds its first images."""
    training: dict[str, str] = {}
    """By `training_key`: the file of training images, for defences that must be fitted again."""
    corrupted: dict[str, str] = {}
    """By `corrupted_key`: the file with a sample of the images under each corruption."""
    checksums: dict[str, str] = {}
    """The SHA-256 of each file that was added."""
    caches: list[str] = []
    """Any files that the plans list but the bundle leaves out, as only a new fit would need them."""


def training_key(manifest: Manifest, model_index: int) -> str:
    """The key under which an exported zip's index lists the training images of one model in one experiment.

    `export` writes them under it, and `verify` looks them up by it to fit a defence again.
    """
    return f"{manifest.id}/{model_index}"


def corrupted_key(manifest: Manifest, model_index: int) -> str:
    """The key under which a bundle's index lists a model's corrupted images. Seeds share them."""
    return key_of(manifest.command_id, model_index)


@dataclass(frozen=True)
class PackedSplit(Split):
    """The first images of a test set, which stand for all of it in a bundle."""

    whole_fingerprint: str

    @cached_property
    def fingerprint(self) -> str:
        """The hash of the whole test set, though only its first images were exported.

        Results are stored under that hash, so `verify` would not match them with the hash of this part.
        """
        return self.whole_fingerprint


@dataclass(frozen=True)
class Bundle:
    """An unpacked bundle in the folder `root`."""

    root: Path
    index: BundleIndex

    @classmethod
    def at(cls, store: Store) -> "Bundle | None":
        """Opens a results folder as a bundle (an unpacked zip from `export`), with its own models and images.

        None for an ordinary results folder, whose experiments load them from their original paths.
        """
        if not store.is_bundle:
            return None
        index = store.load(BUNDLE_INDEX, BundleIndex)
        if index is None:
            raise InputError(f"{store.path(BUNDLE_INDEX)} is damaged. Unpack the bundle again.")
        return cls(store.root, index)

    def holds(self, manifest: Manifest) -> bool:
        """Whether an experiment came in this exported zip, and so must load the zip's copies of its models and images.

        One that a reviewer ran in the unpacked folder afterwards uses the reviewer's own files.
        """
        return manifest.id in self.index.experiments

    def damage(self) -> list[str]:
        """A message for each exported model, code or image file that is missing or altered, for `verify` to report."""
        return [describe_unreadable(self.root / name) for name in self.index.checksums if name not in self._intact]

    @cached_property
    def _intact(self) -> set[str]:
        """The packed files that still have their checksums."""
        checksums = self.index.checksums
        return {name for name, checksum in checksums.items() if files_read.digest(str(self.root / name)) == checksum}

    def relocated(self, manifest: Manifest) -> Manifest:
        """A copy of an experiment's settings (`manifest`) that loads models and defences from this unpacked export.

        The stored settings name the author's paths, which may not exist on a reviewer's machine.
        """
        experiment = manifest.experiment
        changes = {
            "models": tuple(map(self._relocated_entry, experiment.models)),
            "defenses": tuple(map(self._relocated_entry, experiment.defenses)),
            "folder": self._copy_of(experiment.folder),  # the author's working folder
            "model_dir": str(self.root / "models"),  # published weights are downloaded where the reviewer works
        }
        return manifest.model_copy(update={"experiment": experiment.model_copy(update=changes)})

    def _relocated_entry(self, named: Named) -> Named:
        """A model's or defence's entry in an experiment, changed to load the exported copies of the author's files.

        `source` says where it is loaded from, and `parts` says so for each defence of a chain such as "jpeg+rfi".
        """
        parts = tuple(map(self._relocated_source, named.parts))
        return named.model_copy(update={"source": self._relocated_source(named.source), "parts": parts})

    def _relocated_source(self, source: str) -> str:
        """Rewrites the text that says where a model or defence is loaded from, so that it loads for a reviewer.

        In a `source` such as "/author/mine.py:Clip@weights=/author/w.pt", each path becomes that of its exported copy.
        A name in `index.sources`, such as the demo model's, is first replaced by the file or module that it stood for.
        """
        name, separator, parameters = source.partition("@")
        source = self.index.sources.get(name, name) + separator + parameters
        return self._authors_paths.sub(lambda match: self._copy_of(match.group()), source)

    @cached_property
    def _authors_paths(self) -> re.Pattern[str]:
        """A pattern to find the author's paths in a text such as "/a/mine.py:Clip@weights=/a/w.pt", to redirect them.

        It matches only paths that have a copy in this export, and only where one is the model's or defence's own file
        or folder, or the whole value of a parameter.
        """
        # Longest first, so that a file's path matches before that of the folder that it lies in.
        longest_first = sorted(self.index.places, key=len, reverse=True)
        never_matches = "(?!)"
        any_path = "|".join(map(re.escape, longest_first)) if longest_first else never_matches
        at_start_of_value = "^|(?<==)|(?<=^hf:)|(?<=^zero-shot:)"  # at the start, after =, or after a model's prefix
        at_end_of_value = "(?=/?(?:$|[:@]))"  # at the end, or before :Class or @parameters
        return re.compile(f"(?:{at_start_of_value})(?:{any_path}){at_end_of_value}")

    def _copy_of(self, authors_path: str) -> str:
        """Where a reviewer finds the exported copy of an author's file or folder. With no copy, the path as it is."""
        place = self.index.places.get(authors_path)
        return authors_path if place is None else str(self.root / place)

    @contextlib.contextmanager
    def redirected(self, manifest: Manifest) -> Iterator[None]:
        """Lets the author's exported code find its files on a reviewer's machine, inside the `with` block.

        The working folder and the import path are the exported copies of the author's, and opening one of the author's
        files opens its copy.
        """
        working_folder = self._copy_of(manifest.experiment.folder)
        if not os.path.isdir(working_folder):  # neither a copy nor the original is here
            working_folder = str(self.root)
        original_import_path = list(sys.path)
        sys.path += [self._copy_of(root) for root in self.index.import_roots]
        try:
            with contextlib.chdir(working_folder), files_read.redirected(self._file_to_open):
                yield
        finally:
            sys.path[:] = original_import_path

    def _file_to_open(self, path: str) -> str:
        """Where to read when the author's code opens `path` on a reviewer's machine: the exported copy, or else `path`.

        Folders are never redirected, as one of the author's, such as /home, may be the reviewer's too.
        """
        place = self.index.places.get(os.path.normpath(path))
        if place is None and self.index.home and Path(path).is_relative_to(Path.home()):  # the code has expanded ~
            place = self.index.places.get(str(self.index.home / Path(path).relative_to(Path.home())))
        if place is not None and place in self.index.checksums:  # only files have a checksum
            return str(self.root / place)
        return path

    def data(self, manifest: Manifest, model_index: int) -> Data:
        """The exported test images of one of an experiment's models, and a function that loads any training images.

        They take the place of the data set, so that a reviewer can verify the results without it.
        """
        test_hash = manifest.models[model_index].data
        if test_hash not in self.index.images:
            model_name = manifest.experiment.models[model_index].shown
            raise InputError(f"This bundle lacks the images of {model_name}: see README.txt.")
        test = self.images(self.index.images[test_hash])
        training_file = self.index.training.get(training_key(manifest, model_index))

        def load_training() -> Split | None:
            """The exported training images. None if the export has none for this model."""
            return self.images(training_file) if training_file else None

        # A `PackedSplit` holds only the first images, but gives the whole set's hash, under which results are stored.
        return PackedSplit(test.pixels, test.labels, test_hash), load_training

    def images(self, place: str, name: str = "images") -> Split:
        """The images called `name` in the packed file at `place`. Raises InputError if that fails its checksum."""
        if place not in self._intact:
            raise InputError(f"{describe_unreadable(self.root / place)}. Unpack the bundle again.")
        return image_arrays.read(self.root / place, name)
