"""Keeps the module paths and names of release 0.1 working. `table` lists them; our own code uses none."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from bench.released.table import MOVED, RENAMED


def install() -> None:
    sys.meta_path.append(_Finder())
    for name in ("bench.cli", "bench.store"):  # these two modules became packages
        vars(importlib.import_module(name))["__getattr__"] = lambda attribute, name=name: _look_up(name, attribute)


def _look_up(module: str, attribute: str) -> Any:
    if target := RENAMED.get(f"{module}.{attribute}"):
        place, _, name = target.partition(":")
        return getattr(importlib.import_module(place), name)
    # A submodule's name is never a released attribute, and asking for it mustn't import the others.
    if not attribute.startswith("__") and not _is_submodule(module, attribute):
        for place in MOVED[module]:
            if hasattr(found := importlib.import_module(place), attribute):
                return getattr(found, attribute)
    raise AttributeError(f"module {module!r} has no attribute {attribute!r}")


def _is_submodule(module: str, attribute: str) -> bool:
    return module in ("bench.cli", "bench.store") and find_spec(f"{module}.{attribute}") is not None


class _Forwarder(ModuleType):
    """Reads and writes each name where it lives now, so that patching a constant still has its effect."""

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "__all__":
            homes = [vars(importlib.import_module(place)) for place in MOVED[self.__name__]]
            renamed = [name.rpartition(".")[2] for name in RENAMED if name.rpartition(".")[0] == self.__name__]
            return sorted({name for names in (*homes, renamed) for name in names if not name.startswith("_")})
        return _look_up(self.__name__, attribute)

    def __setattr__(self, attribute: str, value: object) -> None:
        homes = [] if attribute.startswith("__") else map(importlib.import_module, MOVED[self.__name__])
        if home := next((home for home in homes if hasattr(home, attribute)), None):
            setattr(home, attribute, value)
        else:
            super().__setattr__(attribute, value)


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in MOVED)
        return ModuleSpec(name, self, is_package=is_package) if name in MOVED else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Forwarder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
