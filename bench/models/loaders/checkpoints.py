"""Reads PyTorch checkpoints without running any code in them, and loads their weights strictly."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.errors import InputError

# What torch.compile, DataParallel and training scripts put before the name of each weight.
WRAPPER_PREFIXES = ("_orig_mod.", "module.", "model.")
# The keys under which training scripts save a state dict.
NESTING_KEYS = ("state_dict", "last", "model_state_dict", "model", "net")
# The architecture sets these itself, and published checkpoints often leave them out.
OPTIONAL_BUFFERS = {"mu", "sigma", "mean", "std", "num_batches_tracked"}

_NUMPY_SCALAR = np.float64().__reduce__()[0]
# What may be unpickled besides tensors: training scripts save accuracies and arguments beside the weights.
_HARMLESS_GLOBALS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)),
]


class UnreadableError(Exception):
    """A file isn't a usable checkpoint. The message, such as "is empty", reads on from the file's name."""


def read(path: Path) -> Mapping[str, Any]:
    """The dict that a checkpoint holds, on the CPU. Raises `UnreadableError` for any other file, and runs no code."""
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise UnreadableError("is empty")
    # A failed download often leaves HTML in the checkpoint's place.
    byte_order_mark_and_spaces = b"\xef\xbb\xbf \t\r\n"
    if start.lstrip(byte_order_mark_and_spaces).startswith(b"<"):
        raise UnreadableError("is a web page (perhaps a download quota notice), not a checkpoint")
    try:
        # Besides tensors, only NumPy's scalars and argparse's arguments are allowed, which training scripts often save.
        with torch.serialization.safe_globals(_HARMLESS_GLOBALS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        # PyTorch's message says "GLOBAL" when it refuses a class or function.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UnreadableError("holds Python objects besides tensors, which are never loaded") from None
        raise UnreadableError("is cut short or damaged") from None
    if not isinstance(content, Mapping):
        raise UnreadableError("holds no state dict")
    return content


def weights_in(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """The state dict in a checkpoint's `content`, however deeply it is nested under keys such as "state_dict"."""
    for key in NESTING_KEYS:
        if isinstance(content.get(key), Mapping):
            return weights_in(content[key])
    return {key: value for key, value in content.items() if isinstance(value, Tensor)}


def without_prefixes(key: str) -> str:
    """A weight's name without the prefixes, such as "module.", that wrappers add, to match the bare model's."""
    # With no name expected, every such prefix comes off.
    return _name_in_model(key, expected={})


def load_into(model: nn.Module, content: Mapping[str, Any], path: Path) -> None:
    """Loads a checkpoint's `content` into `model`. It is refused, by its `path`, unless it fits the architecture."""
    expected = model.state_dict()
    weights = {_name_in_model(key, expected): value for key, value in weights_in(content).items()}
    _require_every_weight(model, weights, path)
    modules = dict(model.named_modules())
    for key in weights.keys() - expected.keys():
        # A weight that the model lacks is harmless if it belongs to a spare head. But a further layer inside one of the
        # model's own blocks shows a deeper architecture.
        block, _, _ = key.partition(".")
        layer, _, _ = key.rpartition(".")
        if block in modules and layer not in modules:
            raise InputError(f"{path} is for another architecture: the model has no place for {key!r}.")
    used = {key: weight for key, weight in weights.items() if key in expected}
    # Buffers that a checkpoint may leave out, such as the normalisation's, keep the model's own values.
    model.load_state_dict(expected | used)


def _require_every_weight(model: nn.Module, weights: Mapping[str, Tensor], path: Path) -> None:
    """Refuses the checkpoint at `path` if its `weights` lack one that `model` needs, or have one of another shape."""
    buffers = dict(model.named_buffers())
    for key, needed in model.state_dict().items():
        if key not in weights:
            _, _, own_name = key.rpartition(".")
            # The architecture sets buffers such as the input's mean itself, and published checkpoints often omit them.
            if key in buffers and own_name in OPTIONAL_BUFFERS:
                continue
            raise InputError(f"{path} lacks the weight {key!r}. Delete it to download it again.")
        found = weights[key]
        # A single number may be saved with shape () or (1,).
        are_scalars = found.numel() == needed.numel() == 1
        if found.shape != needed.shape and not are_scalars:
            raise InputError(
                f"{path} is for another architecture: {key!r} is {tuple(found.shape)}, not {tuple(needed.shape)}."
            )


def _name_in_model(key: str, expected: Mapping[str, Tensor]) -> str:
    """A checkpoint's name for a weight, with wrappers' prefixes taken off until the `expected` state dict has it."""
    while key not in expected and key.startswith(WRAPPER_PREFIXES):
        _, _, key = key.partition(".")
    # RobustBench wraps ImageNet's networks with a normalising layer, and so puts "model." before their weights' names.
    if key not in expected and f"model.{key}" in expected:
        return f"model.{key}"
    return key
