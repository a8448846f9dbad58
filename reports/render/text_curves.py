"""Accuracy against eps, in characters."""

import string
from collections.abc import Iterator

import numpy as np

from reports.analysis import curves, lines
from reports.records import Record
from reports.render import tables

HEIGHT = 12
MARKS = string.ascii_lowercase


def charts(records: list[Record]) -> Iterator[str]:
    """One for each model and norm."""
    for heading, group in tables.grouped(
        curves.of(lines.of(records)), lambda curve: tables.heading(curve.line.first)
    ).items():
        shown = group[: len(MARKS)]
        top = max(1, *(curve.high[0] for curve in shown))
        canvas = np.full((HEIGHT + 1, len(shown[0].eps)), " ")
        for column, (low, high) in enumerate(
            zip(_heights(shown[0].low, top), _heights(shown[0].high, top), strict=True)
        ):
            canvas[low : high + 1, column] = "."
        for mark, curve in zip(MARKS, shown, strict=False):
            for column, height in enumerate(_heights(curve.percents, top)):
                canvas[height, column] = mark if canvas[height, column] in " ." else "*"
        body = [f"{top * height / HEIGHT:4.0f} |{''.join(canvas[height])}".rstrip() for height in range(HEIGHT, -1, -1)]
        axis = ["     +" + "-" * canvas.shape[1], "      0" + shown[0].line.first["eps"].rjust(canvas.shape[1] - 1)]
        legend = [f"{mark}: {curve.line.name}" for mark, curve in zip(MARKS, shown, strict=False)]
        legend.append("A star stands for several, and the dots are the 95% band of a.")
        yield "\n".join(["Accuracy (%) against eps", f"{heading}:", *body, *axis, *legend])


def _heights(percents: np.ndarray, top: float) -> list[int]:
    return [round(HEIGHT * each / top) for each in percents]
