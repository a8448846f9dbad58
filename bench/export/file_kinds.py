"""Which of the files that users' code reads belong in a bundle."""

import re
import sys
import zipfile
from pathlib import Path

import torch

from bench.config.hashing import source
from bench.data.array_files import IMAGE_WORDS, LABEL_WORDS
from bench.data.class_folders import IMAGE_SUFFIXES
from bench.package import ROOT

SYSTEM = "/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib", f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"
WEIGHT_SUFFIXES = {".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".bin", ".onnx", ".th", ".ts", ".jit", ".msgpack"}
DATA_SUFFIXES = {".npy", ".npz", ".h5", ".hdf5", ".mat", ".parquet"}
CIFAR_BATCH = re.compile(r"train|test|meta|batches\.meta|data_batch_\d|test_batch")


def is_users(path: Path) -> bool:
    """A file that is neither the system's, a library's nor ours."""
    ours = [ROOT / name for name in source.OUR_PACKAGES]
    installed = not source.INSTALL_FOLDERS.isdisjoint(path.parts) or path.suffix == ".pyc"
    return path.is_file() and not installed and not any(map(path.is_relative_to, [*map(Path, SYSTEM), *ours]))


def is_published(path: Path) -> bool:
    """In a model hub's cache, where the reviewer's own download will put it. Its token is kept there too."""
    from huggingface_hub import constants

    caches = constants.HF_HOME, constants.HF_HUB_CACHE, constants.HF_TOKEN_PATH, torch.hub.get_dir()
    return any(map(path.is_relative_to, caches))


def is_code_weights_or_data(path: Path) -> bool:
    """Text and pickles could hold anything."""
    suffix = Path(path.name.lower().removesuffix(".tar")).suffix
    return suffix in {".py", *WEIGHT_SUFFIXES, *DATA_SUFFIXES, *IMAGE_SUFFIXES}


def is_data_set(path: Path, folder: Path) -> bool:
    """Weights may lie in the data's folder too."""
    if not path.is_relative_to(folder):
        return False
    if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as arrays:
            words = {word for name in arrays.namelist() for word in re.split(r"[_\W]+", name.lower())}
        return not (words.isdisjoint(IMAGE_WORDS) or words.isdisjoint(LABEL_WORDS))
    return path.suffix.lower() in IMAGE_SUFFIXES or bool(CIFAR_BATCH.fullmatch(path.name))
