"""Tests of the attacks themselves: a defence's gain means something only if an attack that works here has failed.

docs/verdicts.md describes the tests: `unbounded`, `faithful`, `planted`, `converged`, and a detector's `refusals`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.audit import ranking
from attacks.audit.adaptive import ADAPTIVE_ATTACKS, AdaptiveAttack, ExactWayBack
from attacks.audit.fidelity import check_faithful
from attacks.audit.longer_runs import STEP_FACTOR, LongerRuns, evade_longer, run_longer
from attacks.audit.planting import check_planted
from attacks.audit.surrogate_pgd import OPENING_STEPS, SurrogatePgd
from attacks.base import Context, TestResult, Threat
from attacks.evasion.refusal_check import check_refusals
from attacks.evasion.search import Evasion
from attacks.faults import one_line
from attacks.surrogates.defense_surrogates import DefenseSurrogate
from attacks.surrogates.diagnostics import is_device_trouble
from attacks.target import Target

QUERIES = 300
"""Square's budget in each round of the longer runs."""

TestResults = dict[str, TestResult]
"""By the test's name."""


@dataclass(frozen=True)
class Checks:
    """Tests the adaptive attacks, the best first, until one passes every test. The results go in `context.findings`."""

    version: ClassVar = 6
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    title: ClassVar = "longer runs"
    cost: ClassVar = (800, 500)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Tests that the adaptive attacks work on this defence, as otherwise their failure on `images` proves nothing.

        The results go in `context.findings`. One test attacks for longer, and its candidate examples are returned.
        """
        return check_attacks(ADAPTIVE_ATTACKS, model, images, labels, context)


@dataclass(frozen=True)
class Longer:
    """The longer runs alone, for the images that the tests had no room for. It follows where those broke any."""

    attack: str = ADAPTIVE_ATTACKS[0].title
    """The title of the adaptive attack that passed the tests."""

    version: ClassVar = 4
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    title: ClassVar = Checks.title
    cost: ClassVar = (800, 400)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Attacks still robust `images` with more steps of the attack that passed, and returns candidate examples.

        It is used once longer runs have broken part of a sample, which shows that the usual length was too short. A
        detector also faces the longer evasion. It raises if that attack doesn't suit these images.
        """
        (attack,) = (each for each in (*ADAPTIVE_ATTACKS, ExactWayBack()) if each.title == self.attack)
        surrogate = attack.surrogate_for(images, context)
        if surrogate is None:
            raise RuntimeError(f"{attack.title} passed the tests, but can't be built for the other images")
        pgd = attack.pgd_for(surrogate.outputs, model, context)
        # Unless the defence is random or slow, each round also runs Square, with a budget of `QUERIES`.
        runs = [run_longer(pgd, model, images, labels, context, QUERIES)]
        if model.refuses:
            runs.append(evade_longer(Evasion(model, images, labels, context, STEP_FACTOR), context))
        return _report(runs, images, context)


def check_attacks(
    attacks: Sequence[AdaptiveAttack], model: Target, images: Tensor, labels: Tensor, context: Context
) -> Tensor:
    """Runs sanity tests on `attacks`, the best first, until one passes them all and so is shown to work here.

    One of the tests repeats the attack with more steps, to see that it had converged. The results of one attack, which
    `_deciding_attack` chooses, go in `context.findings` for the report's verdict on the defence. A defence that can
    refuse inputs also gets a test of the attack on its detector.

    Returns a stack of candidate adversarial examples: the images, and what the runs with more steps found.
    """
    runs = []
    results_by_title: dict[str, TestResults] = {}
    for attack in _best_first(attacks, model, images, labels, context):
        try:
            surrogate = attack.surrogate_for(images, context)
            if surrogate is None:
                continue
            results, found = _run_tests(attack, surrogate, model, images, labels, context)
        except Exception as error:
            _report_error(error, attack, context)
            continue
        if found is not None:
            runs.append(found)
        results_by_title[attack.title] = results
        if not _failed_tests(results):
            break
    if results_by_title:
        title = _deciding_attack(results_by_title)
        results = results_by_title[title]
        # "goes_on" records that longer runs are repeated until one breaks nothing, up to a limit on the rounds.
        context.findings.update({"attack": title, "tests": results, "goes_on": True})
        if model.refuses:
            # The attack on the detector gets more steps too. `check_refusals` tests it on the misclassified points that
            # it has visited.
            evasion = Evasion(model, images, labels, context, step_factor=STEP_FACTOR)
            runs.append(evade_longer(evasion, context))
            results["refusals"] = check_refusals(evasion)
    return _report(runs, images, context)


def _report(runs: list[LongerRuns], images: Tensor, context: Context) -> Tensor:
    """Adds to `context.findings` how many images the longer `runs` settled, and stacks the images and the candidates.

    If the judge finds more images broken than that, the runs stopped too early, whatever they saw themselves.
    """
    if runs:
        settled = torch.stack([each.settled for each in runs]).any(0)
        # A defence that remembers is attacked in several calls, which share their findings.
        context.findings["settled"] = context.findings.get("settled", 0) + int(settled.sum())
    return torch.cat([images[None], *(each.candidates for each in runs)])


def _report_error(error: Exception, attack: AdaptiveAttack, context: Context) -> None:
    """Notes for the report that `attack` raised, so that the next can be tried. A fault of the device is raised."""
    if is_device_trouble(error):
        raise error
    context.findings.setdefault("errors", {})[attack.title] = one_line(error)


