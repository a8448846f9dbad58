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
        """Whether the defence is significantly "better" or "worse" than its baseline, by the corrected p-value alone.

        Callers may still turn "better" into "unverified", if the attacks weren't shown to be strong enough.
        """
        if self.p_adjusted > statistics.ALPHA:
            return "no evidence"
        total = np.sum(list(self.differences.values()))
        return "worse" if total < 0 else "better"


def count_tests(group: list[Result]) -> int:
    """How many comparisons Holm's correction must count, for defences on the same model, images, threat and attacks.

    There is one for every defence but the baseline, finished or not, and one for every other set of their parameters
    that was tried on the same images. So trying many values and reporting the best gains nothing.
    """
    defenses = {result.key.without_seed for result in group}
    tried = {value for result in group for value in result.comparison.values_tried}
    shown = {result.setup.defense for result in group}
    # The baseline is no test, and a setting that was tried and is also shown counts once.
    return len(defenses) - 1 + len(tried - shown)


def compare_worst_cases(candidates: Defenses, baseline: Seeds, test_count: int) -> dict[RowKey, PairedTest]:
    """Tests each finished defence's accuracy under all attacks against the baseline's, and gives it a verdict.

    A significant gain is `proven` if the defence's certified images alone beat the baseline's robust ones. Otherwise it
    is `better` only if our adaptive attacks (the audit) confirm it under every seed, and else `unverified`.

    Args:
        candidates: The results of the defences to test, each by seed.
        baseline: The results of the defence to compare them with, by seed.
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
            # `differences` is by seed. A doubt is a reason why the attacks under one seed may have been too weak.
            doubt = account.first_doubt(candidates[key][seed] for seed in test.differences)
            verdict = "unverified" if doubt else verdict
        by_seed = {seed: _change_under_one_seed(differences) for seed, differences in test.differences.items()}
        overall = _change_over_seeds(test.differences) if len(by_seed) > 1 else next(iter(by_seed.values()))
        paired_tests[key] = PairedTest(verdict, doubt, test.p, test.p_adjusted, by_seed, overall)
    return paired_tests


def compare_figures(name: str, candidates: Defenses, baseline: Seeds, test_count: int) -> dict[RowKey, FigureTest]:
    """Tests each finished defence against the baseline on an extra measure, such as accuracy under corruptions.

    The measure must count each image's successes in a fixed number of trials, which allows a paired test. A gain is
    `unverified` if the measure carries a `doubt`: a reason why its attacks may be too weak.

    Args:
        name: The figure's name, such as "corrupted".
        candidates: The defences to test.
        baseline: The defence to compare them with.
        test_count: How many tests the p-values are corrected for.
    """

    def successes(result: Result) -> NDArray[Any] | None:
        """Each image's number of successes in the measure `name`, for the paired test. None until it is measured."""
        figure = result.further.figures.get(name)
        return figure.per_image if figure else None

    figure_tests = {}
    for key, test in _sign_flip_tests(candidates, baseline, test_count, successes, successes).items():
        figures = [candidates[key][seed].further.figures[name] for seed in test.differences]
        trials = figures[0].trials
        # Each image's change in its share of successes, averaged over the seeds.
        changes = np.mean(list(test.differences.values()), 0) / trials
        # With one trial an image is simply won or lost, which has an interval of its own. Else Student's serves.
        interval = _change_over_seeds(test.differences).interval if trials == 1 else statistics.mean_interval(changes)
        is_doubtful = test.verdict == "better" and any(figure.doubt for figure in figures)
        verdict: Verdict = "unverified" if is_doubtful else test.verdict
        figure_tests[key] = FigureTest(verdict, float(changes.mean()), interval, test.p_adjusted)
    return figure_tests


def compare_with_control(result: Result, detector: Seeds, control: Seeds) -> ControlTest | None:
    """Tests whether a detector is more robust than a threshold on confidence that refuses as many clean images.

    That threshold (the control) gains robustness too, so a detector must beat it to be of use. It is a single test,
    which is not corrected for the other defences.

    Args:
        result: The detector's result that the test is for. If its seed isn't part of the test, None is returned.
        detector: The detector's results, by seed.
        control: The threshold's results, by seed.
    """
    seed = result.setup.seed
    test = compare_worst_cases({result.key: detector}, control, test_count=1).get(result.key)
    if test is None or seed not in test.by_seed:
        return None
    return ControlTest(control[seed].setup.defense, test)


def _robust(result: Result) -> NDArray[Any] | None:
    """Whether each image resists every attack: the score that verdicts compare. None while an attack is unfinished."""
    return result.correct.get("worst")


def _sign_flip_tests(
    candidates: Defenses, baseline: Seeds, test_count: int, score: Score, baseline_score: Score
) -> dict[RowKey, _SignFlipTest]:
    """Runs a paired sign-flip test of each finished defence against the baseline, with Holm's correction.

    `score` gives a defence's successes on each image, and `baseline_score` the baseline's. They differ where certified
    images are held against robust ones. Of the `test_count` tests, those that can't be made count with a p-value of 1.
    """
    finished = {}
    for key, seeds in candidates.items():
        if differences := _differences(seeds, baseline, score, baseline_score):
            finished[key] = differences
    # The seeds share their images, so each image's differences are summed over them, and count as one observation.
    p_values = [statistics.sign_flip(np.sum(list(by_seed.values()), 0)) for by_seed in finished.values()]
    adjusted = statistics.holm(p_values + [1.0] * (test_count - len(finished)))
    # `adjusted` is the longer list: it ends with the tests that couldn't be made.
    return {
        key: _SignFlipTest(finished[key], p, p_adjusted)
        for key, p, p_adjusted in zip(finished, p_values, adjusted, strict=False)
    }


def _differences(defense: Seeds, baseline: Seeds, score: Score, baseline_score: Score) -> Differences:
    """A defence's successes on each image minus the baseline's, by each seed that both have, for a paired test.

    `score` and `baseline_score` count those successes. It is empty until both have finished under every such seed.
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
    """A defence's change in accuracy from its baseline, with the 95% interval that reports show.

    `differences` is 1 for an image that only the defence gets right (won), -1 if only the baseline does (lost), else 0.
    """
    n = len(differences)
    won = int((differences > 0).sum())
    lost = int((differences < 0).sum())
    return Change((won - lost) / n, statistics.paired_interval(won, lost, n), won, lost)


def _change_over_seeds(differences: Differences) -> Change:
    """A defence's mean change in accuracy from its baseline over several seeds, with the 95% interval for reports.

    By seed, `differences` is 1 for an image that only the defence gets right (won), and -1 if only the baseline does.
    An image that is won under some of the seeds counts as that share of a win, which makes the interval err wide.
    """
    mean = np.mean(list(differences.values()), 0)
    n = len(mean)
    won = float(mean[mean > 0].sum())
    lost = float(abs(mean[mean < 0].sum()))
    return Change((won - lost) / n, statistics.paired_interval(won, lost, n), won, lost)
