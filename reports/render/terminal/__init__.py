import shutil
import textwrap
from collections.abc import Sequence

from reports.analysis import summary
from reports.render import answers, notes, tables
from reports.render.terminal.curves import charts
from reports.rows import Row

MIN_WIDTH = 80


def terminal(rows: list[Row], columns: Sequence[str] | None = None) -> str:
    """As wide as the terminal. No figure is ever cut: columns that don't fit follow in a further block."""
    records = summary.summarise(rows)
    width = max(MIN_WIDTH, shutil.get_terminal_size().columns)
    explained = _wrapped(notes.notes(records, rows), width)
    if columns:
        return f"{_aligned(tables.full_table(records, False, columns), width)}\n\n{explained}\n"
    parts = [_aligned(tables.accuracy_table(records), width)]
    if any(record["comparison"] or record["flags"] for record in records):
        parts.append(_aligned(tables.verdict_table(records), width))
    if accounts := tables.accounts(records):
        lines = [
            line
            for name, (first, *tests) in accounts.items()
            for line in (f"{name}: {first}", *(f"  {test}" for test in tests))
        ]
        parts.append(_wrapped([tables.ACCOUNTS_TITLE, *lines], width))
    parts += [_aligned(table, width) for table in (tables.cost_table(records), *tables.corruption_tables(records))]
    parts += [*charts(records), explained]
    for heading, sentences in answers.of(records).items():
        parts.append(
            _wrapped([f"The answer for {heading}:", *(f"{line.name} {text}" for line, text in sentences)], width)
        )
    return "\n\n".join(filter(None, parts)) + "\n"


def _wrapped(paragraphs: list[str], width: int) -> str:
    wrapper = textwrap.TextWrapper(width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, paragraphs))


def _aligned(table: tables.Table, width: int) -> str:
    return "\n\n".join(_block(part, width, bool(part.title) or len(table.lines) > 1) for part in table.within(width))


def _block(table: tables.Table, width: int, has_headings: bool) -> str:
    widths = [table.width(column) for column in table.columns]
    if table.columns[-1] is tables.FLAGS:  # a list, which may go on in the next line
        widths[-1] = min(widths[-1], max(tables.LONGEST_FLAG, width - sum(widths[:-1]) - 2 * len(widths[:-1])))

    def padded(texts: list[str]) -> str:
        *texts, last = texts
        last, *more = textwrap.wrap(last, widths[-1], break_long_words=False, break_on_hyphens=False) or [""]
        cells = zip([*texts, last], widths, table.columns, strict=True)
        line = "  ".join(text.rjust(size) if c.numeric else text.ljust(size) for text, size, c in cells).rstrip()
        return "\n".join([line, *(" " * (sum(widths[:-1]) + 2 * len(texts)) + each for each in more)])

    shown = [padded([column.title for column in table.columns]), padded(["-" * size for size in widths])]
    for heading, lines in table.lines.items():
        shown += [_wrapped([f"{heading}:"], width)] * has_headings
        shown += [padded([column.of(line) for column in table.columns]) for line in lines]
    return "\n".join([_wrapped([table.title], width)] * bool(table.title) + shown)
