"""From formats 2 and 3 to 4. They have a checksum of their own for each type of file, and no `recipe` in a plan."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from bench.experiment.identity.ingredients import Ingredients
from bench.store import seal


def is_whole_record(fields: dict[str, Any]) -> bool:
    rest = {name: value for name, value in fields.items() if name != "checksum"}
    return fields.get("checksum") == hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()[:24]


def is_whole_block(file: Path, content: bytes, table: pa.Table, notes: dict[str, Any]) -> bool:
    """Format 1's have the same checksum, and no seal."""
    span, rest = (
        list(map(int, file.stem.split("-"))),
        {name: each for name, each in notes.items() if name != "checksum"},
    )
    checksum = hashlib.sha256(json.dumps([file.parent.name, span, table.to_pydict(), rest]).encode()).hexdigest()
    return notes["checksum"] == checksum and (not notes.get("sealed") or seal.is_sealed(content, "seal:" + "0" * 64))


def upgrade(kind: type[BaseModel], fields: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    for row in fields["rows"] if kind.__name__ == "ModelPlan" else []:
        if row.get("ingredients"):
            ingredients = Ingredients.model_validate(row["ingredients"])
            seedless = _note(folder, ingredients.seedless_fit_key).get("seedless")
            files = _note(folder, ingredients.fit_key).get("files", {})
            row["recipe"] = row["defended"] if seedless else ingredients.recipe(files)
    return fields


def _note(folder: Path | None, key: str) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "notes" / f"{key}.json").read_bytes())) if folder else {}
    return {}
