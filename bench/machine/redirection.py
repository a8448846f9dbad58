"""Lets users' code, which may name its files by any path, read them from another place."""

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import safetensors
import safetensors.torch
import torch

# Python's own ways to a file, and the loaders that bypass them.
_READERS: list[tuple[Any, str]] = [
    (builtins, "open"),
    (io, "open"),
    (os, "stat"),
    (safetensors, "safe_open"),
    (safetensors.torch, "safe_open"),
    (torch, "load"),
    (torch.jit, "load"),
]


@contextmanager
def through(translate: Callable[[str], str], with_lookups: bool = True) -> Iterator[None]:
    """Inside, each path that is opened, or with `with_lookups` only looked for, first goes through `translate`."""

    def redirected(reader: Callable[..., Any]) -> Callable[..., Any]:
        def read(*arguments: Any, **keywords: Any) -> Any:
            if arguments and isinstance(arguments[0], str | os.PathLike):
                path = os.fsdecode(arguments[0])
                if (other := translate(path)) != path:
                    arguments = other, *arguments[1:]
            return reader(*arguments, **keywords)

        return read

    with ExitStack() as patches:
        for owner, name in _READERS:
            if with_lookups or name != "stat":
                patches.enter_context(mock.patch.object(owner, name, redirected(getattr(owner, name))))
        yield
