"""The `latex` format: a table to \\input in a paper, with the best accuracies in bold and the flags as footnotes."""

import re
import string
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

from reports.analysis import pooling
from reports.analysis.pooling import PooledResult
from reports.constants import AUDIT
from reports.render import notes, paper_table, tables
from reports.render.columns import OVERHEAD, TITLES, Column
from reports.render.paper_table import Band, Line, PaperTable
from reports.result import Result

_PREAMBLE = r"""% \input this in a table, or in a table* if it is too wide for one column.
% `report --columns` makes it narrower.
% Needs \usepackage{booktabs}. With graphicx too, a table that fits in no font shrinks to the text's width.
"""
_FRAME = string.Template(
    r"""\noindent\begin{minipage}{\linewidth}\centering\smallskip
\def\resultstabular{\setlength{\tabcolsep}{0.45em}%
$tabular}%
% The largest font in which the table fits.
\setbox0=\hbox{\small\resultstabular}%
\ifdim\wd0>\linewidth\setbox0=\hbox{\footnotesize\resultstabular}\fi
\ifdim\wd0>\linewidth\setbox0=\hbox{\scriptsize\resultstabular}\fi
\ifdefined\resizebox\ifdim\wd0>\linewidth\setbox0=\hbox{\resizebox{\linewidth}{!}{\copy0}}%
\GenericWarning{}{LaTeX Warning: The results table was shrunk to fit. Use a table*, or fewer columns}\fi\fi
% The notes are as wide as the table, within reason.
\dimen0=\wd0 \ifdim\dimen0<20em \dimen0=20em \fi \ifdim\dimen0>\linewidth \dimen0=\linewidth \fi
\edef\noteswidth{\the\dimen0}%
\leavevmode\box0\par\smallskip
\parbox{\noteswidth}{\scriptsize\raggedright
$notes\par}
\end{minipage}
"""
)
_NORMS = {"Linf": r"$\ell_\infty$", "L2": r"$\ell_2$", "L1": r"$\ell_1$"}


def to_latex(results: list[Result], columns: Sequence[str] | None = None) -> str:
    """The text of `report --format latex`: the results as a table for a paper, with the notes that apply to it.

    `columns` are the names that the user gave in `--columns`. Without them, the tables of any corruptions follow.
    """
    rows = pooling.table_rows(results)
    table = tables.document_table(results, columns, decimals=paper_table.decimals_for(rows)).without_empty_columns()
    flag_notes = notes.on_flags(results)
    marks = {flag: _letters(index) for index, flag in enumerate(flag_notes)}
    on_columns = [*_on_headings(table, rows), *notes.on_method(results, columns), *notes.on_failures(results, columns)]
    footnotes = [" ".join(map(escape, on_columns))]
    footnotes += [_superscript([marks[flag]]) + escape(text) for flag, text in flag_notes.items()]
    parts = [_draw(table, marks, footnotes, with_threat=True)]
    if not columns:
        # No attack is involved in these, so they have no threat and no warnings.
        parts += [_draw(each, {}, [""], with_threat=False) for each in tables.corruption_tables(results)]
    return _PREAMBLE + "\\par\\medskip\n".join(parts)


def _on_headings(table: tables.Table, rows: list[PooledResult]) -> list[str]:
    """The notes that define those of our column titles that the reader of a paper can't be expected to know."""
    definitions = []
    if any(column.title == TITLES["worst"] for column in table.columns):
        definitions.append(f"Worst case: correct when clean and under every attack{_attacks_that_count(rows)}.")
    if OVERHEAD in table.columns:
        definitions.append("Overhead: time relative to the undefended model.")
    return definitions


