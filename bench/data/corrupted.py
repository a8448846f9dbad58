"""Corrupted test sets (Hendrycks and Dietterich, ICLR 2019), in CIFAR-C's or ImageNet-C's layout, or generated."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attacks.faults import one_line
from bench.config.experiment import GENERATE
from bench.config.hashing.keys import key_of
from bench.data import class_folders, generated_corruptions
from bench.data.image_files import FileSplit, size_and_mode
from bench.data.preprocessing import Preprocessing
from bench.data.split import Split, make_split
from bench.errors import InputError, say
from bench.machine import files_read
from reports.rows import SEVERITIES

# The folders hold these for tuning, and RobustBench leaves them out.
EXTRA = ("gaussian_blur", "saturate", "spatter", "speckle_noise")
LABELS = "labels.npy"


class _Mapped(Split):
    """Its images stay in their file."""

    def __init__(self, array: NDArray[Any], labels: NDArray[Any], origin: Path) -> None:
        self._array = array
        self._origin = str(origin)
        object.__setattr__(self, "labels", make_split(np.zeros((len(labels), 2, 2)), labels, self._origin).labels)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.images(slice(1)).shape[1:])

    def images(self, rows: slice | Tensor = slice(None)) -> Tensor:
        chosen = torch.arange(len(self))[rows].numpy()
        return make_split(self._array[chosen], np.zeros(len(chosen)), self._origin).images()


def split(source: str, name: str, severity: int, test: Split, classes: int) -> Split:
    if source == GENERATE:
        return generated_corruptions.Generated(test, name, severity)
    if (folder := Path(source, name, str(severity))).is_dir():
        return _from_folders(folder, test, classes)
    file = Path(source, f"{name}.npy")
    images = _mapped(file)
    labels = _mapped(Path(source, LABELS))
    size, rest = divmod(len(images), len(SEVERITIES))
    if rest or not size or len(labels) not in (size, len(images)):
        raise InputError(
            f"{file} holds {len(images):,} images, for {len(labels):,} labels. "
            "It needs the test set five times, at severities 1 to 5 in turn."
        )
    start = (severity - 1) * size
    return _Mapped(images[start : start + size], np.array(labels[start % len(labels) :][:size]), file)


def fingerprints(source: str, test: Split, classes: int, n: int) -> dict[str, str]:
    """For each corruption. It refuses a folder that doesn't fit the test set."""
    if source == GENERATE:
        return generated_corruptions.fingerprints()
    found = {}
    first = None
    for name in _names(Path(source)):
        splits = [split(source, name, severity, test, classes) for severity in SEVERITIES]
        first = first or splits[0]
        for each in splits:
            _require_fit(each, first, test, n, f"{source}: {name}")
        found[name] = _fingerprint(Path(source), name, splits)
    assert first is not None
    first.require_labels_below(classes, "corrupted images'")
    if not torch.equal(first.labels[:n], test.labels[:n]):
        if len(first.labels.unique()) <= len(test.labels.unique()) / 2:
            raise InputError(f"{source} has far fewer classes than the test set. Is it for another data set?")
        say(f"Warning: the labels in {source} aren't the test set's, so these are other images, or in another order.")
    return found


def _names(folder: Path) -> list[str]:
    names = {path.stem for path in folder.glob("[!.]*.npy") if path.name != LABELS}
    names |= {path.name for path in class_folders.subfolders(folder) if (path / "1").is_dir()}
    if not names:
        raise InputError(
            f"--corruptions {folder} holds neither CORRUPTION.npy files nor CORRUPTION/SEVERITY/CLASS/ folders.\n"
            f"Name the folder that does, or give --corruptions {GENERATE}."
        )
    kept = sorted(names - set(EXTRA) or names)
    if left_out := sorted(names - set(kept)):
        say(f"{', '.join(left_out)}: left out, as in RobustBench.")
    if missing := [name for name in generated_corruptions.NAMES if name not in names]:
        say(f"Warning: {folder} lacks {len(missing)} of RobustBench's 15 corruptions, such as {missing[0]}.")
    return kept


def _mapped(file: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.atleast_1d(np.load(file, mmap_mode="r", allow_pickle=False))
    except FileNotFoundError:
        raise InputError(f"{file} is missing. Each corruption needs all five severities, and labels.") from None
    except (ValueError, EOFError) as error:
        raise InputError(f"{file} is not a whole .npy file ({one_line(error)}). Download it again.") from None
    return array


def _from_folders(folder: Path, test: Split, classes: int) -> Split:
    """ImageNet-C's images are cropped already, so those of the model's size are used as they are."""
    found = class_folders.read(folder, [], Preprocessing(None, None))
    if isinstance(test, FileSplit) and size_and_mode(folder / found.files.paths[0])[0] != test.shape[:0:-1]:
        found = class_folders.read(folder, [], test.files.preprocessing)
    labelled = found.labelled_for(classes, test.folders)
    return labelled if labelled.shape[0] == test.shape[0] else labelled.recoloured() or labelled


def _require_fit(corrupted: Split, first: Split, test: Split, n: int, where: str) -> None:
    if corrupted.shape != test.shape:
        raise InputError(f"{where} has images of shape {corrupted.shape}, and the test set {test.shape}.")
    if len(corrupted) < n:
        raise InputError(f"{where} has {len(corrupted):,} images at each severity. Give --n {len(corrupted)} or less.")
    if not torch.equal(corrupted.labels, first.labels):
        raise InputError(f"{where} doesn't hold the same images, in the same order, as the other corruptions.")


def _fingerprint(folder: Path, name: str, splits: list[Split]) -> str:
    """Image files go by their names and sizes: ImageNet-C has too many to read for each run."""
    if not (listed := [each for each in splits if isinstance(each, FileSplit)]):
        return key_of([files_read.digest(str(folder / file)) for file in (f"{name}.npy", LABELS)])
    sizes = [(path, (each.files.folder / path).stat().st_size) for each in listed for path in each.files.paths]
    return key_of(name, sizes, listed[0].labels.tolist())
