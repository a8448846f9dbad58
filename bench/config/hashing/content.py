"""Hashes a model, a defence or an attack by all that it holds: tensors, attributes, closures, hooks and code.

Users' code counts by its source. Ours counts by its name and `version`, and a library's by its name alone.
"""

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import io
import logging
import os
import random
import re
import sys
import threading
import uuid
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.config.hashing import source
from bench.config.hashing.keys import key_of

LIBRARIES = {"torch", "torchvision", "timm", "robustbench", "geotorch", "builtins"}
# Their state says where, when or how often something ran, not what it computes.
OPAQUE = (
    *(io.IOBase, logging.Logger, threading.Thread, threading.Event, weakref.ref, type(os.environ)),
    *(random.Random, np.random.Generator, np.random.RandomState, torch.Generator, torch.device),
)
# A scheduler sets these anew for every job.
JOB_VARIABLES = ("SLURM_", "CUDA_", "OMP_")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}


def of_tensors(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def of_weights(network: nn.Module) -> str:
    # The state dict too, as quantised weights are neither parameters nor buffers.
    return of_object(dict(network.state_dict()) | dict(network.named_buffers()))


def of_code(definition: object) -> str:
    """The users' source files behind a function, a class or an instance. Unlike its state, they don't change in use."""
    while isinstance(definition, functools.partial):
        definition = definition.func
    kind = definition if isinstance(definition, type) else type(definition)
    names = [definition.__module__] if isinstance(definition, FunctionType) else [c.__module__ for c in kind.__mro__]
    hasher = _Hasher(definition)
    modules = [sys.modules[name] for name in names if name in sys.modules and not hasher.is_library(name)]
    return key_of(sorted({digest for module in modules for digest in source.of_module(vars(module))}))


def of_object(value: object, *, environment: bool = False) -> str:
    """With the globals that its code uses. `environment` adds the variables that its code names."""
    return _Hasher(value, follows_globals=True, follows_environment=environment).digest(value)


def of_state(value: object, owner: object = None, ignoring: Iterable[object] = ()) -> str:
    """For an object that `owner`'s code made during the run. Globals are left out, as they may have been counting."""
    hasher = _Hasher(value if owner is None else owner)
    hasher.seen = {id(each): (each, "ignored") for each in ignoring}
    return hasher.digest(value)


def is_ours(value: object) -> bool:
    """Whether a function, a class or an instance is built in."""
    return _package_of(value) in source.OUR_PACKAGES


def version_of(kind: type) -> list[int]:
    """The versions of the built-in classes that `kind` is made from."""
    return [vars(base)["version"] for base in kind.__mro__ if is_ours(base) and "version" in vars(base)]


def _package_of(value: object) -> str:
    definition = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
    return (definition.__module__ or "").partition(".")[0]


class _Hasher:
    def __init__(self, root: object, follows_globals: bool = False, follows_environment: bool = False) -> None:
        self.root = root
        self.follows_globals = follows_globals
        self.follows_environment = follows_environment
        # Each object is kept beside its hash, so that no other can take its id.
        self.seen: dict[int, tuple[object, str]] = {}
        home = source.file_of(getattr(sys.modules.get(type(root).__module__), "__dict__", {}))
        self.project_folders = [home.parent, Path.cwd()] if home else [Path.cwd()]

    def digest(self, value: object) -> str:
        try:
            return key_of(self.of(value))
        except RecursionError:
            return uuid.uuid4().hex  # too deep to know, so it matches nothing

    def is_library(self, module: str | None) -> bool:
        """An installed plugin's own package is no library."""
        package = (module or "").partition(".")[0]
        if package in LIBRARIES or package in source.OUR_PACKAGES:
            return True
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        installed = not source.INSTALL_FOLDERS.isdisjoint(Path(file).parts)
        standard = package in sys.stdlib_module_names and (not file or Path(file).is_relative_to(sys.base_prefix))
        return standard or (installed and package != _package_of(self.root))

    def of(self, value: object) -> object:
        """A JSON value that stands for `value`."""
        if isinstance(value, enum.Enum):
            return [type(value).__qualname__, value.name, self.of(value.value)]
        if value is None or isinstance(value, int | float | complex | torch.dtype):
            return repr(value)
        if isinstance(value, str | PurePath):
            return ["text", self._portable(str(value))]
        if isinstance(value, nn.Module) and is_ours(value):
            value = getattr(value, "stands_for", value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, "cycle"
            self.seen[id(value)] = value, key_of(self._parts(value))
        return self.seen[id(value)][1]

    def _portable(self, text: str) -> str:
        """A path inside the project is the same path after the project moves."""
        for folder in self.project_folders:
            if text == str(folder) or text.startswith(f"{folder}/"):
                return text.removeprefix(str(folder))
        return text

    def _parts(self, value: Any) -> object:
        match value:
            case _ if isinstance(value, OPAQUE):
                return "opaque"
            case Tensor():
                return self._tensor(value)
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
            case bytes() | bytearray():
                return hashlib.sha256(value).hexdigest()
            case type():
                return self._class(value)
            case FunctionType():
                return self._function(value)
            case BuiltinFunctionType():
                return [value.__qualname__, self.of(value.__self__)]
            case MethodType():
                return [self.of(value.__func__), self.of(value.__self__)]
            case ModuleType():
                return value.__name__ if self.is_library(value.__name__) else source.of_module(vars(value))
            case functools.partial():
                return self.of([value.func, value.args, value.keywords])
            case property():
                return self.of(value.fget)
            case functools.cached_property():
                return self.of(value.func)
            case staticmethod() | classmethod():
                return self.of(value.__func__)
            case nn.Module():
                return self._layer(value)
        return [self.of(type(value)), self._items(value), self.of_attributes(self._attributes(value))]

    def of_attributes(self, attributes: Mapping[str, object]) -> object:
        return {str(name): self.of(attributes[name]) for name in sorted(attributes, key=str)}

    def _items(self, value: Any) -> object:
        if isinstance(value, dict):
            return sorted(key_of(self.of(key), self.of(item)) for key, item in value.items())
        if isinstance(value, set | frozenset):
            return sorted(key_of(self.of(item)) for item in value)
        if isinstance(value, list | tuple | np.ndarray):
            return [self.of(item) for item in value]
        if not hasattr(value, "__dict__") or isinstance(value, torch.ScriptObject):
            # It keeps its state in C or in slots. Where even pickle can't get at that, only the probe sees it.
            with contextlib.suppress(Exception):
                if isinstance(value, torch.ScriptObject):
                    return self.of(value.__getstate__())
                _, *state = value.__reduce_ex__(2)
                return self.of([list(part) if hasattr(part, "__next__") else part for part in state])
        return None

    def _attributes(self, value: object) -> dict[str, object]:
        held = getattr(value, "__dict__", {})
        attributes = {name: item for name, item in held.items() if name == "__wrapped__" or not _is_special(name)}
        if is_ours(value):
            # So that a new parameter, at its default, leaves stored results valid.
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            unhashed = [field.name for field in fields if attributes.get(field.name) == field.default]
            for name in (*unhashed, *getattr(value, "unhashed", ())):
                attributes.pop(name, None)
        return attributes

    def _tensor(self, tensor: Tensor) -> object:
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            return "no values"
        if hasattr(tensor, "__tensor_flatten__"):
            return self.of_attributes(vars(tensor))
        return of_tensors({"": tensor.dequantize() if tensor.is_quantized else tensor.to_dense()})

    def _layer(self, layer: nn.Module) -> object:
        if isinstance(layer, torch.jit.ScriptModule | torch.fx.GraphModule):
            graph = str(layer.inlined_graph) if hasattr(layer, "inlined_graph") else getattr(layer, "code", "")
            # Without source locations, and the numbers that TorchScript adds to names.
            graph = re.sub(r"#.*|___torch_mangle_\d+\.", "", graph)
            return [graph, self.of(dict(layer.state_dict())), self.of(list(layer.named_children()))]
        if "_orig_mod" in layer._modules:
            return self.of(layer._modules["_orig_mod"])  # torch.compile's wrapper
        attributes = {name: item for name, item in self._attributes(layer).items() if name not in _MODULE_BOOKKEEPING}
        hooks = [list(getattr(layer, name).values()) for name in HOOKS]
        return [
            self.of(type(layer)),
            self.of_attributes(attributes),
            self.of(list(layer._modules.items())),
            self.of(hooks),
        ]

    def _class(self, kind: type) -> object:
        if self.is_library(kind.__module__) or issubclass(kind, enum.Enum):
            # Without its module, which an upgrade may rename.
            return [_package_of(kind), kind.__qualname__, version_of(kind)]
        # Python adds special names of its own, such as a dataclass's methods, and they differ between its versions.
        written = {
            name: item
            for name, item in vars(kind).items()
            if not _is_special(name) or (isinstance(item, FunctionType) and self._is_written_by_user(item))
        }
        for name in getattr(kind, "_fields", ()):  # so do a named tuple's accessors
            written.pop(name, None)
        return [kind.__qualname__, self.of(kind.__bases__), self.of_attributes(written)]

    def _is_written_by_user(self, function: FunctionType) -> bool:
        inner = getattr(function, "__wrapped__", function)
        generated = isinstance(inner, FunctionType) and inner.__code__.co_qualname.startswith("__create_fn__")
        return not generated and not self.is_library(getattr(inner, "__globals__", {}).get("__name__"))

    def _function(self, function: FunctionType) -> object:
        code = function.__code__
        namespace = function.__globals__
        if self.is_library(namespace.get("__name__")) and hasattr(function, "__wrapped__"):
            return self.of(function.__wrapped__)
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet assigned
                closure[name] = cell.cell_contents
        if self.is_library(namespace.get("__name__")):
            return [code.co_qualname, self.of_attributes(closure)]
        return [
            code.co_qualname,
            source.of_module(namespace),
            source.of_function(code, namespace),
            self.of([function.__defaults__, function.__kwdefaults__, self._attributes(function)]),
            self.of_attributes(closure),
            self.of_attributes(_globals_used(function, self)) if self.follows_globals else None,
            _variables_named(function) if self.follows_environment else None,
        ]


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _globals_used(function: FunctionType, hasher: _Hasher) -> dict[str, object]:
    codes = list(source.nested(function.__code__))
    namespace = function.__globals__
    loaded = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    used = {name: namespace[name] for name in loaded if name in namespace and not _is_special(name)}
    attributes = {name for code in codes for name in code.co_names if not _is_special(name)}
    for name, value in list(used.items()):
        if isinstance(value, ModuleType) and not hasher.is_library(value.__name__):
            used |= {f"{name}.{attribute}": vars(value)[attribute] for attribute in attributes & vars(value).keys()}
    return {name: value for name, value in used.items() if not _is_absolute_path(value)}


def _variables_named(function: FunctionType) -> dict[str, str]:
    texts = {text for code in source.nested(function.__code__) for text in code.co_consts if isinstance(text, str)}
    named = {name: value for name, value in os.environ.items() if name in texts and not name.startswith(JOB_VARIABLES)}
    return {name: value for name, value in named.items() if not _is_absolute_path(value)}


def _is_absolute_path(value: object) -> bool:
    """Where a file lies decides nothing. What is read from it shows in the fit, the defended model or the probe."""
    return isinstance(value, str | PurePath) and str(value).startswith("/")
