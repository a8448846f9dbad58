"""Whether the audit vouches for a gain: a pure function of what its adaptive attacks and tests reported."""

import numpy as np

from reports.result import Audit, AuditTests

UNFINISHED = "the audit hasn't finished. Run the same command again, with all its seeds"
_SURROGATE_ADVICE = "Add a differentiable `surrogate(model, state)`, or name an attack of your own"
_CONVERGED_ADVICE = "Name stronger attacks, such as apgd-ce@steps=1000"
_REFUSALS_ADVICE = "Make its last column a differentiable score, or name an attack of your own"


def doubt(audit: Audit, unaudited: int, max_missed_share: float = 0.05) -> str | None:
    """Why the audit can't vouch for a defence's gain, and what to do next. None where it can.

    Args:
        audit: What the audit did to the defence.
        unaudited: How many robust images it has yet to attack.
        max_missed_share: The share of the images that the gradient attacks may miss, and that RayS or a longer run
            then breaks. One such image is always allowed.
    """
    if not audit.enabled:
        return "it was not audited. Run the same command with the audit on"
    if audit.errors:
        title, error = next(iter(audit.errors.items()))
        return f"the attack by {title} raised ({error}). Mend that, and `--redo` the defence"
    if audit.tests is None or (unaudited and not has_failed(audit)):
        return UNFINISHED
    if failure := _failure_of(audit.tests):
        return failure
    # RayS sees only labels, so what it alone breaks shows that the gradients mislead.
    broken_by_rays = int(np.sum(audit.broken_by.get("RayS", 0)))
    if broken_by_rays > max(1, max_missed_share * audit.attacked.sum()):
        return f"RayS broke {broken_by_rays} images that the gradients missed. {_SURROGATE_ADVICE}"
    # This is the judge's count, over every attack that was tested: no attack's own report undoes it.
    if not audit.tests.ran_to_convergence and audit.broken_when_tested > max(1, max_missed_share * audit.tested):
        late = f"longer runs broke {audit.broken_when_tested} more of {audit.tested} images"
        return f'the attacks failed the test "converged": {late}. {_CONVERGED_ADVICE}'
    return None


def has_failed(audit: Audit) -> bool:
    """Whether the audit's tests have run and failed, so that no further attack could earn the verdict `better`."""
    return audit.tests is not None and _failure_of(audit.tests) is not None


def _failure_of(tests: AuditTests) -> str | None:
    """Says which of the audit's tests failed first, or that no attack could be tested, with advice. Else None."""
    if tests.attack is None:
        return f"no gradient attack reaches through this defence. {_SURROGATE_ADVICE}"
    for name, outcome in tests.outcomes.items():
        if outcome.passed is False:
            advice = {"converged": _CONVERGED_ADVICE, "refusals": _REFUSALS_ADVICE}.get(name, _SURROGATE_ADVICE)
            attack = "evade" if name == "refusals" else tests.attack
            return f'the best attack, {attack}, failed the test "{name}": {outcome.result}. {advice}'
    return None


def status_of_attacks(audit: Audit) -> dict[str, str]:
    """By each adaptive attack's title, whether it "ran", "didn't apply" or "failed"."""
    statuses = {title: "didn't apply" if title in audit.inapplicable else "ran" for title in audit.broken_by}
    return statuses | dict.fromkeys(audit.errors, "failed")


def describe_tests(audit: Audit) -> list[str]:
    """A line for each of the audit's tests that has run: its name, whether it passed, and what it measured."""
    if audit.tests is None:
        return []
    words = {True: "passed", False: "FAILED", None: "n/a"}
    return [f"{name}, {words[outcome.passed]}: {outcome.result}" for name, outcome in audit.tests.outcomes.items()]
