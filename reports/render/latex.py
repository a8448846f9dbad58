"""A tabular to paste or \\input: the best accuracies in bold, and flags as footnotes. It needs booktabs."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from reports.analysis import summary
from reports.analysis.lines import Line
from reports.render import notes, tables
from reports.rows import Row

_SPECIAL = {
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
} | {character: f"\\{character}" for character in "&%$#_{}"}
# pdflatex stops at a Greek letter outside mathematics. Those left out here look like Latin ones, and have no command.
for _letter in map(chr, [*range(0x3B1, 0x3BF), 0x3C0, 0x3C1, *range(0x3C3, 0x3CA), *map(ord, "ΓΔΘΛΞΠΣΦΨΩ")]):
    _name = unicodedata.name(_letter).split()[-1].replace("LAMDA", "LAMBDA")
    _SPECIAL[_letter] = f"$\\{_name.capitalize() if _letter.isupper() else _name.lower()}$"

# A table of up to this many characters across fits a page of 14 cm at that size.
SIZES = {66: r"\small", 86: r"\footnotesize"}
EMS_PER_CHARACTER = 0.42
MIN_NOTE_EMS = 22


def latex(rows: list[Row], columns: Sequence[str] | None = None) -> str:
    records = summary.summarise(rows)
    table = tables.full_table(records, False, columns)
    explained = notes.on_flags(records)
    numbers = {name: number for number, name in enumerate(explained, 1)}
    footnotes = [_marks([numbers[name]]) + escape(text) for name, text in explained.items()]
    footnotes += map(escape, [*notes.on_method(records, rows), *notes.on_failures(records)])
    further = [
        _tabular(each, {}, [escape(each.title)]) for each in ([] if columns else tables.corruption_tables(records))
    ]
    needs = "% Needs \\usepackage{booktabs}. With graphicx too, a table that is wider than the text shrinks to fit.\n"
    needs += "% It is no whole document: \\input it in one. `report --columns` makes it narrower.\n"
    return needs + "\\par\\medskip\n".join([_tabular(table, numbers, footnotes), *further])


def _tabular(table: tables.Table, numbers: dict[str, int], footnotes: list[str]) -> str:
    """`numbers` are those of the flags' footnotes."""
    shown = [column for column in table.columns if column is not tables.FLAGS]
    body = []
    for heading, lines in table.lines.items():
        body += [r"\midrule", rf"\multicolumn{{{len(shown)}}}{{l}}{{\itshape {escape(heading)}}} \\"]
        best = [_best(column, lines) for column in shown]
        for line in lines:
            cells = [_cell(column, line, top) for column, top in zip(shown, best, strict=True)]
            if line.flags and numbers:
                cells[0] += _marks(numbers[name] for name in line.flags)
            body.append(" & ".join(cells) + r" \\")

    width = sum(2 + table.width(column) for column in shown)
    size = next((size for limit, size in SIZES.items() if width <= limit), r"\scriptsize")
    # A little under the table's own width, so that a long note wraps and never stretches it.
    across = rf"\multicolumn{{{len(shown)}}}{{p{{{max(MIN_NOTE_EMS, EMS_PER_CHARACTER * width):.0f}em}}}}"
    return "\n".join(
        [
            rf"\begingroup{size}\setlength{{\tabcolsep}}{{0.45em}}%",
            r"\leavevmode\setbox0=\hbox{%",
            rf"\begin{{tabular}}{{{''.join('r' if column.numeric else 'l' for column in shown)}}}",
            r"\toprule",
            " & ".join(escape(column.title) for column in shown) + r" \\",
            *body,
            r"\bottomrule",
            *(rf"{across}{{\raggedright\scriptsize {footnote}}} \\" for footnote in footnotes),
            r"\end{tabular}}%",
            r"\ifdefined\resizebox\ifdim\wd0>\linewidth\setbox0=\hbox{\resizebox{\linewidth}{!}{\copy0}}\fi\fi",
            r"\box0",
            "\\endgroup\n",
        ]
    )


def escape(text: str) -> str:
    return text.translate(str.maketrans(_SPECIAL))


def _marks(footnotes: Iterable[int]) -> str:
    return rf"\textsuperscript{{{','.join(map(str, sorted(footnotes)))}}}"


def _best(column: tables.Column, lines: list[Line]) -> float | None:
    """None where there is nothing to choose between."""
    merits = [merit for line in lines if column.merit and (merit := column.merit(line)) is not None]
    return max(merits) if len(merits) > 1 else None


def _cell(column: tables.Column, line: Line, best: float | None) -> str:
    text = escape(column.of(line))
    if column.numeric:
        text = re.sub(r"-(?=\d)(?<!e-)", "$-$", text)
    merit = column.merit(line) if column.merit else None
    if best is not None and merit is not None and merit > best - 1e-9:
        mean, space, rest = text.partition(" ")
        text = rf"\textbf{{{mean}}}{space}{rest}"
    return text.replace(r" $\pm$ ", r"$\pm$") if column.numeric else text
