"""Gives each of a user's files the modules beside it, as it would have them as a script.

Python keeps one module for each name, but two repositories may each have a `utils.py`, or an `attacks/` like ours. So
a module whose name is taken is loaded under an alias, which the files beside it get when they ask for that name.
"""

import builtins
import hashlib
import importlib
import importlib.util
import multiprocessing
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from bench.package import ROOT

OUR_PACKAGES = ("attacks", "bench", "defenses", "reports")
INSTALL_FOLDERS = {"site-packages", "dist-packages"}

Namespace = Mapping[str, Any]
"""A module's globals."""

_ALIAS_SUFFIX = re.compile(r"_from_[0-9a-f]{10}")
_locations: dict[str, Path] = {}
"""The file, or the package's folder, that each alias stands for."""
_plain_import = builtins.__import__
_plain_import_module = importlib.import_module


def alias_for(name: str, location: Path) -> str:
    """A name for the module at `location` that no other has, and under which a spawned process can import it too."""
    alias = f"{name}_from_{hashlib.sha256(bytes(location)).hexdigest()[:10]}"
    _locations[alias] = location
    return alias


def without_aliases(text: str) -> str:
    """`text` with each alias turned back into its module's own name, which doesn't depend on where the module lies."""
    return _ALIAS_SUFFIX.sub("", text)


def import_root(namespace: Namespace) -> Path:
    """The folder from which the module with these globals was imported."""
    package = namespace.get("__package__")
    return Path(namespace["__file__"]).absolute().parents[len(package.split(".")) if package else 0]


def holds_our_packages(folder: Path) -> bool:
    """Whether `folder` has a copy of defense-bench, so that an `attacks` in it is no user's."""
    return (folder / "bench" / "package.py").is_file()


@contextmanager
def as_scripts() -> Iterator[None]:
    """Inside it, users' files import the modules beside them, and see an empty command line."""
    # Multiprocessing hands these settings to each process that it spawns, before the function that is to run there.
    settings = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    before = builtins.__import__, importlib.import_module, sys.argv
    is_outermost = __name__ not in settings
    settings[__name__] = _Inheritance(_locations)
    sys.argv = sys.argv[:1]
    try:
        yield
    finally:
        builtins.__import__, importlib.import_module, sys.argv = before
        if is_outermost:
            del settings[__name__]


