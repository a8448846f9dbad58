"""Reads a user's data folder: .npz files, folders of images by class, or CIFAR's own batches."""

import math
import os
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench.data.split import Split, make_split
from bench.errors import InputError, one_line

Arrays = tuple[NDArray[Any], NDArray[Any]]
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif"}
CIFAR_FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}


def read_split(folder: Path, name: str, dataset: str) -> Split | None:
    """The "train" or "test" split, or None where the folder has none."""
    if not folder.is_dir():
        raise InputError(f"--data {folder} is not a folder. Name the folder that holds test.npz.")
    if (file := folder / f"{name}.npz").is_file():
        return make_split(*_read_npz(file), str(file))
    if (folder / name).is_dir():
        return make_split(*_read_class_folders(folder, name), str(folder / name))
    batches = [folder / "test_batch"] if name == "test" else [folder / f"data_batch_{i}" for i in range(1, 6)]
    if files := [file for file in [*batches, folder / name] if file.is_file()]:
        return make_split(*_read_cifar(files), str(folder))
    inner = [folder / inner for inner in CIFAR_FOLDERS.values() if (folder / inner).is_dir()]
    if inner:
        return read_split(folder / CIFAR_FOLDERS.get(dataset, inner[0].name) if inner[1:] else inner[0], name, dataset)
    return None


def _require_memory(size: int, origin: Path) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > memory:
        raise InputError(
            f"{origin} holds {size / 2**30:,.1f} GiB; the limit is this machine's memory, {memory / 2**30:.1f} GiB."
        )


def _read_npz(file: Path) -> Arrays:
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            if not {"images", "labels"} <= set(names):
                raise InputError(f"{file} holds {', '.join(names) or 'nothing'}; it needs `images` and `labels`.")
            _require_memory(sum(_declared_bytes(archive, name, file) for name in ("images", "labels")), file)
        with np.load(file, allow_pickle=False) as arrays:
            return arrays["images"], arrays["labels"]
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, KeyError) as error:
        raise InputError(f"{file} is not a whole .npz file ({one_line(error)}). Save it again with np.savez.") from None


def _declared_bytes(archive: zipfile.ZipFile, name: str, file: Path) -> int:
    formats = np.lib.format
    with archive.open(f"{name}.npy") as member:
        read_header = (
            formats.read_array_header_1_0 if formats.read_magic(member) == (1, 0) else formats.read_array_header_2_0
        )
        shape, _, dtype = read_header(member)
    if dtype.hasobject:
        raise InputError(f"{file}: `{name}` is an object array. Stack it into one numeric array and save that.")
    return math.prod(shape) * dtype.itemsize


def _natural(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _class_folders(split: Path) -> list[Path]:
    return [path for path in split.glob("*") if path.is_dir() and not path.name.startswith((".", "__MACOSX"))]


def _read_class_folders(folder: Path, name: str) -> Arrays:
    # Numbered folders name their class; others count in sorted order, as in torchvision's ImageFolder.
    names = sorted({path.name for split in ("train", "test") for path in _class_folders(folder / split)})
    numbered = all(name.isdecimal() for name in names)
    entries = []
    for class_folder in _class_folders(folder / name):
        found = [file for file in class_folder.rglob("[!.]*") if file.suffix.lower() in IMAGE_SUFFIXES]
        files = sorted((file for file in found if "/." not in f"/{file.relative_to(class_folder)}"), key=_natural)
        label = int(class_folder.name) if numbered else names.index(class_folder.name)
        # Interleaved, so that the first n images hold every class in proportion.
        entries += [(rank / len(files), label, file) for rank, file in enumerate(files)]
    if not entries:
        raise InputError(f"{folder / name} holds no images in class folders, such as {name}/cat/1.png.")
    entries.sort()
    first = _read_image(entries[0][2])
    _require_memory(first.nbytes * len(entries), folder / name)
    images = [_read_image(file) for _, _, file in entries]
    for image, (_, _, file) in zip(images, entries, strict=True):
        if image.shape[:2] != first.shape[:2]:
            raise InputError(
                f"{file} is {image.shape[:2]} and {entries[0][2]} is {first.shape[:2]}. Resize them alike."
            )
    return np.stack(np.broadcast_arrays(*images)), np.array([label for _, label, _ in entries])


def _read_image(file: Path) -> NDArray[np.uint8]:
    try:
        with Image.open(file) as image:
            if image.mode.startswith(("I", "F")):
                raise InputError(
                    f"{file} has more than 8 bits a pixel. Save the images in an .npz as floats in [0, 1]."
                )
            return np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} is not a readable image ({one_line(error)}). Replace or remove it.") from None


class _ArraysOnly(pickle.Unpickler):
    """CIFAR's batches are pickles. Nothing in one may be anything but an array."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = module.split(".")[0] == "numpy" and name in (
            "ndarray",
            "dtype",
            "_reconstruct",
            "_frombuffer",
            "scalar",
        )
        if not arrays and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _read_cifar(files: list[Path]) -> Arrays:
    images, labels = [], []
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
