"""Keeps the module paths and names of earlier releases working. Each has a `table` of them."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from bench.released import table as v0_1
from bench.released.v0_2 import table as v0_2

MOVED, RENAMED, MEMBERS = v0_1.MOVED | v0_2.MOVED, v0_1.RENAMED | v0_2.RENAMED, v0_2.MEMBERS
NOW_PACKAGES = ("attacks.search", "bench.cli", "bench.fitting", "bench.store")
"""Modules whose name a package has taken."""
_STILL_THERE = {
    *NOW_PACKAGES,
    *({name.rpartition(".")[0] for name in RENAMED} - MOVED.keys()),
    *(name.rsplit(".", 2)[0] for name in MEMBERS),
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _STILL_THERE and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithReleasedNames(name, spec.origin)
            return spec
        if name in MOVED:
            return ModuleSpec(name, _AliasLoader(), is_package=any(other.startswith(f"{name}.") for other in MOVED))
        return None


def _look_up(module: str, name: str) -> Any:
    """Only when it is asked for, so that nobody waits for the adapters' imports."""
    if f"{module}.{name}" in RENAMED:
        return pkgutil.resolve_name(RENAMED[f"{module}.{name}"])
    is_submodule = module in NOW_PACKAGES and name.isidentifier() and find_spec(f"{module}.{name}")
    if not name.startswith("__") and not is_submodule:
        for home in _homes(module):
            if hasattr(home, name):
                return getattr(home, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _homes(module: str) -> list[ModuleType]:
    return [importlib.import_module(home) for home in MOVED.get(module, ())]


def _renamed_in(module: str) -> list[str]:
    return [name for place, _, name in (old.rpartition(".") for old in RENAMED) if place == module]


class _WithReleasedNames(SourceFileLoader):
    """Loads a module that is still there, and gives it back the names and members that it has lost."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, module.__name__)
        for old, new in MEMBERS.items():
            place, owner, member = old.rsplit(".", 2)
            if place == module.__name__:
                setattr(getattr(module, owner), member, _Member(new))


@dataclass(frozen=True)
class _Member:
    stand_in: str

    def __get__(self, instance: object, owner: type) -> Any:
        return pkgutil.resolve_name(self.stand_in).__get__(instance, owner)


class _Alias(ModuleType):
    """Reads and writes go to the modules that hold its names now, so that patching it has its effect."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        return _look_up(self.__name__, name)

    def __dir__(self) -> list[str]:
        return [*_renamed_in(self.__name__), *(name for home in _homes(self.__name__) for name in dir(home))]

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name.startswith("__") or f"{self.__name__}.{name}" in RENAMED.keys() | MOVED.keys()
        if home := None if is_own else next((home for home in _homes(self.__name__) if hasattr(home, name)), None):
            setattr(home, name, value)
        else:
            super().__setattr__(name, value)


class _AliasLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        homes = _homes(module.__name__)
        if len(homes) == 1 and not _renamed_in(module.__name__) and not hasattr(module, "__path__"):
            sys.modules[module.__name__] = homes[0]  # the very same module
