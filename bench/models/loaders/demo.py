"""The demo's model: a small network, adversarially trained on the digits, whose weights ship with the package.

`python -m bench.models.loaders.demo` makes those weights again. Another CPU rounds otherwise, and so gives others.
"""

import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from bench.config.hashing.keys import key_of
from bench.data.sources import digits
from bench.errors import InputError
from bench.machine import devices
from bench.machine.files import cache_folder
from bench.models.training.checkpoint import Checkpoint, Training, load_model, read
from bench.models.training.loop import train

TRAINING = Training(recipe="pgd", arch="small", epochs=20, batch_size=64, lr=0.05, eps=0.15, steps=5, augment=False)
SHIPPED = Path(__file__).with_name("digits-cnn.safetensors")


def checkpoint() -> Path:
    """The file of the demo model's weights: the shipped one, unless the user's cache has a fully trained one.

    The cached one comes first, because the results that were measured on it can't be resumed or verified without it.
    """
    cached = cached_checkpoint()
    with suppress(InputError):  # the file is missing or damaged
        if read(cached).header.epochs_done == TRAINING.epochs:
            return cached
    return SHIPPED


def cached_checkpoint() -> Path:
    """Where a locally trained demo model would be. The name follows from its training settings and images."""
    # The demo model is trained on PGD examples, so `sigma`, which only training on noise uses, can't change it.
    settings = TRAINING.model_dump(exclude={"sigma"})
    key = key_of(settings, digits("train").fingerprint)
    return cache_folder() / f"digits-cnn-{key[:8]}.safetensors"


def model() -> nn.Module:
    """The small digit classifier that lets the demo run with no download."""
    return load_model(checkpoint())


def make_weights(path: Path) -> None:
    """Trains the demo's model on the CPU, and saves it at `path` without the momentum, which would double its size."""
    with tempfile.TemporaryDirectory() as folder, devices.arithmetic():
        whole = Path(folder, path.name)
        train(TRAINING, digits("train"), whole, torch.device("cpu"))
        trained = read(whole)
        weights = {name: tensor for name, tensor in trained.tensors.items() if name.startswith("model.")}
        Checkpoint(trained.header, weights).save(path)


if __name__ == "__main__":
    make_weights(SHIPPED)
