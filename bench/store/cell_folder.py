"""Per-image results on disk: a Parquet file for each range of images, and another for its adversarial examples."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import JsonValue

from bench.config import secrets
from bench.machine.files import write_atomically
from bench.store import checksum, upgrade
from reports.votes import Votes

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Span = tuple[int, int]
"""A range of the test set: the first image's index, and the index after the last."""

RADIUS = "radius"
"""In a block's `values`: the norm of the perturbation that this cell found. NaN where it found none, except in a
curve's block, which has infinity there, and 0 for an image that is wrong when clean."""
MARGIN = "margin"
"""In a block's `values`: how far the best wrong class's output lies above the true one's, at the point that this cell
found. For the transfer examples, that is each image's first."""


class DamagedError(Exception):
    """A file of results is unreadable, or was changed after it was written."""


@dataclass
class Block:
    """One cell's results on a range of images. Each array has an entry for each image."""

    labels: Ints
    predictions: Ints
    """-1 where the logits were not finite. For a random defence, its usual answer."""
    costs: dict[str, float] = field(default_factory=dict)
    """`seconds`, `forward` and `backward` passes, and the candidates that the threat `admitted` and `rejected`."""
    votes: Votes | None = None
    """For a random defence, how often it is right."""
    findings: dict[str, JsonValue] = field(default_factory=dict)
    """What the attack itself reported."""
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Further numbers by name, for results other than accuracy, such as the `RADIUS`."""

    def within(self, eps: float) -> "Block":
        """These results as they stand at `eps`, so that one minimum-norm attack serves every eps.

        An image counts as correct if it took a larger perturbation to break. Results with no radii, such as the clean
        predictions, are returned as they are.
        """
        if RADIUS not in self.values:
            return self
        is_beyond_eps = self.values[RADIUS] > eps
        # Such an image gets its true label, and for a random defence a merit with which its point is never chosen.
        predictions = np.where(is_beyond_eps, self.labels, self.predictions)
        votes = self.votes and replace(self.votes, merits=np.where(is_beyond_eps, -np.inf, self.votes.merits))
        return replace(self, predictions=predictions, votes=votes)


@dataclass
class Examples:
    """The adversarial examples of one block, kept as evidence."""

    indices: Ints
    """The index of each one's image in the test set."""
    deltas: Floats
    """clamp(image + delta, 0, 1) is exactly the image that was judged."""
    originals: Floats
    """The clean images of the first few, so that a report needs no data set."""


class _BlockNotes(TypedDict):
    """What a block's file holds besides its table."""

    place: str
    """The names of its folder and its file, so that a block that is moved or renamed counts as damaged."""
    costs: dict[str, float]
    findings: dict[str, JsonValue]
    examples: str | None
    """The SHA-256 of the examples' file, where there is one. It is kept here, as the two belong together."""


