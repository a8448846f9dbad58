"""The answer in words: for each defence, what it changes, what it costs, and what to do next."""

from statistics import fmean

from reports.analysis import flags, pooling
from reports.analysis.pooling import PooledResult
from reports.comparison import PairedTest
from reports.constants import BASELINE
from reports.render import tables
from reports.result import Result

_VERDICT_WORDS = {
    "proven": "helps, by a proof",
    "better": "helps",
    "unverified": "seems to help, but that is unverified",
    "worse": "does harm",
    "equivalent": "makes no difference as large as the margin",
    "no evidence": "isn't shown to help or to harm",
}
_CONTROL_WORDS = {
    "better": "beats",
    "proven": "is proven to beat",
    "worse": "does worse than",
    "no evidence": "isn't shown to beat",
    "equivalent": "is as good as",
    "unverified": "has an unverified lead over",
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


def against_control(row: PooledResult) -> str:
    """The words after a detector's name on whether it beats its control. Empty for any other row."""
    # One test covers all the seeds.
    test = next((result.comparison.control.test for result in row.seeds if result.comparison.control), None)
    if test is None:
        return ""
    points = 100 * fmean(change.share for change in test.by_seed.values())
    return (
        f"{_CONTROL_WORDS[test.verdict]} the simplest detector, a threshold on confidence that refuses as many clean "
        f"images: the difference under attack is {points:+.1f} points (p = {test.p_adjusted:.2g})."
    )


def _sentences(row: PooledResult, baseline: PooledResult | None) -> str:
    """The report's plain-language summary of one defence, to print after its name: "helps. It keeps 61.0% under...".

    It gives the verdict, the change in robust and in clean accuracy, the cost, any warning, and what to do next.
    """
    # "worst" is the accuracy under all attacks at once. Until that is known, the clean accuracy is given.
    column = "worst" if row.percents("worst") else "clean"
    if not row.percents(column):
        return "failed." if any(result.failed for result in row.seeds) else "has no results yet."

    # Each of these has the defence as its subject, which the first one gets from the name before it.
    clauses = []
    if row.first.comparison.control_for:
        clauses.append(
            "is a control that we added: the undefended model, refusing the inputs that it is least sure of."
        )
    if row.verdict:
        clauses.append(f"{_VERDICT_WORDS[row.verdict]}.")
    clauses.append(_accuracy(row, baseline, column))
    if outcome := against_control(row):
        clauses.append(outcome)
    sentences = [" It ".join(clauses)]

    if column == "worst" and baseline and baseline.percents("clean"):
        sentences.append(f"{_clean_price(row, baseline)}.")
    if refused := row.mean(lambda result: result.accuracy.refused):
        sentences.append(f"It refuses {refused / row.first.setup.n:.1%} of the clean images, which count as wrong.")
    if cost := _time_taken(row, baseline) or _passes_taken(row):
        sentences.append(f"A prediction takes {cost}.")
    # The verdicts on extra measures, such as the accuracy under corruptions.
    for name, test in row.first.comparison.figure_tests.items():
        figure = row.first.further.figures[name]
        reason = f", as {figure.doubt}" if test.verdict == "unverified" and figure.doubt else ""
        sentences.append(f"{figure.title}: {test.verdict}{reason}.")
    sentences += _next_steps(row)
    # A warning that the baseline has too is about the model or the run, and stands once among the notes.
    shared = flags.warnings(baseline.flags) if baseline else {}
    sentences += [f"Warning ({name}): {text}" for name, text in flags.warnings(row.flags).items() if name not in shared]
    return " ".join(sentences)


def _accuracy(row: PooledResult, baseline: PooledResult | None, column: str) -> str:
    """The words after a defence's name that give its "worst" or "clean" accuracy, beside that of its `baseline`."""
    percent = f"{row.percent(column):.1f}%"
    text = f"keeps {percent} under attack" if column == "worst" else f"gets {percent} of the clean images right"
    if baseline and baseline.percents(column):
        whose = "undefended" if baseline.first.setup.defense == BASELINE else f"for {baseline.name}"
        text += f", against {_percent_on_same_images(baseline, row, column):.1f}% {whose}"
        if row.first.setup.margin:
            text += f" on the first {row.first.setup.n:,} images"
    if row.test:
        points, low, high = (100 * share for share in (row.test.overall.share, *row.test.overall.interval))
        text += f": a change of {points:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
    return f"{text}."


def _next_steps(row: PooledResult) -> list[str]:
    """The sentences on what to do about a row's verdict, with the reason if a significant gain isn't `better`."""
    test = row.test
    steps = []
    if test and test.doubt and test.verdict == "unverified":
        steps.append(f"The gain can't be trusted yet, as {test.doubt}.")
    elif test and test.doubt:
        steps.append(f"But {test.doubt}. Check that the defence's answers still depend on the image.")
    if any(result.failed for result in row.seeds):
        steps.append("Part of it failed. Correct the cause, and run the same command again.")
    elif test and not test.doubt and not row.first.comparison.control_for:
        is_unfinished = "unfinished" in row.flags
        steps.append("Let the run finish before you report it." if is_unfinished else _advice(row, test))
    return steps


def _advice(row: PooledResult, test: PairedTest) -> str:
    """What to do with a finished row whose verdict is in no doubt."""
    if test.verdict == "proven":
        return "Report it with the confidence of its certificates."
    if test.verdict == "better":
        return "The gain survived our adaptive attacks, so report it, as evidence and not as proof."
    if test.verdict == "worse":
        return "Check its parameters, or report the loss."
    margin = row.first.setup.margin
    points = margin.points if margin else 1
    size = f"{points:g} {'point' if points == 1 else 'points'}"
    if test.verdict == "equivalent":
        return f"Report that any change is smaller than {size}."
    on_interval = "Report the change in robust accuracy with its interval."
    if test.needed_n and test.needed_n > row.first.setup.n:
        images = float(f"{test.needed_n:.2g}")  # an estimate, so to two digits
        # The test set may be smaller than this, so the sentence doesn't tell the user to run as many.
        return f"{on_interval} Detecting a change of {size} (80% power) would take about {images:,.0f} images."
    return on_interval


def _time_taken(row: PooledResult, baseline: PooledResult | None) -> str:
    """A row's time as a multiple of its baseline's, such as "2.50 times as long (...)". Empty if there is none."""
    overhead = row.mean(lambda result: result.cost.overhead)
    timing = next((result.cost.timing for result in row.seeds if result.cost.timing), None)
    if not overhead or timing is None:
        return ""
    batches = f"in batches of {timing.batched.batch}"
    rival = baseline if baseline and baseline.first.setup.defense != BASELINE else None
    if rival and (rival_overhead := rival.mean(lambda result: result.cost.overhead)):
        # Each was timed beside the undefended model, and not beside the other, so this ratio has no interval.
        return f"{_ratio_text(overhead / rival_overhead)} times as long as {rival.name} ({batches})"
    if row.first.setup.defense == BASELINE:
        return ""
    conditions = batches
    if interval := row.overhead_interval:
        low, high = map(_ratio_text, interval)
        conditions = f"95% interval {low} to {high}, {batches}"
    whose = " as the undefended model" if rival else ""
    return f"{_ratio_text(overhead)} times as long{whose} ({conditions})"


def _passes_taken(row: PooledResult) -> str:
    """The cost of a defence that has no time, as its passes through the network. Empty if they weren't counted."""
    passes = row.first.cost.passes_per_prediction
    if not passes or row.first.setup.defense == BASELINE:
        return ""
    counts = " and ".join(f"{count:g} {kind}" for kind in ("forward", "backward") if (count := passes[kind]))
    noun = "pass" if counts == "1 forward" else "passes"
    return counts and f"{counts} {noun} through the network, plus any work that the defence does itself"


def _ratio_text(ratio: float) -> str:
    """A ratio of two times, to about three digits."""
    if ratio < 0.1:
        return f"{ratio:.2g}"
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:,.1f}"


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
