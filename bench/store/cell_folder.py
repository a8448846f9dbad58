"""Per-image results on disk: one Parquet file per range of images, and one for its examples."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import JsonValue

from bench.machine.files import write_atomically
from bench.store import checksum, upgrade
from reports.rows import DRAWS

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Span = tuple[int, int]
RADIUS = "radius"
"""In a block's `values`: the length of the example that this cell found. NaN where it found none."""
ALONE = "alone"
"""In the `values` of a curve's block: the radius before the examples of the row's other attacks were tried."""


class DamagedError(Exception):
    pass


@dataclass
class Block:
    labels: Ints
    predictions: Ints
    """-1 where the logits were not finite."""
    costs: dict[str, float] = field(default_factory=dict)
    """seconds, forward, backward; and the candidates that the threat model `admitted` and `rejected`."""
    votes: Ints | None = None
    """For a randomised defence, how many of its draws were right."""
    findings: dict[str, JsonValue] = field(default_factory=dict)
    """What the attack itself reported."""
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    """What another kind of result keeps: by name, one number for each image."""

    def within(self, eps: float) -> "Block":
        """Without the mistakes that it takes more than `eps` to cause."""
        if RADIUS not in self.values:
            return self
        beyond = self.values[RADIUS] > eps
        votes = None if self.votes is None else np.where(beyond, DRAWS, self.votes)
        return replace(self, predictions=np.where(beyond, self.labels, self.predictions), votes=votes)


@dataclass
class Examples:
    indices: Ints
    deltas: Floats
    """clamp(image + delta, 0, 1) is exactly the image that was judged."""
    originals: Floats
    """The clean images of the first few, so that a report needs no data set."""


class _Notes(TypedDict):
    place: str
    """So that a block that is moved or renamed counts as damaged."""
    costs: dict[str, float]
    findings: dict[str, JsonValue]
    examples: str | None
    """The SHA-256 of the examples' file, where there is one. It is kept here, as the two belong together."""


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
        notes = _Notes(place=self._place(span), costs=block.costs, findings=block.findings, examples=None)
        if examples is not None:
            content = _encode(examples)
            write_atomically(self._examples_file(span), content)
            notes["examples"] = hashlib.sha256(content).hexdigest()
        columns = {"index": np.arange(*span), "label": block.labels, "prediction": block.predictions, **block.values}
        table = pa.table(columns if block.votes is None else columns | {"votes": block.votes})
        write_atomically(
            self.file(span), checksum.fill_in(_parquet(table, dict(notes), {"seal": checksum.placeholder()}))
        )

    def read(self, start: int, stop: int) -> Block | None:
        """The range as one block, or None if part of it is missing. A block used in part costs in proportion."""
        spans = self.covering(start, stop)
        if gaps_between(spans, start, stop):
            return None
        parts = defaultdict(list)
        costs = defaultdict[str, float](float)
        findings = dict[str, JsonValue]()
        for first, last in spans:
            table, notes = self._read((first, last))
            used = table.slice(start - first, max(0, min(last, stop) - start))
            start += len(used)
            for name in used.column_names:
                parts[name].append(used[name].to_numpy())
            for name, cost in notes["costs"].items():
                costs[name] += cost * len(used) / len(table)
            findings |= notes["findings"]
        values = {name: np.concatenate(each) for name, each in parts.items() if len(each) == len(spans)}
        _, labels, predictions, votes = (values.pop(name, None) for name in ("index", "label", "prediction", "votes"))
        return Block(cast(Ints, labels), cast(Ints, predictions), dict(costs), votes, findings, values)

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
        expected = self._read(span)[1]["examples"]
        file = self._examples_file(span)
        if expected is None:
            return None
        content = file.read_bytes() if file.exists() else b""
        if hashlib.sha256(content).hexdigest() != expected:
            raise DamagedError(f"{file} is missing, or was changed after it was written")
        return content

    def _read(self, span: Span) -> tuple[pa.Table, _Notes]:
        try:
            table, notes = _unpack(content := self.file(span).read_bytes())
            if not checksum.is_valid(content):
                notes = upgrade.block_notes(self.file(span), content, table, notes)
            if notes["place"] == self._place(span):
                return table, notes
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
            pass
        raise DamagedError(f"{self.file(span)} is damaged")

    def _place(self, span: Span) -> str:
        return f"{self.path.name}/{self.file(span).name}"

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
    return _parquet(pa.table(columns), {"shape": examples.deltas.shape[1:]}, {})


def _decode(content: bytes) -> Examples:
    table, notes = _unpack(content)

    def images(column: str) -> Floats:
        return np.frombuffer(bytearray().join(table[column].drop_null().to_pylist()), "<f4").reshape(
            -1, *notes["shape"]
        )

    return Examples(table["index"].to_numpy().copy(), images("delta"), images("original"))


def _parquet(table: pa.Table, notes: dict[str, object], metadata: dict[str, str]) -> bytes:
    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata({"bench": json.dumps(notes)})
    with pq.ParquetWriter(sink, table.schema, compression="zstd", use_dictionary=False, write_statistics=False) as file:
        file.write_table(table)
        file.add_key_value_metadata(metadata)
    return bytes(sink.getvalue())


def _unpack(content: bytes) -> tuple[pa.Table, Any]:
    table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    return table, json.loads(table.schema.metadata[b"bench"])