def _attacks_that_count(rows: list[PooledResult]) -> str:
    """The words after "every attack" that list those behind the worst case, with any that the run added by itself."""
    results = [result for row in rows for result in row.seeds]
    names = dict.fromkeys(name for result in results for name in result.accuracy.predictions)
    titles = [TITLES.get(name, name) for name in names if name not in ("clean", AUDIT)]
    if any((result.audit.attacked | result.audit.screened).any() for result in results):
        titles.append("further adaptive attacks")
    return f" that the row faced ({', '.join(titles)})" if titles else ""


def _draw(table: tables.Table, marks: dict[str, str], footnotes: list[str], with_threat: bool) -> str:
    """One table as a booktabs tabular with its notes below, in a box as wide as the text.

    Args:
        table: The table to draw. Its column of flags (warnings about a row's figures) becomes `marks`.
        marks: The letter of each flag's footnote. A flag that has none isn't marked.
        footnotes: The paragraphs under the table, already escaped. The table's title goes in front of the first.
        with_threat: Whether the figures depend on the norm and eps.
    """
    paper = paper_table.arrange(table, lambda result: _setting(result, with_threat))
    header = [*_header(paper), r"\midrule"]
    body: list[str] = []
    known_setting = paper.shared_setting
    for band in paper.bands:
        if body:
            body.append(r"\midrule")
        body += _band_heading(paper, band, known_setting)
        known_setting = band.setting
        body += [_line(paper, band, line, marks) for line in band.lines]

    per_model = "".join("r" if column.numeric else "l" for column in paper.columns)
    alignment = "l" + "r" * len(paper.parameters) + per_model * paper.models_across
    tabular = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *header, *body, r"\bottomrule", r"\end{tabular}"]
    first, *others = footnotes
    paragraphs = [f"{_title(table, paper)} {first}".strip(), *others]
    return _FRAME.substitute(tabular="\n".join(tabular), notes="\\par\n".join(paragraphs))


def _setting(result: Result, with_threat: bool) -> str:
    """The LaTeX for what the models that stand side by side share: the data, threat, n and any unusual conditions."""
    setup = result.setup
    threat = rf", {_NORMS.get(setup.norm, escape(setup.norm))}, $\epsilon$~=~{escape(setup.eps)}" if with_threat else ""
    size = tables.size_of(result).replace(" = ", "~=~")
    return f"{escape(setup.dataset)}{threat}, {size}{escape(tables.qualifiers_of(result))}"


def _title(table: tables.Table, paper: PaperTable) -> str:
    """The sentence that opens a table's notes, with whatever all its rows share and no heading says."""
    parts = [escape(table.title)]
    if paper.shared_models and paper.models_across == 1:
        parts.append(escape(paper.shared_models[0]))
    if paper.shared_setting:
        parts.append(paper.shared_setting)
    title, *shared = parts
    return f"{title}: {' on '.join(shared)}." if shared else f"{title}."


def _header(paper: PaperTable) -> list[str]:
    """The lines at the top of a tabular: the models, if they are the same all the way down, and the columns' titles."""
    titles = ["Defence", *paper.parameters, *[column.title for column in paper.columns] * paper.models_across]
    models = _model_names(paper, paper.shared_models) if paper.shared_models and paper.models_across > 1 else []
    return [*models, _join(map(escape, titles))]


def _band_heading(paper: PaperTable, band: Band, known_setting: str) -> list[str]:
    """The lines above a band: its models, unless all bands share those, and its setting, unless that is known."""
    words = []
    names_models = not paper.shared_models
    if names_models and paper.models_across == 1:
        words.append(escape(band.models[0]))
    if band.setting != known_setting:
        words.append(band.setting)
    lines = []
    if words:
        lines.append(rf"\multicolumn{{{paper.column_count}}}{{l}}{{\itshape {' on '.join(words)}}} \\")
    if names_models and paper.models_across > 1:
        lines += _model_names(paper, band.models)
    return lines


