"""Charts of accuracy against eps, drawn in characters."""

import string
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from reports.analysis import curves, pooling
from reports.analysis.curves import MeanCurve, RowCurve
from reports.render import tables
from reports.result import Result

_MARKS = string.ascii_lowercase


def charts(results: list[Result]) -> Iterator[str]:
    """The terminal report's text charts of accuracy against eps: one for each model and norm that has such curves.

    Each defence is drawn with a letter of its own, so a chart has at most 26.
    """
    by_heading: dict[str, list[RowCurve]] = {}
    for row, curve in curves.of_rows(pooling.table_rows(results)):
        by_heading.setdefault(tables.heading_of(row.first), []).append((row, curve))
    for heading, row_curves in by_heading.items():
        yield "\n".join(["Accuracy (%) against eps", f"{heading}:", *_chart_lines(row_curves[: len(_MARKS)])])


def _chart_lines(row_curves: list[RowCurve], height: int = 12) -> Iterator[str]:
    """The lines of one text chart of accuracy against eps: `height` lines of curves, then the x axis and the legend."""
    rows = [row for row, _ in row_curves]
    shown = [curve for _, curve in row_curves]
    # The accuracy of each line. Curves only fall, so their 95% bands are lowest at the end and highest at the start.
    levels = np.linspace(min(curve.low[-1] for curve in shown), max(curve.high[0] for curve in shown), height)
    canvas = _paint(shown, levels)
    width = canvas.shape[1]
    for level, marks in zip(levels[::-1], canvas[::-1], strict=True):
        yield f"{level:5.1f} |{''.join(marks)}".rstrip()
    yield "      +" + "-" * width
    # The axis runs from 0 to the largest eps, which is that of these rows.
    yield "       0" + rows[0].first.setup.eps.rjust(width - 1)
    for mark, row in zip(_MARKS, rows, strict=False):  # there may be more letters than curves
        yield f"{mark}: {row.name}"
    yield "A star stands for several, and the dots are the 95% band of a."


def _paint(shown: list[MeanCurve], levels: NDArray[np.float64]) -> NDArray[np.str_]:
    """Draws curves of accuracy against eps in a grid of characters, for a chart in the terminal.

    It has a line for each accuracy in `levels`, and a column for each eps. Each curve has its letter, and a star marks
    where several meet. Dots fill the first curve's 95% band.
    """

    def nearest_levels(percents: NDArray[np.float64]) -> list[int]:
        """For each accuracy in `percents`, the index of the text chart's line to draw it on: the nearest one."""
        return [int(np.abs(levels - percent).argmin()) for percent in percents]

    first = shown[0]
    canvas = np.full((len(levels), len(first.eps)), " ")
    for column, (low, high) in enumerate(zip(nearest_levels(first.low), nearest_levels(first.high), strict=True)):
        canvas[low : high + 1, column] = "."
    for mark, curve in zip(_MARKS, shown, strict=False):  # there may be more letters than curves
        for column, level in enumerate(nearest_levels(curve.percents)):
            is_free = canvas[level, column] in " ."
            canvas[level, column] = mark if is_free else "*"
    return canvas
