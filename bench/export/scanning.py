"""Searches what is about to be packed for secrets, and for the names of the user and the host."""

import io
import pickletools
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from bench.config import secrets
from bench.config.hashing.keys import key_of
from bench.config.secrets import Secret

_TENSOR_IN_CHECKPOINT = re.compile(r".*/data/\d+")
_PRINTABLE = re.compile(rb"[\x20-\x7e]{12,}")
_PICKLE_MARK = b"\x80"
"""How a pickle begins."""


class Find(NamedTuple):
    """Something that must not leave the author's machine unless they allow it."""

    file: str
    line: int | None
    """None in a binary file, and in a file's name."""
    kind: str
    id: str
    """What `--allow` takes. It stands for this value in this file, and for no other."""

    def __str__(self) -> str:
        """The find for the author, without the secret itself."""
        return f"{self.file}{f', line {self.line}' if self.line else ''}: {self.kind} (--allow {self.id})"


@dataclass
class Scanner:
    """Collects the `finds` in one file after another."""

    values: list[Secret]
    """The secrets in the environment."""
    names: re.Pattern[str]
    """Matches the names of the user and the host."""
    finds: dict[str, Find] = field(default_factory=dict)
    """By their ids."""

    def scan_name(self, file: str, place: str) -> None:
        """Searches the `place` that the author's `file` gets in the bundle."""
        for value, kind in self._in_line(place, is_code=True):
            self._add(file, None, value, f"{kind}, in its name")

    def scan_text(self, file: str, text: str, is_code: bool = False, max_lead_in: int = 100) -> None:
        """Searches the `text` that is packed for the author's `file`, line by line."""
        lead_in = ""
        for number, line in enumerate(text.split("\n"), 1):
            # A formatter puts a long value on a line of its own, below the name that shows it to be a secret.
            statement = f"{lead_in} {line.strip()}"
            for value, kind in self._in_line(statement, is_code):
                self._add(file, number, value, kind)
            lead_in = statement[-max_lead_in:] if is_code and statement.endswith(("(", ",", "=", "\\")) else ""

    def scan_binary(self, file: str, content: bytes, min_name_length: int = 5, small: int = 2**22) -> None:
        """Searches the texts inside a binary file. A name shorter than `min_name_length` may occur by chance there."""
        for part in parts_of(content):
            texts = strings_in(part)
            # A pickled dict has each key right before its value.
            texts += [f'{key}="{value}"' for key, value in pairwise(pickled_texts(part))]
            if len(part) <= small:
                texts += strings_in(part.replace(b"\0", b""))  # wide characters, as in NumPy's arrays of text
                names = self.names.findall(part.decode("ascii", "replace"))
                texts += [name for name in names if len(name) >= min_name_length]
            texts += [secret.value for secret in self.values if secret.value.encode(errors="replace") in part]
            for text in texts:
                for value, kind in self._in_line(text, is_code=True):
                    self._add(file, None, value, kind)

    def _in_line(self, line: str, is_code: bool, window: int = 1000) -> Iterator[tuple[str, str]]:
        """The value and the kind of each find in a line. A long one is searched in overlapping windows."""
        found = [secret for secret in self.values if secret.value in line]
        for start in range(0, len(line), window):
            found += secrets.by_shape(line[start : start + 2 * window], is_code)
        # Several detectors may find the same secret, or a part of it.
        for position, secret in enumerate(found):
            if not any(secret.value in other.value or other.value in secret.value for other in found[:position]):
                yield secret.value, secret.kind
        yield from ((name.lower(), "the name of your user or your host") for name in self.names.findall(line))

    def _add(self, file: str, line: int | None, value: str, kind: str) -> None:
        """Notes a find, unless the file has the same value earlier."""
        find = Find(file, line, kind, key_of(file, value.encode(errors="replace").hex())[:8])
        self.finds.setdefault(find.id, find)


def is_text(content: bytes) -> bool:
    """Whether a file is text, going by git's rule that a binary one has a zero byte near its start."""
    return b"\0" not in content[:8000]


def strings_in(content: bytes) -> list[str]:
    """The longer runs of printable characters in binary `content`."""
    return [text.decode() for text in _PRINTABLE.findall(content)]


def parts_of(content: bytes) -> list[bytes]:
    """What may hold text in a binary file: all of it, or each member of a zip but for a checkpoint's tensors."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return [content]
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = [archive.read(name) for name in archive.namelist() if not is_tensor(name)]
        return [*members, "\0".join(archive.namelist()).encode()]


def pickled_texts(content: bytes) -> list[str]:
    """The texts in a pickle, in order, read without running it. None are found in any other file."""
    texts = []
    if content.startswith(_PICKLE_MARK):
        with suppress(ValueError):
            for opcode, argument, _ in pickletools.genops(content):
                if "UNICODE" in opcode.name:
                    texts.append(str(argument))
    return texts


def is_tensor(member: str) -> bool:
    """Whether a member of a zip has the name under which PyTorch saves a tensor's bytes."""
    return bool(_TENSOR_IN_CHECKPOINT.fullmatch(member))
