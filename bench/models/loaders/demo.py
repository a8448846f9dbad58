"""The demo's model: a small network, adversarially trained on the digits at first use."""

from pathlib import Path

import torch
from torch import nn

from bench.config.hashing.keys import key_of
from bench.data.sources import digits
from bench.errors import InputError, say
from bench.machine import devices
from bench.machine.files import cache_folder
from bench.models.training.checkpoint import Training, load_model
from bench.models.training.loop import train

TRAINING = Training(recipe="pgd", arch="small", epochs=20, batch_size=64, lr=0.05, eps=0.15, steps=5, augment=False)


def checkpoint() -> Path:
    """Where the demo model's weights are cached. The name changes with its training settings and images."""
    # The demo model is trained on PGD examples, so `sigma`, which only training on noise uses, can't change it.
    settings = TRAINING.model_dump(exclude={"sigma"})
    key = key_of(settings, digits("train").fingerprint)
    return cache_folder() / f"digits-cnn-{key[:8]}.safetensors"


def model() -> nn.Module:
    """The small digit classifier that lets the demo run with no download. It is trained first, unless it is cached."""
    path = checkpoint()
    if not path.exists():
        say(f"Training the demo model, once, into {path.parent}")
    try:
        # `train` returns at once if the file is complete, and resumes it if not. The caller may have gradients off.
        with devices.arithmetic(), torch.enable_grad():
            train(TRAINING, digits("train"), path, torch.device("cpu"), log=lambda line: None)
    except InputError:
        raise InputError(f"{path} is damaged. Delete it, and the demo model is trained again.") from None
    return load_model(path)
