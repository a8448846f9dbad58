"""The store's one checksum: each file holds the SHA-256 of its own bytes, so a changed digit shows as damage."""

import hashlib
import re

FORMAT = 5

_DIGITS = 64


def placeholder(prefix: str = f"seal:{FORMAT}:") -> str:
    """A checksum of all zeros, which holds the real one's place while a file's bytes are hashed.

    A writer puts it anywhere in its file, as a JSON value or as metadata, and then calls `fill_in`.
    """
    return prefix + "0" * _DIGITS


def fill_in(content: bytes, blank: str = placeholder()) -> bytes:
    """A file's bytes with the placeholder `blank` replaced by their SHA-256, so that later damage shows."""
    checksum = blank[:-_DIGITS] + hashlib.sha256(content).hexdigest()
    return content.replace(blank.encode(), checksum.encode())


def is_valid(content: bytes, blank: str = placeholder()) -> bool:
    """Whether a file holds the checksum of its own bytes. False for a damaged file, and for one of another format.

    The file was hashed with a placeholder, `blank`, where its checksum now is: a prefix that names the format, and then
    zeros. `fill_in` replaces those zeros with the SHA-256.
    """
    prefix = blank[:-_DIGITS].encode()
    # Try each text that looks like a checksum: put the placeholder back, hash, and see if that gives the file.
    for checksum in set(re.findall(prefix + rb"[0-9a-f]{64}", content)):
        as_written = content.replace(checksum, blank.encode())
        if fill_in(as_written, blank) == content:
            return True
    return False
