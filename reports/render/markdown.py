import re
from collections.abc import Sequence

from reports.analysis import summary
from reports.render import notes, tables
from reports.rows import Row


def markdown(rows: list[Row], columns: Sequence[str] | None = None) -> str:
    records = summary.summarise(rows)
    table = tables.full_table(records, True, columns)

    def escape(text: str) -> str:
        text = re.sub(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(", r"\\\g<0>", " ".join(text.splitlines()))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    lines = [[escape(column.title) for column in table.columns], ["--:" if c.numeric else ":--" for c in table.columns]]
    for section in table.lines.values():
        lines += [[escape(column.of(line)) for column in table.columns] for line in section]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return body + "".join(f"\n{escape(note)}\n" for note in notes.notes(records, rows))
