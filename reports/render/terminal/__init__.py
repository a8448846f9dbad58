"""The `table` format: one table and the answer, or every detail, as plain text for a terminal."""

import shutil
import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from reports.constants import AUDIT, BASELINE
from reports.render import answers, notes, tables
from reports.render.columns import FLAGS
from reports.render.tables import GAP, Table
from reports.render.terminal import curves, overview
from reports.result import Result


def to_terminal(
    results: list[Result], columns: Sequence[str] | None = None, *, details: bool = False, width: int | None = None
) -> str:
    """The report as plain text: one table, what the reader must know to trust it, and the answer.

    Args:
        results: The analysed results to show.
        columns: Names from `tables.choices`. With these, there is only the table of those columns, and its notes.
        details: Whether to add the statistics, the audit's steps, the costs and every note, in further tables.
        width: The characters across. By default the terminal's, and at least 80.
    """
    width = width or max(80, shutil.get_terminal_size().columns)
    if columns:
        parts = [_draw(tables.document_table(results, columns), width), _wrap(notes.all_notes(results), width)]
    else:
        parts = _detailed_parts(results, width) if details else _short_parts(results, width)
        # The report ends by saying in words whether each defence helps.
        for heading, sentences in answers.by_heading(results).items():
            paragraphs = [f"{row.name} {text}" for row, text in sentences]
            parts.append(_wrap([f"The answer for {heading}:", *paragraphs], width))
    return "\n\n".join(part for part in parts if part) + "\n"


def _short_parts(results: list[Result], width: int) -> list[str]:
    """What comes before the answer by default: the one table, whatever an option asked for, and the essential notes."""
    table, shown, left_out = overview.fitted_to(width, results)
    lines = [*_on_abbreviations(results), *_on_transfer(results), *notes.essential(results, shown)]
    if left_out:
        lines.append(f"There is no room here for these attacks, which the worst case counts: {', '.join(left_out)}.")
    lines.append("`report --details` shows the statistics, every attack and its cost.")
    drawn = [_draw(each, width) for each in (table, *tables.corruption_tables(results))]
    return [*drawn, *curves.charts(results), _wrap(lines, width)]


def _detailed_parts(results: list[Result], width: int) -> list[str]:
    """What comes before the answer under `--details`. Columns that don't fit follow in a further block."""
    parts = [_draw(tables.accuracy_table(results), width)]
    lines = [*_on_transfer(results), *notes.all_notes(results)]
    has_test = any(result.comparison.test for result in results)
    # The table of verdicts would be of no use with no test against a baseline and no warning to show.
    if has_test or any(result.flags for result in results):
        parts.append(_draw(tables.verdict_table(results).without_empty_columns(), width))
    if has_test:
        lines.insert(0, "Won/lost: the images that are robust only with the defence / only with the baseline.")
    if any(AUDIT in result.cost.seconds and result.setup.defense == BASELINE for result in results):
        lines.append("The undefended model is audited too, so that the comparison is fair.")
    parts += [_wrap(lines, width), _wrap(_audit_paragraphs(results), width)]
    further = [tables.cost_table(results).without_empty_columns(), *tables.corruption_tables(results)]
    parts += [_draw(table, width) for table in further if len(table.columns) > 1]
    return [*parts, *curves.charts(results)]


def _on_abbreviations(results: list[Result]) -> list[str]:
    """The notes that spell out the names that a first run shows: the defences of Table 3, and the demo's data."""
    meanings = {"rfi": "Robust Feature Inference", "sodef": "a stable neural ODE", "antiadv": "an anti-adversary layer"}
    shown = {result.names.defense for result in results}
    clauses = [f"{name} is {meaning}" for name, meaning in meanings.items() if name in shown]
    notes = [f"{'; '.join(clauses)}."] if clauses else []
    if any(result.setup.dataset == "digits" for result in results):
        notes.append("The data set digits is scikit-learn's handwritten digits, of 8 x 8 pixels.")
    return notes


