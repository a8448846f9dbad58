from collections.abc import Sequence

from reports.analysis import summary
from reports.render import notes, tables, text_curves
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
    if not columns:
        parts += [*map(_aligned, tables.corruption_tables(records)), *text_curves.charts(records)]
    if not columns and (accounts := tables.accounts(records)):
        lines = [f"{name}: " + "\n  ".join(texts) for name, texts in accounts.items()]
        parts.insert(2, "\n".join([tables.ACCOUNTS_TITLE, *lines]))
    return "\n\n".join([*parts, "\n".join(notes.notes(records, rows))]) + "\n"


def _aligned(table: tables.Table) -> str:
    widths = [table.width(column) for column in table.columns]

    def padded(texts: list[str]) -> str:
        cells = zip(texts, widths, table.columns, strict=True)
        return "  ".join(text.rjust(width) if c.numeric else text.ljust(width) for text, width, c in cells).rstrip()

    shown = [table.title, padded([column.title for column in table.columns]), padded(["-" * width for width in widths])]
    for heading, lines in table.lines.items():
        shown.append(f"{heading}:")
        shown += [padded([column.of(line) for column in table.columns]) for line in lines]
    return "\n".join(shown)
