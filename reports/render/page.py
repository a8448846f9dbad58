"""The HTML report: one page that needs no other file, no script and no network."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reports.analysis import counting, flags, pooling
from reports.further import PicturedExample
from reports.render import answers, formats, notes, plots, tables
from reports.render.json_format import to_json_text
from reports.render.plots.grid import COLUMN_INCHES, Plot
from reports.render.terminal import to_terminal
from reports.result import Result

PAGE = "report.html"
_FORMAT_OF_FILE = {"table.md": "markdown", "table.tex": "latex", "table.csv": "csv"}
_PLOT_FILES = [f"{name}.{suffix}" for name in plots.CAPTIONS for suffix in ("png", "pdf")]
FILES = {PAGE, "table.txt", *_FORMAT_OF_FILE, "table.json", *_PLOT_FILES}
"""Every file that a report may have."""


def report_files(
    results: list[Result], provenance: Mapping[str, object], columns: Sequence[str] | None = None
) -> dict[str, bytes]:
    """The content of each file of a report, by name: the table in every format, the plots, and the HTML page.

    Args:
        results: The analysed results to show.
        provenance: The facts to list at the end of the page, such as the command and the libraries' versions.
        columns: The columns to show, as names from `tables.choices`. By default, all that were measured.
    """
    drawn = plots.draw_all(results)
    files = {name: formats.WITH_COLUMNS[kind](results, columns).encode() for name, kind in _FORMAT_OF_FILE.items()}
    # The width is fixed, so that the same results give the same bytes in any terminal.
    files["table.txt"] = to_terminal(results, columns, details=True, width=120).encode()
    files["table.json"] = to_json_text(results).encode()
    for plot in drawn:
        files[f"{plot.name}.png"] = plot.png
        files[f"{plot.name}.pdf"] = plot.pdf
    files[PAGE] = _to_html(results, drawn, provenance, columns).encode()
    return files


def _to_html(
    results: list[Result],
    drawn: list[Plot],
    provenance: Mapping[str, object],
    columns: Sequence[str] | None,
    printed_width: int = 125,
) -> str:
    """The HTML report as one self-contained page: the summary, tables, plots (`drawn`) and adversarial examples.

    It fills in the template page.html, which ends with `provenance`, the facts needed to reproduce the run. If the user
    chose `columns`, there is only one table. Tables are split at `printed_width` characters, which fit an A4 page.
    """
    # The accuracy by class needs the true labels, which a result has only once it has some predictions.
    rows_with_classes = [row for row in pooling.table_rows(results) if row.first.accuracy.labels is not None]
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters |= {"png": _png_uri, "picture": _image_uri}
    return environment.get_template("page.html").render(
        answers=answers.by_heading(results),  # whether each defence helps, in words
        tables=_tables(results, columns),
        printed_width=printed_width,
        accounts_title=tables.ACCOUNTS_TITLE,
        accounts=tables.audit_accounts(results),  # how much of each gain survived our adaptive attacks
        notes=notes.all_notes(results, columns),
        explanations=flags.EXPLANATIONS,
        plots=drawn,
        plot_inches=COLUMN_INCHES,
        classes=pooling.grouped(rows_with_classes, lambda row: tables.heading_of(row.first)),
        counting=counting,  # the template calls this module for the accuracy by class
        examples=_choose_examples(results),
        baselines={result.setup.defense: result.names.defense for result in results},  # the label of each
        provenance=provenance,
    )


def _tables(results: list[Result], columns: Sequence[str] | None) -> dict[str, list[tables.Table]]:
    """The page's tables by their place in it, without any column or table that would have nothing in it."""
    if columns:
        return {"verdicts": _filled(tables.document_table(results, columns))}
    return {
        "verdicts": _filled(tables.verdict_table(results)),
        "accuracy": _filled(tables.accuracy_table(results)),
        "further": _filled(tables.cost_table(results), *tables.corruption_tables(results)),
    }


def _filled(*candidates: tables.Table) -> list[tables.Table]:
    """The tables without their empty columns, and without those that are left with only the rows' names."""
    narrowed = [table.without_empty_columns() for table in candidates]
    return [table for table in narrowed if len(table.columns) > 1]


def _choose_examples(results: list[Result], limit: int = 8) -> list[tuple[Result, PicturedExample]]:
    """Up to `limit` adversarial examples for the HTML report to picture, each with its result.

    Images that are robust only with a defence (won) or only with its baseline (lost) tell the most, so if there are
    any, only those are shown. Each result gets one before any gets two.
    """
    most = max((len(result.further.examples) for result in results), default=0)
    in_turns = []
    for turn in range(most):
        in_turns += [
            (result, result.further.examples[turn]) for result in results if turn < len(result.further.examples)
        ]
    won_or_lost = [(result, example) for result, example in in_turns if example.outcome]
    return (won_or_lost or in_turns)[:limit]


def _png_uri(png: bytes) -> str:
    """A PNG file's content as a data URI, so that the page holds the picture itself."""
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _image_uri(image: NDArray[np.float32], stretch: bool = False) -> str:
    """An image of shape (channels, height, width) in [0, 1] as a PNG data URI, to embed in the HTML report.

    With `stretch` it is a perturbation, scaled up to be seen: zero becomes grey, and its largest change black or white.
    """
    if stretch:
        largest = max(float(np.abs(image).max()), 1e-12)
        image = 0.5 + image / (2 * largest)
    pixels = (255 * image.clip(0, 1)).round().astype(np.uint8).transpose(1, 2, 0)
    is_grey = pixels.shape[2] == 1
    png = io.BytesIO()
    Image.fromarray(pixels[..., 0] if is_grey else pixels).save(png, "png")
    return _png_uri(png.getvalue())
