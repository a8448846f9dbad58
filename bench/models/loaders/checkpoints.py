"""Reads PyTorch checkpoints without running them, and loads them strictly."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.errors import InputError

WRAPPER_PREFIXES = ("_orig_mod.", "module.", "model.")
NESTING_KEYS = ("state_dict", "last", "model_state_dict", "model", "net")
# The architecture sets these itself, and published checkpoints often leave them out.
OPTIONAL_BUFFERS = {"mu", "sigma", "mean", "std", "num_batches_tracked"}

# Training scripts save accuracies and arguments beside the weights.
_SCALAR = np.float64().__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)),
]


class UnreadableError(Exception):
    """Says what the file is instead."""


def read(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise UnreadableError("is empty")
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise UnreadableError("is a web page (perhaps a download quota notice), not a checkpoint")
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UnreadableError("holds Python objects besides tensors, which are never loaded") from None
        raise UnreadableError("is cut short or damaged") from None
    if not isinstance(content, Mapping):
        raise UnreadableError("holds no state dict")
    return content


def weights_in(content: Mapping[str, Any]) -> dict[str, Tensor]:
    while nested := [content[key] for key in NESTING_KEYS if isinstance(content.get(key), Mapping)]:
        content = nested[0]
    return {key: value for key, value in content.items() if isinstance(value, Tensor)}


def without_prefixes(key: str) -> str:
    return _unwrap(key, {})


def load_into(model: nn.Module, content: Mapping[str, Any], path: Path) -> None:
    expected = model.state_dict()
    weights = {_unwrap(key, expected): value for key, value in weights_in(content).items()}
    buffers = dict(model.named_buffers())
    for key, tensor in expected.items():
        if key not in weights:
            if key in buffers and key.rpartition(".")[2] in OPTIONAL_BUFFERS:
                continue
            raise InputError(f"{path} lacks the weight {key!r}. Delete it to download it again.")
        if weights[key].shape != tensor.shape and not weights[key].numel() == tensor.numel() == 1:
            found = tuple(weights[key].shape)
            needed = tuple(tensor.shape)
            raise InputError(f"{path} is for another architecture: {key!r} is {found}, not {needed}.")
    modules = dict(model.named_modules())
    for key in weights.keys() - expected.keys():
        # Spare heads are harmless; a further layer inside one of the model's own blocks is not.
        if key.partition(".")[0] in modules and key.rpartition(".")[0] not in modules:
            raise InputError(f"{path} is for another architecture: the model has no place for {key!r}.")
    model.load_state_dict(expected | {key: weights[key] for key in expected.keys() & weights.keys()})


def _unwrap(key: str, expected: Mapping[str, Tensor]) -> str:
    while key not in expected and key.startswith(WRAPPER_PREFIXES):
        key = key.partition(".")[2]
    # The zoo puts ImageNet's networks beside a normalising layer, as `model`.
    return f"model.{key}" if key not in expected and f"model.{key}" in expected else key
