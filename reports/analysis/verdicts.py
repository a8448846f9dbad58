"""Does it help? One paired test for each defence of a group, over all its seeds, with the image as the unit."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from reports.analysis import account, statistics
from reports.records import Comparison, FigureComparison, Joint
from reports.rows import Row

Seeds = Mapping[int, Row]
Counts = Callable[[Row], np.ndarray | None]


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
    proofs = _tested(defenses, baseline, tests, lambda row: row.certified, _worst)
    judged = {}
    for name, test in _tested(defenses, baseline, tests, _worst, _worst).items():
        judged[name] = _judge(defenses[name], test)
        if name in proofs and proofs[name].verdict == "better":
            judged[name] = judged[name]._replace(verdict="proven", doubt=None)
    return judged, tests


def of_figure(defenses: Mapping[str, Seeds], baseline: str, tests: int, figure: str) -> dict[str, FigureComparison]:
    """Likewise for a further figure that counts successes for each image."""

    def counts(row: Row) -> np.ndarray | None:
        return row.figures[figure].per_image if figure in row.figures else None

    found: dict[str, FigureComparison] = {}
    for name, test in _tested(defenses, baseline, tests, counts, counts).items() if baseline in defenses else ():
        own = [defenses[name][seed].figures[figure] for seed in test.differences]
        changes = np.mean(list(test.differences.values()), 0) / own[0].out_of
        interval = _joint(test.differences)["interval"] if own[0].out_of == 1 else statistics.mean_interval(changes)
        is_in_doubt = test.verdict == "better" and any(each.doubt for each in own)
        found[name] = {
            "verdict": "unverified" if is_in_doubt else test.verdict,
            "change": float(changes.mean()),
            "interval": list(interval),
            "p_adjusted": test.p_adjusted,
        }
    return found


class _Test(NamedTuple):
    differences: dict[int, np.ndarray]
    p: float
    p_adjusted: float

    @property
    def verdict(self) -> str:
        """Before any doubt about the attacks."""
        if self.p_adjusted > statistics.ALPHA:
            return "no evidence"
        return "worse" if np.sum(list(self.differences.values())) < 0 else "better"


def _worst(row: Row) -> np.ndarray | None:
    return row.correct.get("worst")


def _tested(defenses: Mapping[str, Seeds], baseline: str, tests: int, own: Counts, base: Counts) -> dict[str, _Test]:
    """For each defence that has finished under every seed that it shares with the baseline."""
    finished = {}
    for name, seeds in defenses.items():
        pairs = {seed: (own(seeds[seed]), base(row)) for seed, row in defenses[baseline].items() if seed in seeds}
        found = {seed: a.astype(int) - b for seed, (a, b) in pairs.items() if a is not None and b is not None}
        if name != baseline and found and len(found) == len(pairs):
            finished[name] = {seed: found[seed] for seed in seeds if seed in found}
    p_values = [statistics.sign_flip(np.sum(list(each.values()), 0)) for each in finished.values()]
    adjusted = statistics.holm(p_values + [1.0] * (tests - len(finished)))
    return {name: _Test(finished[name], p, each) for name, p, each in zip(finished, p_values, adjusted, strict=False)}


def _judge(seeds: Seeds, test: _Test) -> Judged:
    differences, p, p_adjusted = test
    comparisons: dict[int, Comparison] = {}
    for seed, each in differences.items():
        won = int((each > 0).sum())
        lost = int((each < 0).sum())
        comparisons[seed] = {
            "change": (won - lost) / len(each),
            "interval": list(statistics.paired_interval(won, lost, len(each))),
            "won": won,
            "lost": lost,
            "p": p,
            "p_adjusted": p_adjusted,
        }
    doubts = (account.doubt(seeds[seed]) for seed in differences if test.verdict == "better")
    doubt = next(filter(None, doubts), None)
    joint = _joint(differences) if len(differences) > 1 else None
    return Judged("unverified" if doubt else test.verdict, doubt, comparisons, joint)


def _joint(differences: dict[int, np.ndarray]) -> Joint:
    """An image that is won under some of the seeds counts as that share of a win, which errs on the wide side."""
    mean = np.mean(list(differences.values()), 0)
    won = float(mean[mean > 0].sum())
    lost = float(abs(mean[mean < 0].sum()))
    interval = list(statistics.paired_interval(won, lost, len(mean)))
    return {
        "seeds": list(differences),
        "change": (won - lost) / len(mean),
        "interval": interval,
        "won": won,
        "lost": lost,
    }