class _Inheritance:
    """Puts the aliases into effect: in this process, and in any other that unpickles it."""

    def __init__(self, locations: Mapping[str, Path]) -> None:
        """Learns of the aliases in `locations`, and has all imports go through this module."""
        _locations.update(locations)
        builtins.__import__ = _import
        importlib.import_module = _import_module
        if _AliasFinder not in sys.meta_path:
            sys.meta_path.append(_AliasFinder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Hands on the aliases that are known by now."""
        return _Inheritance, (_locations,)


class _AliasFinder:
    """Python's way to the module that an alias stands for."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """How to load the module with the alias `name`. None for any other name."""
        location = _locations.get(name)
        if location is None:
            return None
        file = location / "__init__.py" if location.is_dir() else location
        if file.is_file():
            return importlib.util.spec_from_file_location(name, file)
        spec = ModuleSpec(name, None)  # a package with no __init__.py
        spec.submodule_search_locations = [str(location)]
        return spec


def _import(
    name: str, globals: Namespace | None = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """Python's `__import__`, except that a user's file gets its own module of that name."""
    # Pickle passes no globals, or from C a list. An import statement does neither.
    if globals is None or fromlist == []:
        return _import_for_pickle(name, fromlist, level, globals)
    if level == 0 and _is_users(globals):
        name = _name_meant(name, globals, fromlist)
    return _plain_import(name, globals, locals, fromlist, level)


def _import_module(name: str, package: str | None = None) -> ModuleType:
    """`importlib.import_module`, except that a user's file gets its own module of that name."""
    caller = sys._getframe(1).f_globals
    if _is_users(caller):
        if name.startswith("."):
            package = package and _name_meant(package, caller)
        else:
            name = _name_meant(name, caller)
    return _plain_import_module(name, package)


def _import_for_pickle(name: str, fromlist: Any, level: int, globals: Namespace | None) -> ModuleType:
    """Imports the module in which a pickle says that its class lies, as the file that is loading it would."""
    user = _nearest_user(sys._getframe(2))
    if user and level == 0:
        # A class that was pickled by running the file as a script is said to lie in `__main__`.
        own_name = user["__name__"] if name == "__main__" else _name_meant(name, user, fromlist)
        if own_name != name:
            module = _plain_import(own_name, globals, None, fromlist, level)
            if not fromlist:
                _lend(name, sys.modules[own_name])
            return module
    return _plain_import(name, globals, None, fromlist, level)


def _lend(name: str, module: ModuleType) -> None:
    """Lets pickle find one class of `module` under `name` in `sys.modules`, which then goes back to how it was."""
    owner = sys.modules.get(name)

    def give_back_and_get(attribute: str) -> Any:
        """Gives the class that pickle asks for."""
        if attribute.startswith("__"):  # the import system's own questions
            return getattr(module, attribute)
        if owner is None:
            del sys.modules[name]
        else:
            sys.modules[name] = owner
        return getattr(module if hasattr(module, attribute) else owner or module, attribute)

    stand_in = ModuleType(name)
    vars(stand_in)["__getattr__"] = give_back_and_get
    sys.modules[name] = stand_in


def _nearest_user(frame: FrameType | None) -> Namespace | None:
    """The globals of the user's file that called into a library. None if that call was ours."""
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] not in OUR_PACKAGES:
        if _is_users(frame.f_globals):
            return frame.f_globals
        frame = frame.f_back
    return None


def _is_users(namespace: Namespace) -> bool:
    """Whether these are the globals of a user's file."""
    file = namespace.get("__file__")
    return isinstance(file, str) and not _is_library(file) and not _is_ours(file)


def is_users(path: str) -> bool:
    """Whether a file of code is a user's own: not Python's, not an installed package's and not ours."""
    return not (path.startswith("<frozen") or _is_library(path) or _is_ours(path))


@cache
def _is_library(path: str) -> bool:
    """Whether a file or folder is Python's own, or an installed package's."""
    is_installed = not INSTALL_FOLDERS.isdisjoint(Path(path).parts)
    return is_installed or Path(path).is_relative_to(Path(sys.base_prefix, "lib"))


@cache
def _is_ours(path: str) -> bool:
    """Whether a file or folder belongs to one of our packages."""
    return any(Path(path).is_relative_to(ROOT / package) for package in OUR_PACKAGES)


def _name_meant(name: str, importer: Namespace, fromlist: Sequence[str] | None = None) -> str:
    """The name of the module that a user's file means by `from name import fromlist`: an alias, or else `name`."""
    own_name = _own_name(name, importer)
    # A repository with its own `defenses/` can still use our `defenses.base`.
    if own_name != name and name.partition(".")[0] in OUR_PACKAGES and not _provides(own_name, fromlist or ()):
        return name
    return own_name


def _own_name(name: str, importer: Namespace) -> str:
    """`name` with an alias for its first part, if that is a module beside the `importer` and its name is taken."""
    top_level, dot, rest = name.partition(".")
    if top_level in sys.stdlib_module_names or top_level in ("bench", "__main__") or top_level in _locations:
        return name
    usual = _location_of(getattr(sys.modules.get(top_level), "__spec__", None) or PathFinder.find_spec(top_level))
    is_library = usual is not None and _is_library(str(usual)) and top_level not in OUR_PACKAGES
    root = import_root(importer)
    folders = [root] if is_library else [root, *_folders_around(root)]
    if top_level in OUR_PACKAGES:
        folders = [folder for folder in folders if not holds_our_packages(folder)]
    specs = (PathFinder.find_spec(top_level, [str(folder)]) for folder in folders)
    own = _location_of(next(filter(None, specs), None))
    # A file may be named after the library that it imports.
    if own is None or own == usual or own == Path(importer["__file__"]):
        return name
    # As in a script, a mere folder, such as one of logs, hides no library. A compiled module can't change its name.
    is_package = (own / "__init__.py").is_file()
    if own.suffix == ".py" or is_package or (own.is_dir() and not is_library):
        return alias_for(top_level, own) + dot + rest
    return name


def _folders_around(root: Path) -> list[Path]:
    """The folders on the import path that belong with `root`: those above or below it, and the working folder."""
    folders = [Path(entry).resolve() for entry in sys.path if not _is_library(str(entry))]
    return [each for each in folders if each.is_relative_to(root) or root.is_relative_to(each) or each == Path.cwd()]


def _location_of(spec: ModuleSpec | None) -> Path | None:
    """A module's file, or a package's folder."""
    if spec is None:
        return None
    location = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(location).resolve() if location else None


def _provides(name: str, fromlist: Sequence[str]) -> bool:
    """Whether there is a module `name` with all the names in `fromlist`."""
    try:
        module = _plain_import(name, {}, None, fromlist or ["__name__"])
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # one of its own imports failed
            raise
        return False
    return all(each == "*" or hasattr(module, each) for each in fromlist)
