"""Arranges results as tables show them: in groups that may be compared, with the seeds of a defence in one row."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from reports.analysis import statistics
from reports.comparison import PairedTest, Verdict
from reports.result import Result
from reports.timing import Interval, mean_interval

Item = TypeVar("Item")
Key = TypeVar("Key")


@dataclass(frozen=True)
class PooledResult:
    """One row of a table: the results of one defence under each of its seeds."""

    seeds: list[Result]
    name: str
    """The defence's label, with whatever tells it from another row that has the same label."""

    @property
    def first(self) -> Result:
        """The first seed's result, from which to read what all the seeds share."""
        return self.seeds[0]

    @property
    def flags(self) -> list[str]:
        """The warnings, such as "no-gradients", that any seed of this defence has, once each, for its table row."""
        return list(dict.fromkeys(flag for result in self.seeds for flag in result.flags))

    @property
    def test(self) -> PairedTest | None:
        """The paired test of this defence's robust accuracy against the baseline's, for tables. None if there is none.

        One test covers all the seeds, and each seed that took part holds it, so the first that is found will do.
        """
        return next((result.comparison.test for result in self.seeds if result.comparison.test), None)

    @property
    def verdict(self) -> Verdict | None:
        """Whether this defence is more robust than its baseline over all seeds, as a table's word, such as "better".

        It is None for the baseline itself, and while either one's attacks are unfinished.
        """
        return self.test.verdict if self.test else None

    def percents(self, column: str) -> list[float]:
        """Each seed's accuracy in percent for `column`: "clean", an attack's name, or "worst" for all attacks at once.

        It is empty until every seed has that accuracy, so that a table never shows the mean of only some seeds.
        """
        if not all(column in result.accuracy.counts for result in self.seeds):
            return []
        return [100 * result.accuracy.counts[column] / result.setup.n for result in self.seeds]

    def percent(self, column: str) -> float | None:
        """The accuracy in percent that tables and plots show: the mean over the seeds, or None until all have it.

        `column` is "clean", an attack's name, or "worst" for all attacks at once.
        """
        percents = self.percents(column)
        return fmean(percents) if percents else None

    def interval(self, column: str) -> tuple[float, float]:
        """The 95% Wilson interval, in percent, of the mean accuracy for `column`: "clean", "worst" or an attack.

        The seeds share their images, so it is as wide as that of a single seed.
        """
        n = self.first.setup.n
        mean_count = (self.percent(column) or 0) / 100 * n
        low, high = statistics.wilson(mean_count, n)
        return 100 * low, 100 * high

    @property
    def overhead_interval(self) -> Interval | None:
        """The mean of the seeds' 95% intervals of the overhead. None if no seed has one."""
        return mean_interval([result.cost.overhead_interval for result in self.seeds])

    def mean(self, value_of: Callable[[Result], float | None]) -> float | None:
        """Averages a figure, such as the latency, over this defence's seeds, for its one row of a table.

        Seeds for which `value_of` gives None are left out. It is None if all are.
        """
        values = [value for value in map(value_of, self.seeds) if value is not None]
        return fmean(values) if values else None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items by their `key`. Both the groups and their members keep the order in which they came."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def comparable_groups(results: Iterable[Result]) -> list[list[Result]]:
    """Groups the results that share a model, images, threat and attacks, and so may be compared image by image.

    A defence that was skipped because it doesn't apply to the model is left out.
    """
    applicable = (result for result in results if not result.skipped)
    return list(grouped(applicable, lambda result: result.key.group).values())


def in_table_order(results: Iterable[Result]) -> list[Result]:
    """The results in the order that every format lists them, without those of defences that were skipped.

    Results on the same model, images, threat and attacks come together, and within those the seeds of each defence.
    """
    ordered = []
    for group in comparable_groups(results):
        for seeds in grouped(group, lambda result: result.key.without_seed).values():
            ordered += seeds
    return ordered


def table_rows(results: Iterable[Result]) -> list[PooledResult]:
    """The rows that tables and plots show, in order: one for each model, eps and defence, with its seeds pooled."""
    return pool_seeds(in_table_order(results))


def pool_seeds(results: Iterable[Result]) -> list[PooledResult]:
    """Gathers the seeds of each defence into one row of a table, with a name that tells it from the rows beside it.

    The rows keep the order of `results`.
    """
    defenses = list(grouped(results, lambda result: result.key.without_seed).values())
    # Separate runs may have given one label (`names.defense`) to different defences. Those rows also show the defence
    # as it was typed (`setup.defense`).
    labelled = {(first.key.group, first.names.defense, first.setup.defense) for first, *_ in defenses}
    uses_of_label = Counter((group, label) for group, label, _ in labelled)
    rows = []
    for seeds in defenses:
        first = seeds[0]
        name = first.names.defense
        if uses_of_label[first.key.group, name] > 1:
            name += f" ({first.setup.defense})"
        if first.names.variant:  # such as "version 2", where even that is the same
            name += f" ({first.names.variant})"
        rows.append(PooledResult(seeds, name))
    return rows


def timed_batch_sizes(rows: list[PooledResult]) -> list[int]:
    """The distinct batch sizes at which these rows were timed, in ascending order."""
    return sorted({result.cost.timing.batched.batch for row in rows for result in row.seeds if result.cost.timing})


def baseline_among(rows: list[PooledResult]) -> PooledResult | None:
    """The row of a table's section that its other defences are compared with, by default the undefended model's.

    Of several that have the baseline's name, it is the latest. It is None if there is no such row.
    """
    return next((row for row in reversed(rows) if row.first.setup.defense == row.first.comparison.baseline), None)
