"""The columns that tables can have: each one's title, and its text for a row."""

from collections.abc import Callable
from statistics import fmean, stdev
from typing import NamedTuple

from reports.analysis import counting, published
from reports.analysis.pooling import PooledResult
from reports.comparison import PairedTest
from reports.constants import AUDIT, STORED
from reports.further import FurtherFigure
from reports.result import Result
from reports.timing import BatchTiming, Timing, interval_text, milliseconds_text

RAND_AUTOATTACK = "autoattack-rand"
"""The name of the table's column that shows "autoattack" for random defences, which face another version of it."""

TITLES = {
    "clean": "Clean",
    "apgd-ce": "APGD-CE",
    "apgd-dlr": "APGD-DLR",
    "autoattack": "AutoAttack",
    RAND_AUTOATTACK: "AutoAttack (rand)",
    "transfer": "Transfer",
    "fast": "Fast",
    "pgd": "PGD",
    "square": "Square",
    "eot": "EOT",
    "bpda": "BPDA",
    "evade": "Evade",
    "resend": "Resend",
    "curve": "Curve",
    "audit": "Audit",
    "stored": "Stored",
    "worst": "Worst case",
    "fit": "Fit",
}


class Column(NamedTuple):
    """A column of a table, in any format."""

    title: str
    text: Callable[[PooledResult], str]
    """Gives a row's cell."""
    numeric: bool = True
    """Whether the cells are aligned to the right."""
    ranking_value: Callable[[PooledResult], float | None] | None = None
    """Gives a row's value, for a column in which the highest is marked as the best."""


def accuracy_column_names(results: list[Result]) -> list[str]:
    """The names of a table's accuracy columns in order, ending with "worst", the accuracy under all attacks at once.

    Those of the RFI paper's Table 3 come first, whether run or not, so that ours read like it. Other attacks follow.
    """
    attempted = dict.fromkeys(name for result in results for name in result.attempted_columns)
    others = [name for name in attempted if name not in (*published.COLUMNS, "worst")]
    return [*published.COLUMNS, *others, "worst"]


def attack_column_names(results: list[Result]) -> set[str]:
    """The names that a table's columns for single attacks may have: all accuracies but the clean one and the worst."""
    return {*accuracy_column_names(results), RAND_AUTOATTACK} - {"clean", "worst"}


def measured(results: list[Result], decimals: int = 2) -> dict[str, Column]:
    """The columns that a results table shows by default, by name: all that these results measured.

    They are the accuracies, any extra measures (such as certified accuracy) with their verdicts, and the time.
    Percentages get so many `decimals`.
    """
    columns = own_sizes(results) | accuracies(_attempted_accuracy_names(results), results, decimals)
    figures = {name: figure for result in results for name, figure in result.further.figures.items()}
    tested_figures = {name for result in results for name in result.comparison.figure_tests}
    for name, figure in figures.items():
        columns[name] = _further_figure(name, figure, decimals)
        if name in tested_figures:
            columns[f"{name}_verdict"] = _further_verdict(name, figure.title)
    return columns | {"ms": WALL_CLOCK, "overhead": OVERHEAD}


def own_sizes(results: list[Result]) -> dict[str, Column]:
    """The column "n" by its name, if `--margin` lets these results stop on different numbers of images."""
    has_margin = any(result.setup.margin for result in results)
    return {"n": Column("n", lambda row: f"{row.first.setup.n:,}")} if has_margin else {}


def _attempted_accuracy_names(results: list[Result]) -> list[str]:
    """The names of the accuracy columns to show, in order: those that some result has, failed at, or is yet to have.

    Our adaptive attacks (`AUDIT`) and other runs' attacks (`STORED`) may meet only some images, so they have no
    accuracy of their own, and count only in "worst".
    """
    attempted = {name for result in results for name in result.attempted_columns} - {AUDIT, STORED}
    # With any attack, "worst" (all attacks at once) gets its column even before it is known.
    if attempted - {"clean"}:
        attempted.add("worst")
    return [name for name in accuracy_column_names(results) if name in attempted]


def accuracies(names: list[str], results: list[Result], decimals: int = 2) -> dict[str, Column]:
    """The accuracy columns with these `names`, by name. Each version of AutoAttack in `results` gets its own."""
    versions = {result.accuracy.has_rand_autoattack for result in results if "autoattack" in result.attempted_columns}
    columns = {}
    for name in names:
        column = _accuracy(name, decimals)
        if name != "autoattack" or True not in versions:
            columns[name] = column
            continue
        rand = _for_rows(column, lambda row: row.first.accuracy.has_rand_autoattack)
        rand = rand._replace(title=TITLES[RAND_AUTOATTACK])
        if False in versions:
            columns[name] = _for_rows(column, lambda row: not row.first.accuracy.has_rand_autoattack)
            columns[RAND_AUTOATTACK] = rand
        else:
            columns[name] = rand
    return columns


