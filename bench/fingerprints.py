"""Hashes of the things that decide a result: tensors, networks and code."""

import hashlib
import uuid
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bench import imports
from bench.keys import key_of
from bench.registry import parameters_of

# Their layers are told apart by class name and settings alone.
LIBRARIES = {"torch", "torchvision", "timm", "robustbench", "geotorch", "builtins"}
_THIS_PROCESS = uuid.uuid4().hex


def of_tensors(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def of_code(definition: Any) -> str:
    """Code with no file can't be recognised again, so it matches nothing from another process or definition."""
    if definition.__module__.split(".")[0] in LIBRARIES:
        return f"{definition.__module__}.{definition.__qualname__}"
    sources = imports.sources_of(definition) or [_THIS_PROCESS, str(id(definition))]
    return key_of(getattr(definition, "__qualname__", ""), sources)


def of_instance(instance: object) -> str:
    """A defence or an attack: its code and its parameters."""
    tensors = {name: value for name, value in getattr(instance, "__dict__", {}).items() if isinstance(value, Tensor)}
    return key_of([of_code(kind) for kind in type(instance).__mro__], parameters_of(instance), of_tensors(tensors))


def of_network(network: nn.Module) -> str:
    tensors: dict[str, Tensor] = dict(network.named_parameters()) | dict(network.named_buffers())
    code = {kind: of_code(kind) for kind in {type(module) for module in network.modules()}}
    layers = []
    for path, module in network.named_modules():
        public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        tensors |= {f"{path}.{name}": value for name, value in public.items() if isinstance(value, Tensor)}
        settings = {name: value for name, value in public.items() if _is_plain(value)}
        layers.append((path, code[type(module)], settings))
    return key_of(layers, of_tensors(tensors))


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str)
