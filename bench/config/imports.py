"""Loads code named as FILE.py:name or package.module:name."""

import hashlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from attacks.faults import one_line
from bench.errors import PLUGIN_ERRORS, InputError, unknown
from bench.machine import crashes

_modules: dict[tuple[Path, bytes], ModuleType] = {}
_frozen: list[dict[Path, bytes]] = []


def load_attribute(reference: str) -> Any:
    """Runs the file or imports the module, as Python would."""
    place, _, name = reference.rpartition(":")
    is_file = place.endswith(".py")
    if is_file and not has_source(Path(place)):
        raise InputError(f"No such file: {place}.")
    # Cached bytecode would miss an edit to a helper that is made within the same second.
    writes_no_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        with crashes.step(f"importing {place}"):
            module = _run_file(Path(place)) if is_file else importlib.import_module(place)
    except PLUGIN_ERRORS as error:
        raise InputError(f"Can't import {place}: {one_line(error)}") from error
    finally:
        sys.dont_write_bytecode = writes_no_bytecode
    if not hasattr(module, name):
        raise unknown(f"name in {Path(place).name}:", name, [key for key in vars(module) if not key.startswith("_")])
    return getattr(module, name)


@contextmanager
def frozen(files: Mapping[Path, bytes] | None = None, rerun: bool = True) -> Iterator[None]:
    """Inside, each file is read and run once, so the code that runs is the code that is hashed, whatever is edited.

    A worker passes its coordinator's `files_run()`, to run the same code. Without `rerun`, a file that has been
    run before keeps its globals.
    """
    if rerun:
        _modules.clear()
    _frozen.append(dict(files or {}))
    try:
        yield
    finally:
        _frozen.pop()


def files_run() -> dict[Path, bytes]:
    return dict(_modules.keys())


def has_source(path: Path) -> bool:
    return any(path in sources for sources in _frozen) or path.is_file()


def read_source(path: Path) -> bytes:
    sources = _frozen[-1] if _frozen else {}
    if path not in sources:
        sources[path] = path.read_bytes()
    return sources[path]


def _run_file(path: Path) -> ModuleType:
    source = read_source(path)
    if (path, source) not in _modules:
        module = ModuleType("bench_plugin_" + hashlib.sha256(source).hexdigest()[:12])
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        _modules[path, source] = module
    return _modules[path, source]
