"""The hashes that stores of format 1 were keyed by, to recognise their results. They must never change.

They miss much that `content` sees, so a match is no proof: the stored evidence is checked too.
"""

import hashlib
import io
import sys
import tokenize
import uuid
from typing import Any

from torch import Tensor, nn

from bench.experiment import imports
from bench.experiment.identity import source
from bench.experiment.identity.content import LIBRARIES, of_tensors
from bench.experiment.identity.keys import key_of
from bench.experiment.registry import parameters_of

_THIS_PROCESS = uuid.uuid4().hex


def sources_of(definition: Any) -> list[str] | None:
    """Hashes of the file that defines a class or function, and of those that it imports. None where there is none."""
    module = sys.modules.get(getattr(definition, "__module__", ""))
    files = source.files_of(vars(module)) if module else []
    return sorted(_of_tokens(imports.read_source(file)) for file in files) or None


def of_code(definition: Any) -> str:
    """Code with no file can't be recognised again, so it matches nothing from another process or definition."""
    if definition.__module__.split(".")[0] in LIBRARIES:
        return f"{definition.__module__}.{definition.__qualname__}"
    sources = sources_of(definition) or [_THIS_PROCESS, str(id(definition))]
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


def _of_tokens(text: bytes) -> str:
    kept = [
        (tokenize.tok_name[token.type], token.string.strip("\r\n"))
        for token in tokenize.tokenize(io.BytesIO(text).readline)
        if token.type not in (tokenize.COMMENT, tokenize.NL)
    ]
    return hashlib.sha256(repr(kept).encode()).hexdigest()


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str)
