"""Reads a file of an older format as today's. Nothing is rewritten, so a read-only folder opens too.

The store asks here for each file that lacks today's seal. A file that no older format explains is damaged.
"""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from bench.store.migrations import format1, format3


def record(kind: type[BaseModel], content: bytes, folder: Path | None) -> dict[str, Any]:
    """Raises ValueError for a damaged one."""
    fields = json.loads(content)
    if not isinstance(fields, dict):
        raise ValueError("not a record")
    if not format3.is_whole_record(fields):
        fields = format1.upgrade(kind, fields)
    return format3.upgrade(kind, fields, folder)


def block(file: Path, content: bytes, table: pa.Table, notes: dict[str, Any]) -> dict[str, Any]:
    """Its notes. Raises ValueError for a damaged one."""
    if not format3.is_whole_block(file, content, table, notes):
        raise ValueError("changed after it was written")
    return {"findings": {}, **notes, "place": f"{file.parent.name}/{file.name}"}


def is_whole_state(notes: dict[str, str], fingerprint: str) -> bool:
    """Up to format 3, a fitted state held the hash of its tensors."""
    return notes.get("fingerprint") == fingerprint
