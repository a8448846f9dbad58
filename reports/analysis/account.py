"""What became of a defence's gain under the audit, and whether what is left may be called better."""

from collections.abc import Iterable
from shlex import quote

from reports.analysis import audit_verdict
from reports.analysis.counting import total
from reports.comparison import GainAccount, PairedTest
from reports.constants import AUDIT, BASELINE, STORED
from reports.result import Result
from reports.votes import strongest

_OTHER_RUNS = "attacks stored by other runs"
_EXPLAINED_TITLES = {"PGD on its own gradients": "a longer, targeted PGD on the defended model"}
"""What the account calls an attack whose title doesn't say how it differs from the named ones."""


def doubt(result: Result) -> str | None:
    """Why this defence's robust accuracy may be overstated, with advice for the user. None if it can be trusted.

    Mostly, our adaptive attacks (the audit) are unfinished or weren't shown to work. Any such reason turns a
    significant gain's verdict from `better` into `unverified`.
    """
    # A run refuses a defence whose state in a global or a file can't be reset, but stored results may have one.
    if "leaking-state" in result.observed_flags:
        return "its state outlives `wrap`, so our queries taught it. Keep the state in the module that `wrap` returns"
    if result.setup.radius == 0 or not result.unbroken.any():
        return None  # nothing is claimed, so nothing can be overstated
    if AUDIT in result.failed:
        return f"the audit failed ({result.failed[AUDIT]}). Mend that, and run the same command again"
    # Robust images that have yet to face the adaptive attacks, or the longer runs of those.
    images_due = int((result.unaudited | result.due_longer_runs).sum())
    reason = audit_verdict.doubt(result.audit, images_due)
    baseline = result.comparison.baseline
    # A report may have picked a baseline that the run didn't audit against.
    if reason == audit_verdict.UNFINISHED and baseline != BASELINE:
        return f"it wasn't audited against this baseline. Run the same command with --baseline {quote(baseline)}"
    return reason


def first_doubt(results: Iterable[Result]) -> str | None:
    """The first reason why any of these results may overstate robustness, such as unfinished adaptive attacks.

    It is None if there is none. The results are one defence's, under several seeds or norms. A reason in any of them
    makes reports call its lead over the baseline "unverified" rather than "better".
    """
    return next(filter(None, map(doubt, results)), None)


def of_gain(result: Result, baseline: Result, test: PairedTest) -> GainAccount | None:
    """Tells, for the report, how much of a defence's lead over its baseline survived further attacks.

    It counts in images: the lead at first, what our adaptive attacks (the audit) and those that other runs stored
    (`STORED`) then broke, and what remains, with the significance `test`'s verdict. It is None if there was no lead and
    no audit, other runs' attacks broke no further image, and there is no "unverified" verdict to explain.
    """
    baseline_before = total(baseline.scores_under_named_attacks)
    baseline_after = total(baseline.scores["worst"])
    claimed = round(total(result.scores_under_named_attacks) - baseline_before, 1)
    audited = int((result.audit.attacked | result.audit.screened).sum())
    if claimed <= 0 and not audited and test.verdict != "unverified" and STORED not in result.accuracy.predictions:
        return None
    broken_by = _count_broken_by_further_attacks(result)
    # The further attacks may break the baseline's images too, which widens the lead again.
    broken_in_baseline = round(baseline_before - baseline_after, 1)
    remaining = round(total(result.scores["worst"]) - baseline_after, 1)

    rival = "the undefended model" if baseline.setup.defense == BASELINE else baseline.names.defense
    before = round(total(result.scores_under_named_attacks), 1)
    sentences = [
        f"Before the audit, it had {_lead_in_words(claimed)} {rival} "
        f"({before:g} against {round(baseline_before, 1):g})."
    ]
    if broken_by:
        breaks = ", and ".join(
            f"{_EXPLAINED_TITLES.get(title, title)} broke {count}" for title, count in broken_by.items()
        )
        sentences.append(f"Then {breaks} of its robust images.")
    elif audited:
        sentences.append(f"The audit attacked {audited} of its images, and broke none.")
    else:
        sentences.append("The audit has not attacked it.")
    if broken_in_baseline > 0:
        sentences.append(f"Further attacks also cost {rival} {broken_in_baseline} of its own.")
    sentences.append(f"That leaves it with {_lead_in_words(remaining)} {rival}.")
    reason = f", as {test.doubt}" if test.doubt else ""
    sentences.append(f'Its verdict is "{test.verdict}"{reason}.')
    return GainAccount(claimed, broken_by, broken_in_baseline, remaining, audited, text=" ".join(sentences))


def _lead_in_words(lead: float) -> str:
    """A lead in images as the words before the baseline's name, such as "1 fewer robust image than"."""
    if lead == 0:
        return "as many robust images as"
    images = "image" if abs(lead) == 1 else "images"
    return f"{abs(lead):g} {'more' if lead > 0 else 'fewer'} robust {images} than"


def _count_broken_by_further_attacks(result: Result) -> dict[str, float]:
    """Of the images that resisted this run's attacks before the audit, how many each further attack broke, by title.

    Those are the attacks that other runs stored for this defended model, and our adaptive ones (the audit). The report
    says what each took from a defence's lead. An image counts for the first that broke it, and zeros are left out.
    """
    if result.accuracy.is_expected:
        return _expected_losses(result)
    attacks = {}
    if STORED in result.accuracy.predictions:
        attacks[_OTHER_RUNS] = ~result.correct[STORED]
    attacks |= result.audit.broken_by
    counts: dict[str, float] = {}
    robust = result.scores_under_named_attacks.astype(bool)
    for title, broken in attacks.items():
        if count := int((robust & broken).sum()):
            counts[title] = count
        robust = robust & ~broken
    return counts


def _expected_losses(result: Result) -> dict[str, float]:
    """By title, how far each further attack lowered a random defence's expected number of correct images."""
    accuracy = result.accuracy
    attacks = {_OTHER_RUNS: accuracy.votes[STORED]} if STORED in accuracy.votes else {}
    losses = {}
    votes = strongest(accuracy.votes[column] for column in result.named_columns)
    for title, own_votes in (attacks | result.audit.votes_by).items():
        stronger = votes.or_stronger(own_votes)
        loss = round(float((votes.right - stronger.right).sum()) / accuracy.draws, 1)
        if loss > 0:
            losses[title] = loss
        votes = stronger
    return losses
