"""Tracks the files that a user's attack reads while it runs. Its stored results hold only while those are unchanged."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.config.hashing.keys import key_of
from bench.machine import files_read
from bench.store.notes import FilesRead
from bench.store.store import Store

_NO_SINGLE_HASH = "it changed while the attack ran"
"""Stored for a file that was seen with two hashes. No hash equals it, so the file always counts as changed."""


@contextmanager
def recording(store: Store, identity: str, folder: str) -> Iterator[None]:
    """Stores the hash of each file that an attack reads inside the `with` block, such as a checkpoint.

    If one changes later, `have_changed` sees that, and the attack's stored results aren't reused.

    Args:
        store: The results folder.
        identity: The attack's hash.
        folder: The user's working folder. A file in it is noted by its relative path, so that the project can move.
    """
    with files_read.hashing() as digests:
        yield
    if not digests:
        return
    # Several workers may add to one attack's list. A file that was seen with two hashes always counts as changed.
    with store.lock(f"files-{identity}"):
        note = store.load(_note_name(identity), FilesRead) or FilesRead()
        for path, digest in digests.items():
            noted_path = os.path.relpath(path, folder) if Path(path).is_relative_to(folder) else path
            earlier_digest = note.hashes.get(noted_path, digest)
            note.hashes[noted_path] = digest if digest == earlier_digest else _NO_SINGLE_HASH
        store.save(_note_name(identity), note)


def have_changed(store: Store, identity: str, folder: str) -> bool:
    """Whether a file that the attack with the hash `identity` once read has changed, which outdates its results.

    Relative paths start from the working `folder`.
    """
    note = store.load(_note_name(identity), FilesRead) or FilesRead()
    return any(files_read.digest(os.path.join(folder, path)) != digest for path, digest in note.hashes.items())


def _note_name(identity: str) -> str:
    """The name of the stored record that lists the files read by the attack with the hash `identity`."""
    return f"notes/{key_of('files', identity)}"
