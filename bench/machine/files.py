"""Files that are whole or absent, whenever the process dies."""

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


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def is_disk_trouble(error: BaseException) -> bool:
    """That stops the whole run; any other error fails only its own cell."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def scratch_for(folder: Path) -> Path:
    """A place on this machine for what belongs to `folder` but can't be kept in it."""
    ours = Path(tempfile.gettempdir(), f"defense-bench-{os.getuid()}")
    ours.mkdir(mode=0o700, exist_ok=True)
    scratch = ours / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:24]
    scratch.mkdir(exist_ok=True)
    return scratch


def lock_beside(path: Path) -> FileLock:
    """A lock that the system frees when its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def cache_folder() -> Path:
    """For what any run of this user's may share: the demo's model, and embedded prompts."""
    return Path(os.environ.get("DEFENSE_BENCH_CACHE") or user_cache_path("defense-bench"))
