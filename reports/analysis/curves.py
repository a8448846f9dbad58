"""Accuracy against eps for a row of a table: the mean over its seeds, with a 95% band at each eps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reports.analysis import statistics
from reports.analysis.pooling import PooledResult
from reports.result import Result


class MeanCurve(NamedTuple):
    """The accuracy in percent at each of `eps`, with the two ends of its 95% interval."""

    eps: NDArray[np.float64]
    percents: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    audited: list[str]
    """The values of eps at which the audit ran."""


RowCurve = tuple[PooledResult, MeanCurve]


def of_rows(rows: list[PooledResult]) -> list[RowCurve]:
    """The curves of accuracy against eps to plot, each averaged over seeds and paired with its row of the table.

    A defence has a row at each eps, and those share one curve. So that it is drawn once, only the largest eps gives it.
    """
    found = []
    for row in rows:
        curve = mean_over(row.seeds)
        if curve and row.first.setup.radius == curve.eps[-1]:
            found.append((row, curve))
    return found


def mean_over(seeds: list[Result]) -> MeanCurve | None:
    """One defence's curve of accuracy against eps, averaged over its seeds and with a 95% band, for plotting.

    It is None until every seed has a curve.
    """
    curves = [result.further.curve for result in seeds if result.further.curve]
    if len(curves) < len(seeds):
        return None
    n = seeds[0].setup.n
    correct = np.mean([curve.correct for curve in curves], 0)
    # The seeds share their images, so the band is as wide as that of a single seed.
    low, high = 100 * np.array([statistics.wilson(count, n) for count in correct]).T
    # All the seeds have the same grid of eps. The first one says at which eps our adaptive attacks ran.
    return MeanCurve(np.array(curves[0].eps), 100 * correct / n, low, high, list(curves[0].audited))
