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

IMAGE_WORDS = {"images", "x", "data", "imgs"}
"""What people call an array of images."""

LABEL_WORDS = {"labels", "y", "targets"}
"""What people call an array of labels."""

_NUMPY_BUILDERS = {"ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar"}
"""The names in NumPy that a pickle needs to rebuild an array."""


def read_npz(file: Path, split_names: tuple[str, ...], named_for_split: bool) -> Split | None:
    """Reads the training or test split from a user's .npz file, after checking that it fits in memory.

    Args:
        file: The .npz file.
        split_names: The words that may mark the split's arrays, as "test" does in `x_test`, in order of preference.
        named_for_split: Whether the file is known to be this split's, as `test.npz` is. Its arrays then need no such
            word, and it is an error if they are missing.

    Returns:
        The split, or None if a file that isn't named for it doesn't hold it.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            keys = _image_and_label_keys(names, split_names, named_for_split)
            if keys is None and named_for_split:
                raise InputError(f"{file} holds {', '.join(names) or 'nothing'}; it needs `images` and `labels`.")
            if keys is None:
                return None
            require_memory(sum(declared_bytes(archive, key, file) for key in keys), file)
        image_key, label_key = keys
        with np.load(file, allow_pickle=False) as arrays:
            return make_split(arrays[image_key], arrays[label_key], str(file))
    except InputError:  # a ValueError, which would be reworded below
        raise
    except MemoryError:
        raise InputError(f"{file} doesn't fit in memory. Save its images in class folders, which stream.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, KeyError) as error:
        raise InputError(f"{file} is not a whole .npz file ({one_line(error)}). Save it again with np.savez.") from None


def _image_and_label_keys(
    names: list[str], split_names: tuple[str, ...], accept_unmarked: bool
) -> tuple[str, str] | None:
    """Which of an .npz file's array `names` are a split's images and its labels, such as `x_test` and `y_test`.

    With `accept_unmarked`, names without one of the `split_names` will do too, such as `x` and `y`. None if there is
    no single such pair.
    """
    if accept_unmarked and {"images", "labels"} <= set(names):  # the documented names win over any others
        return "images", "labels"
    # The extra word that a name must have, in order of preference.
    markers = [{split_name} for split_name in split_names]
    if accept_unmarked:
        markers.append(set())
    for marker in markers:
        image_keys = [name for name in names if _is_made_of(name, IMAGE_WORDS, marker)]
        label_keys = [name for name in names if _is_made_of(name, LABEL_WORDS, marker)]
        if len(image_keys) == len(label_keys) == 1:
            return image_keys[0], label_keys[0]
    return None


def _is_made_of(array_name: str, synonyms: set[str], marker: set[str]) -> bool:
    """Whether an array's name consists of one of the `synonyms` and the words of `marker`, in any order and case.

    This finds a split's arrays in a user's .npz file: `X_test` fits the synonyms {"x", "images"} with the marker
    {"test"}.
    """
    words = set(re.split(r"[_\W]+", array_name.lower()))
    return any(words == {synonym} | marker for synonym in synonyms)


def declared_bytes(archive: zipfile.ZipFile, name: str, file: Path) -> int:
    """The memory that the array `name` of an open .npz `archive` would take, so that one too large is never loaded.

    Only its header is read. An object array, which only pickle could load, is refused. `file` is the archive's path,
    for that message.
    """
    with archive.open(f"{name}.npy") as member:
        if np.lib.format.read_magic(member) == (1, 0):  # the version of the .npy format
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(member)
    if dtype.hasobject:
        raise InputError(f"{file}: `{name}` is an object array. Stack it into one numeric array and save that.")
    return math.prod(shape) * dtype.itemsize


class _ArraysOnly(pickle.Unpickler):
    """An unpickler for CIFAR's batches that builds NumPy arrays and plain values, so that a file can't run code."""

    def find_class(self, module: str, name: str) -> Any:
        """Lets a pickle import only what it takes to rebuild arrays and bytes, so that a data file can't run code."""
        builds_an_array = module.split(".")[0] == "numpy" and name in _NUMPY_BUILDERS
        builds_bytes = (module, name) == ("_codecs", "encode")
        if not builds_an_array and not builds_bytes:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        # NumPy 2 renamed the module that CIFAR's files refer to.
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def read_cifar(files: list[Path]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The NCHW images and the labels in CIFAR-10's or CIFAR-100's pickled batch `files`, joined in order."""
    images = []
    labels = []
    for file in files:
        try:
            with file.open("rb") as stream:
                # This unpickler can't run a file's code. latin1 reads the pickles of Python 2, as CIFAR's are.
                batch = _ArraysOnly(stream, encoding="latin1").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            images.append(batch["data"].reshape(-1, 3, 32, 32))
            labels.append(batch["fine_labels" if "fine_labels" in batch else "labels"])  # CIFAR-100's, or CIFAR-10's
        except Exception as error:
            raise InputError(f"{file} is not a CIFAR batch ({one_line(error)}). Download it again.") from None
    return np.concatenate(images), np.concatenate(labels)
