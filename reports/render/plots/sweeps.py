"""The panels that plot accuracy against a parameter that was swept, as by `--defenses rfi@k=10+20`."""

import math
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from reports.analysis import naming, pooling
from reports.analysis.pooling import PooledResult
from reports.render.colours import PALETTE
from reports.render.plots import labels
from reports.render.plots.grid import LABEL_GUARD
from reports.render.plots.painter import style_of


class Sweep(NamedTuple):
    """One panel: the rows of one model and threat that differ in one parameter."""

    parameter: str
    lines: dict[str, list[PooledResult]]
    """By its legend label, each set of rows that differ in nothing else."""
    baseline: PooledResult | None


def find(rows_by_title: dict[str, list[PooledResult]]) -> list[tuple[str, Sweep]]:
    """A panel for each swept parameter of each model and threat, with its title, ordered by the parameter."""
    found = []
    for title, rows in rows_by_title.items():
        swept = naming.swept_parameters(rows)
        for parameter in dict.fromkeys(key for keys in swept.values() for key in keys):
            lines: dict[str, list[PooledResult]] = {}
            for row in rows:
                name = naming.split_name(row)
                if parameter in swept[name.stem]:
                    lines.setdefault(name.in_words(without=[parameter]), []).append(row)
            found.append((title, Sweep(parameter, lines, pooling.baseline_among(rows))))
    by_parameter = pooling.grouped(found, lambda panel: panel[1].parameter)
    return [panel for panels in by_parameter.values() for panel in panels]


class SweepPainter:
    """Draws the panels of some `sweeps`, with one colour and marker for each line throughout."""

    def __init__(self, sweeps: list[Sweep]) -> None:
        """Numbers the lines from 1, since the palette's first colour is the baseline's grey."""
        names = dict.fromkeys(name for sweep in sweeps for name in sweep.lines)
        self._index_of_line = {name: index for index, name in enumerate(names, 1)}

    def paint(self, axes: Axes, sweep: Sweep) -> None:
        """Plots the worst-case accuracy, with its 95% band, and the clean accuracy against the sweep's parameter."""
        values = [naming.parameter_value(row, sweep.parameter) for rows in sweep.lines.values() for row in rows]
        position_of = _set_x_axis(axes, list(dict.fromkeys(values)))
        # These two are only for the legend.
        axes.plot([], [], color="black", label="worst case")
        axes.plot([], [], color="black", linestyle="--", label="clean")
        if baseline := sweep.baseline:
            label = LABEL_GUARD + naming.split_name(baseline).in_words()
            axes.axhline(baseline.percent("worst") or 0, color=PALETTE[0], label=label)
            axes.axhline(baseline.percent("clean") or 0, color=PALETTE[0], linestyle="--")
        for name, rows in sweep.lines.items():
            points = [(position_of[naming.parameter_value(row, sweep.parameter)], row) for row in rows]
            points.sort(key=lambda point: point[0])
            positions = [position for position, _ in points]
            style = style_of(self._index_of_line[name])
            low, high = zip(*(row.interval("worst") for _, row in points), strict=True)
            axes.fill_between(positions, low, high, color=style["color"], alpha=0.1, linewidth=0)
            axes.plot(positions, [row.percent("worst") or 0 for _, row in points], label=LABEL_GUARD + name, **style)
            axes.plot(positions, [row.percent("clean") or 0 for _, row in points], linestyle="--", **style)
        axes.margins(x=0.12)
        axes.set(xlabel=sweep.parameter, ylabel="Accuracy (%)")


def _set_x_axis(axes: Axes, values: list[str], log_from_ratio: float = 20) -> dict[str, float]:
    """Puts a tick at each of a parameter's values, labelled as it was typed, and returns their positions.

    Numbers get a linear axis, or a logarithmic one if the largest is `log_from_ratio` times the smallest. Words are
    spaced evenly.
    """
    numbers = {value: number for value in values if (number := _as_number(value)) is not None}
    if len(numbers) < len(values):
        axes.set_xticks(range(len(values)), [labels.wrap(value, inches=2) for value in values], rotation=90)
        return {value: place for place, value in enumerate(values)}
    ascending = sorted(numbers, key=lambda value: numbers[value])
    if 0 < log_from_ratio * min(numbers.values()) <= max(numbers.values()):
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks([numbers[value] for value in ascending], ascending)
    return numbers


def _as_number(value: str) -> float | None:
    """The number that a typed value such as "0.1" or "8/255" stands for. None for a word, or what no axis can show."""
    numerator, _, denominator = value.partition("/")
    try:
        number = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        return None
    return number if math.isfinite(number) else None
