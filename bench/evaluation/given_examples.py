"""`examples@file=F.npz`: adversarial images that were made elsewhere, as an attack."""

import zipfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attacks.base import Context, Threat
from attacks.faults import one_line
from attacks.target import Target
from bench.config import registry
from bench.config.experiment import Experiment
from bench.data.array_files import declared_bytes
from bench.data.split import Split, make_split, require_memory
from bench.errors import InputError, say
from bench.machine import files_read
from bench.models.model_and_data import ModelAndData

# An example that is this many times nearer to another test image than to its own was made from that one.
NEARER = 4
MAX_SUSPECTS = 16
CHUNK = 100


@dataclass(frozen=True)
class GivenExamples:
    """Your own adversarial `images`, from an .npz file: in the test set's order, or with an `index` array."""

    file: str = ""

    version: ClassVar = 1
    cost: ClassVar = (1, 0)
    unhashed: ClassVar = ("file",)
    digest: ClassVar = ""
    """Each instance has that of its file, and goes by it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", files_read.digest(self.file))

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        given = _read(Path(self.file), self.digest)
        indices = np.arange(len(images)) if context.indices is None else context.indices.numpy()
        _, ours, theirs = np.intersect1d(indices, given.indices, return_indices=True)
        if len(ours):
            images = images.index_copy(
                0, torch.from_numpy(ours).to(labels), given.split.images(torch.from_numpy(theirs)).to(images)
            )
        return images


class _Given(NamedTuple):
    split: Split
    indices: Tensor
    arrays: frozenset[str]


def check_files(experiment: Experiment, model_and_data: ModelAndData) -> None:
    for named in experiment.attacks:
        name, parameters = registry.split(named.source)
        if name == "examples":
            if "file" not in parameters:
                raise InputError("Name the file that holds them: examples@file=F.npz.")
            file = Path(parameters["file"])
            threats = [Threat(each.norm, each.radius) for each in experiment.threats]
            given = _read(file, files_read.digest(str(file)))
            _require_size(file, given, model_and_data)
            _check_distances(file, given, model_and_data, threats)


@lru_cache(maxsize=1)
def _read(file: Path, digest: str) -> _Given:
    try:
        with zipfile.ZipFile(file) as archive, np.load(file, allow_pickle=False) as saved:
            if "images" not in saved:
                raise InputError(f"{file} holds {', '.join(saved) or 'nothing'}; it needs `images`.")
            require_memory(declared_bytes(archive, "images", file), file)
            arrays = {name: saved[name] for name in ("images", "index", "labels") if name in saved}
    except InputError:
        raise
    except (OSError, zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"Can't read {file} ({one_line(error)}). Save it with np.savez(file, images=...).") from None
    images = np.atleast_1d(arrays["images"])
    index = arrays.get("index", np.arange(len(images)))
    if index.shape != (len(images),) or (len(index) and index.dtype.kind not in "iu") or len(set(index)) < len(index):
        raise InputError(f"{file}: `index` must hold a different whole number for each of its {len(images):,} images.")
    empty = Split(torch.zeros(0), torch.zeros(0))
    split = make_split(images, arrays.get("labels", np.zeros(len(images))), str(file)) if len(images) else empty
    return _Given(split, torch.from_numpy(index.astype(np.int64)), frozenset(arrays))


def _require_size(file: Path, given: _Given, model_and_data: ModelAndData) -> None:
    count = len(given.indices)
    test = model_and_data.test
    if "index" not in given.arrays and not model_and_data.n <= count <= len(test):
        raise InputError(
            f"{file} holds {count:,} images, and the run takes the first {model_and_data.n:,} of {len(test):,}.\n"
            "Change --n, or add an `index` array that says which test images they are."
        )
    if count and given.split.shape != test.shape:
        raise InputError(f"{file} holds images of shape {given.split.shape}, and the test set {test.shape}.")
    if count and not 0 <= given.indices.min() <= given.indices.max() < len(test):
        raise InputError(f"{file}: `index` must run from 0 to {len(test) - 1}, as the test set's images do.")
    if count and "labels" in given.arrays and not torch.equal(given.split.labels, test.labels[given.indices]):
        raise InputError(f"{file}: its `labels` aren't the test set's, so its images are others, or in another order.")


def _check_distances(file: Path, given: _Given, model_and_data: ModelAndData, threats: list[Threat]) -> None:
    used = (given.indices < model_and_data.n).nonzero()[:, 0]
    beyond = []
    for rows in filter(len, used.split(CHUNK)):
        points = given.split.images(rows)
        images = model_and_data.test.images(given.indices[rows])
        beyond += rows[~torch.stack([threat.admits(points, images) for threat in threats]).any(0)].tolist()
    if beyond:
        _require_order(file, given, model_and_data, torch.tensor(beyond[:MAX_SUSPECTS]), threats)
        say(f"Warning: {len(beyond):,} of the {len(used):,} examples in {file} lie beyond eps, and are ignored.")


def _require_order(
    file: Path, given: _Given, model_and_data: ModelAndData, suspects: Tensor, threats: list[Threat]
) -> None:
    points = given.split.images(suspects)
    own = given.indices[suspects]
    apart = (points - model_and_data.test.images(own)).flatten(1).norm(dim=1)
    count = max(model_and_data.n, len(given.indices)) if model_and_data.has_large_images else len(model_and_data.test)
    for start in range(0, count, CHUNK):
        images = model_and_data.test.images(slice(start, start + CHUNK))
        distances, nearest = torch.cdist(points.flatten(1), images.flatten(1)).min(1)
        fits = torch.stack([threat.admits(points, images[nearest]) for threat in threats]).any(0)
        for place in ((fits & (1.5 * distances < apart)) | (NEARER * distances < apart)).nonzero()[:, 0].tolist():
            raise InputError(
                f"{file} is in another order: its example for test image {own[place]} was made from image "
                f"{start + nearest[place]}.\nKeep the test set's order, or add an `index` array that gives it."
            )
