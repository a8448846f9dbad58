"""Reads a split that is stored as arrays: an .npz file, or CIFAR's own batches."""

import math
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attacks.faults import one_line
from bench.data.split import Split, make_split, require_memory
from bench.errors import InputError

Arrays = tuple[NDArray[Any], NDArray[Any]]
IMAGE_WORDS = {"images", "x", "data", "imgs"}
LABEL_WORDS = {"labels", "y", "targets"}
_NUMPY_BUILDERS = {"ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar"}


def read_npz(file: Path, split_names: tuple[str, ...], named_for_split: bool) -> Split | None:
    """None where a file that may hold any split doesn't hold this one."""
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            keys = _keys(names, (*split_names, "") if named_for_split else split_names)
            if keys is None and named_for_split:
                raise InputError(f"{file} holds {', '.join(names) or 'nothing'}; it needs `images` and `labels`.")
            if keys is None:
                return None
            require_memory(sum(declared_bytes(archive, name, file) for name in keys), file)
        with np.load(file, allow_pickle=False) as arrays:
            return make_split(arrays[keys[0]], arrays[keys[1]], str(file))
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{file} doesn't fit in memory. Save its images in class folders, which stream.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, KeyError) as error:
        raise InputError(f"{file} is not a whole .npz file ({one_line(error)}). Save it again with np.savez.") from None


def _keys(names: list[str], split_names: tuple[str, ...]) -> tuple[str, str] | None:
    """Such as `images` and `labels`, or `x_test` and `y_test`."""
    if "" in split_names and {"images", "labels"} <= set(names):
        return "images", "labels"
    words = {name: set(re.split(r"[_\W]+", name.lower())) for name in names}
    for split in split_names:
        images, labels = (
            [name for name in names if any(words[name] == {word, split} - {""} for word in kind)]
            for kind in (IMAGE_WORDS, LABEL_WORDS)
        )
        if len(images) == len(labels) == 1:
            return images[0], labels[0]
    return None


def declared_bytes(archive: zipfile.ZipFile, name: str, file: Path) -> int:
    formats = np.lib.format
    with archive.open(f"{name}.npy") as member:
        read_header = (
            formats.read_array_header_1_0 if formats.read_magic(member) == (1, 0) else formats.read_array_header_2_0
        )
        shape, _, dtype = read_header(member)
    if dtype.hasobject:
        raise InputError(f"{file}: `{name}` is an object array. Stack it into one numeric array and save that.")
    return math.prod(shape) * dtype.itemsize


class _ArraysOnly(pickle.Unpickler):
    """CIFAR's batches are pickles. Nothing in one may be anything but an array."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = module.split(".")[0] == "numpy" and name in _NUMPY_BUILDERS
        if not arrays and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def read_cifar(files: list[Path]) -> Arrays:
    images = []
    labels = []
    for file in files:
        try:
            with file.open("rb") as stream:
                batch = _ArraysOnly(stream, encoding="latin1").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            images.append(batch["data"].reshape(-1, 3, 32, 32))
            labels.append(batch["fine_labels" if "fine_labels" in batch else "labels"])
        except Exception as error:
            raise InputError(f"{file} is not a CIFAR batch ({one_line(error)}). Download it again.") from None
    return np.concatenate(images), np.concatenate(labels)