class CellFolder:
    """The folder at `path` that holds one cell's results, as a block for each range of images."""

    def __init__(self, path: Path) -> None:
        """Points at the folder of one attack stage's per-image results, which need not exist yet."""
        self.path = path

    def file(self, span: Span) -> Path:
        """The path of the Parquet file that holds this attack stage's results for the range of images `span`."""
        start, stop = span
        return self.path / f"{start}-{stop}.parquet"

    def spans(self) -> list[Span]:
        """The ranges of test images that have stored results, in order.

        Only the files' names are read, which is quick.
        """
        matches = [re.fullmatch(r"(\d+)-(\d+)\.parquet", file.name) for file in self.path.glob("*.parquet")]
        return sorted((int(match[1]), int(match[2])) for match in matches if match)

    def covering(self, start: int, stop: int) -> list[Span]:
        """The image range of each stored file that overlaps the images from `start` to `stop`: the files to read.

        They need not cover all of those images.
        """
        return [(first, end) for first, end in self.spans() if first < stop and end > start]

    def gaps(self, start: int, stop: int) -> list[Span]:
        """The ranges of images from `start` to `stop` that have no stored results, and so are still to be run."""
        return gaps_between(self.spans(), start, stop)

    def write(self, span: Span, block: Block, examples: Examples | None) -> None:
        """Stores the per-image results (`block`) for the range of images `span`, with any adversarial `examples`.

        Each file is written atomically, and can be checked against a hash when it is read.
        """
        # The file holds its own name (`place`), so that a move or rename shows as damage.
        findings = secrets.masked(block.findings)
        notes = _BlockNotes(place=self._place(span), costs=block.costs, findings=findings, examples=None)
        # The examples go first, so that a block that exists is complete.
        if examples is not None:
            content = _encode_examples(examples)
            write_atomically(self._examples_file(span), content)
            notes["examples"] = hashlib.sha256(content).hexdigest()
        columns = {"index": np.arange(*span), "label": block.labels, "prediction": block.predictions, **block.values}
        if block.votes:
            columns |= {"votes": block.votes.right, "merit": block.votes.merits}
        # The "seal" is the file's checksum of its own bytes.
        content = _to_parquet(pa.table(columns), dict(notes), footer={"seal": checksum.placeholder()})
        write_atomically(self.file(span), checksum.fill_in(content))

    def read(self, start: int, stop: int) -> Block | None:
        """The results for the images from `start` to `stop`, joined from the stored files.

        None if some are missing. A file that is used in part contributes that share of its costs. Raises DamagedError.
        """
        spans = self.covering(start, stop)
        if gaps_between(spans, start, stop):
            return None
        pieces_by_column = defaultdict(list)
        costs: dict[str, float] = defaultdict(float)
        findings: dict[str, JsonValue] = {}
        next_image = start  # stored blocks may overlap
        for first, end in spans:
            table, notes = self._read_file((first, end))
            used = table.slice(offset=next_image - first, length=max(0, min(end, stop) - next_image))
            next_image += len(used)
            for name in used.column_names:
                pieces_by_column[name].append(used[name].to_numpy())
            for name, cost in notes["costs"].items():
                costs[name] += cost * len(used) / len(table)
            findings |= notes["findings"]
        # A column that some of the blocks lack is left out.
        columns = {
            name: np.concatenate(pieces) for name, pieces in pieces_by_column.items() if len(pieces) == len(spans)
        }
        columns.pop("index", None)
        # An empty range reads no file, and so has no columns.
        no_images = np.zeros(0, np.int64)
        labels = columns.pop("label", no_images)
        predictions = columns.pop("prediction", no_images)
        votes = Votes(columns.pop("votes"), columns.pop("merit")) if "votes" in columns else None
        return Block(labels, predictions, dict(costs), votes, findings, values=columns)

    def read_if_undamaged(self, start: int, stop: int) -> Block | None:
        """The results for the images from `start` to `stop`.

        None if some are missing or damaged. This is for code that only reports and can't repair anything, to which a
        damaged file is one that hasn't been run.
        """
        try:
            return self.read(start, stop)
        except DamagedError:
            return None

    def examples(self, span: Span) -> Examples | None:
        """The adversarial examples stored for the images `span`, to check, show or start another attack from.

        None where none were kept. Raises DamagedError.
        """
        content = self._read_examples_file(span)
        return None if content is None else _decode_examples(content)

    def damage(self, with_examples: bool) -> dict[Span, str]:
        """A message for each file of results that is unreadable or was changed, by its range of images.

        Callers report or delete those. `with_examples` also checks the files of adversarial examples.
        """
        problems = {}
        for span in self.spans():
            try:
                if with_examples:
                    self._read_examples_file(span)
                else:
                    self._read_file(span)
            except DamagedError as error:
                problems[span] = str(error)
        return problems

    def discard_damaged(self) -> int:
        """Deletes the damaged files of results, so that a run computes them again. Returns how many there were."""
        damaged = self.damage(with_examples=True)
        for span in damaged:
            self.file(span).unlink(missing_ok=True)
        return len(damaged)

    def files(self, span: Span) -> list[Path]:
        """The files that are stored for the images `span`: the results, and any examples."""
        return [file for file in (self.file(span), self._examples_file(span)) if file.exists()]

    def _read_examples_file(self, span: Span) -> bytes | None:
        """The bytes of the file of adversarial examples for the images `span`.

        None if no examples were kept. They are checked against the hash in the file of results, so that the two are
        known to belong together. Raises DamagedError if either is damaged.
        """
        _, notes = self._read_file(span)
        if notes["examples"] is None:
            return None
        file = self._examples_file(span)
        content = file.read_bytes() if file.exists() else b""
        if hashlib.sha256(content).hexdigest() != notes["examples"]:
            raise DamagedError(f"{file} is missing, or was changed after it was written")
        return content

    def _read_file(self, span: Span) -> tuple[pa.Table, _BlockNotes]:
        """The per-image table, and notes such as the attack's costs, in the file of results for the images `span`.

        Raises DamagedError if it is unreadable, changed or moved, so that no wrong figure gets into a report.
        """
        file = self.file(span)
        try:
            content = file.read_bytes()
            table, notes = _from_parquet(content)
            if not checksum.is_valid(content):  # an older format, or damage, on which `upgrade` raises
                notes = upgrade.block_notes(file, content, table, notes)
            if notes["place"] == self._place(span):  # the file still has the folder and name that it was written under
                return upgrade.with_merits(table), notes
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
            pass
        raise DamagedError(f"{file} is damaged")

    def _place(self, span: Span) -> str:
        """The folder and file name that a file of results stores inside itself, so that a move or rename is noticed."""
        return f"{self.path.name}/{self.file(span).name}"

    def _examples_file(self, span: Span) -> Path:
        """The path of the adversarial examples for the images `span`. They are large, so they have their own file."""
        return self.file(span).with_suffix(".examples.parquet")


