"""Accuracy against eps for a line of a table: the mean over its seeds, with a 95% band at each eps."""

from typing import NamedTuple

import numpy as np

from reports.analysis import statistics
from reports.analysis.lines import Line


class Drawn(NamedTuple):
    line: Line
    eps: np.ndarray
    percents: np.ndarray
    low: np.ndarray
    high: np.ndarray
    audited: list[str]
    """The values of eps at which the audit ran."""


def of(table: list[Line]) -> list[Drawn]:
    """Rows at several eps share one curve, which goes with the largest."""
    return [drawn for line in table if (drawn := of_line(line)) and line.first["radius"] == drawn.eps[-1]]


def of_line(line: Line) -> Drawn | None:
    curves = [curve for record in line.records if (curve := record.get("curve"))]
    n = line.first["n"]
    if len(curves) < len(line.records):
        return None
    correct = np.mean([curve["correct"] for curve in curves], 0)
    low, high = 100 * np.array([statistics.wilson(count, n) for count in correct]).T
    return Drawn(line, np.array(curves[0]["eps"]), 100 * correct / n, low, high, list(curves[0]["audited"]))
