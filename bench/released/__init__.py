"""Keeps the module paths and names of release 0.1 working. `table` lists them; our own code uses none."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from bench.released.table import MOVED, RENAMED

NOW_PACKAGES = ("bench.cli", "bench.store")


def install() -> None:
    sys.meta_path.append(_Finder())
    for name in NOW_PACKAGES:
        _forward(importlib.import_module(name))


def _forward(package: ModuleType) -> None:
    """Lets a package stand for the module whose name it took. Lazily, so that --help stays quick."""

    def look_up(attribute: str) -> object:
        if not attribute.startswith("__") and find_spec(f"{package.__name__}.{attribute}") is None:
            return getattr(importlib.import_module(MOVED[package.__name__][0]), attribute)
        raise AttributeError(f"module {package.__name__!r} has no attribute {attribute!r}")

    vars(package)["__getattr__"] = look_up


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in MOVED)
        return ModuleSpec(name, self, is_package=is_package) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        homes = [importlib.import_module(place) for place in MOVED[module.__name__]]
        renamed = {old: new for old, new in RENAMED.items() if old.rpartition(".")[0] == module.__name__}
        if len(homes) == 1 and not renamed and not hasattr(module, "__path__"):
            sys.modules[module.__name__] = homes[0]  # the very same module, so that patching it has its effect
            return
        for home in reversed(homes):
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("_")})
        for old, new in renamed.items():
            place, _, name = new.partition(":")
            setattr(module, old.rpartition(".")[2], getattr(importlib.import_module(place), name))
