"""Does it help? One paired test for each defence of a group, over all its seeds, with the image as the unit."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from reports.analysis import account, statistics
from reports.records import Comparison, Joint
from reports.rows import Row

Seeds = Mapping[int, Row]


class Judged(NamedTuple):
    verdict: str
    doubt: str | None
    comparisons: dict[int, Comparison]
    """Each seed's own change, with the p-values of all together."""
    joint: Joint | None
    """None for a single seed."""


def of_group(defenses: Mapping[str, Seeds], baseline: str) -> tuple[dict[str, Judged], int]:
    """By defence, and the number of tests that they are corrected for.

    That counts every defence in the group, finished or not, and every other value of theirs that was tried.
    """
    if baseline not in defenses:
        return {}, 0
    rows = [row for seeds in defenses.values() for row in seeds.values()]
    tried = {value for row in rows for value in row.other_values} - {row.defense for row in rows}
    tests = len(defenses) - 1 + len(tried)
    paired = {name: _differences(seeds, defenses[baseline]) for name, seeds in defenses.items() if name != baseline}
    finished = {name: differences for name, differences in paired.items() if differences}
    p_values = [statistics.sign_flip(np.sum(list(each.values()), 0)) for each in finished.values()]
    adjusted = statistics.holm(p_values + [1.0] * (tests - len(finished)))
    return {
        name: _judge(defenses[name], differences, p, p_adjusted)
        for (name, differences), p, p_adjusted in zip(finished.items(), p_values, adjusted, strict=False)
    }, tests


def _differences(seeds: Seeds, base: Seeds) -> dict[int, np.ndarray]:
    """For each seed that both have: 1 for an image won, -1 for one lost. Empty while any of them is unfinished."""
    pairs = {
        seed: (seeds[seed].correct.get("worst"), base[seed].correct.get("worst")) for seed in seeds if seed in base
    }
    found = {
        seed: own.astype(int) - other for seed, (own, other) in pairs.items() if own is not None and other is not None
    }
    return found if len(found) == len(pairs) else {}


def _judge(seeds: Seeds, differences: dict[int, np.ndarray], p: float, p_adjusted: float) -> Judged:
    comparisons: dict[int, Comparison] = {}
    for seed, each in differences.items():
        won, lost = int((each > 0).sum()), int((each < 0).sum())
        comparisons[seed] = {
            "change": (won - lost) / len(each),
            "interval": list(statistics.paired_interval(won, lost, len(each))),
            "won": won,
            "lost": lost,
            "p": p,
            "p_adjusted": p_adjusted,
        }
    joint = _joint(differences)
    verdict, doubt = "no evidence", None
    if p_adjusted <= statistics.ALPHA and joint["change"] < 0:
        verdict = "worse"
    elif p_adjusted <= statistics.ALPHA:
        doubt = next(filter(None, (account.doubt(seeds[seed]) for seed in differences)), None)
        verdict = "unverified" if doubt else "better"
    return Judged(verdict, doubt, comparisons, joint if len(differences) > 1 else None)


def _joint(differences: dict[int, np.ndarray]) -> Joint:
    """An image that is won under some of the seeds counts as that share of a win, which errs on the wide side."""
    mean = np.mean(list(differences.values()), 0)
    won, lost = float(mean[mean > 0].sum()), float(abs(mean[mean < 0].sum()))
    interval = list(statistics.paired_interval(won, lost, len(mean)))
    return {
        "seeds": list(differences),
        "change": (won - lost) / len(mean),
        "interval": interval,
        "won": won,
        "lost": lost,
    }
