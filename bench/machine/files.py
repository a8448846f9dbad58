"""Writes files so that they are whole or absent whenever the process dies, and places locks and caches."""

import errno
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock
from platformdirs import user_cache_path

PARTIAL = ".partial"
"""The suffix of a file that is still being written, or whose writer died."""
PARTIAL_FILES = f".{'[0-9a-f]' * 32}{PARTIAL}"
"""Matches the files that `replacing` writes, and no other program's."""


def write_atomically(path: Path, content: bytes) -> None:
    """Writes `content` to `path` so that no reader, and no crash, can find only a part of it there."""
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file to write, which atomically takes the place of `path` if the block ends without error.

    So no reader, and no crash, finds a half-written file there.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yields a new folder next to `path`, from which files can be renamed into place, and removes it afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, f".{path.name}.", path.parent) as scratch:
        yield Path(scratch)


def is_disk_trouble(error: BaseException) -> bool:
    """Whether an error means a full or read-only disk. That stops the whole run, where others fail only one result."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def scratch_for(folder: Path) -> Path:
    """A private temporary folder on this machine for what belongs to `folder` but can't be kept in it, such as locks.

    All of this user's processes get the same one for the same `folder`.
    """
    user = os.getuid() if hasattr(os, "getuid") else "own"  # on Windows, each user has a temporary folder
    user_folder = Path(tempfile.gettempdir(), f"defense-bench-{user}")
    user_folder.mkdir(mode=0o700, exist_ok=True)
    scratch = user_folder / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:24]
    scratch.mkdir(exist_ok=True)
    return scratch


def lock_beside(path: Path) -> FileLock:
    """A lock between processes for `path`, in a hidden file next to it. The system frees it if its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def cache_folder() -> Path:
    """The folder for files that all of this user's runs reuse, such as text embeddings."""
    if chosen := os.environ.get("DEFENSE_BENCH_CACHE"):
        return Path(chosen)
    return user_cache_path("defense-bench")
