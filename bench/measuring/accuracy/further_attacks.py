"""Adds to a row what the audit, and other runs' attacks, have found beyond the attacks that were named."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from bench.store.cell_folder import Block
from bench.store.plan import CLEAN, WHOLE_JOB, Cell, RowPlan
from bench.store.store import Store
from reports.records import Checks
from reports.rows import AUDIT, STORED, Audit, Mask, Row


class Found(NamedTuple):
    stored: "_Column"
    audit: "_Column"


def add_to(
    row: Row, store: Store, planned: RowPlan, failures: dict[str, str], enabled: bool, smaller: Found | None
) -> Found | None:
    """`smaller` is what this returned for the same classifier at the next smaller eps."""
    row.audit = Audit(enabled, np.zeros(row.n, bool))
    if CLEAN not in row.predictions or len(planned.columns) < 2:
        return smaller
    stored = _Column(row, store, STORED)
    for cell in planned.stored:
        stored.add(cell)
    if smaller:
        stored.take_over(smaller.stored)
    stored.show()
    audit = _Column(row, store, AUDIT)
    for audit_round in planned.audit:
        images = np.zeros(row.n, bool)
        images[[index for index in audit_round.images if index < row.n]] = True
        for cell in audit_round.cells:
            covered, broken, findings = audit.add(cell, counts_cost=True)
            row.audit.taken[cell.title] = row.audit.taken.get(cell.title, broken) | broken
            images &= covered
            if "error" in findings:
                row.audit.errors[cell.title] = str(findings["error"])
            if audit_round.active and (cause := failures.get(cell.key)):
                row.failed[AUDIT] = cause
        if audit_round.active and WHOLE_JOB in failures and not covered.all():
            row.failed[AUDIT] = failures[WHOLE_JOB]
        if not audit_round.is_checks:
            row.audit.attacked |= images
        elif images.any() and (audit_round.active or images.sum() == len(audit_round.images)):
            row.audit.checks = cast(Checks, {key: findings[key] for key in ("attack", "tests") if key in findings})
    if smaller:
        row.audit.taken["the audit at a smaller eps"] = audit.take_over(smaller.audit)
    audit.show()
    return Found(stored, audit)


class _Column:
    """The clean predictions, with every mistake that some cells have caused, as far as those are stored."""

    def __init__(self, row: Row, store: Store, name: str) -> None:
        self._row, self._store, self._name = row, store, name
        self._predictions = row.predictions[CLEAN].copy()
        self._votes = row.votes[CLEAN].copy() if CLEAN in row.votes else None

    def add(self, cell: Cell, counts_cost: bool = False) -> tuple[Mask, Mask, dict[str, object]]:
        """The images for which the cell has results, those of them that it is the first to break, and its findings."""
        row, folder = self._row, self._store.cell(cell.key)
        covered, broken, findings = np.zeros(row.n, bool), np.zeros(row.n, bool), dict[str, object]()
        for start, stop in folder.covering(0, row.n):
            place = slice(start, min(stop, row.n))
            if block := folder.read_if_whole(place.start, place.stop):
                covered[place] = True
                broken[place] = (self._predictions[place] == block.labels) & (block.predictions != block.labels)
                self._predictions[place] = np.where(broken[place], block.predictions, self._predictions[place])
                if self._votes is not None and block.votes is not None:
                    self._votes[place] = np.minimum(self._votes[place], block.votes)
                findings |= block.findings
                if counts_cost:
                    self._count(block)
        return covered, broken, findings

    def take_over(self, other: "_Column") -> Mask:
        """Returns the images that only `other` has broken."""
        broken: Mask = (self._predictions == self._row.labels) & (other._predictions != self._row.labels)
        self._predictions = np.where(broken, other._predictions, self._predictions)
        if self._votes is not None and other._votes is not None:
            self._votes = np.minimum(self._votes, other._votes)
        return broken

    def show(self) -> None:
        row = self._row
        if self._votes is not None:
            row.votes[self._name] = self._votes
        kept: NDArray[np.bool_] = np.logical_and.reduce([each == row.labels for each in row.predictions.values()])
        if (kept & (self._predictions != row.labels)).any():
            row.predictions[self._name] = self._predictions

    def _count(self, block: Block) -> None:
        row = self._row
        row.seconds[self._name] = row.seconds.get(self._name, 0) + block.costs.get("seconds", 0)
        passes = row.passes.setdefault(self._name, {"forward": 0, "backward": 0})
        for direction in passes:
            passes[direction] += round(block.costs.get(direction, 0))
