"""The HTML report: one page that needs no other file, no script and no network."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reports.analysis import flags, lines, per_class, summary
from reports.render import answers, formats, notes, plots, tables
from reports.rows import Example, Row

MAX_EXAMPLES = 8
# A table of this many characters fits an A4 page.
PRINTED_WIDTH = 125
PAGE = "report.html"
TEXT_FILES = {
    "table.txt": "table",
    "table.md": "markdown",
    "table.tex": "latex",
    "table.csv": "csv",
    "table.json": "json",
}
OPTIONAL_FILES = {f"{name}.{kind}" for name in plots.NAMES for kind in ("png", "pdf")}


def bundle(rows: list[Row], provenance: Mapping[str, object], columns: Sequence[str] | None = None) -> dict[str, bytes]:
    """File name -> content: the page, its plots as PNG and PDF, and the tables."""
    records = summary.summarise(rows)
    figures = plots.draw_all(records, rows)
    files = {}
    for name, kind in TEXT_FILES.items():
        text = formats.WITH_COLUMNS[kind](rows, columns) if kind in formats.WITH_COLUMNS else formats.as_json(rows)
        files[name] = text.encode()
    for plot in figures:
        files |= {f"{plot.name}.png": plot.png, f"{plot.name}.pdf": plot.pdf}
    shown = [tables.verdict_table(records), tables.accuracy_table(records), tables.cost_table(records)]
    shown = [tables.full_table(records, False, columns)] if columns else [*shown, *tables.corruption_tables(records)]
    classes = tables.grouped(
        [line for line in lines.of(records) if line.first["per_class"]], lambda line: tables.heading(line.first)
    )
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters |= {"png": _data_uri, "picture": _picture}
    page = environment.get_template("page.html").render(
        answers=answers.of(records),
        tables=[table.within(PRINTED_WIDTH) for table in shown],
        accounts_title=tables.ACCOUNTS_TITLE,
        accounts=tables.accounts(records),
        notes=notes.notes(records, rows),
        explanations=flags.EXPLANATIONS,
        plots=figures,
        classes=classes,
        per_class=per_class,
        examples=_examples(rows),
        provenance=provenance,
    )
    return files | {PAGE: page.encode()}


def _examples(rows: list[Row]) -> list[tuple[Row, Example]]:
    """Those that a defence won or lost, if there are any. One from each row comes before a second from any."""
    found = sorted(((rank, row, item) for row in rows for rank, item in enumerate(row.examples)), key=lambda e: e[0])
    telling = [each for each in found if each[2].outcome]
    return [(row, example) for _, row, example in (telling or found)[:MAX_EXAMPLES]]


def _data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _picture(image: NDArray[np.float32], stretch: bool = False) -> str:
    if stretch:
        image = 0.5 + image / (2 * max(float(np.abs(image).max()), 1e-12))
    pixels = (255 * image.clip(0, 1)).round().astype(np.uint8).transpose(1, 2, 0)
    content = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(content, "png")
    return _data_uri(content.getvalue())