def _for_rows(column: Column, applies: Callable[[PooledResult], bool]) -> Column:
    """A copy of an accuracy's `column` whose cells are empty in the rows that it doesn't apply to."""
    return column._replace(
        text=lambda row: column.text(row) if applies(row) else "",
        ranking_value=lambda row: column.ranking_value(row) if column.ranking_value and applies(row) else None,
    )


def _accuracy(name: str, decimals: int) -> Column:
    """A table's column of accuracies in percent, for `name`: an attack, "clean", or "worst" for all attacks at once.

    Where a paper has published the same figure, that follows in parentheses.
    """

    def text(row: PooledResult) -> str:
        """A table's cell: the seeds' mean accuracy, then any published one in parentheses; or why there is none."""
        percents = row.percents(name)
        if not percents:
            return _why_missing(row, name)
        published_percent = (row.first.accuracy.published or {}).get(name)
        measured_text = _mean_and_spread(percents, f".{decimals}f")
        return measured_text + (f" ({published_percent:.2f})" if published_percent else "")

    # By `ranking_value`, the LaTeX table finds the best accuracy to set in bold.
    return Column(TITLES.get(name, name), text, ranking_value=lambda row: row.percent(name))


def _further_figure(name: str, example: FurtherFigure, decimals: int) -> Column:
    """A table's column for the extra measure `name`, such as certified accuracy, averaged over each row's seeds.

    `example` is any one result's value of that measure, and gives the title and the number format.
    """
    is_percentage = example.format == FurtherFigure.format  # any other measure, such as a radius, names its own
    number_format = f".{decimals}f" if is_percentage else example.format

    def text(row: PooledResult) -> str:
        """A table's cell: the seeds' mean of an extra measure, or a bound such as "> 8/255", or why it is missing."""
        figures = [result.further.figures[name] for result in row.seeds if name in result.further.figures]
        values = [figure.value for figure in figures if figure.value is not None]
        if len(values) == len(row.seeds):
            return _mean_and_spread(values, number_format) + figures[0].suffix
        # A suffix follows a value, as in "at 99.9%". Where there is no value, it is the bound to show in its place.
        stand_ins = [figure.suffix for figure in figures if figure.value is None and figure.suffix]
        return stand_ins[0] if stand_ins else _why_missing(row, name)

    return Column(example.title, text)


def _further_verdict(name: str, title: str) -> Column:
    """A table's column that says whether each defence beats the baseline in the extra measure `name`.

    Such a measure is the accuracy under corruptions, for one. The change follows, in percentage points.
    """

    def text(row: PooledResult) -> str:
        """A table's cell such as "better (+2.1)": the verdict and change from the baseline. Empty if untested."""
        test = row.first.comparison.figure_tests.get(name)
        if test is None or row.first.further.figures[name].value is None:
            return ""
        return f"{test.verdict} ({100 * test.change:+.1f})"

    return Column(f"{title}: verdict", text, numeric=False)


def _why_missing(row: PooledResult, name: str) -> str:
    """What a table's cell shows where the attack or measure `name` has no value, so that the reader knows why.

    It is "invalid" with a count if all the attack's examples broke the threat model, "failed" after an error, and empty
    if the work is unfinished.
    """
    if invalid := sum(result.accuracy.invalid.get(name, 0) for result in row.seeds):
        return f"invalid ({invalid:,})"
    return "failed" if any(name in result.failed for result in row.seeds) else ""


def corruption(name: str) -> Column:
    """A table's column of the accuracy under the image corruption `name`, averaged over severities and seeds."""
    return _mean_over_seeds(name, lambda result: counting.percent_by_corruption(result).get(name), "{:.1f}".format)


def seconds_spent(name: str) -> Column:
    """The cost table's column of the seconds spent on `name`: an attack, the defence's "fit", or the "audit".

    The audit is all our adaptive attacks together.
    """
    title = f"{TITLES.get(name, name)} s"
    return _mean_over_seeds(title, lambda result: result.cost.seconds.get(name), "{:,.1f}".format)


def _mean_over_seeds(title: str, value_of: Callable[[Result], float | None], show: Callable[[float], str]) -> Column:
    """Makes a table's column for a number that each seed has, such as a time. `show` formats the seeds' mean."""

    def text(row: PooledResult) -> str:
        """A table's cell: the formatted mean over a defence's seeds, or nothing if no seed has a value."""
        mean = row.mean(value_of)
        return "" if mean is None else show(mean)

    return Column(title, text)


def _from_test(title: str, show: Callable[[PairedTest], str]) -> Column:
    """Makes a table's column for one part of each defence's paired test against the baseline, such as the p-value.

    `show` picks and formats that part. The cell is empty where there is no test, as for the baseline itself.
    """
    return Column(title, lambda row: show(row.test) if row.test else "")


def _from_timing(title: str, show: Callable[[Timing], str], numeric: bool = True) -> Column:
    """Makes a cost table's column for one part of each defence's measured time or memory, which `show` formats.

    It shows the first seed's measurement, and is empty for a defence that wasn't timed.
    """
    return Column(title, lambda row: show(row.first.cost.timing) if row.first.cost.timing else "", numeric)


