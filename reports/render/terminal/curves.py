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
        yield "\n".join(["Accuracy (%) against eps", f"{heading}:", *_chart(group[: len(MARKS)])])


def _chart(shown: list[curves.Drawn]) -> Iterator[str]:
    levels = np.linspace(min(curve.low[-1] for curve in shown), max(curve.high[0] for curve in shown), HEIGHT)
    canvas = np.full((HEIGHT, len(shown[0].eps)), " ")

    def heights(percents: np.ndarray) -> list[int]:
        return [int(np.abs(levels - each).argmin()) for each in percents]

    for column, (low, high) in enumerate(zip(heights(shown[0].low), heights(shown[0].high), strict=True)):
        canvas[low : high + 1, column] = "."
    for mark, curve in zip(MARKS, shown, strict=False):
        for column, height in enumerate(heights(curve.percents)):
            canvas[height, column] = mark if canvas[height, column] in " ." else "*"
    yield from (
        f"{level:5.1f} |{''.join(marks)}".rstrip() for level, marks in zip(levels[::-1], canvas[::-1], strict=True)
    )
    yield "      +" + "-" * canvas.shape[1]
    yield "       0" + shown[0].line.first["eps"].rjust(canvas.shape[1] - 1)
    yield from (f"{mark}: {curve.line.name}" for mark, curve in zip(MARKS, shown, strict=False))
    yield "A star stands for several, and the dots are the 95% band of a."