def _on_transfer(results: list[Result]) -> list[str]:
    """The note that says what the column of transfer examples means, if there is one."""
    if not any("transfer" in result.accuracy.counts for result in results):
        return []
    return ["Transfer: our own multi-target PGD attacks the undefended model, and every row faces those examples."]


def _audit_paragraphs(results: list[Result]) -> list[str]:
    """The terminal report's section on how much of each defence's gain survived our adaptive attacks (the audit).

    After a title, each defence has a paragraph, with the tests of those attacks indented below. Empty if none has one.
    """
    paragraphs = []
    for name, (account, *tests) in tables.audit_accounts(results).items():
        paragraphs.append(f"{name}: {account}")
        paragraphs += [f"  {test}" for test in tests]
    on_counts = (
        "The audit starts from the images that survived all of the table's attacks. "
        "There can be fewer of these than any single attack's column suggests."
    )
    return [tables.ACCOUNTS_TITLE, on_counts, *paragraphs] if paragraphs else []


def _wrap(paragraphs: list[str], width: int) -> str:
    """Wraps paragraphs to a terminal's `width`, with a hanging indent to show where each begins. No word is split."""
    wrapper = textwrap.TextWrapper(width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, paragraphs))


def _draw(table: Table, width: int) -> str:
    """A table as aligned text for a terminal. Columns that don't fit in `width` characters follow in further tables."""
    blocks = []
    for part in table.split_to_fit(width):
        # Only the first part has a title. A later one needn't repeat a heading that all the rows share.
        with_headings = bool(part.title) or len(table.sections) > 1
        blocks.append(_draw_block(part, width, with_headings))
    return "\n\n".join(blocks)


def _draw_block(table: Table, width: int, with_headings: bool) -> str:
    """Draws a table that already fits a terminal's `width` as aligned text: its title, header, a rule, and its rows.

    `with_headings` puts a line that names the model and threat above each section of rows.
    """
    widths = [table.width(column) for column in table.columns]
    if table.columns[-1] is FLAGS:  # the list of warnings gets the room that is left, and wraps within that
        room = width - sum(column_width + GAP for column_width in widths[:-1])
        widths[-1] = min(widths[-1], max(tables.LONGEST_FLAG, room))
    lines = [_wrap([table.title], width)] if table.title else []
    # Titles of one line stand on the rule, beside the second line of the others.
    titles = _side_by_side([column.title.split("\n")[::-1] for column in table.columns])
    lines += [_align(cells, widths, table) for cells in reversed(titles)]
    lines.append(_align(["-" * column_width for column_width in widths], widths, table))
    for heading, rows in table.sections.items():
        if with_headings:
            lines.append(_wrap([f"{heading}:"], width))
        for row in rows:
            row_lines = _side_by_side([column.text(row).split("\n") for column in table.columns])
            lines += [_align(cells, widths, table) for cells in row_lines]
    return "\n".join(lines)


def _side_by_side(cells: list[list[str]]) -> list[list[str]]:
    """Turns the lines of each cell of a row into the cells of each of its lines."""
    return [list(line) for line in zip_longest(*cells, fillvalue="")]


def _align(cells: list[str], widths: list[int], table: Table) -> str:
    """One row of a terminal table, with each cell padded so that the columns line up. A long last cell wraps below."""
    *leading, last = cells
    last_lines = textwrap.wrap(last, widths[-1], break_long_words=False, break_on_hyphens=False)
    first_line, *further_lines = last_lines or [""]
    padded = [
        cell.rjust(width) if column.numeric else cell.ljust(width)
        for cell, width, column in zip([*leading, first_line], widths, table.columns, strict=True)
    ]
    indent = " " * sum(width + GAP for width in widths[:-1])
    return "\n".join([(" " * GAP).join(padded).rstrip(), *(indent + line for line in further_lines)])
