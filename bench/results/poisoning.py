"""`--poison`: accuracy on the untouched images of a poisoned batch."""

import numpy as np

from bench.results.stored import Stored
from bench.store.plan import CLEAN, RowPlan
from reports.records import Poisoned
from reports.rows import Figure, Row

NAME = "poisoned"


def add_to(stored: Stored) -> None:
    if not stored.manifest.experiment.poison:
        return
    for planned, row in stored.pairs:
        row.poisoned = found = _outcome(stored, planned, row)
        row.figures[NAME] = Figure("Poisoned", ".2f", found and 100 * found["correct"] / found["n"])


def _outcome(stored: Stored, planned: RowPlan, row: Row) -> Poisoned | None:
    if CLEAN not in row.predictions:
        return None
    clean = row.correct[CLEAN]
    if (cell := planned.other_cells.get(NAME)) is None:
        right = int(clean.sum())
        return {"correct": right, "n": row.n, "clean": right, "noise": right, "batch": None}
    if (block := stored.block(planned, row, cell, NAME)) is None:
        return None
    if block.findings.get("unguided"):
        row.flags.append("unguided-poison")
    untouched = block.values["untouched"].astype(bool)
    masks = block.predictions == block.labels, clean, block.values["under_noise"] == block.labels
    correct, before, noise = (int(np.sum(mask & untouched)) for mask in masks)
    size = planned.key.batch_size
    return (
        {"correct": correct, "n": int(untouched.sum()), "clean": before, "noise": noise, "batch": size}
        if untouched.any()
        else None
    )
