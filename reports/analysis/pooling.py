"""Arranges results as tables show them: in groups that may be compared, with the seeds of a defence in one row."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from reports.analysis import statistics
from reports.comparison import PairedTest, Verdict
from reports.result import Result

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
        """The flags that any of the seeds has."""
        return list(dict.fromkeys(flag for result in self.seeds for flag in result.flags))

    @property
    def test(self) -> PairedTest | None:
        """The test against the baseline, which the seeds that took part in it share."""
        return next((result.comparison.test for result in self.seeds if result.comparison.test), None)

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on the worst case over all seeds, if there is one."""
        return self.test.verdict if self.test else None

    def percents(self, column: str) -> list[float]:
        """Each seed's accuracy in a column, in percent. Empty until every seed has that column."""
        if not all(column in result.accuracy.counts for result in self.seeds):
            return []
        return [100 * result.accuracy.counts[column] / result.setup.n for result in self.seeds]

    def percent(self, column: str) -> float | None:
        """The mean accuracy in a column over the seeds, in percent. None until every seed has that column."""
        percents = self.percents(column)
        return fmean(percents) if percents else None

    def interval(self, column: str) -> tuple[float, float]:
        """The 95% interval of a column's mean accuracy, in percent.

        The seeds share their images, so it is as wide as that of a single seed.
        """
        n = self.first.setup.n
        mean_count = (self.percent(column) or 0) / 100 * n
        low, high = statistics.wilson(mean_count, n)
        return 100 * low, 100 * high

    def mean(self, value_of: Callable[[Result], float | None]) -> float | None:
        """The mean of `value_of(result)` over the seeds for which that isn't None."""
        values = [value for value in map(value_of, self.seeds) if value is not None]
        return fmean(values) if values else None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items by their `key`. Both the groups and their members keep the order in which they came."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def comparable_groups(results: Iterable[Result]) -> list[list[Result]]:
    """The results in groups that may be compared image by image. Those of skipped defences are left out."""
    applicable = (result for result in results if not result.skipped)
    return list(grouped(applicable, lambda result: result.key.group).values())


def in_table_order(results: Iterable[Result]) -> list[Result]:
    """The results that tables show, in their order: by comparable group, and then by defence."""
    ordered = []
    for group in comparable_groups(results):
        for seeds in grouped(group, lambda result: result.key.without_seed).values():
            ordered += seeds
    return ordered


def table_rows(results: Iterable[Result]) -> list[PooledResult]:
    """The rows of a table of these results, in order."""
    return pool_seeds(in_table_order(results))


def pool_seeds(results: Iterable[Result]) -> list[PooledResult]:
    """Gathers the seeds of each defence into one named row. The rows keep the order of `results`."""
    defenses = list(grouped(results, lambda result: result.key.without_seed).values())
    # Separate runs may have given one label to different defences.
    labelled = {(first.key.group, first.names.defense, first.setup.defense) for first, *_ in defenses}
    uses_of_label = Counter((group, label) for group, label, _ in labelled)
    rows = []
    for seeds in defenses:
        first = seeds[0]
        name = first.names.defense
        if uses_of_label[first.key.group, name] > 1:
            name += f" ({first.setup.defense})"
        if first.names.variant:
            name += f" ({first.names.variant})"
        rows.append(PooledResult(seeds, name))
    return rows


def baseline_among(rows: list[PooledResult]) -> PooledResult | None:
    """The row that the others of a group are compared with. Of several that have its name, it is the latest."""
    return next((row for row in reversed(rows) if row.first.setup.defense == row.first.comparison.baseline), None)
