"""The base class of the store's JSON files."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, PlainSerializer

from bench.config import secrets
from bench.store import checksum, upgrade

MASKED = PlainSerializer(lambda value: secrets.masked(value))
"""Marks a field that holds users' own text, so that no password or key in it is stored."""


class Record(BaseModel):
    """A JSON file with a checksum."""

    model_config = ConfigDict(protected_namespaces=())

    def to_bytes(self) -> bytes:
        """The record as the bytes of a JSON file, with a checksum (`seal`) by which damage shows when it is read."""
        fields = json.loads(self.model_dump_json())
        fields["seal"] = checksum.placeholder()
        return checksum.fill_in(json.dumps(fields, indent=1).encode())

    @classmethod
    def from_bytes(cls, content: bytes, root: Path) -> Self:
        """Parses a stored JSON file, and checks its checksum.

        Raises ValueError for a damaged one. A file in another format is converted, which may need other files of the
        results folder `root`.
        """
        if checksum.is_valid(content):
            return cls.model_validate(json.loads(content))
        return cls.model_validate(upgrade.record(cls, content, root))
