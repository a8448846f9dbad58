from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from bench.errors import InputError
from bench.experiment.identity.keys import key_of
from bench.measuring.kind import Kind, Planning, Stored, Task
from bench.store.cell_folder import Block, CellFolder, Examples, Span
from bench.store.plan import CLEAN, Cell, RowPlan
from reports.records import Poisoned
from reports.rows import Figure, Row

if TYPE_CHECKING:
    from bench.models.defended import Defended

VERSION = 1
# Forward passes' worth of time, for each image of a batch.
PASSES = 400


class Poisoning(Kind):
    """A row whose images can't affect each other needs no cell: it keeps its clean accuracy."""

    name = "poisoned"

    def add_cells(self, planning: Planning) -> None:
        count, n = planning.manifest.experiment.poison, planning.manifest.models[planning.model].n
        for row in planning.plan.rows:
            if count and row.columns and row.conditions and row.traits.depends_on_others:
                size = row.conditions.batch_size or 1
                if count >= min(size, n):
                    where = planning.manifest.row_name(planning.model, row.defense)
                    raise InputError(
                        f"--poison {count} leaves no image untouched in {where}, whose batch has {min(size, n)}."
                    )
                key = key_of(self.name, VERSION, row.columns[CLEAN][0].key, row.conditions.seed, count)
                row.further[self.name] = Cell(key=key, attack=self.name, stage=self.name, kind=self.name)

    def prepare(self, planning: Planning) -> None:
        for row in planning.plan.rows:
            if (cell := row.further.get(self.name)) and row.pace:
                cell.expected_seconds = PASSES * row.pace.query.per_image

    def run(self, task: Task) -> tuple[Block, Examples | None]:
        from bench.measuring.poisoning import batches

        return batches.run(task)

    def replay(self, model: Defended, folder: CellFolder, span: Span) -> Iterable[str]:
        from bench.measuring.poisoning import batches

        return batches.replay(model, folder, span)

    def read(self, stored: Stored) -> None:
        if not stored.manifest.experiment.poison:
            return
        for planned, row in stored.pairs:
            row.poisoned = found = _outcome(stored, planned, row)
            row.figures[self.name] = Figure("Poisoned", ".2f", found and 100 * found["correct"] / found["n"])


def _outcome(stored: Stored, planned: RowPlan, row: Row) -> Poisoned | None:
    if CLEAN not in row.predictions:
        return None
    clean = row.correct[CLEAN]
    if (cell := planned.further.get(Poisoning.name)) is None:
        right = int(clean.sum())
        return {"correct": right, "n": row.n, "clean": right, "noise": right, "batch": None}
    if (block := stored.block(planned, row, cell, Poisoning.name)) is None:
        return None
    if block.findings.get("unguided"):
        row.flags.append("unguided-poison")
    untouched = block.values["untouched"].astype(bool)
    masks = block.predictions == block.labels, clean, block.values["under_noise"] == block.labels
    correct, before, noise = (int(np.sum(mask & untouched)) for mask in masks)
    size = planned.conditions.batch_size if planned.conditions else None
    return (
        {"correct": correct, "n": int(untouched.sum()), "clean": before, "noise": noise, "batch": size}
        if untouched.any()
        else None
    )
