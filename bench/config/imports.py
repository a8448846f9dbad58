"""Loads users' code that is named as FILE.py:name or package.module:name."""

import hashlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from attacks.faults import one_line
from bench.config import script_imports, secrets
from bench.errors import PLUGIN_ERRORS, InputError, unknown_name_error
from bench.machine import crashes

_modules: dict[tuple[Path, bytes], ModuleType] = {}
"""The users' files that have been run, by their path and their source at the time."""
_snapshots: list[dict[Path, bytes]] = []
"""For each open `frozen` block, the innermost last: the source of each file as it was first read there."""


def load_attribute(reference: str) -> Any:
    """Imports the class or model that `FILE.py:name` or `package.module:name` refers to, or raises InputError."""
    location, _, name = reference.rpartition(":")
    is_file = location.endswith(".py")
    if is_file and not has_source(Path(location)):
        raise InputError(f"No such file: {location}.")
    try:
        # The step is named so that, if the import kills the process, the error can blame this file.
        with _without_bytecode_cache(), script_imports.as_scripts(), crashes.step(f"importing {location}"):
            module = _run_file(Path(location)) if is_file else importlib.import_module(location)
    except PLUGIN_ERRORS as error:
        raise InputError(f"Can't import {location}: {one_line(error)}") from error
    if not hasattr(module, name):
        public_names = [key for key in vars(module) if not key.startswith("_")]
        raise unknown_name_error(f"name in {Path(location).name}:", name, public_names)
    return getattr(module, name)


@contextmanager
def frozen(files: Mapping[Path, bytes] | None = None, rerun: bool = True) -> Iterator[None]:
    """Reads and runs each user's file only once inside the block, so the code that runs is the code that is hashed.

    There each file also imports the modules beside it, and sees no arguments. The variables that it reads are noted.

    Args:
        files: Sources to use in place of what is on disk. A worker passes the main process's `files_run()`.
        rerun: Whether files that were run before the block are run again. Otherwise they keep their globals.
    """
    if rerun:
        _modules.clear()  # the cache of the files that have been run
    # `read_source` serves files from this dict, and adds each new one to it.
    _snapshots.append(dict(files or {}))
    try:
        with script_imports.as_scripts(), secrets.noting_variables():
            yield
    finally:
        _snapshots.pop()


def files_run() -> dict[Path, bytes]:
    """The source of each file that has been run for a `FILE.py:name`, so that workers can run the very same code."""
    return dict(_modules.keys())  # each key is a pair of a path and its source


def has_source(path: Path) -> bool:
    """Whether a user's Python file can be read, to run or hash it.

    A run keeps each file's content in `_snapshots` when it first reads it, so one that is deleted later still counts.
    """
    return any(path in snapshot for snapshot in _snapshots) or path.is_file()


def read_source(path: Path) -> bytes:
    """The content of a user's Python file. During a run (a `frozen` block) it stays what it was when first read.

    So an edit in the middle of a run can't make the code that is hashed differ from the code that runs.
    """
    if not _snapshots:
        return path.read_bytes()
    snapshot = _snapshots[-1]
    if path not in snapshot:
        snapshot[path] = path.read_bytes()
    return snapshot[path]


@contextmanager
def _without_bytecode_cache() -> Iterator[None]:
    """Keeps Python from writing .pyc files, which would hide an edit to a user's helper made within the same second."""
    before = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _run_file(path: Path) -> ModuleType:
    """Imports a user's Python file by its path, and lets it import the files beside it.

    The module is cached by path and content, so the file runs again only after an edit, or once `frozen` has emptied
    that cache.
    """
    source = read_source(path)
    if (path, source) not in _modules:
        # Named by its content, so that it can't clash with an installed module, or with another file of its name.
        module = ModuleType(script_imports.alias_for("bench_plugin_" + hashlib.sha256(source).hexdigest()[:12], path))
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        _modules[path, source] = module
    return _modules[path, source]
