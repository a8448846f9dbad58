"""Sees which files a piece of code opens, and lets it read them from another place."""

import builtins
import hashlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

# These open their file in Rust or C++, which Python's audit hook doesn't see.
_NATIVE_READERS: list[tuple[Any, str]] = [
    (safetensors, "safe_open"),
    (safetensors.torch, "safe_open"),
    (torch.jit, "load"),
]
_listeners: list[Callable[[str], object]] = []


@contextmanager
def recording(with_code: bool = False) -> Iterator[set[str]]:
    """Yields a set that fills with absolute paths."""
    paths = set[str]()
    with _listening(paths.add, with_code):
        yield paths


@contextmanager
def hashing() -> Iterator[dict[str, str]]:
    """Yields a dict that fills with each data file's hash, as it was when it was first opened."""
    hashes: dict[str, str] = {}

    def note(path: str) -> None:
        if path not in hashes:
            hashes[path] = ""  # hashing opens it too
            hashes[path] = digest(path)

    with _listening(note, with_code=False):
        yield hashes


@contextmanager
def through(translate: Callable[[str], str], with_lookups: bool = True) -> Iterator[None]:
    """Inside, each path that is opened, or with `with_lookups` only looked for, first goes through `translate`."""
    readers = [(builtins, "open"), (io, "open"), (torch, "load"), *_NATIVE_READERS]
    with _translating([*readers, (os, "stat")] if with_lookups else readers, translate):
        yield


def digest(path: str) -> str:
    """Empty for a file that can't be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


@contextmanager
def _listening(listener: Callable[[str], None], with_code: bool) -> Iterator[None]:
    def opened(name: str) -> str:
        path = Path(os.path.abspath(name))
        elsewhere = "/proc", "/sys", "/dev", sys.prefix + "/lib", sys.base_prefix + "/lib"
        is_wanted = with_code or path.suffix not in (".py", ".pyc")
        if is_wanted and not any(map(path.is_relative_to, elsewhere)) and path.is_file():
            listener(str(path))
        return name

    _install_hook()
    _listeners.append(opened)
    try:
        with _translating(_NATIVE_READERS, opened):
            yield
    finally:
        _listeners.pop()


@cache
def _install_hook() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        is_open = _listeners and event == "open" and not isinstance(arguments[0], int)
        for listener in _listeners if is_open and arguments[2] & os.O_ACCMODE == os.O_RDONLY else ():
            listener(os.fsdecode(arguments[0]))

    sys.addaudithook(on_event)


@contextmanager
def _translating(readers: list[tuple[Any, str]], translate: Callable[[str], str]) -> Iterator[None]:
    def translated(reader: Callable[..., Any]) -> Callable[..., Any]:
        def read(*arguments: Any, **keywords: Any) -> Any:
            if arguments and isinstance(arguments[0], str | os.PathLike):
                path = os.fsdecode(arguments[0])
                if (other := translate(path)) != path:
                    arguments = other, *arguments[1:]
            return reader(*arguments, **keywords)

        return read

    with ExitStack() as restore:
        for owner, name in readers:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, translated(getattr(owner, name)))
        yield
