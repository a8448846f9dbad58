"""Does a defence help? One paired test for each defence of a group, over all its seeds, with the image as the unit."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reports.analysis import account, statistics
from reports.comparison import Change, ControlTest, FigureTest, PairedTest, Verdict
from reports.key import RowKey
from reports.result import Result

Seeds = Mapping[int, Result]
"""One defence's results, by seed."""
Defenses = Mapping[RowKey, Seeds]
"""Several defences' results, by `RowKey.without_seed`."""
Score = Callable[[Result], NDArray[Any] | None]
"""Gives a result's number of successes on each image, or None while that is unfinished."""
Differences = dict[int, NDArray[np.int64]]
"""By seed, a defence's score on each image minus the baseline's."""


class _SignFlipTest(NamedTuple):
    """The outcome of testing one defence's scores against the baseline's."""

    differences: Differences
    p: float
    p_adjusted: float

    @property
    def verdict(self) -> Verdict:
        """The verdict of the statistics alone, before any doubt about the strength of the attacks."""
        if self.p_adjusted > statistics.ALPHA:
            return "no evidence"
        total = np.sum(list(self.differences.values()))
        return "worse" if total < 0 else "better"


def count_tests(group: list[Result]) -> int:
    """How many tests the p-values of a comparable group are corrected for.

    There is one for every defence but the baseline, finished or not, and one for every other set of their parameters
    that was tried on the same images. So trying many values and reporting the best gains nothing.
    """
    defenses = {result.key.without_seed for result in group}
    tried = {value for result in group for value in result.comparison.values_tried}
    shown = {result.setup.defense for result in group}
    return len(defenses) - 1 + len(tried - shown)


def compare_worst_cases(candidates: Defenses, baseline: Seeds, test_count: int) -> dict[RowKey, PairedTest]:
    """Tests each finished defence's worst case against the baseline's, and gives it a verdict.

    A significant gain is `proven` if the defence's certified images alone beat the baseline's worst case. Otherwise it
    is `better` only if the audit vouches for it under every seed, and else `unverified`.

    Args:
        candidates: The defences to test.
        baseline: The defence to compare them with.
        test_count: How many tests the p-values are corrected for.
    """
    proofs = _sign_flip_tests(candidates, baseline, test_count, lambda result: result.further.certified, _robust)
    paired_tests = {}
    for key, test in _sign_flip_tests(candidates, baseline, test_count, _robust, _robust).items():
        verdict = test.verdict
        doubt = None
        if key in proofs and proofs[key].verdict == "better":
            verdict = "proven"
        elif verdict == "better":
            doubt = account.first_doubt(candidates[key][seed] for seed in test.differences)
            verdict = "unverified" if doubt else verdict
        by_seed = {seed: _change_under_one_seed(differences) for seed, differences in test.differences.items()}
        overall = _change_over_seeds(test.differences) if len(by_seed) > 1 else next(iter(by_seed.values()))
        paired_tests[key] = PairedTest(verdict, doubt, test.p, test.p_adjusted, by_seed, overall)
    return paired_tests


def compare_figures(name: str, candidates: Defenses, baseline: Seeds, test_count: int) -> dict[RowKey, FigureTest]:
    """Tests each finished defence against the baseline in a further figure that counts successes for each image.

    Args:
        name: The figure's name, such as "corrupted".
        candidates: The defences to test.
        baseline: The defence to compare them with.
        test_count: How many tests the p-values are corrected for.
    """

    def successes(result: Result) -> NDArray[Any] | None:
        figure = result.further.figures.get(name)
        return figure.per_image if figure else None

    figure_tests = {}
    for key, test in _sign_flip_tests(candidates, baseline, test_count, successes, successes).items():
        figures = [candidates[key][seed].further.figures[name] for seed in test.differences]
        trials = figures[0].trials
        changes = np.mean(list(test.differences.values()), 0) / trials
        interval = _change_over_seeds(test.differences).interval if trials == 1 else statistics.mean_interval(changes)
        is_doubtful = test.verdict == "better" and any(figure.doubt for figure in figures)
        verdict: Verdict = "unverified" if is_doubtful else test.verdict
        figure_tests[key] = FigureTest(verdict, float(changes.mean()), interval, test.p_adjusted)
    return figure_tests


def compare_with_control(result: Result, detector: Seeds, control: Seeds) -> ControlTest | None:
    """Tests a detector against its control. It is a single test, which is not corrected for the group's others.

    Args:
        result: The detector's result that the test is for. If its seed isn't part of the test, None is returned.
        detector: All the detector's seeds.
        control: Those of the threshold on confidence that refuses as many clean images.
    """
    seed = result.setup.seed
    test = compare_worst_cases({result.key: detector}, control, test_count=1).get(result.key)
    if test is None or seed not in test.by_seed:
        return None
    return ControlTest(control[seed].setup.defense, test)


def _robust(result: Result) -> NDArray[Any] | None:
    """Whether each image is correct in the worst case. None while an attack is unfinished."""
    return result.correct.get("worst")


def _sign_flip_tests(
    candidates: Defenses, baseline: Seeds, test_count: int, score: Score, baseline_score: Score
) -> dict[RowKey, _SignFlipTest]:
    """Tests each finished candidate's `score` against the baseline's `baseline_score`, with Holm's correction.

    Of the `test_count` tests, those that can't be made count with a p-value of 1.
    """
    finished = {}
    for key, seeds in candidates.items():
        if differences := _differences(seeds, baseline, score, baseline_score):
            finished[key] = differences
    p_values = [statistics.sign_flip(np.sum(list(by_seed.values()), 0)) for by_seed in finished.values()]
    adjusted = statistics.holm(p_values + [1.0] * (test_count - len(finished)))
    return {
        key: _SignFlipTest(finished[key], p, p_adjusted)
        for key, p, p_adjusted in zip(finished, p_values, adjusted, strict=False)
    }


def _differences(defense: Seeds, baseline: Seeds, score: Score, baseline_score: Score) -> Differences:
    """A defence's score on each image minus the baseline's, under each seed that both have.

    It is empty until both have finished under every such seed.
    """
    differences = {}
    for seed, result in defense.items():
        if seed not in baseline:
            continue
        own = score(result)
        theirs = baseline_score(baseline[seed])
        if own is None or theirs is None:
            return {}
        differences[seed] = own.astype(int) - theirs
    return differences


def _change_under_one_seed(differences: NDArray[np.int64]) -> Change:
    """The change in accuracy, from whether each image was won (1), lost (-1) or neither (0)."""
    n = len(differences)
    won = int((differences > 0).sum())
    lost = int((differences < 0).sum())
    return Change((won - lost) / n, statistics.paired_interval(won, lost, n), won, lost)


def _change_over_seeds(differences: Differences) -> Change:
    """The mean change in accuracy over several seeds.

    An image that is won under some of the seeds counts as that share of a win, which makes the interval err wide.
    """
    mean = np.mean(list(differences.values()), 0)
    n = len(mean)
    won = float(mean[mean > 0].sum())
    lost = float(abs(mean[mean < 0].sum()))
    return Change((won - lost) / n, statistics.paired_interval(won, lost, n), won, lost)
