import re
from collections.abc import Sequence
from dataclasses import replace

from reports.analysis import summary
from reports.render import notes, tables
from reports.rows import Row


def markdown(rows: list[Row], columns: Sequence[str] | None = None) -> str:
    records = summary.summarise(rows)
    parts = [_table(tables.full_table(records, True, columns))]
    for table in [] if columns else tables.corruption_tables(records):
        for heading, section in table.lines.items():
            parts += [_escape(f"{table.title}. {heading}:") + "\n", _table(replace(table, lines={heading: section}))]
    return "\n".join([*parts, *(f"{_escape(note)}\n" for note in notes.notes(records, rows))])


def _table(table: tables.Table) -> str:
    lines = [
        [_escape(column.title) for column in table.columns],
        ["--:" if c.numeric else ":--" for c in table.columns],
    ]
    for section in table.lines.values():
        lines += [[_escape(column.of(line)) for column in table.columns] for line in section]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _escape(text: str) -> str:
    text = re.sub(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(", r"\\\g<0>", " ".join(text.splitlines()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
