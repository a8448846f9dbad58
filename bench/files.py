"""Files that are whole or absent, whenever the process dies."""

import errno
import os
import uuid
from pathlib import Path

from filelock import FileLock

PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def is_disk_trouble(error: BaseException) -> bool:
    """That stops the whole run; any other error fails only its own cell."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def lock_beside(path: Path) -> FileLock:
    """A lock that the system frees when its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))
