"""Intervals and tests for accuracies measured on the same images."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

ALPHA = 0.05


def wilson(correct: float, n: int, alpha: float = ALPHA) -> tuple[float, float]:
    z = NormalDist().inv_cdf(1 - alpha / 2)
    share = correct / n
    centre = share + z**2 / (2 * n)
    half = z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2))
    low, high = ((centre + sign * half) / (1 + z**2 / n) for sign in (-1, 1))
    return (0.0 if correct == 0 else low), (1.0 if correct == n else high)


def paired_interval(won: float, lost: float, n: int) -> tuple[float, float]:
    """Tango's score interval for (won - lost) / n. It stays honest where few images differ, or none."""
    z = NormalDist().inv_cdf(1 - ALPHA / 2)

    def excess(change: float) -> float:
        linear = -won - lost + (2 * n - won + lost) * change
        lost_share = (math.sqrt(max(0, linear**2 + 8 * n * lost * change * (1 - change))) - linear) / (4 * n)
        return (won - lost - n * change) ** 2 - z**2 * n * (2 * lost_share + change * (1 - change))

    observed = (won - lost) / n
    low = -1.0 if lost == n else optimize.brentq(excess, -1, observed - 1e-12)
    high = 1.0 if won == n else optimize.brentq(excess, observed + 1e-12, 1)
    return low, high


def mean_interval(values: NDArray[np.float64]) -> tuple[float, float]:
    """Student's, for a mean of changes between -1 and 1."""
    if len(values) < 2:
        return -1.0, 1.0
    half = special.stdtrit(len(values) - 1, 1 - ALPHA / 2) * values.std(ddof=1) / math.sqrt(len(values))
    return max(-1.0, float(values.mean() - half)), min(1.0, float(values.mean() + half))


def mcnemar(won: int, lost: int) -> float:
    """The exact two-sided p-value."""
    return min(1.0, 2 * float(special.bdtr(min(won, lost), won + lost, 0.5)))


def sign_flip(differences: NDArray[np.int64]) -> float:
    """The exact two-sided p-value of their sum, if each was as likely to have the other sign.

    Each is one image's, summed over the seeds, so seeds that agree add nothing. With one seed it is `mcnemar`.
    """
    sizes = np.abs(differences[differences != 0])
    won = int(differences[differences > 0].sum())
    if len(set(sizes.tolist())) < 2:
        return mcnemar(int(np.sum(differences > 0)), int(np.sum(differences < 0)))
    # The chance of each total of the positive ones, up to the rarer of the two.
    chances = np.zeros(min(won, int(sizes.sum()) - won) + 1)
    chances[0] = 1
    for size in sizes.tolist():
        chances[size:] += chances[:-size]
        chances /= 2
    return min(1.0, 2 * float(chances.sum()))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false verdict in the family is at most alpha."""
    adjusted = [1.0] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted[index] = highest
    return adjusted
