"""Clean images kept in a results folder: those of a bundle, and those that were passed to `bench.compare`."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from bench.data.split import Split
from bench.machine.files import write_atomically
from bench.store.manifest import ModelFacts
from bench.store.store import Store


def place_of(test_hash: str) -> str:
    """Where a results folder keeps the first images of the test set with this hash, in the order of evaluation."""
    return f"images/{test_hash[:12]}.npz"


def keep(store: Store, facts: ModelFacts, test: Split) -> None:
    """Stores test images that no file of the user's holds, so that their adversarial examples can be rebuilt."""
    file = store.root / place_of(facts.data)
    if not file.exists():
        write_atomically(file, to_bytes({"images": test}))


def to_bytes(splits: Mapping[str, Split]) -> bytes:
    """An .npz file with the pixels of each split under its name, and the `labels` that they share."""
    arrays = {name: split.pixels.numpy() for name, split in splits.items()}
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, labels=next(iter(splits.values())).labels.numpy(), **arrays)
    return file.getvalue()


def read(file: Path, name: str = "images") -> Split:
    """The split that `to_bytes` stored under `name`."""
    with np.load(file) as arrays:
        return Split(torch.from_numpy(arrays[name]), torch.from_numpy(arrays["labels"]))
