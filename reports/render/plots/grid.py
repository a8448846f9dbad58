"""Lays out a plot as a grid of panels with one legend, as wide as a paper's column, and saves it as PNG and PDF."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from reports.render.plots import labels

COLUMN_INCHES = 3.15
"""The width of a plot. It fits a column of LaTeX's two-column article, and the wider ones of CVPR, ICML and IEEE."""
LABEL_GUARD = " "
"""Put in front of a user's label, as Matplotlib leaves out of a legend any label that starts with "_"."""

Content = TypeVar("Content")


@dataclass(frozen=True, repr=False)
class Plot:
    """A finished plot, with the contents of its two files."""

    name: str
    caption: str
    png: bytes
    pdf: bytes
    sheets: list[bytes]
    """The plot as PNGs of one column's width, which stay legible on a phone. Most plots need only their `png`."""

    def save(self, path: str | Path) -> None:
        """Writes the plot to a file whose name ends in .pdf or .png."""
        contents = {".pdf": self.pdf, ".png": self.png}
        if Path(path).suffix.lower() not in contents:
            raise ValueError(f"{path} must end in .pdf or .png.")
        Path(path).write_bytes(contents[Path(path).suffix.lower()])

    def _repr_png_(self) -> bytes:
        """The picture, for a notebook."""
        return self.png


@dataclass(frozen=True)
class Panels(Generic[Content]):
    """What the panels of one plot show, and how to draw them."""

    contents: Sequence[tuple[str, Content]]
    """Each panel's title, and what to draw in it."""
    paint: Callable[[Axes, Content], None]
    """Draws one panel."""
    inches_high: float = 1.15
    """The height of a panel's axes."""
    same_y_ticks: bool = False
    """Whether the panels have the same ticks on their y axes, which then need labels only on the left."""


def draw(name: str, caption: str, panels: Panels[Any], max_panels: int = 24, column_inches_high: float = 7.5) -> Plot:
    """Draws a plot one column wide, or across two columns if it would be too tall for one.

    Args:
        name: The stem of the plot's file names.
        caption: What the plot shows. It is told of any panels or legend entries that are left out.
        panels: What to draw.
        max_panels: How many panels are drawn at most.
        column_inches_high: How much of a page's height the panels may take.
    """
    if len(panels.contents) > max_panels:
        caption += f" (the first {max_panels} of {len(panels.contents)} panels)"
    shown = panels.contents[:max_panels]
    with_labels = panels.inches_high + 5 * labels.LINE_INCHES
    per_column = 2 * max(1, int(column_inches_high // with_labels))
    is_wide = len(shown) > per_column
    figure, unlisted = _lay_out(panels, shown, columns=2 if is_wide else 1)
    if unlisted:
        caption += f" (the legend has no room for the last {unlisted} rows)"

    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})  # so that equal plots give equal files
    png = _to_png(figure)
    if not is_wide:
        return Plot(name, caption, png, pdf.getvalue(), [png])
    parts = [shown[start : start + per_column] for start in range(0, len(shown), per_column)]
    sheets = [_to_png(_lay_out(panels, part, columns=1)[0]) for part in parts]
    return Plot(name, caption, png, pdf.getvalue(), sheets)


