"""One model's stored results, as the readers of each kind of result get them."""

from dataclasses import dataclass

from bench.store.cell_folder import Block, Span
from bench.store.manifest import Manifest
from bench.store.plan import WHOLE_JOB, Cell, ModelPlan, RowPlan
from bench.store.store import Store
from reports.rows import Row

Pair = tuple[RowPlan, Row]


@dataclass(frozen=True)
class Stored:
    """One model's results. `pairs` have the smallest eps first."""

    store: Store
    manifest: Manifest
    model: int
    plan: ModelPlan
    pairs: list[Pair]
    span: Span
    """The images that the rows stand for."""

    def failures(self, planned: RowPlan) -> dict[str, str]:
        return self.store.failures_of_row(self.manifest, self.model, planned.defense)

    def block(self, planned: RowPlan, row: Row, cell: Cell, name: str) -> Block | None:
        """Where it is missing, the row is told that it lacks the figure `name`, and why."""
        block = self.store.cell(cell.key).read_if_whole(*self.span)
        if block is None:
            failures = self.failures(planned)
            row.lacks(name, failures.get(cell.key) or failures.get(WHOLE_JOB))
        return block

    def sweep(self, planned: RowPlan) -> list[Pair]:
        """That classifier's rows in the same norm."""
        return [pair for pair in self.pairs if pair[0].sweep == planned.sweep]
