"""The CSV formats: a line for each row, or for each image."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from reports.analysis import lines, summary
from reports.records import Record
from reports.rows import CURVE, Row

_CSV_FIELDS = {
    "ms": ["latency_ms"],
    "change": ["change", "change_low", "change_high"],
    "won-lost": ["won", "lost"],
    "p": ["p_adjusted"],
}


def spreadsheet(rows: list[Row], columns: Sequence[str] | None = None) -> str:
    records = summary.summarise(rows)
    flat = [summary.flatten(record) for record in records]
    first = ["dataset", "model", "defense", "norm", "eps", "n", *summary.measured_columns(records)]
    names = list(dict.fromkeys([*first, "latency_ms", "overhead", "verdict", *(key for row in flat for key in row)]))
    if columns:
        chosen = [field for name in columns for field in _CSV_FIELDS.get(name, [name])]
        names = list(dict.fromkeys([*first[:6], *chosen, "flags", "label", "model_label", "seed", "split", "setting"]))
        names += [name for name in summary.SOMETIMES if any(name in row for row in flat)]
    return _csv(names, ([row.get(name) for name in names] for row in flat))


def samples(rows: list[Row]) -> str:
    """Further columns tell rows apart where the usual ones can't, and hold what other kinds of result measured."""
    records = {lines.key_of(record): record for record in summary.summarise(rows)}
    pairs = [(row, records[row.key]) for row in rows if not row.skipped]
    further = [name for name in ("seed", "split", "n", "setting") if _clash(rows, name)]
    further += ["norm"] * (len({row.norm for row in rows}) > 1)
    further += [name for name in ("variant", "pending") if any(record.get(name) for _, record in pairs)]
    measured = list(
        dict.fromkeys(name for row in rows for name, each in row.figures.items() if each.per_image is not None)
    )
    body = (
        line for row, record in pairs for line in _images(row, [_tag(row, record, name) for name in further], measured)
    )
    return _csv(
        ["dataset", "model", "defense", "eps", "attack", "index", "label", "prediction", *further, *measured], body
    )


def radii(rows: list[Row]) -> str:
    """A line for each image of each curve. Further columns tell curves apart where the usual ones can't."""
    records = {lines.key_of(record): record for record in summary.summarise(rows)}
    curves = [
        (records[row.key], row.radii)
        for row in rows
        if row.radii is not None and row.details[CURVE]["eps"][-1] == row.radius
    ]
    usual = ["dataset", "model", "defense", "norm"]
    further = list[str]()

    def distinct(*names: str) -> int:
        return len({tuple(map(record.get, names)) for record, _ in curves})

    for name in ("seed", "eps", "split", "n", "setting", "variant"):
        further += [name] * (distinct(*usual, *further, name) > distinct(*usual, *further))
    body = (
        (*map(record.get, usual), index, radius if radius < np.inf else None, *map(record.get, further))
        for record, values in curves
        for index, radius in enumerate(values.tolist())
    )
    return _csv([*usual, "index", "radius", *further], body)


def _tag(row: Row, record: Record, name: str) -> object:
    joined = {"setting": [value for _, value in row.setting], "pending": row.pending}
    return " ".join(joined[name]) if name in joined else record.get(name)


def _images(row: Row, tags: list[object], measured: list[str]) -> Iterator[tuple[object, ...]]:
    values = {name: each.per_image.tolist() for name, each in row.figures.items() if each.per_image is not None}
    columns = [values.get(name, [None] * row.n) for name in measured]
    for attack, predictions in row.predictions.items() if row.labels is not None else ():
        for index, (label, prediction, *more) in enumerate(
            zip(np.asarray(row.labels), predictions, *columns, strict=True)
        ):
            yield row.dataset, row.model, row.defense, row.eps, attack, index, label, prediction, *tags, *more


def _clash(rows: list[Row], name: str) -> bool:
    return len({(row.group, getattr(row, name)) for row in rows}) > len({row.group for row in rows})


def _csv(header: list[str], body: Iterable[Iterable[Any]]) -> str:
    def cell(value: Any) -> Any:
        # A spreadsheet would run it as a formula.
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(cell, header))
    writer.writerows(map(cell, line) for line in body)
    return text.getvalue()
