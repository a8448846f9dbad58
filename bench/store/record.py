"""The JSON files of the store."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from bench.store import migrations, seal


class Record(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    def to_bytes(self) -> bytes:
        return seal.sealed(json.dumps(json.loads(self.model_dump_json()) | {"seal": seal.BLANK}, indent=1).encode())

    @classmethod
    def from_bytes(cls, content: bytes, folder: Path | None = None) -> Self:
        """Raises ValueError for a damaged one. `folder` is the store that it comes from."""
        if seal.is_sealed(content):
            return cls.model_validate(json.loads(content))
        return cls.model_validate(migrations.record(cls, content, folder))