def _best_first(
    attacks: Sequence[AdaptiveAttack], model: Target, images: Tensor, labels: Tensor, context: Context
) -> list[AdaptiveAttack]:
    """Orders adaptive `attacks` by the radius at which each finds mistakes in a short trial, so the best goes first.

    A defence that is too slow for the trial keeps the given order. Attacks that raised in the trial come before all, so
    that their error is reported. Next comes `ExactWayBack`, BPDA with a new Jacobian at every step and too slow for the
    trial, if it breaks one of these images.
    """
    if not model.effort.runs_trials:
        return list(attacks)
    radius_by_attack, raised = ranking.trial_results(model, images, context, attacks)
    try:
        exact = [ExactWayBack()] if _breaks_any(ExactWayBack(), model, images, labels, context) else []
    except Exception as error:
        _report_error(error, ExactWayBack(), context)
        exact = []
    return [*raised, *exact, *radius_by_attack]  # its keys are the attacks that ran, the best first


def _breaks_any(
    attack: AdaptiveAttack, model: Target, images: Tensor, labels: Tensor, context: Context, sample_size: int = 8
) -> bool:
    """Whether `attack` breaks one of the first few `images`, which have resisted all the other attacks.

    This decides whether to use an attack that is too expensive to be ranked with the others.
    """
    assert context.watched is not None  # the defended model, with access to the classifier inside it
    images = images[:sample_size]
    labels = labels[:sample_size]
    surrogate = attack.build_surrogate(context.watched, images, context)
    if surrogate is None:  # this attack has no differentiable stand-in that suits the defence
        return False
    pgd = attack.pgd_for(surrogate.outputs, model, context)
    return any(pgd.is_fooled(points, labels).any() for points in pgd.attack(images, labels))


def _failed_tests(results: TestResults) -> list[str]:
    """The names of the sanity tests that an attack failed. `passed` is None, and no failure, if one didn't apply."""
    return [name for name, result in results.items() if result["passed"] is False]


def _deciding_attack(results_by_title: dict[str, TestResults]) -> str:
    """The title of the attack whose sanity tests are reported for the defence: the one that passed the most.

    But one that failed `converged` comes first. Its longer runs were still breaking images, so the robust accuracy is
    too high, however well a weaker attack passes.
    """
    tests_survived = {}
    for title, results in results_by_title.items():
        failed = _failed_tests(results)
        if "converged" in failed:
            return title
        tests_survived[title] = len(results) - len(failed)
    return max(tests_survived, key=lambda title: tests_survived[title])


def _run_tests(
    attack: AdaptiveAttack,
    surrogate: DefenseSurrogate,
    model: Target,
    images: Tensor,
    labels: Tensor,
    context: Context,
    sample_size: int = 16,
) -> tuple[TestResults, LongerRuns | None]:
    """Runs four sanity tests of one adaptive attack, to see if its failure means anything. Stops at the first to fail.

    The attack must break every image if eps is unbounded, have a surrogate that behaves like the defence, find planted
    adversarial examples, and come to a round of longer runs that breaks nothing. The first three tests use
    `sample_size` images, and the last uses all.

    Returns the results, and what the longer runs found, if it came to those.
    """
    assert context.watched is not None  # the defended model, with access to the classifier inside it
    pgd = attack.pgd_for(surrogate.outputs, model, context)
    sample = images[:sample_size]
    sample_labels = labels[:sample_size]
    # The first two tests count any mistake, even one that a detector refuses. Evading that has a test of its own.
    on_classifier = pgd.ignoring_refusals()
    results: TestResults = {}

    # `examples` are mistakes at any distance, towards which the next test looks for the decision boundary.
    results["unbounded"], examples = _check_unbounded(on_classifier, sample, sample_labels)
    if _failed_tests(results):
        return results, None

    # `has_real_scores` says whether the surrogate's scores are those of a network inside the defence.
    results["faithful"] = check_faithful(
        on_classifier, sample, sample_labels, examples, context, attack.has_real_scores
    )
    if _failed_tests(results):
        return results, None

    results["planted"] = check_planted(surrogate, pgd, context.watched, sample)
    if _failed_tests(results):
        return results, None

    # `breaks` counts the images broken in each round of longer PGD and, unless the defence is random or slow, Square
    # with `QUERIES` queries. The last round must break none.
    longer_runs = run_longer(pgd, model, images, labels, context, QUERIES)
    breaks = longer_runs.breaks
    text = (
        f"a run {STEP_FACTOR} times as long, followed by the Square attack, breaks {breaks[0]} of {len(images)} images"
    )
    text += "".join(f", then {count}" for count in breaks[1:])
    results["converged"] = TestResult(passed=breaks[-1] == 0, result=text)
    return results, longer_runs


def _check_unbounded(pgd: SurrogatePgd, images: Tensor, labels: Tensor) -> tuple[TestResult, Tensor]:
    """The test `unbounded` (Carlini et al. 2019): with a large enough eps, a working attack breaks every image.

    It doubles eps until all are broken, or the ball holds every possible image. Returns the result, and the first
    adversarial example that was found for each image.
    """
    threat = pgd.threat
    whole_range = threat.whole_range(images)
    examples = images.clone()
    broken = torch.zeros_like(labels, dtype=torch.bool)
    while threat.eps < whole_range and not broken.all():
        rows = (~broken).nonzero()[:, 0]
        # The floor of a thousandth of the range gets a tiny eps there in about ten doublings.
        threat = Threat(threat.norm, min(whole_range, max(2 * threat.eps, whole_range / 1000)))
        # A short PGD run (`OPENING_STEPS`) on the margin loss. The images are both the ball's centres and the starting
        # points. The labels serve first to tell success, and then as the loss's argument.
        examples[rows], broken[rows] = replace(pgd, threat=threat).run(
            images[rows], images[rows], labels[rows], OPENING_STEPS, losses.margin, labels[rows]
        )
    robust = int((~broken).sum())
    text = f"{robust} of {len(images)} images resist it with eps unbounded"
    return TestResult(passed=robust == 0, result=text), examples
