"""A split whose images stay on disk, and are decoded when a batch is asked for."""

import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from attacks.faults import one_line
from bench.config.hashing.keys import key_of
from bench.data import class_names, viewing
from bench.data.preprocessing import Preprocessing
from bench.data.split import Split, require_memory
from bench.data.viewing import GREY_MODES as GREY_MODES
from bench.errors import InputError
from bench.machine import devices

HASHED_AT_ONCE = 32


@dataclass(frozen=True)
class Files:
    folder: Path
    paths: Sequence[str]
    """Relative to `folder`. As text: a million `Path`s would take a gigabyte."""
    class_folders: Sequence[str]
    """For each image."""
    names: Sequence[str]
    """Every class folder of both splits, sorted."""
    preprocessing: Preprocessing | None
    mode: str
    hashes: dict[str, bytes] = field(default_factory=dict, compare=False)
    """Of each file as it was first read, so that what is hashed is what is attacked."""

    def read(self, path: str) -> bytes:
        content = (self.folder / path).read_bytes()
        if self.hashes.setdefault(path, digest := hashlib.sha256(content).digest()) != digest:
            raise InputError(f"{self.folder / path} changed during the run. Leave the images alone, and run it again.")
        return content

    @contextmanager
    def opened(self, path: str) -> Iterator[Image.Image]:
        with _reading(self.folder / path), Image.open(io.BytesIO(self.read(path))) as stored:
            yield stored


class FileSplit(Split):
    def __init__(self, files: Files, numbers: Mapping[str, int] | None = None) -> None:
        """Until a model says otherwise, numbered folders give their number and others count in sorted order."""
        numbered = all(name.isdecimal() for name in files.names)
        self._numbers = numbers or {name: int(name) if numbered else rank for rank, name in enumerate(files.names)}
        self.files = files
        object.__setattr__(self, "labels", torch.tensor([self._numbers[name] for name in files.class_folders]))

    @cached_property
    def pixels(self) -> Tensor:
        require_memory(len(self) * int(np.prod(self.shape)), self.files.folder)
        return self._bytes(slice(None))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._bytes(slice(1)).shape[1:])

    def images(self, rows: slice | Tensor = slice(None)) -> Tensor:
        return self._bytes(rows).float().div_(255)

    @property
    def folders(self) -> Mapping[str, int]:
        return self._numbers

    def labelled_for(self, classes: int, models_own: Mapping[str, int] | None = None) -> Self:
        return type(self)(self.files, class_names.numbers(self.files.names, classes, self.files.folder, models_own))

    def recoloured(self) -> Self | None:
        first = self._bytes(slice(HASHED_AT_ONCE))
        if 2 * (first == first[:, :1]).flatten(1).all(1).sum() < len(first):
            return None
        return type(self)(replace(self.files, mode="L" if self.files.mode == "RGB" else "RGB"), self._numbers)

    def subset(self, count: int) -> Self:
        """Its order already takes from every class in turn."""
        return self.picked(torch.arange(min(count, len(self))))

    def picked(self, rows: Tensor) -> Self:
        paths, folders = ([each[row] for row in rows.tolist()] for each in (self.files.paths, self.files.class_folders))
        return type(self)(replace(self.files, paths=paths, class_folders=folders), self._numbers)

    @cached_property
    def fingerprint(self) -> str:
        if self.files.preprocessing:  # reading photographs is far quicker than decoding them
            digest = hashlib.sha256(self.labels.numpy().tobytes())
            for path in self.files.paths:
                with self.files.opened(path) as stored:
                    digest.update(self.files.hashes[path])
                    if viewing.as_shown(stored, self.files.folder / path) is not stored:
                        digest.update(b"as shown")
            grey = ["grey"] if self.files.mode == "L" else []
            return key_of(digest.hexdigest(), tuple(self.files.preprocessing), *grey)
        # What the same images give as an array.
        digest = hashlib.sha256(f"labels torch.int64 {(len(self),)}".encode() + self.labels.numpy().tobytes())
        digest.update(f"pixels torch.uint8 {(len(self), *self.shape)}".encode())
        for start in range(0, len(self), HASHED_AT_ONCE):
            digest.update(self._bytes(slice(start, start + HASHED_AT_ONCE)).numpy().tobytes())
        return digest.hexdigest()

    def _bytes(self, rows: slice | Tensor) -> Tensor:
        files = self.files
        paths = [files.paths[row] for row in torch.arange(len(self))[rows].tolist()]
        transform = files.preprocessing.transform() if files.preprocessing else None

        def decode(path: str) -> Tensor:
            with files.opened(path) as stored:
                image = viewing.as_shown(stored, files.folder / path).convert(files.mode)
            pixels = np.atleast_3d(np.asarray(transform(image) if transform else image))
            return torch.from_numpy(pixels.transpose(2, 0, 1).copy())

        # Threads: Pillow lets them run side by side, and worker processes would need shared memory.
        with ThreadPoolExecutor(devices.cores()) as pool:
            return torch.stack(list(pool.map(decode, paths)))


def size_and_mode(path: Path) -> tuple[tuple[int, int], str]:
    """As it is shown. The mode is "L" or "RGB"."""
    # Given a path, Pillow maps a turned TIFF into memory with the wrong size.
    with _reading(path), path.open("rb") as file, Image.open(file) as stored:
        return viewing.as_shown(stored, path).size, "L" if stored.mode in GREY_MODES else "RGB"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable image ({one_line(error)}). Replace or remove it.") from None
