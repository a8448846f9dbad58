"""The text formats. In each, users' names stay text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from reports.analysis import summary
from reports.render import tables
from reports.render.latex import latex as latex
from reports.rows import Row

_CSV_FIELDS = {
    "ms": ["latency_ms"],
    "change": ["change", "change_low", "change_high"],
    "won-lost": ["won", "lost"],
    "p": ["p_adjusted"],
}


def terminal(rows: list[Row], columns: Sequence[str] | None = None) -> str:
    """Aligned text at its natural width, so that no figure is ever cut."""
    records = summary.summarise(rows)
    shown = [tables.accuracy_table(records), tables.cost_table(records)]
    if any(record["comparison"] or record["flags"] for record in records):
        shown.insert(1, tables.verdict_table(records))
    if columns:
        shown = [tables.full_table(records, False, columns)]
    parts = [_aligned(table) for table in shown]
    if not columns and (accounts := tables.accounts(records)):
        lines = [f"{name}: " + "\n  ".join(texts) for name, texts in accounts.items()]
        parts.insert(2, "\n".join([tables.ACCOUNTS_TITLE, *lines]))
    return "\n\n".join([*parts, "\n".join(tables.notes(records, rows))]) + "\n"


def markdown(rows: list[Row], columns: Sequence[str] | None = None) -> str:
    records = summary.summarise(rows)
    table = tables.full_table(records, True, columns)

    def escape(text: str) -> str:
        text = re.sub(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(", r"\\\g<0>", " ".join(text.splitlines()))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    lines = [[escape(column.title) for column in table.columns], ["--:" if c.numeric else ":--" for c in table.columns]]
    lines += [[escape(text) for text in row] for section in table.sections.values() for row in section]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return body + "".join(f"\n{escape(note)}\n" for note in tables.notes(records, rows))


def spreadsheet(rows: list[Row], columns: Sequence[str] | None = None) -> str:
    records = summary.summarise(rows)
    flat = [summary.flatten(record) for record in records]
    first = ["dataset", "model", "defense", "norm", "eps", "n", *summary.measured_columns(records)]
    names = list(dict.fromkeys([*first, "latency_ms", "overhead", "verdict", *(key for row in flat for key in row)]))
    if columns:
        chosen = [field for name in columns for field in _CSV_FIELDS.get(name, [name])]
        names = list(dict.fromkeys([*first[:6], *chosen, "flags", "label", "model_label", "seed", "split", "setting"]))
    return _csv(names, ([row.get(name) for name in names] for row in flat))


def as_json(rows: list[Row]) -> str:
    # Through null, as JSON has no NaN: a plugin may fit one.
    records = json.loads(json.dumps(summary.summarise(rows)), parse_constant=lambda _: None)
    return json.dumps(records, indent=1) + "\n"


def samples(rows: list[Row]) -> str:
    """Further columns tell rows apart where the usual ones can't."""
    further = [name for name in ("seed", "split", "n", "setting") if _clash(rows, name)]
    lines = (
        (row.dataset, row.model, row.defense, row.eps, attack, index, label, prediction, *_values(row, further))
        for row in rows
        if row.labels is not None
        for attack, predictions in row.predictions.items()
        for index, (label, prediction) in enumerate(zip(row.labels.tolist(), predictions.tolist(), strict=True))
    )
    return _csv(["dataset", "model", "defense", "eps", "attack", "index", "label", "prediction", *further], lines)


def _values(row: Row, names: list[str]) -> list[object]:
    return [" ".join(value for _, value in row.setting) if name == "setting" else getattr(row, name) for name in names]


def _clash(rows: list[Row], name: str) -> bool:
    return len({(row.group, getattr(row, name)) for row in rows}) > len({row.group for row in rows})


def _csv(header: list[str], lines: Iterable[Iterable[Any]]) -> str:
    def cell(value: Any) -> Any:
        # A spreadsheet would run it as a formula.
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(cell, header))
    writer.writerows(map(cell, line) for line in lines)
    return text.getvalue()


def _aligned(table: tables.Table) -> str:
    titles = [column.title for column in table.columns]
    widths = [
        max(map(len, texts)) for texts in zip(titles, *(r for s in table.sections.values() for r in s), strict=True)
    ]

    def line(texts: list[str]) -> str:
        cells = zip(texts, widths, table.columns, strict=True)
        return "  ".join(text.rjust(width) if c.numeric else text.ljust(width) for text, width, c in cells).rstrip()

    lines = [table.title, line(titles), line(["-" * width for width in widths])]
    for heading, section in table.sections.items():
        lines += [f"{heading}:", *map(line, section)]
    return "\n".join(lines)


WITH_COLUMNS: dict[str, Callable[..., str]] = {
    "table": terminal,
    "markdown": markdown,
    "latex": latex,
    "csv": spreadsheet,
}
"""Those that also take the names of `tables.choices`."""
TEXT_FORMATS: dict[str, Callable[[list[Row]], str]] = {**WITH_COLUMNS, "json": as_json, "samples": samples}
