"""The answer in words: a sentence or two for each defence."""

from reports.analysis import pooling
from reports.analysis.pooling import PooledResult
from reports.comparison import Margin
from reports.constants import BASELINE
from reports.render import tables
from reports.result import Result

_VERDICT_WORDS = {
    "proven": "helps, by a proof",
    "better": "helps",
    "unverified": "seems to help, but the audit can't vouch for that",
    "worse": "does harm",
    "equivalent": "makes no difference as large as the margin",
    "no evidence": "isn't shown to help or to harm",
}


def by_heading(results: list[Result]) -> dict[str, list[tuple[PooledResult, str]]]:
    """The report's plain-language summary: by each model and threat's heading, whether each defence helps.

    Each defence's row comes with the sentences to print after its name. The baseline is left out, unless it is alone.
    """
    answers = {}
    for heading, rows in tables.sections_of(results).items():
        baseline = pooling.baseline_among(rows)
        if len(rows) == 1:
            answers[heading] = [(rows[0], _sentences(rows[0], baseline=None))]
        else:
            answers[heading] = [(row, _sentences(row, baseline)) for row in rows if row is not baseline]
    return answers


def of_row(row: PooledResult, results: list[Result]) -> str:
    """The sentences to print after the name of one `row` of the `results`, which may be the baseline."""
    baseline = pooling.baseline_among(tables.sections_of(results)[tables.heading_of(row.first)])
    return _sentences(row, None if baseline and baseline.first is row.first else baseline)


def _sentences(row: PooledResult, baseline: PooledResult | None) -> str:
    """The report's plain-language summary of one defence, to print after its name: "helps. It keeps 61.0% under...".

    It gives the verdict, the accuracy beside the baseline's, the slowdown and the change in clean accuracy, and points
    to any failure or warning.
    """
    has_failed = any(result.failed for result in row.seeds)
    # "worst" is the accuracy under all attacks at once. Until that is known, the clean accuracy is given.
    column = "worst" if row.percents("worst") else "clean"
    percent = row.percent(column)
    if percent is None:
        return "failed." if has_failed else "has no results yet."

    text = f"{_VERDICT_WORDS[row.verdict]}. It " if row.verdict else ""
    if column == "worst":
        text += f"keeps {percent:.1f}% under attack"
    else:
        text += f"gets {percent:.1f}% of the clean images right"
    if baseline and baseline.percents(column):
        whose = "undefended" if baseline.first.setup.defense == BASELINE else f"for {baseline.name}"
        text += f", against {_percent_on_same_images(baseline, row, column):.1f}% {whose}"
        if row.first.setup.margin:
            text += f" on the first {row.first.setup.n:,} images"
    if time_taken := _time_taken(row, baseline):
        text += f", and takes {time_taken}"
    if row.verdict == "no evidence" and row.test and row.test.doubt:  # a constant answer matches its gain
        text += f". But {row.test.doubt}"
    if column == "worst" and baseline and baseline.percents("clean"):
        text += f". {_clean_price(row, baseline)}"
    if row.test and row.test.needed_n and row.test.needed_n > row.first.setup.n:
        text += f". {_images_needed(row.test.needed_n, row.first.setup.margin)}"
    # The verdicts on extra measures, such as the accuracy under corruptions.
    for name, test in row.first.comparison.figure_tests.items():
        text += f". {row.first.further.figures[name].title}: {test.verdict}"

    if has_failed:
        return f"{text}. Part of it failed."
    if row.flags:
        return f"{text}. Mind its {'flag' if len(row.flags) == 1 else 'flags'}."
    return f"{text}."


def _time_taken(row: PooledResult, baseline: PooledResult | None) -> str:
    """A row's time as a multiple of its baseline's, such as "2.5 times as long". Empty if there is none to give."""
    overhead = row.mean(lambda result: result.cost.overhead)
    is_undefended = row.first.setup.defense == BASELINE
    if not overhead:
        return ""
    if baseline is None or baseline.first.setup.defense == BASELINE:
        return "" if is_undefended else f"{overhead:,.1f} times as long"
    baseline_overhead = baseline.mean(lambda result: result.cost.overhead)
    if not baseline_overhead:
        return "" if is_undefended else f"{overhead:,.1f} times as long as the undefended model"
    ratio = overhead / baseline_overhead
    # Beside a slow baseline, one decimal would round a fast defence's time to nothing.
    number = f"{ratio:.2g}" if ratio < 0.95 else f"{ratio:,.1f}"
    return f"{number} times as long as {baseline.name}"


def _images_needed(needed_n: int, margin: Margin | None) -> str:
    """The sentence that says how many images could settle a comparison that has no verdict, to two digits."""
    change = "the margin's size" if margin else "1 point"
    return f"A change of {change} would take about {float(f'{needed_n:.2g}'):,.0f} images to show"


def _percent_on_same_images(baseline: PooledResult, row: PooledResult, column: str) -> float:
    """The baseline's "clean" or "worst" accuracy on the images of `row`, which `--margin` may have stopped sooner."""
    if baseline.first.setup.n == row.first.setup.n or row.test is None:
        return baseline.percent(column) or 0
    change = row.test.overall.share if column == "worst" else row.mean(lambda result: result.comparison.clean_change)
    return (row.percent(column) or 0) - 100 * (change or 0)


def _clean_price(row: PooledResult, baseline: PooledResult) -> str:
    """The sentence that says how a defence changes the clean accuracy of its `baseline`."""
    own = row.percent("clean") or 0
    theirs = _percent_on_same_images(baseline, row, "clean")
    if own == theirs:
        return f"Clean accuracy stays at {own:.1f}%"
    return f"Clean accuracy {'falls' if own < theirs else 'rises'} from {theirs:.1f}% to {own:.1f}%"
