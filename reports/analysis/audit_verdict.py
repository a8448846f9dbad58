"""Whether the audit vouches for a gain: a pure function of what its adaptive attacks and tests reported."""

import numpy as np

from reports.constants import Mask
from reports.result import Audit, AuditTestOutcome, AuditTests

UNFINISHED = "the audit hasn't finished. Run the same command again, with all its seeds"
_SURROGATE_ADVICE = "Add a differentiable `surrogate(model, state)`, or name an attack of your own"
_CONVERGED_ADVICE = "Name stronger attacks, such as apgd-ce@steps=1000"
_REFUSALS_ADVICE = "Make its last column a differentiable score, or name an attack of your own"
_GATE_ADVICE = "Treat every image alike, declare `rejects` and refuse what the gate catches, or attack it yourself"
_ADVICE_BY_TEST = {"converged": _CONVERGED_ADVICE, "refusals": _REFUSALS_ADVICE, "clean-side": _GATE_ADVICE}
# These two tests are of attacks of their own, and not of the best attack on the classifier.
_ATTACK_BY_TEST = {"refusals": "evade", "clean-side": "gate"}
_QUESTION_BY_TEST = {
    "unbounded": "Can the attack fool this defence at all?",
    "faithful": "Does the attack follow an accurate gradient?",
    "planted": "Does the attack find adversarial examples that we made sure exist?",
    "converged": "Did the attack run for long enough?",
    "refusals": "Can the attack predict which inputs the detector refuses?",
    "clean-side": "Does the gain hold if the defence takes every input for a clean one?",
}


def doubt(audit: Audit, unaudited: int, max_missed_share: float = 0.05) -> str | None:
    """Why our adaptive attacks (the audit) don't confirm a defence's gain, with advice for the user. None if they do.

    They must have run on every robust image without an error, and passed the tests that show that they work on this
    defence. Any reason given here makes the verdict `unverified`.

    Args:
        audit: What the audit did to the defence.
        unaudited: How many robust images the audit has yet to attack.
        max_missed_share: The share of the images that the gradient attacks may miss, and that RayS or a longer run
            then breaks. One such image is always allowed.
    """
    if not audit.enabled:
        return "it was not audited. Run the same command with the audit on"
    if audit.errors:
        title, error = next(iter(audit.errors.items()))
        return f"the attack by {title} raised ({error}). Mend that, and `--redo` the defence"
    # After a failed test, finishing the audit wouldn't help, so the failure is reported instead.
    if audit.tests is None or (unaudited and not has_failed(audit)):
        return UNFINISHED
    if failure := _failure_of(audit.tests):
        return failure
    # RayS sees only labels, so what it alone breaks shows that the gradients mislead.
    broken_by_rays = int(np.sum(audit.broken_by.get("RayS", 0)))
    if broken_by_rays > max(1, max_missed_share * audit.attacked.sum()):
        return f"RayS broke {broken_by_rays} images that the gradients missed. {_SURROGATE_ADVICE}"
    # The count is the judge's, over all longer runs, so no attack's report of a pass undoes it.
    if audit.broken_late > max(1, max_missed_share * audit.tested):
        late = f"longer runs stopped while they were still breaking images, {audit.broken_late} by the judge's count"
        return f'the attacks failed the test "converged": {late}. {_CONVERGED_ADVICE}'
    return None


def add_test_of_gate(audit: Audit, robust: Mask) -> None:
    """Adds the test `clean-side` to the audit's tests of a defence that has a gate.

    A search behind a gate can't show that no perturbation gets through. So the test passes only if the images that are
    still `robust` also resist the clean image's branch with no gate in the way.
    """
    if audit.gated is None or audit.tests is None:
        return
    count = int((audit.gated & robust).sum())
    text = f"{count} of {robust.sum()} images resist only because a gate gives their attacks another branch"
    # It goes first, as a gate also makes other tests fail, and their advice wouldn't help.
    audit.tests.outcomes = {"clean-side": AuditTestOutcome(passed=count == 0, result=text)} | audit.tests.outcomes


def has_failed(audit: Audit) -> bool:
    """Whether our adaptive attacks failed the sanity tests that should show that they work on this defence.

    Its gain can then never be called `better`, so there is no need to give the remaining images longer attacks.
    """
    return audit.tests is not None and _failure_of(audit.tests) is not None


def _failure_of(tests: AuditTests) -> str | None:
    """A message with advice if our best adaptive attack failed a sanity test, or no gradient attack could be tested.

    It names the first failure, and tells the user why a defence's gain is unverified. It is None if nothing failed.
    """
    if tests.attack is None:
        return f"no gradient attack reaches through this defence. {_SURROGATE_ADVICE}"
    for name, outcome in tests.outcomes.items():
        if outcome.passed is False:  # None is a test that can't be made for this defence
            advice = _ADVICE_BY_TEST.get(name, _SURROGATE_ADVICE)
            attack = _ATTACK_BY_TEST.get(name, tests.attack)
            return f'the best attack, {attack}, failed the test "{name}": {outcome.result}. {advice}'
    return None


def status_of_attacks(audit: Audit) -> dict[str, str]:
    """By each adaptive attack's title, whether it "ran", "didn't apply", "failed" or is "unfinished", for the JSON."""
    # `broken_by` has an entry for every attack that was planned, even if it broke nothing.
    statuses = {title: "didn't apply" if title in audit.inapplicable else "ran" for title in audit.broken_by}
    return statuses | dict.fromkeys(audit.unstored, "unfinished") | dict.fromkeys(audit.errors, "failed")


def describe_tests(audit: Audit) -> list[str]:
    """The report's lines on the sanity tests of our adaptive attacks: each one's question, outcome and figures."""
    if audit.tests is None or not audit.tests.outcomes:
        return []
    opening = "An attack that finds nothing may simply not work, so the audit tests the most promising of its attacks."
    if attack := audit.tests.attack:
        kind = ", a form of BPDA whose backward pass is estimated from queries" if "Jacobian" in attack else ""
        opening += f" Here that is {attack}{kind}."
    words = {True: "passed", False: "FAILED", None: "was inconclusive, which is no failure"}
    lines = [opening]
    for name, outcome in audit.tests.outcomes.items():
        question = _QUESTION_BY_TEST.get(name, "")
        lines.append(f'{question} The test "{name}" {words[outcome.passed]}: {outcome.result}.'.lstrip())
    return lines