def gaps_between(spans: list[Span], start: int, stop: int) -> list[Span]:
    """The parts of the image range from `start` to `stop` that none of the sorted `spans` covers: the work left."""
    gaps = []
    covered_up_to = start
    for first, end in spans:
        gap_end = min(first, stop)
        if covered_up_to < gap_end:
            gaps.append((covered_up_to, gap_end))
        covered_up_to = max(covered_up_to, end)
    if covered_up_to < stop:
        gaps.append((covered_up_to, stop))
    return gaps


def _encode_examples(examples: Examples) -> bytes:
    """Adversarial examples as a Parquet file: a row for each, with its perturbation and clean image as raw bytes."""
    # Most pixels of a delta are +eps or -eps, so zstd shrinks it severalfold with no loss.
    deltas = [delta.tobytes() for delta in examples.deltas]
    originals: list[bytes | None] = [image.tobytes() for image in examples.originals]
    originals += [None] * (len(examples.indices) - len(originals))  # only the first few have one
    columns = {
        "index": examples.indices,
        "delta": pa.array(deltas, pa.large_binary()),
        "original": pa.array(originals, pa.large_binary()),
    }
    return _to_parquet(pa.table(columns), notes={"shape": examples.deltas.shape[1:]}, footer={})


def _decode_examples(content: bytes) -> Examples:
    """Reads stored adversarial examples back from the bytes of the Parquet file that `_encode_examples` made."""
    table, notes = _from_parquet(content)

    def images_in(column: str) -> Floats:
        """A column of raw float32 bytes, as one writable array of images."""
        raw = bytearray().join(table[column].drop_null().to_pylist())
        return np.frombuffer(raw, "<f4").reshape(-1, *notes["shape"])

    return Examples(table["index"].to_numpy().copy(), images_in("delta"), images_in("original"))


def _to_parquet(table: pa.Table, notes: dict[str, object], footer: dict[str, str]) -> bytes:
    """The bytes of a compressed Parquet file of `table`, with `notes` as JSON in its schema's metadata.

    The entries of `footer` are stored once and as plain text, so that a checksum among them can be filled in later.
    """
    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata({"bench": json.dumps(notes)})
    with pq.ParquetWriter(sink, table.schema, compression="zstd", use_dictionary=False, write_statistics=False) as file:
        file.write_table(table)
        file.add_key_value_metadata(footer)
    return bytes(sink.getvalue())


def _from_parquet(content: bytes) -> tuple[pa.Table, Any]:
    """Reads a stored file of results or examples back into its table and the JSON metadata beside it."""
    table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    return table, json.loads(table.schema.metadata[b"bench"])
