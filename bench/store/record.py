"""The JSON files of the store. Each carries a checksum, so that a changed digit is damage and not another result."""

import hashlib
import json
from typing import Self

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    def to_bytes(self) -> bytes:
        fields = json.loads(self.model_dump_json())
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Raises ValueError for a damaged one."""
        fields = json.loads(content)
        if not isinstance(fields, dict):
            raise ValueError("not a record")
        if "checksum" in fields:
            whole = has_right_checksum(content)
        else:  # format 1 has none
            whole = bool(fields) and fields.keys() <= cls.model_fields.keys()
        if not whole:
            raise ValueError("changed after it was written")
        return cls.model_validate(fields)


def has_right_checksum(content: bytes) -> bool:
    try:
        fields = json.loads(content)
    except ValueError:
        return False
    return isinstance(fields, dict) and fields.pop("checksum", None) == _checksum(fields)


def _checksum(fields: object) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:24]
