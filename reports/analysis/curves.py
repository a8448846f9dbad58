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
    """Each finished curve once, with its row. A defence's rows at several eps share the curve of the largest."""
    found = []
    for row in rows:
        curve = mean_over(row.seeds)
        if curve and row.first.setup.radius == curve.eps[-1]:
            found.append((row, curve))
    return found


def mean_over(seeds: list[Result]) -> MeanCurve | None:
    """The mean of the accuracy curves of one defence's seeds. None until every seed has a curve."""
    curves = [result.further.curve for result in seeds if result.further.curve]
    if len(curves) < len(seeds):
        return None
    n = seeds[0].setup.n
    correct = np.mean([curve.correct for curve in curves], 0)
    low, high = 100 * np.array([statistics.wilson(count, n) for count in correct]).T
    return MeanCurve(np.array(curves[0].eps), 100 * correct / n, low, high, list(curves[0].audited))
