"""Adds to a row what the audit, and other runs' attacks, have found beyond the attacks that were named."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from bench.store.cell_folder import Block
from bench.store.plan import CLEAN, WHOLE_JOB, AuditRound, AuditStep, Cell, RowPlan
from bench.store.store import Store
from reports.records import Checks
from reports.rows import AUDIT, BLOCK, STORED, Audit, Mask, Row

CHECKED_IMAGES = 48


class Found(NamedTuple):
    stored: "_Column"
    audit: "_Column"


def add_to(
    row: Row,
    store: Store,
    planned: RowPlan,
    failures: dict[str, str],
    enabled: bool,
    smaller: Found | None,
    start: int = 0,
) -> Found | None:
    """`smaller` is what this returned for the same classifier at the next smaller eps.

    `start` is the index of the row's first image.
    """
    row.audit = Audit(enabled, np.zeros(row.n, bool))
    if CLEAN not in row.predictions or len(planned.columns) < 2:
        return smaller
    stored = _Column(row, store, STORED, start)
    for cell in planned.borrowed:
        covered, _, _ = stored.add(cell)
        if cell.kind == "rejudged" and cell in planned.other_cells.values() and not covered.all():
            row.lacks(STORED, failures.get(cell.key) or failures.get(WHOLE_JOB))
    if smaller:
        stored.take_over(smaller.stored)
    stored.show()
    audit = _Column(row, store, AUDIT, start)
    for audit_round in planned.audit:
        if audit_round.touches((start, start + row.n)):
            _add_round(row, row.audit, audit, audit_round, failures)
    if smaller:
        row.audit.taken["the audit at a smaller eps"] = audit.take_over(smaller.audit)
    audit.show()
    if "worst" in row.correct and row.audit.tested < sample_to_check(row.correct["worst"]).sum():
        row.audit.checks = None  # they ran at a smaller n, and say too little of these images
    return Found(stored, audit)


def sample_to_check(kept: Mask) -> Mask:
    """The images for the audit's tests. They come from one block, so that one job sees them all."""
    sample = np.zeros_like(kept)
    indices = np.flatnonzero(kept)
    block = np.bincount(indices // BLOCK, minlength=1).argmax()
    sample[indices[indices // BLOCK == block][:CHECKED_IMAGES]] = True
    return sample


def _add_round(row: Row, audit: Audit, column: "_Column", audit_round: AuditRound, failures: dict[str, str]) -> None:
    wanted = np.isin(column.start + np.arange(row.n), audit_round.images)
    done = wanted.copy()
    for cell in audit_round.cells:
        covered, broken, findings = column.add(cell, counts_cost=True)
        audit.taken[cell.title] = audit.taken.get(cell.title, broken) | broken
        done &= covered
        audit.errors |= cast(dict[str, str], findings.get("errors", {}))
        if "error" in findings:
            audit.errors[cell.title] = str(findings["error"])
        if findings.get("applied") is False:
            audit.inapplicable.add(cell.title)
        if not audit_round.borrowed and (cause := failures.get(cell.key)):
            row.failed[AUDIT] = cause
    if not audit_round.borrowed and (done != wanted).any():
        row.lacks(AUDIT, row.failed.get(AUDIT) or failures.get(WHOLE_JOB))
    if audit_round.step != AuditStep.ATTACK:
        column.longer |= done
        if findings.get("goes_on") and broken.any():
            audit.attacked_longer = column.longer
    if audit_round.step == AuditStep.EXTEND:
        return
    if audit_round.step == AuditStep.ATTACK:
        audit.attacked |= done
    elif done.sum() == len(audit_round.images) >= audit.tested:
        audit.checks = cast(Checks, {key: findings[key] for key in ("attack", "tests", "goes_on") if key in findings})
        audit.tested = len(audit_round.images)
        audit.fell_when_tested = int(broken.sum())


class _Column:
    """The clean predictions, with every mistake that some cells have caused, as far as those are stored."""

    def __init__(self, row: Row, store: Store, name: str, start: int) -> None:
        self._row = row
        self._store = store
        self._name = name
        self.start = start
        self._predictions = row.predictions[CLEAN].copy()
        self._votes = row.votes[CLEAN].copy() if CLEAN in row.votes else None
        self.longer = np.zeros(row.n, bool)

    def add(self, cell: Cell, counts_cost: bool = False) -> tuple[Mask, Mask, dict[str, object]]:
        """The images for which the cell has results, those of them that it is the first to break, and its findings."""
        row = self._row
        folder = self._store.cell(cell.key)
        covered = np.zeros(row.n, bool)
        broken = np.zeros(row.n, bool)
        findings = dict[str, object]()
        for start, stop in folder.covering(self.start, self.start + row.n):
            place = slice(start - self.start, min(stop - self.start, row.n))
            if block := folder.read_if_whole(start, self.start + place.stop):
                block = block.within(row.radius)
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
