"""The text formats. In each, users' names stay text."""

import json
from collections.abc import Callable

from reports.analysis import summary
from reports.render.latex import latex as latex
from reports.render.markdown import markdown as markdown
from reports.render.spreadsheet import radii
from reports.render.spreadsheet import samples as samples
from reports.render.spreadsheet import spreadsheet as spreadsheet
from reports.render.terminal import terminal as terminal
from reports.rows import Row


def as_json(rows: list[Row]) -> str:
    # Through null, as JSON has no NaN: a plugin may fit one.
    records = json.loads(json.dumps(summary.summarise(rows)), parse_constant=lambda _: None)
    return json.dumps(records, indent=1) + "\n"


WITH_COLUMNS: dict[str, Callable[..., str]] = {
    "table": terminal,
    "markdown": markdown,
    "latex": latex,
    "csv": spreadsheet,
}
"""Those that also take the names of `tables.choices`."""
TEXT_FORMATS: dict[str, Callable[[list[Row]], str]] = {
    **WITH_COLUMNS,
    "json": as_json,
    "samples": samples,
    "radii": radii,
}
