"""`explain`: why a row has its verdict, and what became of one image."""

import math

from reports.analysis import audit_verdict, flags, pooling
from reports.comparison import PairedTest
from reports.constants import REFUSED
from reports.render import answers, tables
from reports.result import Result


def of_verdict(result: Result, results: list[Result]) -> str:
    """The answer for the row of `result`, one of the analysed `results`, and the steps that led to it."""
    row = next(row for row in pooling.table_rows(results) if any(seed is result for seed in row.seeds))
    lines = [f"{tables.heading_of(result)}:", f"{row.name} {answers.of_row(row, results)}"]
    if test := result.comparison.test:
        lines += _on_the_test(result, test)
    elif result.setup.defense == result.comparison.baseline:
        lines.append("It is the baseline that the other rows are compared with, so it has no verdict.")
    if result.comparison.account:
        lines.append(f"The audit: {result.comparison.account.text}")
    lines += audit_verdict.describe_tests(result.audit)
    lines += [f"The flag {flag}: {flags.EXPLANATIONS[flag]}" for flag in result.flags if flag in flags.EXPLANATIONS]
    lines += [f"{column} failed: {cause}" for column, cause in result.failed.items()]
    if result.pending:
        lines.append(f"These have yet to finish: {', '.join(result.pending)}.")
    return "\n".join(lines)


def _on_the_test(result: Result, test: PairedTest) -> list[str]:
    """The sentences on the paired test against the baseline."""
    change = test.overall
    low, high = change.interval
    p = f"p = {test.p:.2g}"
    if test.p_adjusted != test.p:
        p += f", or {test.p_adjusted:.2g} after correcting for the other comparisons"
    lines = [
        f"Against {result.comparison.baseline}, it wins {change.won:g} of the {result.setup.n:,} images "
        f"and loses {change.lost:g}.",
        f"That is a change of {100 * change.share:+.1f} points, "
        f"with a 95% interval from {100 * low:+.1f} to {100 * high:+.1f}.",
        f"A paired test gives {p}. A gain or a loss needs 0.05 or less.",
    ]
    doubt = f", as {test.doubt}" if test.doubt else ""
    return [*lines, f"The verdict is {test.verdict}{doubt}."]


def of_image(result: Result, position: int) -> str:
    """What became of one image under one defence, given its `position` in the order of evaluation."""
    name = result.names.defense
    if "clean" not in result.correct:
        return f"{name} has no results yet."
    assert result.accuracy.labels is not None
    if result.accuracy.is_expected:
        chances = {column: f"{scores[position]:.0%}" for column, scores in result.scores.items()}
        attacked = f", and {chances['worst']} under attack" if "worst" in chances else ""
        return f"{name} is random. Its chance of the right answer is {chances['clean']} on the clean image{attacked}."
    if not result.correct["clean"][position]:
        answer = int(result.accuracy.predictions["clean"][position])
        outcome = "refuses it" if answer == REFUSED else f"reads it as {class_name(result, answer)}"
        return f"{name} {outcome} even with no attack."
    if broken := result.further.breaks.get(position):
        text = f"{name} is broken by {broken.attack}, and reads it as {class_name(result, broken.prediction)}."
        if not math.isnan(broken.distance):
            text += f" The {result.setup.norm} distance is {broken.distance:.4g}."
        if not math.isnan(broken.margin):
            text += f" That class leads the true one by a margin of {broken.margin:.3g}."
        return text
    faced = [column for column in result.named_columns if column != "clean"]
    if (result.audit.attacked | result.audit.screened)[position]:
        faced.append("the audit")
    return f"{name} gets it right, and it resists {', '.join(faced)}." if faced else f"{name} gets it right."


def class_name(result: Result, label: int) -> str:
    """What a sentence calls the class `label`."""
    return result.names.classes.get(label, f"class {label}" if label >= 0 else "no class")
