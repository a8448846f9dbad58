"""The panels that only RFI has: its accuracy against K, and the spectrum of the features that it projects."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from reports.analysis.pooling import PooledResult
from reports.constants import BASELINE
from reports.render.colours import PALETTE
from reports.render.columns import TITLES
from reports.result import Result


def rows_by_k(rows: list[PooledResult]) -> dict[int, PooledResult]:
    """The rows of the plain RFI defence by K, how many feature directions it keeps, for the plot of accuracy against K.

    They are in ascending order. A row whose parameters have no whole-number `k` is left out.
    """
    by_k = {}
    for row in rows:
        setup = row.first.setup
        k = setup.params.get("k")
        # A defence's name is followed by its parameters, as in "rfi@k=20".
        if setup.defense.partition("@")[0] == "rfi" and isinstance(k, int):
            by_k[k] = row
    return {k: by_k[k] for k in sorted(by_k)}


def paint_k_sweep(axes: Axes, rows: list[PooledResult]) -> None:
    """Plots the RFI defence's clean and robust accuracy against K, the number of feature directions that it keeps.

    The undefended model's two accuracies are dashed lines, to show at which K it helps.
    """
    sweep = rows_by_k(rows)
    undefended = [row for row in rows if row.first.setup.defense == BASELINE]
    for column, colour in (("clean", PALETTE[1]), ("worst", PALETTE[2])):
        # "worst" is the accuracy under all attacks. Only finished rows come here, so `or 0` is for the type checker.
        percents = [row.percent(column) or 0 for row in sweep.values()]
        axes.plot(list(sweep), percents, "o-", color=colour, label=TITLES[column])
        for row in undefended:
            axes.axhline(row.percent(column) or 0, color=colour, linestyle="--", linewidth=0.8)
    axes.set(xscale="log", xlabel="K", ylabel="Accuracy (%)")
    axes.set_xticks(list(sweep), [str(k) for k in sweep])
    axes.minorticks_off()


def paint_spectrum(axes: Axes, results: list[Result]) -> None:
    """Plots the eigenvalues of one model's feature covariance, and marks the directions that the RFI defence keeps.

    `results` may have RFI with several K, the number that it keeps. The one nearest the default, which is the number of
    classes, is drawn.
    """

    def distance_from_default(result: Result) -> float:
        """How far RFI's number of kept directions is from its default, the number of classes.

        Of several RFI results, the spectrum's plot shows the nearest. One with no whole-number `k` comes last.
        """
        k = result.setup.params.get("k")
        return abs(k - result.setup.classes) if isinstance(k, int) else math.inf

    result = min(results, key=distance_from_default)
    assert result.further.spectrum is not None
    eigenvalues, kept = result.further.spectrum
    # Dead features leave eigenvalues that are only rounding, and that would stretch the log scale.
    floor = max(eigenvalues.max(), 1e-30) * 1e-9
    shown = np.maximum(eigenvalues, floor)
    axes.plot(shown, color="grey", linewidth=1, label="eigenvalues")
    axes.plot(np.flatnonzero(kept), shown[kept], ".", color=PALETTE[2], label=f"kept by {result.names.defense}")
    axes.set(yscale="log", xlabel="Direction", ylabel="Eigenvalue")
    axes.locator_params("y", numticks=5)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
