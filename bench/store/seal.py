"""The store's one checksum: each file holds the SHA-256 of its own bytes, so a changed digit is damage."""

import hashlib
import re

FORMAT = 4
BLANK = f"seal:{FORMAT}:" + "0" * 64
"""A writer puts this anywhere in its file, as a JSON value or as metadata."""


def sealed(content: bytes, blank: str = BLANK) -> bytes:
    return content.replace(blank.encode(), (blank[:-64] + hashlib.sha256(content).hexdigest()).encode())


def is_sealed(content: bytes, blank: str = BLANK) -> bool:
    """False for a file that is damaged, and for one of another format."""
    seals = set(re.findall(blank[:-64].encode() + rb"[0-9a-f]{64}", content))
    return any(sealed(content.replace(seal, blank.encode()), blank) == content for seal in seals)
