"""A kind of result says what work it needs, does that work, and reads the stored outcome into rows.

`report` imports every kind, so a kind imports torch only inside the methods that run models.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from bench.experiment.config import Experiment
from bench.experiment.identity.keys import key_of
from bench.store.cell_folder import Block, CellFolder, Examples, Span
from bench.store.manifest import Manifest, block_seed
from bench.store.plan import CLEAN, WHOLE_JOB, Cell, ModelPlan, RowPlan
from bench.store.store import Store
from reports.rows import Figure, Row

if TYPE_CHECKING:
    from torch import Tensor

    from bench.experiment.attack_plugin import Stage
    from bench.experiment.plugins import Plugins
    from bench.measuring.accuracy.cells import Rekey
    from bench.measuring.judge import Judge
    from bench.models.defended import Defended
    from bench.models.model_and_data import ModelAndData
    from bench.store.cache import Cache

Pair = tuple[RowPlan, Row]


@dataclass(frozen=True)
class Planning:
    """One model, whose rows are fitted and probed."""

    manifest: Manifest
    model: int
    plan: ModelPlan
    plugins: Plugins
    cache: Cache
    classifiers: Mapping[str, Defended]
    """By a row's `defended`."""
    generation: Callable[[Stage], str]
    rekey: Rekey
    """These two say under which keys a stage's results are kept."""
    redo_timing: bool


@dataclass(frozen=True)
class Task:
    """One cell, on one range of images."""

    store: Store
    manifest: Manifest
    plugins: Plugins
    row: RowPlan
    cell: Cell
    span: Span
    model: Defended

    @cached_property
    def judge(self) -> Judge:
        from bench.measuring.judge import Judge

        return Judge.of(self.model)

    @property
    def seed(self) -> int:
        return block_seed(self.manifest.experiment.seed, self.span[0])

    def clean(self) -> tuple[Tensor, Tensor, Tensor]:
        """The images, their labels, and their indices in the test set."""
        images, labels = self.model.subject.batch(slice(*self.span))
        return images, labels, labels.new_tensor(range(*self.span), device="cpu")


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


class Kind:
    name: ClassVar[str]

    def check_inputs(self, experiment: Experiment, subject: ModelAndData) -> dict[str, str]:
        """Before any long work: refuses bad input. Returns a hash of each thing that it reads besides the test set."""
        return {}

    def add_cells(self, planning: Planning) -> None:
        """Gives the rows the work that executors will run."""

    def prepare(self, planning: Planning) -> None:
        """Work that can't be shared out, once the cells are known."""

    def run(self, task: Task) -> tuple[Block, Examples | None]:
        """Called for each cell that names this kind."""
        raise NotImplementedError

    def read(self, stored: Stored) -> None:
        """Fills in the rows, as far as results are stored."""

    def replay(self, model: Defended, folder: CellFolder, span: Span) -> Iterable[str]:
        """For `verify`: what doesn't hold in one stored block of a `further` cell."""
        return ()


class PerImage(Kind):
    """Measures numbers for each image, and shows one column for each. `measure` is all that it lacks."""

    version: ClassVar = 1
    columns: ClassVar[dict[str, str]]
    """For each name that `measure` gives, its title in tables."""
    depends_on_eps: ClassVar = False
    format: ClassVar = ".2f"

    def measure(self, task: Task) -> dict[str, Tensor]:
        raise NotImplementedError

    def summarise(self, name: str, values: NDArray[Any]) -> float:
        """A column's figure. By default, the percentage of images for which it holds."""
        return 100 * float(values.mean())

    def add_cells(self, planning: Planning) -> None:
        for row in planning.plan.rows:
            if row.columns and row.conditions:
                threat = row.conditions.threat if self.depends_on_eps else None
                key = key_of(self.name, self.version, row.columns[CLEAN][0].key, row.conditions.seed, threat)
                row.further[self.name] = Cell(key=key, attack=self.name, stage=self.name, kind=self.name)

    def run(self, task: Task) -> tuple[Block, None]:
        values = {name: each.detach().cpu().numpy() for name, each in self.measure(task).items()}
        labels = task.model.subject.test.labels[slice(*task.span)].numpy()
        return Block(labels, labels, values={name: values[name] for name in self.columns}), None

    def read(self, stored: Stored) -> None:
        for planned, row in stored.pairs:
            if cell := planned.further.get(self.name):
                for name, title in self.columns.items():
                    block = stored.block(planned, row, cell, name)
                    values = block.values[name] if block else None
                    value = None if values is None else self.summarise(name, values)
                    row.figures[name] = Figure(title, self.format, value, values)
