"""Records the data files that a piece of code opens through Python."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

_listeners: list[set[str]] = []


@contextmanager
def recording() -> Iterator[set[str]]:
    """Yields a set that fills with absolute paths. Code in C or Rust opens files unseen."""
    _install_hook()
    _listeners.append(paths := set[str]())
    try:
        yield paths
    finally:
        _listeners.pop()


def digest(path: str) -> str:
    """Empty for a file that can't be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


@cache
def _install_hook() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if _listeners and event == "open" and not isinstance(arguments[0], int):
            path, _, flags = arguments
            path = Path(os.fsdecode(path)).absolute()
            if flags & os.O_ACCMODE == os.O_RDONLY and _is_data(path):
                for paths in _listeners:
                    paths.add(str(path))

    sys.addaudithook(on_event)


def _is_data(path: Path) -> bool:
    elsewhere = "/proc", "/sys", "/dev", sys.prefix + "/lib", sys.base_prefix + "/lib"
    return path.suffix not in (".py", ".pyc") and not any(map(path.is_relative_to, elsewhere)) and path.is_file()
