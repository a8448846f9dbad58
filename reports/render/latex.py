"""The `latex` format: a tabular to paste or \\input, with the best accuracies in bold and the flags as footnotes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from reports.analysis.pooling import PooledResult
from reports.render import notes, tables
from reports.render.columns import FLAGS, Column
from reports.result import Result

_PREAMBLE = (
    "% Needs \\usepackage{booktabs}. With graphicx too, a table that is wider than the text shrinks to fit.\n"
    "% It is no whole document: \\input it in one. `report --columns` makes it narrower.\n"
)


def to_latex(results: list[Result], columns: Sequence[str] | None = None) -> str:
    """The text of `report --format latex`: the results as a tabular for a paper, with warnings as footnotes.

    `columns` are the names that the user gave in `--columns`. Without them, the tables of any corruptions follow.
    """
    flag_notes = notes.on_flags(results)
    flag_numbers = {flag: number for number, flag in enumerate(flag_notes, 1)}
    footnotes = [_footnote_marks([flag_numbers[flag]]) + escape(text) for flag, text in flag_notes.items()]
    footnotes += map(escape, [*notes.on_method(results), *notes.on_failures(results)])
    tabulars = [_tabular(tables.document_table(results, columns), flag_numbers, footnotes)]
    if not columns:
        # These have no warnings to mark. A tabular has no caption, so each one's title goes below it.
        tabulars += [_tabular(table, {}, [escape(table.title)]) for table in tables.corruption_tables(results)]
    return _PREAMBLE + "\\par\\medskip\n".join(tabulars)


def _tabular(table: tables.Table, flag_numbers: dict[str, int], footnotes: list[str]) -> str:
    """One table as a booktabs tabular, in a box that shrinks to the text's width if graphicx is loaded.

    Args:
        table: The table to draw. Its column of flags (warnings about a row's figures) is left out.
        flag_numbers: The number of each flag's footnote, for the marks after a row's name. If empty, there are none.
        footnotes: The lines under the table, already escaped.
    """
    shown = [column for column in table.columns if column is not FLAGS]
    body = []
    for heading, rows in table.sections.items():
        body += [r"\midrule", rf"\multicolumn{{{len(shown)}}}{{l}}{{\itshape {escape(heading)}}} \\"]
        best_values = [_best_value(column, rows) for column in shown]
        for row in rows:
            cells = [_cell(column, row, best) for column, best in zip(shown, best_values, strict=True)]
            if row.flags and flag_numbers:
                cells[0] += _footnote_marks(flag_numbers[flag] for flag in row.flags)
            body.append(" & ".join(cells) + r" \\")

    # The table's width as plain text, from which its font size and the width of its footnotes are estimated.
    characters = sum(tables.GAP + table.width(column) for column in shown)
    alignment = "".join("r" if column.numeric else "l" for column in shown)
    footnote_cell = rf"\multicolumn{{{len(shown)}}}{{p{{{_footnote_ems(characters):.0f}em}}}}"
    return "\n".join(
        [
            rf"\begingroup{_font_size(characters)}\setlength{{\tabcolsep}}{{0.45em}}%",
            r"\leavevmode\setbox0=\hbox{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            " & ".join(escape(column.title) for column in shown) + r" \\",
            *body,
            r"\bottomrule",
            *(rf"{footnote_cell}{{\raggedright\scriptsize {footnote}}} \\" for footnote in footnotes),
            r"\end{tabular}}%",
            r"\ifdefined\resizebox\ifdim\wd0>\linewidth\setbox0=\hbox{\resizebox{\linewidth}{!}{\copy0}}\fi\fi",
            r"\box0",
            "\\endgroup\n",
        ]
    )


def _font_size(characters: int) -> str:
    """The LaTeX command for the largest font in which a table that is so many `characters` wide fits 14 cm."""
    if characters <= 66:
        return r"\small"
    if characters <= 86:
        return r"\footnotesize"
    return r"\scriptsize"


def _footnote_ems(characters: int, ems_per_character: float = 0.42, min_ems: float = 22) -> float:
    """The width of the notes under a table that is so many `characters` wide, in ems.

    It is a little under the table's own width, so that a long note wraps and never stretches the table.
    """
    return max(min_ems, ems_per_character * characters)


def _footnote_marks(numbers: Iterable[int]) -> str:
    """The LaTeX superscript that refers to the footnotes with these numbers."""
    return rf"\textsuperscript{{{','.join(map(str, sorted(numbers)))}}}"


def _best_value(column: Column, rows: list[PooledResult]) -> float | None:
    """The highest value among `rows` in a column, to be set in bold. None where there is nothing to choose between."""
    if column.ranking_value is None:
        return None
    values = [value for value in map(column.ranking_value, rows) if value is not None]
    return max(values) if len(values) > 1 else None


def _cell(column: Column, row: PooledResult, best: float | None) -> str:
    """One cell of a LaTeX results table, with true minus signs, and in bold if its value is the column's `best`."""
    text = escape(column.text(row))
    if not column.numeric:
        return text
    text = re.sub(r"-(?=\d)(?<!e-)", "$-$", text)  # not the hyphen of an exponent
    value = column.ranking_value(row) if column.ranking_value else None
    if best is not None and value is not None and value > best - 1e-9:
        # Only the mean is bold, not the spread or the published figure after it.
        mean, space, rest = text.partition(" ")
        text = rf"\textbf{{{mean}}}{space}{rest}"
    return text.replace(r" $\pm$ ", r"$\pm$")  # without the spaces, to keep the table narrow


def escape(text: str) -> str:
    """`text` with each character that pdflatex would misread, or stop at, replaced by a command that prints it."""
    return text.translate(_ESCAPES)


def _greek_commands() -> dict[str, str]:
    """The LaTeX for each Greek letter, so that users' labels may have them: pdflatex stops at a bare one.

    The letters that are left out look like Latin ones, and have no command.
    """
    commands = {}
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ":
        # The command is the last word of the letter's Unicode name, in which lambda is spelled "LAMDA".
        name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
        commands[letter] = f"$\\{name.capitalize() if letter.isupper() else name.lower()}$"
    return commands


_ESCAPES = str.maketrans(
    {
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
        "±": r"$\pm$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "∞": r"$\infty$",
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **_greek_commands(),
    }
)
