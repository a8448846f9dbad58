"""The files that a user's attack reads while it runs. Its results hold for as long as those stay as they were."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.config.hashing.keys import key_of
from bench.machine import files_read
from bench.store.notes import FilesRead
from bench.store.store import Store

MIXED = "it changed while the attack ran"


@contextmanager
def noting(store: Store, identity: str, folder: str) -> Iterator[None]:
    """A file in the working `folder` goes by its path from there, so that the project can move."""
    with files_read.hashing() as read:
        yield
    if read:
        with store.lock(f"files-{identity}"):
            note = store.load(_name(identity), FilesRead) or FilesRead()
            for path, digest in read.items():
                place = os.path.relpath(path, folder) if Path(path).is_relative_to(folder) else path
                note.hashes[place] = digest if note.hashes.get(place, digest) == digest else MIXED
            store.save(_name(identity), note)


def have_changed(store: Store, identity: str, folder: str) -> bool:
    note = store.load(_name(identity), FilesRead) or FilesRead()
    return any(files_read.digest(os.path.join(folder, path)) != digest for path, digest in note.hashes.items())


def _name(identity: str) -> str:
    return f"notes/{key_of('files', identity)}"
