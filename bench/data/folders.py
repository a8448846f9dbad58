"""Finds a split in a user's data folder: .npz files, folders of images by class, or CIFAR's own batches."""

from pathlib import Path

from bench.data import array_files, class_folders, class_names
from bench.data.preprocessing import Preprocessing
from bench.data.split import Split, make_split
from bench.errors import InputError

CIFAR_FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}
# In order of preference, in any case.
SPLIT_NAMES = {"test": ("test", "testing", "val", "valid", "validation"), "train": ("train", "training")}
KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"


def read_split(folder: Path, name: str, dataset: str, preprocessing: Preprocessing | None = None) -> Split | None:
    """The "train" or "test" split, or None where the folder has none. Arrays are never preprocessed."""
    if folder.suffix.lower() == ".npz" and folder.is_file():
        return array_files.read_npz(folder, SPLIT_NAMES[name], named_for_split=name == "test")
    if not folder.is_dir():
        raise InputError(f"--data {folder} is not a folder. Name the folder that holds test.npz.")
    if place := _place_of(folder, name):
        if place.is_file():
            return array_files.read_npz(place, SPLIT_NAMES[name], named_for_split=True)
        splits = [other for split in SPLIT_NAMES if (other := _place_of(folder, split)) and other.is_dir()]
        return class_folders.read(place, splits, preprocessing)
    batches = [folder / "test_batch"] if name == "test" else [folder / f"data_batch_{i}" for i in range(1, 6)]
    if files := [file for file in [*batches, folder / name] if file.is_file()]:
        return make_split(*array_files.read_cifar(files), str(folder))
    inner = [folder / inner for inner in (*CIFAR_FOLDERS.values(), KAGGLE_IMAGENET) if (folder / inner).is_dir()]
    if inner:
        chosen = folder / CIFAR_FOLDERS.get(dataset, inner[0].name) if inner[1:] else inner[0]
        return read_split(chosen, name, dataset, preprocessing)
    if len(archives := list(folder.glob("[!.]*.npz"))) == 1:
        return array_files.read_npz(archives[0], SPLIT_NAMES[name], named_for_split=False)
    return class_folders.read(folder, [], preprocessing) if name == "test" and _is_a_test_split(folder) else None


def _place_of(folder: Path, name: str) -> Path | None:
    """Its .npz file or folder. ImageNet's own `test/` has no labels, and gives way to `val/`."""
    entries = {path.name.lower(): path for path in sorted(folder.glob("[!.]*"))}
    found = [entries[key] for word in SPLIT_NAMES[name] for key in (f"{word}.npz", word) if key in entries]
    found = [path for path in found if path.is_dir() or path.suffix]
    usable = [path for path in found if path.is_file() or class_folders.holds_a_split(path)]
    return next(iter(usable or found), None)


def _is_a_test_split(folder: Path) -> bool:
    """Whether --data names the split itself."""
    has_wnids = any(path.name in class_names.wnids() for path in class_folders.subfolders(folder))
    return has_wnids or (folder.name.lower() in SPLIT_NAMES["test"] and class_folders.holds_a_split(folder))
