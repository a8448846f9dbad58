from collections.abc import Sequence

from reports.analysis import summary
from reports.render import tables
from reports.rows import Row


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