def _model_names(paper: PaperTable, models: list[str]) -> list[str]:
    """The two lines that put each model's name, and a rule, over its columns."""
    span = len(paper.columns)
    cells = [""] * (1 + len(paper.parameters))
    rules = ""
    for place, model in enumerate(models):
        first = 2 + len(paper.parameters) + place * span
        cells.append(rf"\multicolumn{{{span}}}{{c}}{{{_wrapped(model, '[b]{@{}c@{}}')}}}")
        rules += rf"\cmidrule(lr){{{first}-{first + span - 1}}}"
    return [_join(cells), rules]


def _line(paper: PaperTable, band: Band, line: Line, marks: dict[str, str]) -> str:
    """One defence's line of a tabular: its name, its parameters, and its figures on each model.

    A flag is marked on the name if all the models raised it, and otherwise on the figure of each that did.
    """
    rows = [row for row in line.rows if row]
    shared_flags = [flag for flag in marks if all(flag in row.flags for row in rows)]
    name = _wrapped(line.name, "[t]{@{}l@{}}") + _superscript(marks[flag] for flag in shared_flags)
    cells = [name, *(_with_minus_signs(escape(line.values.get(key, ""))) for key in paper.parameters)]
    titles = [column.title for column in paper.columns]
    marked = titles.index(TITLES["worst"]) if TITLES["worst"] in titles else 0
    for row, model_rows in zip(line.rows, band.rows_by_model, strict=True):
        if row is None:
            cells += ["--"] * len(paper.columns)
            continue
        figures = [_cell(column, row, _best_value(column, model_rows)) for column in paper.columns]
        if own_flags := [flag for flag in marks if flag in row.flags and flag not in shared_flags]:
            # In front, so that the digits still line up.
            figures[marked] = _superscript(marks[flag] for flag in own_flags) + figures[marked]
        cells += figures
    return _join(cells)


def _join(cells: Iterable[str]) -> str:
    """One line of a tabular."""
    return " & ".join(cells) + r" \\"


def _wrapped(name: str, tabular_arguments: str) -> str:
    """The LaTeX for a name in a cell. A long one takes several lines, so that it doesn't make the table shrink."""
    lines = textwrap.wrap(name, paper_table.LONGEST_NAME)
    if len(lines) < 2:
        return escape(name)
    return rf"\begin{{tabular}}{tabular_arguments}" + r"\\ ".join(map(escape, lines)) + r"\end{tabular}"


def _letters(index: int) -> str:
    """The mark of the `index`-th footnote: a to z, and then aa. A digit beside a figure would read as a power."""
    repeats, letter = divmod(index, len(string.ascii_lowercase))
    return string.ascii_lowercase[letter] * (repeats + 1)


def _superscript(marks: Iterable[str]) -> str:
    """The LaTeX that refers to the footnotes with these marks. It is empty if there are none."""
    listed = ",".join(marks)
    return rf"\textsuperscript{{{listed}}}" if listed else ""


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
    text = _with_minus_signs(text)
    if column is OVERHEAD:
        text = text.replace("x", r"$\times$")
    value = column.ranking_value(row) if column.ranking_value else None
    if best is not None and value is not None and value > best - 1e-9:
        # Only the mean is bold, not the spread or the published figure after it.
        mean, space, rest = text.partition(" ")
        text = rf"\textbf{{{mean}}}{space}{rest}"
    return text.replace(r" $\pm$ ", r"$\pm$")  # without the spaces, to keep the table narrow


def _with_minus_signs(text: str) -> str:
    """`text` with a minus sign for the hyphen in front of each number. A hyphen within a word or an exponent stays."""
    return re.sub(r"(?<!\w)-(?=\d)", "$-$", text)


def escape(text: str) -> str:
    """`text` with each character that pdflatex would misread, or stop at, replaced by a command that prints it."""
    escaped = text.translate(_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", escaped)  # or two hyphens would join into a dash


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
        **{character: f"\\{character}" for character in "&%#_{}"},
        "$": r"\textup{\char36}",  # `\$` takes a bitmap font where cm-super isn't installed
        **_greek_commands(),
    }
)
