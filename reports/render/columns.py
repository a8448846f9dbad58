"""The columns that tables can have: each one's title, and its text for a row."""

from collections.abc import Callable
from statistics import fmean, stdev
from typing import NamedTuple

from reports.analysis import counting, published
from reports.analysis.pooling import PooledResult
from reports.comparison import PairedTest
from reports.constants import AUDIT, STORED
from reports.further import FurtherFigure
from reports.result import BatchTiming, Result, Timing

TITLES = {
    "clean": "Clean",
    "apgd-ce": "APGD-CE",
    "apgd-dlr": "APGD-DLR",
    "autoattack": "AutoAttack",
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
    merit: Callable[[PooledResult], float | None] | None = None
    """Gives a row's value, for a column in which the highest is marked as the best."""


def accuracy_column_names(results: list[Result]) -> list[str]:
    """The names of the accuracy columns in order: the paper's, whether run or not, then any others, then "worst"."""
    attempted = dict.fromkeys(name for result in results for name in result.attempted_columns)
    others = [name for name in attempted if name not in (*published.COLUMNS, "worst")]
    return [*published.COLUMNS, *others, "worst"]


def measured(results: list[Result]) -> dict[str, Column]:
    """By name, the columns of what these results measured: the accuracies, any further figures, and the time."""
    columns = {name: accuracy(name) for name in _attempted_accuracy_names(results)}
    figures = {name: figure for result in results for name, figure in result.further.figures.items()}
    tested_figures = {name for result in results for name in result.comparison.figure_tests}
    for name, figure in figures.items():
        columns[name] = _further_figure(name, figure)
        if name in tested_figures:
            columns[f"{name}_verdict"] = _further_verdict(name, figure.title)
    return columns | {"ms": WALL_CLOCK, "overhead": OVERHEAD}


def _attempted_accuracy_names(results: list[Result]) -> list[str]:
    """The names of the accuracy columns that some result has, or is yet to have, in order.

    The audit and other runs' attacks meet only some of the images, so they have no accuracy of their own.
    """
    attempted = {name for result in results for name in result.attempted_columns} - {AUDIT, STORED}
    if attempted - {"clean"}:
        attempted.add("worst")
    return [name for name in accuracy_column_names(results) if name in attempted]


def accuracy(name: str) -> Column:
    """The column of the accuracy under the attack `name`, or "clean" or "worst", with any published figure."""

    def text(row: PooledResult) -> str:
        percents = row.percents(name)
        if not percents:
            return _why_missing(row, name)
        published_percent = (row.first.accuracy.published or {}).get(name)
        return _mean_and_spread(percents, ".2f") + (f" ({published_percent:.2f})" if published_percent else "")

    return Column(TITLES.get(name, name), text, merit=lambda row: row.percent(name))


def _further_figure(name: str, example: FurtherFigure) -> Column:
    """The column of the further figure `name`, with the title and number format of `example`."""

    def text(row: PooledResult) -> str:
        figures = [result.further.figures[name] for result in row.seeds if name in result.further.figures]
        values = [figure.value for figure in figures if figure.value is not None]
        if len(values) == len(row.seeds):
            return _mean_and_spread(values, example.format) + figures[0].suffix
        stand_ins = [figure.suffix for figure in figures if figure.value is None and figure.suffix]
        return stand_ins[0] if stand_ins else _why_missing(row, name)

    return Column(example.title, text)


def _further_verdict(name: str, title: str) -> Column:
    """The column of the verdict on the further figure `name`, with its change from the baseline in points."""

    def text(row: PooledResult) -> str:
        test = row.first.comparison.figure_tests.get(name)
        if test is None or row.first.further.figures[name].value is None:
            return ""
        return f"{test.verdict} ({100 * test.change:+.1f})"

    return Column(f"{title}: verdict", text, numeric=False)


def _why_missing(row: PooledResult, name: str) -> str:
    """What a row shows where it has no value in the column `name`: "invalid", "failed", or nothing if unfinished."""
    if invalid := sum(result.accuracy.invalid.get(name, 0) for result in row.seeds):
        return f"invalid ({invalid:,})"
    return "failed" if any(name in result.failed for result in row.seeds) else ""


def corruption(name: str) -> Column:
    """The column of the accuracy under one corruption, as the mean over its severities."""
    return _mean_over_seeds(name, lambda result: counting.percent_by_corruption(result).get(name), "{:.1f}".format)


def seconds_spent(name: str) -> Column:
    """The column of the seconds that the attack `name` took, or the "fit" or the "audit"."""
    title = f"{TITLES.get(name, name)} s"
    return _mean_over_seeds(title, lambda result: result.cost.seconds.get(name), "{:,.1f}".format)


def _mean_over_seeds(title: str, value_of: Callable[[Result], float | None], show: Callable[[float], str]) -> Column:
    """A column that shows the mean of `value_of(result)` over a row's seeds. It is empty where no seed has a value."""

    def text(row: PooledResult) -> str:
        mean = row.mean(value_of)
        return "" if mean is None else show(mean)

    return Column(title, text)


def _from_test(title: str, show: Callable[[PairedTest], str]) -> Column:
    """A column that shows part of a row's test against its baseline. It is empty for a row that has no test."""
    return Column(title, lambda row: show(row.test) if row.test else "")


def _from_timing(title: str, show: Callable[[Timing], str], numeric: bool = True) -> Column:
    """A column that shows part of the timing of a row's first seed. It is empty for a row that wasn't timed."""
    return Column(title, lambda row: show(row.first.cost.timing) if row.first.cost.timing else "", numeric)


def _mean_and_spread(values: list[float], number_format: str) -> str:
    """The mean of the seeds' `values` as text, with "± their standard deviation" if there are several."""
    mean = format(fmean(values), number_format)
    return f"{mean} ± {stdev(values):{number_format}}" if len(values) > 1 else mean


def _defense_text(row: PooledResult) -> str:
    """A row's name. Unless it has a label, the k that its fit chose under each seed follows, as for `rfi-opt`."""
    fitted_ks = [result.setup.fitted.get("k") for result in row.seeds]
    distinct_ks = dict.fromkeys(str(k) for k in fitted_ks if k)
    if distinct_ks and row.name == row.first.setup.defense:
        return f"{row.name} (k={'/'.join(distinct_ks)})"
    return row.name


def _worst_case_text(row: PooledResult) -> str:
    """A row's worst-case accuracy in percent with its 95% interval, or nothing while it is unfinished."""
    percents = row.percents("worst")
    if not percents:
        return ""
    low, high = row.interval("worst")
    return f"{_mean_and_spread(percents, '.1f')} [{low:.1f}, {high:.1f}]"


def _change_text(test: PairedTest) -> str:
    """The change in worst-case accuracy over all seeds, in points, with its 95% interval."""
    low, high = test.overall.interval
    return f"{100 * test.overall.share:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"


def _won_lost_text(test: PairedTest) -> str:
    """The images that a defence won and lost against its baseline. Over several seeds these are means."""
    return f"{round(test.overall.won, 1):g}/{round(test.overall.lost, 1):g}"


def _milliseconds_text(milliseconds: float) -> str:
    """A time to three significant digits, but never in scientific notation."""
    if milliseconds < 1e-4:
        return f"{milliseconds:.5f}"
    if milliseconds < 1000:
        return f"{milliseconds:.3g}"
    return f"{milliseconds:,.0f}"


def _latency_text(timing: BatchTiming) -> str:
    """The median milliseconds per image, with the interquartile range as a percentage of that."""
    return f"{_milliseconds_text(timing.median_ms)} ({100 * timing.iqr_ms / timing.median_ms:.0f}%)"


def _passes_text(row: PooledResult) -> str:
    """The passes through the network that one prediction takes, as "forward+backward"."""
    passes = row.first.cost.passes_per_prediction
    return f"{passes['forward']:g}+{passes['backward']:g}" if passes else ""


DEFENSE = Column("Defence", _defense_text, numeric=False)
FLAGS = Column("Flags", lambda row: ", ".join(row.flags), numeric=False)

WORST_CASE = Column("Worst case [95%]", _worst_case_text)
CHANGE = _from_test("Change [95%]", _change_text)
WON_LOST = _from_test("Won/lost", _won_lost_text)
P_VALUE = _from_test("p", lambda test: f"{test.p_adjusted:.2g}")
VERDICT = Column("Verdict", lambda row: row.verdict or "", numeric=False)

WALL_CLOCK = _mean_over_seeds("Wall-clock ms", lambda result: result.cost.latency_ms, _milliseconds_text)
OVERHEAD = _mean_over_seeds("Overhead", lambda result: result.cost.overhead, "{:.2f}x".format)
HARDWARE = _from_timing("Timed on", lambda timing: timing.hardware, numeric=False)
PREDICTION_COST = (
    _from_timing("ms, batch 1", lambda timing: _latency_text(timing.single)),
    _from_timing("ms, batched", lambda timing: _latency_text(timing.batched)),
    _from_timing("Batch", lambda timing: str(timing.batched.batch)),
    Column("Passes", _passes_text),
    _from_timing("Peak MB", lambda timing: f"{timing.peak_memory_mb:.1f}"),
)
