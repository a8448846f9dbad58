"""One model's part of the store, as the reader of each kind of result gets it."""

from dataclasses import dataclass

from bench.store.cell_folder import Block, Span
from bench.store.manifest import Manifest
from bench.store.plan import WHOLE_JOB, Cell, ModelPlan, RowPlan
from bench.store.store import Store
from reports.result import Result

Pair = tuple[RowPlan, Result]
"""A row's plan, and the result that is read from its cells."""


@dataclass(frozen=True)
class StoredModel:
    """Where one model's cells are stored, and the results that they are being read into."""

    store: Store
    manifest: Manifest
    model_index: int
    plan: ModelPlan
    pairs: list[Pair]
    """One for each defence that applies, at each eps. The smallest eps comes first."""
    span: Span
    """The images that the results stand for."""

    def read(self, cell_key: str) -> Block | None:
        """A cell's results for all the images of `span`. None if any of them is missing or damaged."""
        return self.store.cell(cell_key).read_if_undamaged(*self.span)

    def read_or_mark_missing(self, pair: Pair, cell: Cell, column: str) -> Block | None:
        """A cell's results for the images of `span`. Without them, the pair's result is marked as lacking `column`."""
        planned, result = pair
        block = self.read(cell.key)
        if block is None:
            failures = self.failures(planned)
            result.mark_missing(column, failures.get(cell.key) or failures.get(WHOLE_JOB))
        return block

    def failures(self, planned: RowPlan) -> dict[str, str]:
        """The cause of each failure in a row's jobs, by the cell's key or under `WHOLE_JOB`."""
        return self.store.failures_of_row(self.manifest, self.model_index, planned.defense)

    def sweep(self, planned: RowPlan) -> list[Pair]:
        """The pairs of the same classifier and norm as the row `planned`, at every eps, smallest first."""
        return [(other, result) for other, result in self.pairs if other.sweep == planned.sweep]
