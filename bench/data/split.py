"""One split of a data set, checked and put in one layout."""

import os
import resource
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.config.hashing.content import of_tensors
from bench.errors import InputError

CHANNELS = (1, 3)
ROUNDING = 1e-5


@dataclass(frozen=True)
class Split:
    pixels: Tensor
    """NCHW. Bytes stay bytes until they are used, at a quarter of the memory."""
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image."""
        return tuple(self.pixels.shape[1:])

    @property
    def folders(self) -> Mapping[str, int]:
        """The label of each class folder, where it has any."""
        return {}

    def labelled_for(self, classes: int, models_own: Mapping[str, int] | None = None) -> "Split":
        """With the labels of a model that has this many outputs. Only named folders leave them in doubt."""
        return self

    def recoloured(self) -> "Split | None":
        """With one channel for three, or three for one. Only files of grey pictures can be read either way."""
        return None

    def describe(self) -> str:
        size = "x".join(map(str, self.shape))
        return f"{len(self):,} image(s) of {size} in {len(self.labels.unique()):,} class(es)"

    def subset(self, count: int) -> "Split":
        """A fixed sample: an array may be sorted by class."""
        return self.picked(torch.from_numpy(np.sort(np.random.RandomState(0).permutation(len(self))[:count])))

    def hold_out(self, count: int) -> tuple["Split", "Split"]:
        """A fixed sample in a fixed random order, and the rest. A larger sample begins with the smaller one."""
        order = torch.from_numpy(np.random.RandomState(1).permutation(len(self)))
        return self.picked(order[:count]), self.picked(order[count:].sort().values)

    def picked(self, rows: Tensor) -> "Split":
        return Split(self.pixels[rows], self.labels[rows])

    def images(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """A float32 copy in [0, 1]."""
        chosen = self.pixels[rows]
        return chosen.float().div_(255) if chosen.dtype == torch.uint8 else chosen.clone()

    def with_pixels(self, pixels: Tensor) -> "Split":
        return Split(pixels, self.labels)

    @cached_property
    def fingerprint(self) -> str:
        return of_tensors({"pixels": self.pixels, "labels": self.labels})

    def require_labels_below(self, classes: int, name: str) -> None:
        low = int(self.labels.min())
        high = int(self.labels.max())
        if low < 0 or high >= classes:
            raise InputError(f"The {name} labels run from {low} to {high}; the model's classes are 0 to {classes - 1}.")


def require_memory(size: int, origin: Path | str) -> None:
    limits = {"this machine's memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")}
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits["the cap on this process"] = min(cap, limits.get("the cap on this process", cap))
    if (job := Path("/sys/fs/cgroup/memory.max")).is_file() and job.read_text().strip().isdecimal():
        limits["the cap on this job"] = int(job.read_text())
    name = min(limits, key=limits.__getitem__)
    if size > limits[name]:
        raise InputError(
            f"{origin} holds {size / 2**30:,.1f} GiB; the limit is {name}, {limits[name] / 2**30:.1f} GiB.\n"
            "Class folders stream from disk, and --train-n fits on fewer images."
        )


def make_split(images: NDArray[Any], labels: NDArray[Any], origin: str) -> Split:
    for name, array in (("images", images), ("labels", labels)):
        if array.dtype.kind not in "biuf":
            raise InputError(f"{origin}: {name} have type {array.dtype}. Save them as one numeric array.")
        if array.size == 0 or array.ndim == 0:
            raise InputError(f"{origin}: there are no {name} (shape {array.shape}).")
    pixels = _channels_first(_in_range(images, origin), origin)
    classes = _class_numbers(labels, origin)
    if len(pixels) != len(classes):
        raise InputError(f"{origin}: {len(pixels):,} images but {len(classes):,} labels.")
    # reshape(-1) first: PyTorch would take the strides of a size-1 channel axis for channels-last.
    flat = np.require(pixels, requirements=["C", "W"]).reshape(-1)
    return Split(torch.from_numpy(flat).view(pixels.shape), torch.from_numpy(classes))


def _in_range(images: NDArray[Any], origin: str) -> NDArray[Any]:
    low = float(images.min())
    high = float(images.max())
    seen = f"{origin}: pixels run from {low:.7g} to {high:.7g}."
    if np.isnan(low):
        raise InputError(f"{origin}: {np.isnan(images).sum():,} pixels are NaN. All must lie in [0, 1].")
    if images.dtype.kind in "iu":
        if low < 0 or high > 255 or high == 1:
            raise InputError(f"{seen} Integers are read as 0 to 255; save any other scale as floats in [0, 1].")
        return images.astype(np.uint8, copy=False)
    if low >= 0 and high > 1.5:
        raise InputError(f"{seen} Floats must lie in [0, 1]: divide by 255, or save them as uint8.")
    if low < -ROUNDING or high > 1 + ROUNDING:
        raise InputError(f"{seen} Floats must lie in [0, 1]: normalisation belongs inside the model.")
    return (images.clip(0, 1) if low < 0 or high > 1 else images).astype(np.float32, copy=False)


def _channels_first(images: NDArray[Any], origin: str) -> NDArray[Any]:
    if images.ndim == 3:
        return images[:, None]
    first, last = (images.ndim == 4 and images.shape[axis] in CHANNELS for axis in (1, -1))
    if first == last:
        problem = "could be NCHW or NHWC" if first else "are not NCHW, NHWC or NHW with 1 or 3 channels"
        raise InputError(f"{origin}: images of shape {images.shape} {problem}.")
    return images if first else images.transpose(0, 3, 1, 2)


def _class_numbers(labels: NDArray[Any], origin: str) -> NDArray[np.int64]:
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(f"{origin}: labels of shape {labels.shape} are not one-hot. Give one class per image.")
        labels = labels.argmax(1)
    if labels.size != len(labels) or not np.isfinite(labels).all() or (labels % 1).any():
        raise InputError(f"{origin}: labels must be one whole number per image; they have shape {labels.shape}.")
    return labels.reshape(-1).astype(np.int64)
