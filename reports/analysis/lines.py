"""A line of a table for people: one defence of one group, with all its seeds."""

import statistics as spread
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from reports.analysis import statistics
from reports.key import RowKey
from reports.records import Joint, Record


@dataclass(frozen=True)
class Line:
    records: list[Record]
    name: str

    @property
    def first(self) -> Record:
        """For what the seeds share."""
        return self.records[0]

    @property
    def flags(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record["flags"]))

    @property
    def verdict(self) -> str | None:
        return self.compared["verdict"] if self.compared else None

    @property
    def compared(self) -> Record | None:
        return next((record for record in self.records if record["comparison"]), None)

    @property
    def change(self) -> Joint | None:
        record = self.compared
        if record is None or record["comparison"] is None:
            return None
        own = record["comparison"]
        alone = Joint(
            seeds=[record["seed"]], change=own["change"], interval=own["interval"], won=own["won"], lost=own["lost"]
        )
        return record["joint"] or alone

    def percents(self, column: str) -> list[float]:
        """One for each seed. Empty until every seed has it."""
        if not all(column in record["correct"] for record in self.records):
            return []
        return [100 * record["correct"][column] / record["n"] for record in self.records]

    def percent(self, column: str) -> float | None:
        return spread.fmean(values) if (values := self.percents(column)) else None

    def interval(self, column: str) -> tuple[float, float]:
        """In percent. Seeds share their images, so it is as wide as that of one."""
        low, high = statistics.wilson((self.percent(column) or 0) / 100 * self.first["n"], self.first["n"])
        return 100 * low, 100 * high

    def mean(self, value: Callable[[Record], float | None]) -> float | None:
        values = [each for each in map(value, self.records) if each is not None]
        return spread.fmean(values) if values else None


def of(records: Iterable[Record]) -> list[Line]:
    seeds: dict[RowKey, list[Record]] = defaultdict(list)
    for record in records:
        seeds[key_of(record).line].append(record)
    # Separate runs may have given one label to different defences.
    uses = Counter(
        label for label, _ in {((key.group, each[0]["label"]), each[0]["defense"]) for key, each in seeds.items()}
    )
    found = []
    for key, (first, *others) in seeds.items():
        details = [first["defense"] if uses[key.group, first["label"]] > 1 else "", first.get("variant", "")]
        found.append(Line([first, *others], first["label"] + "".join(f" ({each})" for each in details if each)))
    return found


def key_of(record: Record) -> RowKey:
    """A record that was made by hand has only its names to go by."""
    if "key" in record:
        return RowKey(**record["key"])
    model = record["dataset"], record["split"], record["n"], record["model"], record["setting"]
    return RowKey(*model, record["norm"], record["radius"], record["eps"], "", record["defense"], "", record["seed"])


def group_of(record: Record) -> tuple[object, ...]:
    return key_of(record).group


def with_spread(values: list[float], digits: int) -> str:
    return mean_and_spread(values, f".{digits}f")


def mean_and_spread(values: list[float], format: str) -> str:
    return f"{spread.fmean(values):{format}}" + (f" ± {spread.stdev(values):{format}}" if len(values) > 1 else "")
