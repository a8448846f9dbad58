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
        """Loads the stored results of one unit of work, such as an attack's stage, for the image range `self.span`.

        It is None if any image's result is missing or damaged, so that no accuracy is counted from a part of them.
        """
        return self.store.cell(cell_key).read_if_undamaged(*self.span)

    def read_or_mark_missing(self, pair: Pair, cell: Cell, column: str) -> Block | None:
        """Loads the stored results of one unit of work (`cell`) for all the images. None if they aren't all there.

        The result in `pair` then records `column` as failed or unfinished, so that its table can say why it has no
        value.
        """
        planned, result = pair
        block = self.read(cell.key)
        if block is None:
            failures = self.failures(planned)
            result.mark_missing(column, failures.get(cell.key) or failures.get(WHOLE_JOB))
        return block

    def failures(self, planned: RowPlan) -> dict[str, str]:
        """The error messages that one defence's work on this model has stored, to explain results that are missing.

        Each is under the store key of the work that failed, or under `WHOLE_JOB` if a whole job did.
        """
        return self.store.failures_of_row(self.manifest, self.model_index, planned.defense)

    def sweep(self, planned: RowPlan) -> list[Pair]:
        """The plan and result of the same defended model and norm as `planned`, at every eps, smallest first.

        Callers need them together because an example that was found at one eps also counts at every larger one.
        """
        return [(other, result) for other, result in self.pairs if other.sweep == planned.sweep]
