"""The terminal's one table: Table 3's columns, the worst case, the time and the verdict, fitted to a width."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from reports.analysis import pooling, published
from reports.render import columns, paper_table, tables
from reports.render.columns import Column
from reports.render.tables import GAP, Table
from reports.result import Result


class Overview(NamedTuple):
    """The table, and what became of the columns that were measured."""

    table: Table
    shown: list[str]
    """The names of its columns, as in `tables.choices`."""
    left_out: list[str]
    """The titles of the attacks that there was no room for."""


def fitted_to(width: int, results: list[Result]) -> Overview:
    """The fullest form of the table that fits `width` characters.

    Columns are first set on two lines. Then single attacks give way, which still count in the worst case. If not even
    that is enough, the table keeps all its columns, and is to be split.
    """
    whole = _all_columns(results)
    for chosen in _narrower_forms(whole, results):
        table = _table(chosen, results)
        if sum(table.width(column) + GAP for column in table.columns) - GAP <= width:
            left_out = [column.title for name, column in whole.items() if name not in chosen]
            return Overview(table, list(chosen), left_out)
    return Overview(_table(whole, results), list(whole), [])


def _all_columns(results: list[Result]) -> dict[str, Column]:
    """By name, the columns of the table where there is room for them all. The time and the verdict are never empty."""
    decimals = max(1, paper_table.decimals_for(pooling.table_rows(results)))
    measured = columns.measured(pooling.in_table_order(results), decimals)
    chosen = {name: column for name, column in measured.items() if name not in ("ms", "overhead")}
    closing = {"ms": columns.MEDIAN_TIME, "verdict": columns.VERDICT}
    table = _table(closing, results)
    return chosen | {name: column for name, column in closing.items() if any(table.cells(column))}


def _table(chosen: dict[str, Column], results: list[Result]) -> Table:
    """The table of the rows' names and the `chosen` columns."""
    title = tables.accuracy_title(results)
    return Table(title, [columns.DEFENSE, *chosen.values()], tables.sections_of(results))


def _narrower_forms(whole: dict[str, Column], results: list[Result]) -> Iterator[dict[str, Column]]:
    """Yields the columns as they are, and then in ever narrower forms."""
    yield whole
    stacked = whole
    for break_at in (" ", "(?<=-)", "(?<=Auto)(?=Attack$)"):
        stacked = {name: _on_two_lines(column, break_at) for name, column in stacked.items()}
        yield stacked
    attacks = columns.attack_column_names(results)
    of_table3 = {*published.COLUMNS, columns.RAND_AUTOATTACK}
    # Table 3's own attacks stay longest, and of those AutoAttack, which comes last.
    others = [name for name in reversed(whole) if name in attacks - of_table3]
    for dropped in [*others, *(name for name in whole if name in attacks & of_table3)]:
        stacked = {name: column for name, column in stacked.items() if name != dropped}
        yield stacked


def _on_two_lines(column: Column, break_at: str) -> Column:
    """A copy of a column whose title breaks at the pattern `break_at`, and whose cells break after their figure."""
    title = column.title if "\n" in column.title else re.sub(break_at, "\n", column.title, count=1)
    # A figure may be followed by a published one, a standard deviation or a certificate's confidence.
    return column._replace(title=title, text=lambda row: re.sub(r" (?=\(|±|at )", "\n", column.text(row)))
