"""The HTML report: one page that needs no other file, no script and no network."""

import base64
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reports.analysis import flags, lines, summary
from reports.render import formats, notes, plots, tables
from reports.rows import BASELINE, Row

MAX_EXAMPLES = 8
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
    shown = [tables.verdict_table(records), tables.accuracy_table(records), tables.cost_table(records)]
    shown += tables.corruption_tables(records)
    table = lines.of(records)
    baselines = dict.fromkeys(line.name for line in table if line.first["defense"] == line.first["baseline"])
    for plot in figures:
        files |= {f"{plot.name}.png": plot.png, f"{plot.name}.pdf": plot.pdf}
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters |= {"png": _data_uri, "picture": _picture}
    # One from each row before a second from any.
    examples = sorted(((rank, row, item) for row in rows for rank, item in enumerate(row.examples)), key=lambda e: e[0])
    page = environment.get_template("page.html").render(
        verdicts=Counter(line.verdict for line in table if line.verdict),
        baseline=", ".join("the undefended model" if name == BASELINE else name for name in baselines),
        tables=[tables.full_table(records, False, columns)] if columns else shown,
        accounts_title=tables.ACCOUNTS_TITLE,
        accounts=tables.accounts(records),
        notes=notes.notes(records, rows),
        explanations=flags.EXPLANATIONS,
        plots=figures,
        examples=[(row, example) for _, row, example in examples[:MAX_EXAMPLES]],
        provenance=provenance,
    )
    return files | {PAGE: page.encode()}


def _data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _picture(image: NDArray[np.float32], stretch: bool = False) -> str:
    if stretch:
        image = 0.5 + image / (2 * max(float(np.abs(image).max()), 1e-12))
    pixels = (255 * image.clip(0, 1)).round().astype(np.uint8).transpose(1, 2, 0)
    content = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(content, "png")
    return _data_uri(content.getvalue())