def _to_png(figure: Figure) -> bytes:
    """A figure as a PNG that is sharp in print and on a phone."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=220)
    return png.getvalue()


def _lay_out(panels: Panels[Content], shown: Sequence[tuple[str, Content]], columns: int) -> tuple[Figure, int]:
    """Draws the `shown` panels in a figure that spans so many `columns` of a paper, and is as tall as its text needs.

    Returns:
        The figure, and how many entries its legend had no room for.
    """
    width = columns * COLUMN_INCHES
    across = min(len(shown), 2 * columns)
    down = math.ceil(len(shown) / across)
    layout = ConstrainedLayoutEngine(w_pad=0.05, h_pad=0.04, wspace=0, hspace=0)
    # The height is generous until the text has been measured.
    figure = Figure(figsize=(width, down * (panels.inches_high + 3) + 8), layout=layout)
    handles: dict[str, Any] = {}  # by label, so that a defence in several panels has one legend entry
    for place, (_, content) in enumerate(shown):
        axes = figure.add_subplot(down, across, place + 1)
        panels.paint(axes, content)
        labels.steady_ticks(axes.xaxis)
        labels.steady_ticks(axes.yaxis)
        handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        if place % across:
            axes.set_ylabel("")
            axes.tick_params(labelleft=not panels.same_y_ticks)
    unlisted = _add_legend(figure, handles)
    layout.execute(figure)

    axes_inches = figure.axes[0].bbox.height / figure.dpi
    text_inches = _add_titles(figure, [title for title, _ in shown], across)
    wanted_inches = panels.inches_high if across > 1 else max(panels.inches_high, 1.6)
    figure.set_figheight(figure.get_figheight() + down * (wanted_inches - axes_inches) + text_inches)
    layout.execute(figure)
    figure.set_layout_engine("none")  # so that saving moves nothing after the ticks are thinned
    for axes in figure.axes:
        labels.thin_ticks(axes.xaxis)
        labels.thin_ticks(axes.yaxis)
    return figure, unlisted


def _add_titles(figure: Figure, titles: list[str], across: int, gap_inches: float = 0.12) -> float:
    """Gives each panel its title, and wraps that and its x label to the room that it has. Returns the inches they add.

    The lines that all the titles share stand once, above the whole figure.
    """
    lines = [title.splitlines() for title in titles]
    shared = [line for line in lines[0] if all(line in others for others in lines)]
    heading = labels.wrap(", ".join(shared), figure.get_figwidth() - gap_inches)
    if heading:
        figure.suptitle(heading)
    added_by_row: dict[int, int] = {}
    for place, (axes, own) in enumerate(zip(figure.axes, lines, strict=True)):
        axes_inches = axes.bbox.width / figure.dpi
        # A title may reach over the y axis's labels, as far as the panel on its left.
        left_edge = figure.axes[place - 1].bbox.x1 if place % across else 0
        room = (axes.bbox.x1 - left_edge) / figure.dpi - gap_inches
        title = labels.wrap("\n".join(line for line in own if line not in shared), room)
        axes.set_title(title, loc="center" if labels.inches_wide(title) <= min(axes_inches, room) else "right")
        axes.set_xlabel(labels.wrap(axes.get_xlabel(), axes_inches + 0.05))
        added = len(title.splitlines()) + axes.get_xlabel().count("\n")
        added_by_row[place // across] = max(added, added_by_row.get(place // across, 0))
    return labels.LINE_INCHES * (len(heading.splitlines()) + sum(added_by_row.values()) + 0.5 * len(added_by_row))


def _add_legend(figure: Figure, handles: dict[str, Any], max_lines: int = 32, handle_inches: float = 0.38) -> int:
    """Puts one legend below all of a figure's panels, in as many columns as fit. Returns how many entries don't.

    Args:
        figure: The figure, at its final width.
        handles: Matplotlib's artists by label. A user's label starts with `LABEL_GUARD`.
        max_lines: How many lines of text the legend may be high.
        handle_inches: The room that an entry takes besides its text.
    """
    if not handles:
        return 0
    width = figure.get_figwidth()
    texts = [labels.wrap(label.removeprefix(LABEL_GUARD), COLUMN_INCHES - handle_inches - 0.1) for label in handles]
    columns = max(1, int(width // (max(map(labels.inches_wide, texts)) + handle_inches)))
    while len(texts) > 1 and sum(text.count("\n") + 1 for text in texts) > columns * max_lines:
        texts.pop()
    listed = list(handles)[: len(texts)]
    legend = figure.legend([handles[label] for label in listed], listed, loc="outside lower center", ncols=columns)
    # `LABEL_GUARD` can go only now that the legend is made.
    for entry, text in zip(legend.get_texts(), texts, strict=True):
        entry.set_text(text)
    return len(handles) - len(texts)
