"""The text formats of `report`, by name. In each of them, users' names stay plain text."""

from collections.abc import Callable

from reports.render.json_format import to_json_text
from reports.render.latex import to_latex
from reports.render.markdown import to_markdown
from reports.render.spreadsheet import to_csv, to_radii, to_samples
from reports.render.terminal import to_terminal
from reports.result import Result

WITH_COLUMNS: dict[str, Callable[..., str]] = {
    "table": to_terminal,
    "markdown": to_markdown,
    "latex": to_latex,
    "csv": to_csv,
}
"""The formats that also take the names of the columns to show, from `tables.choices`."""
TEXT_FORMATS: dict[str, Callable[[list[Result]], str]] = {
    **WITH_COLUMNS,
    "json": to_json_text,
    "samples": to_samples,
    "radii": to_radii,
}