def _mean_and_spread(values: list[float], number_format: str) -> str:
    """Formats one figure's `values` under each seed for a table: the mean, and "± standard deviation" if several."""
    mean = format(fmean(values), number_format)
    return f"{mean} ± {stdev(values):{number_format}}" if len(values) > 1 else mean


def _defense_text(row: PooledResult) -> str:
    """A defence's name for a table's first column, with any `k` that its fit chose, such as "rfi-opt (k=10/12)"."""
    k = fitted_k(row)
    return f"{row.name} (k={k})" if k else row.name


def fitted_k(row: PooledResult) -> str:
    """How many feature directions a fit chose for RFI to keep, such as "10/12" where the seeds differ in that.

    It is empty for other defences, and under a user's own label, which is left as it is.
    """
    fitted_ks = [result.setup.fitted.get("k") for result in row.seeds]
    distinct_ks = dict.fromkeys(str(k) for k in fitted_ks if k)
    return "/".join(distinct_ks) if row.name == row.first.setup.defense else ""


def _worst_case_text(row: PooledResult) -> str:
    """A table's cell for the accuracy under all attacks at once, in percent with its 95% interval, once known."""
    percents = row.percents("worst")
    if not percents:
        return ""
    low, high = row.interval("worst")
    return f"{_mean_and_spread(percents, '.1f')} [{low:.1f}, {high:.1f}]"


def change(decimals: int) -> Column:
    """The column of each defence's robust accuracy minus the baseline's, in percentage points with a 95% interval."""

    def text(test: PairedTest) -> str:
        """A table's cell such as "+3.3 [-1.0, +7.7]"."""
        points, low, high = (f"{100 * share:+.{decimals}f}" for share in (test.overall.share, *test.overall.interval))
        return f"{points} [{low}, {high}]"

    return _from_test("Change [95%]", text)


def _won_lost_text(test: PairedTest) -> str:
    """A table's cell "won/lost": how many images are robust only with the defence, and only with the baseline.

    Over several seeds these are means, and so may be fractions.
    """
    return f"{round(test.overall.won, 1):g}/{round(test.overall.lost, 1):g}"


def _wall_clock_text(row: PooledResult) -> str:
    """A table's cell for the milliseconds per image, with their 95% interval. Both are means over the seeds."""
    milliseconds = row.mean(lambda result: result.cost.latency_ms)
    if milliseconds is None:
        return ""
    intervals = [result.cost.latency_interval for result in row.seeds]
    return milliseconds_text(milliseconds) + interval_text(intervals, milliseconds_text)


def _overhead_text(row: PooledResult) -> str:
    """A table's cell such as "8.12x [8.05, 8.20]": the overhead and its 95% interval, as means over the seeds."""
    overhead = row.mean(lambda result: result.cost.overhead)
    if overhead is None:
        return ""
    return f"{overhead:.2f}x" + interval_text([result.cost.overhead_interval for result in row.seeds], "{:.2f}".format)


def _latency_text(timing: BatchTiming) -> str:
    """A cost table's cell: the median milliseconds per image, then the interquartile range as a percentage of that."""
    if timing.median_ms is None or timing.iqr_ms is None:
        return ""
    return f"{milliseconds_text(timing.median_ms)} ({100 * timing.iqr_ms / timing.median_ms:.0f}%)"


def _passes_text(row: PooledResult) -> str:
    """A cost table's cell: how many passes through the network one defended prediction takes, as "forward+backward"."""
    passes = row.first.cost.passes_per_prediction
    return f"{passes['forward']:g}+{passes['backward']:g}" if passes else ""


DEFENSE = Column("Defence", _defense_text, numeric=False)
FLAGS = Column("Flags", lambda row: ", ".join(row.flags), numeric=False)

WORST_CASE = Column("Worst case [95%]", _worst_case_text)
CHANGE = change(decimals=1)
WON_LOST = _from_test("Won/lost", _won_lost_text)
P_VALUE = _from_test("p", lambda test: f"{test.p_adjusted:.2g}")
VERDICT = Column("Verdict", lambda row: row.verdict or "", numeric=False)

WALL_CLOCK = Column("Wall-clock ms", _wall_clock_text)
MEDIAN_TIME = _mean_over_seeds("Time (ms)", lambda result: result.cost.latency_ms, milliseconds_text)
OVERHEAD = Column("Overhead", _overhead_text)
HARDWARE = _from_timing("Timed on", lambda timing: timing.hardware, numeric=False)
PREDICTION_COST = (
    _from_timing("ms, batch 1", lambda timing: _latency_text(timing.single)),
    _from_timing("ms, batched", lambda timing: _latency_text(timing.batched)),
    _from_timing("Batch", lambda timing: str(timing.batched.batch)),
    Column("Passes", _passes_text),
    _from_timing("Peak MB", lambda timing: f"{timing.peak_memory_mb:.1f}"),
)
