"""What `table_models` names. Torch is imported only where it is used, as the tables never needed it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from reports.analysis import lines
from reports.analysis.lines import Line
from reports.records import Record
from reports.render import tables

if TYPE_CHECKING:
    from torch import Tensor, nn

    from bench.store.notes import Timing


def measure(
    base: "nn.Module", models: "Sequence[nn.Module]", images: "Tensor", batch: int | None, hardware: str
) -> "list[Timing]":
    """A model that is `base` itself has an overhead of exactly 1."""
    from bench.measuring.timing.stopwatch import anchored, measure_one

    anchor = measure_one(base, base, images, batch, hardware)
    return [
        anchor if model is base else anchored(measure_one(base, model, images, anchor.batched.batch, hardware), anchor)
        for model in models
    ]


class TrainingSet(Protocol):
    @property
    def pixels(self) -> "Tensor": ...

    @property
    def labels(self) -> "Tensor": ...

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def images(self, rows: "slice | Tensor") -> "Tensor": ...

    def with_pixels(self, pixels: "Tensor") -> Self: ...

    def require_labels_below(self, classes: int, name: str) -> None: ...


class Column(NamedTuple):
    title: str
    text: Callable[[Record], str]
    numeric: bool = True
    over_seeds: Callable[[Line], str] | None = None
    """Without it, a line shows the `text` of its first seed."""
    merit: Callable[[Line], float | None] | None = None

    def of(self, line: Line) -> str:
        return self.over_seeds(line) if self.over_seeds else self.text(line.first)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[tables.Column]
    sections: dict[str, list[list[str]]]
    lines: dict[str, list[Line]] = field(default_factory=dict)

    @classmethod
    def of(cls, title: str, columns: list[tables.Column], records: list[Record]) -> "Table":
        table = tables.Table.of(title, columns, records)
        return cls(title, columns, _sections(table), table.lines)

    def without_empty_columns(self) -> "Table":
        rows = [row for section in self.sections.values() for row in section]
        used = [place for place in range(len(self.columns)) if any(row[place] for row in rows)]
        kept = {name: [[row[place] for place in used] for row in each] for name, each in self.sections.items()}
        return Table(self.title, [self.columns[place] for place in used], kept, self.lines)


def _text(column: tables.Column) -> Callable[[Record], str]:
    return lambda record: column.of(lines.of([record])[0])


def _sections(table: tables.Table) -> dict[str, list[list[str]]]:
    return {
        name: [[column.of(line) for column in table.columns] for line in each] for name, each in table.lines.items()
    }


text = property(_text)
over_seeds = property(lambda column: column.of)
sections = property(_sections)
