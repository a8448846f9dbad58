"""The `markdown` format."""

import re
from collections.abc import Sequence
from dataclasses import replace

from reports.render import notes, tables
from reports.result import Result

_MARKUP = re.compile(
    r"""
    [\\`*|~$]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore, unless it is inside a word
    | (?<=\])\(                   # the bracket that would open a link's address
    """,
    re.VERBOSE,
)


def to_markdown(results: list[Result], columns: Sequence[str] | None = None) -> str:
    """The text of `report --format markdown`: the results as one table, and then its footnotes.

    `columns` are the names that the user gave in `--columns`. Without them, the tables of any corruptions come between
    the two.
    """
    # A Markdown table has no section headings, so the dataset, model, threat and n get columns (`with_setup`).
    parts = [_draw(tables.document_table(results, columns, with_setup=True))]
    if not columns:
        for table in tables.corruption_tables(results):
            for heading, rows in table.sections.items():
                parts.append(_escape(f"{table.title}. {heading}:") + "\n")
                parts.append(_draw(replace(table, sections={heading: rows})))
    parts += [_escape(note) + "\n" for note in notes.all_notes(results)]
    return "\n".join(parts)


def _draw(table: tables.Table) -> str:
    """A table's rows in Markdown's pipe syntax, which has no place for its title or its headings."""
    lines = [
        [_escape(column.title) for column in table.columns],
        ["--:" if column.numeric else ":--" for column in table.columns],
    ]
    for rows in table.sections.values():
        lines += [[_escape(column.text(row)) for column in table.columns] for row in rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _escape(text: str) -> str:
    """`text` on one line, and escaped so that nothing in it is read as Markdown or HTML."""
    one_line = " ".join(text.splitlines())
    escaped = _MARKUP.sub(r"\\\g<0>", one_line)  # a backslash before each character that Markdown would act on
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
