"""Per-image results on disk: one checksummed Parquet file per range of images, and one for its examples."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import JsonValue

from bench.machine.files import write_atomically

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Span = tuple[int, int]
_SEAL, _BLANK_SEAL = re.compile(rb"seal:[0-9a-f]{64}"), b"seal:" + b"0" * 64


class DamagedError(Exception):
    pass


@dataclass
class Block:
    labels: Ints
    predictions: Ints
    """-1 where the logits were not finite."""
    costs: dict[str, float] = field(default_factory=dict)
    """seconds, forward, backward, and rejected: candidates outside the threat model."""
    votes: Ints | None = None
    """For a randomised defence, how many of its draws were right."""
    findings: dict[str, JsonValue] = field(default_factory=dict)
    """What the attack itself reported."""


@dataclass
class Examples:
    indices: Ints
    deltas: Floats
    """clamp(image + delta, 0, 1) is exactly the image that was judged."""
    originals: Floats
    """The clean images of the first few, so that a report needs no data set."""


class _Notes(TypedDict):
    costs: dict[str, float]
    examples: str | None
    """The checksum of the examples' file, where there is one."""
    sealed: NotRequired[bool]
    """Whether the file holds a hash of all its bytes, Parquet's own among them. In format 1 it doesn't."""
    findings: NotRequired[dict[str, JsonValue]]


class CellFolder:
    """The blocks of one cell."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, span: Span) -> Path:
        return self.path / f"{span[0]}-{span[1]}.parquet"

    def spans(self) -> list[Span]:
        matches = [re.fullmatch(r"(\d+)-(\d+)\.parquet", file.name) for file in self.path.glob("*.parquet")]
        return sorted((int(match[1]), int(match[2])) for match in matches if match)

    def covering(self, start: int, stop: int) -> list[Span]:
        return [span for span in self.spans() if span[0] < stop and span[1] > start]

    def gaps(self, start: int, stop: int) -> list[Span]:
        return gaps_between(self.spans(), start, stop)

    def write(self, span: Span, block: Block, examples: Examples | None) -> None:
        notes: _Notes = {"costs": block.costs, "examples": None, "sealed": True}
        if examples is not None:
            content = _encode(examples)
            write_atomically(self._examples_file(span), content)
            notes["examples"] = hashlib.sha256(content).hexdigest()
        table = pa.table({"index": np.arange(*span), "label": block.labels, "prediction": block.predictions})
        if block.votes is not None:
            table = table.append_column("votes", pa.array(block.votes))
        if block.findings:
            notes["findings"] = block.findings
        write_atomically(
            self.file(span), _sealed(_parquet(table, {**notes, "checksum": self._checksum(span, table, notes)}))
        )

    def read(self, start: int, stop: int) -> Block | None:
        """The range as one block, or None if part of it is missing. A block used in part costs in proportion."""
        if self.gaps(start, stop):
            return None
        result = Block(np.empty(stop - start, np.int64), np.empty(stop - start, np.int64))
        votes = np.full(stop - start, -1)
        for span in self.covering(start, stop):
            table, notes = self._read(span)
            first, last = max(span[0], start), min(span[1], stop)
            source, place = slice(first - span[0], last - span[0]), slice(first - start, last - start)
            result.labels[place] = table["label"].to_numpy()[source]
            result.predictions[place] = table["prediction"].to_numpy()[source]
            if "votes" in table.column_names:
                votes[place] = table["votes"].to_numpy()[source]
            result.findings |= notes.get("findings", {})
            for name, cost in notes["costs"].items():
                result.costs[name] = result.costs.get(name, 0) + cost * (last - first) / (span[1] - span[0])
        result.votes = votes if (votes >= 0).all() else None
        return result

    def read_if_whole(self, start: int, stop: int) -> Block | None:
        """For readers that can't repair anything: damage counts as not yet run."""
        try:
            return self.read(start, stop)
        except DamagedError:
            return None

    def examples(self, span: Span) -> Examples | None:
        """None where none were kept."""
        content = self._examples_content(span)
        return None if content is None else _decode(content)

    def damage(self, with_examples: bool) -> dict[Span, str]:
        """What is wrong with each block that is damaged."""
        found = {}
        for span in self.spans():
            try:
                if with_examples:
                    self._examples_content(span)
                else:
                    self._read(span)
            except DamagedError as error:
                found[span] = str(error)
        return found

    def discard_damaged(self) -> int:
        damaged = self.damage(with_examples=True)
        for span in damaged:
            self.file(span).unlink(missing_ok=True)
        return len(damaged)

    def _examples_content(self, span: Span) -> bytes | None:
        checksum, file = self._read(span)[1]["examples"], self._examples_file(span)
        if checksum is None:
            return None
        content = file.read_bytes() if file.exists() else b""
        if hashlib.sha256(content).hexdigest() != checksum:
            raise DamagedError(f"{file} is missing, or was changed after it was written")
        return content

    def _read(self, span: Span) -> tuple[pa.Table, _Notes]:
        try:
            table, notes = _unpack(content := self.file(span).read_bytes())
            untouched = not notes.get("sealed") or _is_sealed(content)
            if untouched and notes.pop("checksum") == self._checksum(span, table, notes):
                return table, notes
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
            pass
        raise DamagedError(f"{self.file(span)} is damaged")

    def _checksum(self, span: Span, table: pa.Table, notes: _Notes) -> str:
        return hashlib.sha256(json.dumps([self.path.name, span, table.to_pydict(), notes]).encode()).hexdigest()

    def _examples_file(self, span: Span) -> Path:
        return self.file(span).with_suffix(".examples.parquet")


def gaps_between(spans: list[Span], start: int, stop: int) -> list[Span]:
    gaps = []
    for first, last in [*spans, (stop, stop)]:
        if start < min(first, stop):
            gaps.append((start, min(first, stop)))
        start = max(start, last)
    return gaps


def _encode(examples: Examples) -> bytes:
    # Most pixels of a delta are +eps or -eps, so zstd shrinks it severalfold with no loss.
    originals: list[bytes | None] = [image.tobytes() for image in examples.originals]
    columns = {
        "index": examples.indices,
        "delta": pa.array([delta.tobytes() for delta in examples.deltas], pa.large_binary()),
        "original": pa.array(originals + [None] * (len(examples.indices) - len(originals)), pa.large_binary()),
    }
    return _parquet(pa.table(columns), {"shape": examples.deltas.shape[1:]})


def _decode(content: bytes) -> Examples:
    table, notes = _unpack(content)

    def images(column: str) -> Floats:
        return np.frombuffer(bytearray().join(table[column].drop_null().to_pylist()), "<f4").reshape(
            -1, *notes["shape"]
        )

    return Examples(table["index"].to_numpy().copy(), images("delta"), images("original"))


def _parquet(table: pa.Table, notes: dict[str, object]) -> bytes:
    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata({"bench": json.dumps(notes)})
    with pq.ParquetWriter(sink, table.schema, compression="zstd", use_dictionary=False, write_statistics=False) as file:
        file.write_table(table)
        file.add_key_value_metadata({"seal": _BLANK_SEAL})
    return bytes(sink.getvalue())


def _is_sealed(content: bytes) -> bool:
    blanked, seals = _SEAL.subn(_BLANK_SEAL, content)
    return seals > 0 and _sealed(blanked) == content


def _sealed(content: bytes) -> bytes:
    return content.replace(_BLANK_SEAL, b"seal:" + hashlib.sha256(content).hexdigest().encode())


def _unpack(content: bytes) -> tuple[pa.Table, Any]:
    table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    return table, json.loads(table.schema.metadata[b"bench"])
