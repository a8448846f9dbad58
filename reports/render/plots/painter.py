"""Draws the panels that compare defences, with one colour and marker for each defence throughout a report."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from reports.analysis import counting, naming, pooling
from reports.analysis.curves import RowCurve
from reports.analysis.pooling import PooledResult
from reports.constants import AUDIT, STORED
from reports.render.colours import colour
from reports.render.plots import labels
from reports.render.plots.grid import LABEL_GUARD

_MARKERS = "os^Dv<>PX*"


def style_of(index: int) -> dict[str, Any]:
    """Matplotlib's keywords for the `index`-th colour and marker. Markers are hollow, so that none hides another."""
    return {"color": colour(index), "marker": _MARKERS[index % len(_MARKERS)], "fillstyle": "none"}


class Painter:
    """Has a method for each kind of panel, which draws some of a report's rows on the given axes.

    Args:
        rows: All the rows of the report. Their order decides the colours.
    """

    def __init__(self, rows: list[PooledResult]) -> None:
        """Numbers the defences in a report's `rows`, so that each keeps one colour and marker in every plot.

        It also maps each eps as typed, such as "8/255", to its number, to place it on an axis, and lists the stages.
        """
        names = dict.fromkeys(row.name for row in rows)
        self._index_of_name = {name: index for index, name in enumerate(names)}
        self._radius_of_eps = {row.first.setup.eps: row.first.setup.radius for row in rows}
        attacked = [result for row in rows if row.percents("worst") for result in row.seeds]
        stages = dict.fromkeys(stage for result in attacked for stage in counting.stage_names(result))
        # Other runs' attacks (`STORED`) and our adaptive attacks (`AUDIT`) come last.
        in_order = sorted(stages, key=lambda stage: stage in (STORED, AUDIT))
        self._stage_labels = {stage: labels.wrap(stage, inches=1.2) for stage in in_order}

    def tradeoff(self, axes: Axes, rows: list[PooledResult]) -> None:
        """Plots what each defence's robustness costs: its accuracy under all attacks against its slowdown (log scale).

        The slowdown, or overhead, is its time over the undefended model's, which all the `rows` must have. Bars show
        95% intervals.
        """
        ends = [1.0, 2.0]  # the axis spans at least from the undefended model's time to twice that
        for row in rows:
            overhead = row.mean(lambda result: result.cost.overhead) or 1
            low, high = row.overhead_interval or (overhead, overhead)
            self._point(axes, row, overhead, (low, high))
            ends += [overhead, high]
            if low > 0:
                ends.append(low)
        axes.set_xscale("log", base=2 if max(ends) < 20 else 10)
        axes.set_xlim(0.8 * min(ends), 1.3 * max(ends))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}\N{MULTIPLICATION SIGN}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        sizes = pooling.timed_batch_sizes(rows)
        axes.set(xlabel=f"Overhead, batch {' or '.join(map(str, sizes))}", ylabel="Worst case (%)")

    def clean_and_robust(self, axes: Axes, rows: list[PooledResult]) -> None:
        """Plots each defence's accuracy under all attacks against its clean accuracy, with both 95% intervals."""
        for row in rows:
            self._point(axes, row, row.percent("clean") or 0, row.interval("clean"))
        axes.set(xlabel="Clean (%)", ylabel="Worst case (%)")

    def _point(self, axes: Axes, row: PooledResult, x: float, x_interval: tuple[float, float]) -> None:
        """Marks a defence's worst-case accuracy at `x`, with faint bars for both intervals.

        The legend names the point. Names beside the points would overprint just where defences are alike.
        """
        style = self._style(row)
        worst = _worst_case(row)
        axes.plot(x_interval, [worst, worst], color=style["color"], linewidth=0.6, alpha=0.5)
        axes.plot([x, x], row.interval("worst"), color=style["color"], linewidth=0.6, alpha=0.5)
        axes.plot(x, worst, linestyle="", zorder=3, **style)

    def stages(self, axes: Axes, rows: list[PooledResult]) -> None:
        """Plots how each defence's accuracy falls as the attack stages add up, to show which stage does the damage.

        The stages run from top to bottom, so that their names stand level. Each line is the mean over the seeds.
        """
        stages = list(self._stage_labels)
        for row in rows:
            own_names = {stage for result in row.seeds for stage in counting.stage_names(result)}
            own_stages = [stage for stage in stages if stage in own_names]
            # An image counts at a stage only if it has survived all the earlier ones too.
            so_far = [own_stages[: count + 1] for count in range(len(own_stages))]
            shares = [[counting.share_after(result, passed) for passed in so_far] for result in row.seeds]
            positions = [stages.index(stage) for stage in own_stages]
            axes.plot(100 * np.mean(shares, 0), positions, **self._style(row))
        axes.set_yticks(range(len(stages)), list(self._stage_labels.values()))
        axes.set(xlabel="Accuracy (%)", ylim=(len(stages) - 0.5, -0.5))

    @property
    def stages_inches_high(self) -> float:
        """The height of a panel of `stages`, in which every stage's name has room."""
        lines = max((label.count("\n") + 1 for label in self._stage_labels.values()), default=1)
        return max(1, len(self._stage_labels) * (lines + 0.5) * labels.LINE_INCHES)

    def published(self, axes: Axes, column_and_rows: tuple[str, list[PooledResult]]) -> None:
        """Plots each defence's measured accuracy against the published one, with the diagonal where they agree.

        `column_and_rows` has which accuracy that is ("clean" or an attack's name), and the rows that have both values.
        """
        column, rows = column_and_rows
        published = [(row.first.accuracy.published or {})[column] for row in rows]
        for percent, row in zip(published, rows, strict=True):
            axes.plot(percent, row.percent(column) or 0, linestyle="", **self._style(row))
        axes.axline((published[0], published[0]), slope=1, color="grey", linewidth=0.6)
        axes.set(xlabel="Published (%)", ylabel="Measured (%)")

    def eps_sweep(self, axes: Axes, rows: list[PooledResult]) -> None:
        """Plots each defence's accuracy under all attacks against eps, as a line through the values that were run.

        The axis shows those as the user typed them, such as "8/255".
        """
        ascending = sorted(rows, key=lambda row: row.first.setup.radius)
        for sweep in pooling.grouped(ascending, lambda row: row.name).values():
            radii = [row.first.setup.radius for row in sweep]
            axes.plot(radii, [_worst_case(row) for row in sweep], **self._style(sweep[0]))
        ticks = {row.first.setup.radius: row.first.setup.eps for row in ascending}
        axes.set_xticks(list(ticks), list(ticks.values()))
        axes.set(xlabel="eps", ylabel="Worst case (%)")

    def curves(self, axes: Axes, row_curves: list[RowCurve]) -> None:
        """Plots each defence's curve of accuracy against eps, with its 95% band.

        A ring marks each eps at which our adaptive attacks (the audit) ran, since the rest of a curve hasn't faced
        them.
        """
        for row, curve in row_curves:
            style: dict[str, Any] = self._style(row) | {"marker": ""}
            axes.fill_between(curve.eps, curve.low, curve.high, color=style["color"], alpha=0.12, linewidth=0)
            axes.plot(curve.eps, curve.percents, linewidth=1.2, **style)
            # `curve.audited` has each eps as typed, such as "8/255", and the axis needs its number.
            audited = [self._radius_of_eps[eps] for eps in curve.audited if eps in self._radius_of_eps]
            percents = np.interp(audited, curve.eps, curve.percents)
            axes.plot(audited, percents, "o", color=style["color"], fillstyle="none")
        if any(curve.audited for _, curve in row_curves):
            axes.plot([], [], "o", color="grey", fillstyle="none", label="audited here")  # only for the legend
        axes.set(xlabel="eps", ylabel="Accuracy (%)", ylim=(0, None))

    def _style(self, row: PooledResult) -> dict[str, Any]:
        """Matplotlib's keywords for a defence's colour, marker and legend label, which are the same in every plot."""
        # Matplotlib leaves a label that starts with "_" out of the legend, so `LABEL_GUARD`, a space, goes first.
        return style_of(self._index_of_name[row.name]) | {"label": LABEL_GUARD + naming.split_name(row).in_words()}


def _worst_case(row: PooledResult) -> float:
    """A defence's accuracy under all attacks at once, in percent and averaged over seeds, as a number to plot.

    Only defences whose attacks have finished are plotted, so `or 0` is there just for the type checker.
    """
    return row.percent("worst") or 0
