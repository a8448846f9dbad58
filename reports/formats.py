"""The text formats. In each, users' names stay text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from reports import summary, tables
from reports.rows import Row

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
} | {character: f"\\{character}" for character in "&%$#_{}"}


def terminal(rows: list[Row]) -> str:
    """Aligned text at its natural width, so that no figure is ever cut."""
    records = summary.summarise(rows)
    shown = [tables.accuracy_table(records), tables.cost_table(records)]
    if any(record["comparison"] or record["flags"] for record in records):
        shown.insert(1, tables.verdict_table(records))
    parts = [_aligned(table) for table in shown]
    if accounts := tables.accounts(records):
        lines = [f"{name}: " + "\n  ".join(texts) for name, texts in accounts.items()]
        parts.insert(2, "\n".join([tables.ACCOUNTS_TITLE, *lines]))
    return "\n\n".join([*parts, "\n".join(tables.notes(records, rows))]) + "\n"


def markdown(rows: list[Row]) -> str:
    records = summary.summarise(rows)
    table = tables.full_table(records, with_model=True)

    def escape(text: str) -> str:
        text = re.sub(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(", r"\\\g<0>", " ".join(text.splitlines()))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    lines = [[escape(column.title) for column in table.columns], ["--:" if c.numeric else ":--" for c in table.columns]]
    lines += [[escape(text) for text in row] for section in table.sections.values() for row in section]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return body + "".join(f"\n{escape(note)}\n" for note in tables.notes(records, rows))


def latex(rows: list[Row]) -> str:
    """A tabular to \\input. It needs booktabs."""
    records = summary.summarise(rows)
    table = tables.full_table(records, with_model=False)
    notes = tables.notes(records, rows)
    # Flags go by number, to keep the table narrow enough for a page.
    numbers = {name: i for i, name in enumerate(dict.fromkeys(name for r in records for name in r["flags"]), 1)}
    notes = [f"({numbers[name]}) {note}" if (name := note.partition(":")[0]) in numbers else note for note in notes]

    def line(texts: Iterable[str]) -> str:
        return " & ".join(text.translate(str.maketrans(_LATEX)) for text in texts) + r" \\"

    def spanning(text: str, alignment: str, style: str) -> str:
        return rf"\multicolumn{{{len(table.columns)}}}{{{alignment}}}{{{style} {line([text])[:-3]}}} \\"

    lines = [
        r"% Needs \usepackage{booktabs}",
        rf"\begin{{tabular}}{{{''.join('r' if column.numeric else 'l' for column in table.columns)}}}",
        r"\toprule",
        line(column.title for column in table.columns),
    ]
    for heading, section in table.sections.items():
        lines += [r"\midrule", spanning(heading, "l", r"\itshape")]
        lines += [line([*row[:-1], ", ".join(str(numbers[n]) for n in row[-1].split(", ") if n)]) for row in section]
    lines += [r"\bottomrule", *(spanning(note, "l", r"\footnotesize") for note in notes), r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def spreadsheet(rows: list[Row]) -> str:
    records = summary.summarise(rows)
    flat = [summary.flatten(record) for record in records]
    first = ["dataset", "model", "defense", "norm", "eps", "n", *summary.measured_columns(records)]
    names = list(dict.fromkeys([*first, "latency_ms", "overhead", "verdict", *(key for row in flat for key in row)]))
    return _csv(names, ([row.get(name) for name in names] for row in flat))


def as_json(rows: list[Row]) -> str:
    # Through null, as JSON has no NaN: a plugin may fit one.
    records = json.loads(json.dumps(summary.summarise(rows)), parse_constant=lambda _: None)
    return json.dumps(records, indent=1) + "\n"


def samples(rows: list[Row]) -> str:
    lines = (
        (row.dataset, row.model, row.defense, row.eps, attack, index, label, prediction)
        for row in rows
        if row.labels is not None
        for attack, predictions in row.predictions.items()
        for index, (label, prediction) in enumerate(zip(row.labels.tolist(), predictions.tolist(), strict=True))
    )
    return _csv(["dataset", "model", "defense", "eps", "attack", "index", "label", "prediction"], lines)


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


TEXT_FORMATS: dict[str, Callable[[list[Row]], str]] = {
    "table": terminal,
    "markdown": markdown,
    "latex": latex,
    "csv": spreadsheet,
    "json": as_json,
    "samples": samples,
}
