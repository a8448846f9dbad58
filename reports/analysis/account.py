"""What became of a defence's gain under the audit, and whether what is left may be called better."""

from shlex import quote

from reports.analysis import audit_verdict
from reports.records import Account, Checks
from reports.rows import AUDIT, BASELINE, STORED, Audit, Row


def doubt(row: Row) -> str | None:
    """Why a gain of this row's can't be vouched for, and what to do next. None where it can."""
    if "leaking-state" in row.flags:
        return "its state outlives `wrap`, so our queries taught it. Keep the state in the module that `wrap` returns"
    if row.radius == 0 or not row.correct["worst"].any():
        return None  # there is nothing to attack, at least under this seed
    if AUDIT in row.failed:
        return f"the audit failed ({row.failed[AUDIT]}). Mend that, and run the same command again"
    reason = audit_verdict.doubt(
        row.audit or Audit(False, row.unaudited), int((row.unaudited | row.due_longer_runs).sum())
    )
    if reason == audit_verdict.UNFINISHED and row.baseline != BASELINE:
        return f"it wasn't audited against this baseline. Run the same command with --baseline {quote(row.baseline)}"
    return reason


def of_row(row: Row, base: Row, verdict: str, reason: str | None = None) -> Account | None:
    """None where no gain was claimed, and the audit attacked nothing. `reason` says why it is unverified."""
    kept = row.correct["worst"]
    base_kept = base.correct["worst"]
    named = row.kept_by_named_attacks
    claimed = int(named.sum() - base.kept_by_named_attacks.sum())
    audited = int(row.audit.attacked.sum()) if row.audit else 0
    if claimed <= 0 and not audited and verdict != "unverified" and STORED not in row.predictions:
        return None
    taken = {}
    standing = named
    steps = {"attacks stored by other runs": ~row.correct[STORED]} if STORED in row.predictions else {}
    for title, broken in (steps | (row.audit.taken if row.audit else {})).items():
        if count := int((standing & broken).sum()):
            taken[title] = count
        standing = standing & ~broken
    from_baseline = int(base.kept_by_named_attacks.sum() - base_kept.sum())
    remaining = int(kept.sum() - base_kept.sum())
    parts = [
        f"{claimed:+d} {'image' if abs(claimed) == 1 else 'images'}",
        *(f"{count} fell to {title}" for title, count in taken.items()),
    ]
    if audited and not taken:
        parts.append(f"none of the {audited} audited fell")
    if from_baseline:
        parts.append(f"{base.title or base.defense} lost {from_baseline} more too")
    parts.append(f"{remaining:+d} remain: {verdict}" + (f", as {reason}" if reason else ""))
    return {
        "claimed": claimed,
        "taken": taken,
        "taken_from_baseline": from_baseline,
        "remaining": remaining,
        "audited": audited,
        "checks": row.audit.checks if row.audit else None,
        "errors": row.audit.errors if row.audit else {},
        "pieces": audit_verdict.pieces(row.audit) if row.audit else {},
        "reason": reason,
        "text": "; ".join(parts) + ".",
    }


def describe_tests(checks: Checks | None) -> list[str]:
    if not checks or "tests" not in checks:
        return []
    words = {True: "passed", False: "FAILED", None: "n/a"}
    return [f"{name}, {words[test['passed']]}: {test['result']}" for name, test in checks["tests"].items()]
