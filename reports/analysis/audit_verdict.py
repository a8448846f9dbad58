"""Whether the audit vouches for a gain: a pure function of what each of its pieces and tests reported."""

import numpy as np

from reports.rows import Audit

SURROGATE_ADVICE = "Add a differentiable `surrogate(model, state)`, or name an attack of your own"
CONVERGED_ADVICE = "Name stronger attacks, such as apgd-ce@steps=1000"
REFUSALS_ADVICE = "Make its last column a differentiable score, or name an attack of your own"
UNFINISHED = "the audit hasn't finished. Run the same command again, with all its seeds"
MAX_LATE_BREAKS = 0.05
LABELS_ONLY = "RayS"


def doubt(audit: Audit, unaudited: int) -> str | None:
    """Why it can't, and what to do next. `unaudited` is the number of kept images that it has yet to attack."""
    if not audit.enabled:
        return "it was not audited. Run the same command with the audit on"
    for title, error in audit.errors.items():
        return f"the attack by {title} raised ({error}). Mend that, and `--redo` the defence"
    if audit.checks is None or (unaudited and not has_failed(audit)):
        return UNFINISHED
    if "tests" not in audit.checks:
        return f"no gradient attack reaches through this defence. {SURROGATE_ADVICE}"
    for name, test in audit.checks["tests"].items():
        if test["passed"] is False:
            advice = {"converged": CONVERGED_ADVICE, "refusals": REFUSALS_ADVICE}.get(name, SURROGATE_ADVICE)
            attack = "evade" if name == "refusals" else audit.checks["attack"]
            return f'the best attack, {attack}, failed the test "{name}": {test["result"]}. {advice}'
    by_labels = int(np.sum(audit.taken.get(LABELS_ONLY, 0)))
    if by_labels > max(1, MAX_LATE_BREAKS * audit.attacked.sum()):
        return f"{LABELS_ONLY} broke {by_labels} images that the gradients missed. {SURROGATE_ADVICE}"
    # By the judge's count, over every piece that was tested: no piece's own word undoes it.
    if not audit.checks.get("goes_on") and audit.fell_when_tested > max(1, MAX_LATE_BREAKS * audit.tested):
        late = f"longer runs broke {audit.fell_when_tested} more of {audit.tested} images"
        return f'the attacks failed the test "converged": {late}. {CONVERGED_ADVICE}'
    return None


def has_failed(audit: Audit) -> bool:
    """Whether its tests have run, and no further attack could earn `better`."""
    tests = audit.checks.get("tests") if audit.checks is not None else {}
    return tests is None or any(test["passed"] is False for test in tests.values())


def pieces(audit: Audit) -> dict[str, str]:
    """What became of each, by title."""
    outcomes = {title: "didn't apply" if title in audit.inapplicable else "ran" for title in audit.taken}
    return outcomes | dict.fromkeys(audit.errors, "failed")
