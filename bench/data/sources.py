"""Where each data set comes from."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from attacks.faults import one_line
from bench.data.folders import CIFAR_FOLDERS, read_split
from bench.data.preprocessing import Preprocessing
from bench.data.split import Split, make_split
from bench.errors import InputError, say

DIGITS_TEST_IMAGES = 500


def load(
    dataset: str, data: str | None, name: str, folder: Path, preprocessing: Preprocessing | None = None
) -> Split | None:
    """The "train" or "test" split. Only a training split may be missing."""
    if data is None and dataset == "digits":
        return digits(name)
    if data is None and dataset == "imagenet":
        raise InputError("ImageNet can't be downloaded. Give --data, the folder that holds val/.")
    place = Path(data) if data else _cifar(dataset, folder)
    split = read_split(place, name, dataset, preprocessing)
    if split is None and name == "test":
        found = sorted(path.name + "/" * path.is_dir() for path in place.glob("[!.]*"))
        raise InputError(
            f"{data} has no test split: no test.npz, test/ or val/ folder of classes, or CIFAR test batch.\n"
            f"It holds {', '.join(found[:8]) or 'nothing'}{', ...' if found[8:] else '.'}"
        )
    return split


def missing_download(dataset: str, data: str | None, folder: Path) -> Path | None:
    if data is not None or dataset not in CIFAR_FOLDERS:
        return None
    path = folder / "data" / CIFAR_FOLDERS[dataset]
    needed = ["train", "test"] if dataset == "cifar100" else ["test_batch", *(f"data_batch_{i}" for i in range(1, 6))]
    return None if all((path / name).exists() for name in needed) else path


@lru_cache
def digits(name: str) -> Split:
    """scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak), in a fixed shuffle."""
    from sklearn.datasets import load_digits

    bundle = load_digits()
    order = np.random.RandomState(0).permutation(len(bundle.target))
    rows = order[:DIGITS_TEST_IMAGES] if name == "test" else order[DIGITS_TEST_IMAGES:]
    return make_split(bundle.images[rows] / 16, bundle.target[rows], "digits")


def _cifar(dataset: str, folder: Path) -> Path:
    if path := missing_download(dataset, None, folder):
        from torchvision import datasets

        say(f"Downloading {dataset} to {path.parent}")
        try:
            getattr(datasets, dataset.upper())(path.parent, download=True)
        except Exception as error:
            raise InputError(
                f"Can't download {dataset} ({one_line(error)}).\n"
                f"Unpack it by hand as {path}, or give --data. `--suite demo` needs no download."
            ) from None
    return folder / "data" / CIFAR_FOLDERS[dataset]
