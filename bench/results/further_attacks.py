"""Adds to a result what the audit, and other runs' attacks, have found beyond the attacks that were named."""

from typing import Any, NamedTuple

import numpy as np

from bench.results.stored import StoredModel
from bench.store.cell_folder import Block
from bench.store.plan import CLEAN, WHOLE_JOB, AuditRound, AuditStep, Cell, RowPlan
from reports.constants import AUDIT, BLOCK, STORED, Mask
from reports.result import AuditTestOutcome, AuditTests, Result


class _CellOutcome(NamedTuple):
    """What one cell added to a `_Mistakes`."""

    covered: Mask
    """The images for which the cell has stored results."""
    broken: Mask
    """The images that it was the first to break."""
    findings: dict[str, Any]
    """What its attack reported, as the `Findings` of `attacks.base`."""
    blocks: list[Block]


class _Mistakes:
    """Collects one column of a result: its clean predictions, overwritten by each mistake that some cells caused.

    Unlike a named attack's, these cells may cover only some of the images, and count as far as they are stored.
    """

    def __init__(self, stored: StoredModel, result: Result, column: str) -> None:
        self._stored = stored
        self._result = result
        self._column = column
        self._predictions = result.accuracy.predictions[CLEAN].copy()
        clean_votes = result.accuracy.votes.get(CLEAN)
        self._votes = None if clean_votes is None else clean_votes.copy()

    def add_cell(self, cell: Cell) -> _CellOutcome:
        """Takes in the mistakes that a cell's stored blocks hold within the result's eps, and says what those added."""
        start, stop = self._stored.span
        folder = self._stored.store.cell(cell.key)
        outcome = _CellOutcome(np.zeros(stop - start, bool), np.zeros(stop - start, bool), findings={}, blocks=[])
        for block_start, block_stop in folder.covering(start, stop):
            end = min(block_stop, stop)
            block = folder.read_if_undamaged(block_start, end)
            if block is None:
                continue
            block = block.within(self._result.setup.radius)
            images = slice(block_start - start, end - start)
            broken = (self._predictions[images] == block.labels) & (block.predictions != block.labels)
            self._predictions[images] = np.where(broken, block.predictions, self._predictions[images])
            if self._votes is not None and block.votes is not None:
                self._votes[images] = np.minimum(self._votes[images], block.votes)
            outcome.covered[images] = True
            outcome.broken[images] = broken
            outcome.findings.update(block.findings)
            outcome.blocks.append(block)
        return outcome

    def inherit(self, smaller_eps: "_Mistakes") -> Mask:
        """Takes in the mistakes of the same column at a smaller eps. Returns the images that only those break."""
        labels = self._result.accuracy.labels
        broken: Mask = (self._predictions == labels) & (smaller_eps._predictions != labels)
        self._predictions = np.where(broken, smaller_eps._predictions, self._predictions)
        if self._votes is not None and smaller_eps._votes is not None:
            self._votes = np.minimum(self._votes, smaller_eps._votes)
        return broken

    def add_to_result(self) -> None:
        """Gives the result this column, if it breaks an image that all the result's other columns leave robust."""
        accuracy = self._result.accuracy
        if self._votes is not None:
            accuracy.votes[self._column] = self._votes
        robust = np.logical_and.reduce([classes == accuracy.labels for classes in accuracy.predictions.values()])
        if (robust & (self._predictions != accuracy.labels)).any():
            accuracy.predictions[self._column] = self._predictions


class FurtherMistakes(NamedTuple):
    """The mistakes that attacks beyond the named ones have caused on one classifier, at one eps."""

    other_runs: _Mistakes
    audit: _Mistakes


def add_further_attacks(
    stored: StoredModel, planned: RowPlan, result: Result, failures: dict[str, str], smaller_eps: FurtherMistakes | None
) -> FurtherMistakes | None:
    """Fills in a result's audit, and adds the columns `STORED` and `AUDIT` if they break more than the named attacks.

    Args:
        stored: The model's part of the store.
        planned: The row's plan.
        result: The row's result, which already has the named attacks' columns.
        failures: The row's failures, by the cell's key or under `WHOLE_JOB`.
        smaller_eps: What this function returned for the same classifier at the next smaller eps.

    Returns:
        The mistakes that also count at the next larger eps.
    """
    if CLEAN not in result.accuracy.predictions or not planned.has_attacks:
        return smaller_eps

    other_runs = _Mistakes(stored, result, STORED)
    for cell in planned.borrowed:
        is_complete = other_runs.add_cell(cell).covered.all()
        # Examples that this run has to judge again are its own work, and so can be unfinished.
        if cell.kind == "rejudged" and cell in planned.other_cells.values() and not is_complete:
            result.mark_missing(STORED, failures.get(cell.key) or failures.get(WHOLE_JOB))
    if smaller_eps:
        other_runs.inherit(smaller_eps.other_runs)
    other_runs.add_to_result()

    reader = _AuditReader(stored, result, failures)
    for audit_round in planned.audit:
        if audit_round.touches(stored.span):
            reader.add_round(audit_round)
    if smaller_eps:
        result.audit.broken_by["the audit at a smaller eps"] = reader.mistakes.inherit(smaller_eps.audit)
    reader.mistakes.add_to_result()

    robust = result.correct.get("worst")
    if robust is not None and result.audit.tested < sample_to_test(robust).sum():
        result.audit.tests = None  # they ran at a smaller n, and say too little of these images
    return FurtherMistakes(other_runs, reader.mistakes)


def sample_to_test(robust: Mask, size: int = 48) -> Mask:
    """The images for the audit's tests: the first `size` of the `robust` ones in the block that has the most.

    They come from one block, so that one job sees them all.
    """
    indices = np.flatnonzero(robust)
    fullest_block = np.bincount(indices // BLOCK, minlength=1).argmax()
    sample = np.zeros_like(robust)
    sample[indices[indices // BLOCK == fullest_block][:size]] = True
    return sample


class _AuditReader:
    """Reads the audit's rounds of one row, in order, into the `audit` and the `cost` of its result."""

    def __init__(self, stored: StoredModel, result: Result, failures: dict[str, str]) -> None:
        self.mistakes = _Mistakes(stored, result, AUDIT)
        self._result = result
        self._failures = failures
        self._image_indices = np.arange(*stored.span)
        self._had_longer_runs = np.zeros(result.setup.n, bool)

    def add_round(self, audit_round: AuditRound) -> None:
        """Reads one round of the audit: what its attacks broke, and which images now count as attacked or as tested."""
        audit = self._result.audit
        due = np.isin(self._image_indices, audit_round.images)
        outcomes = [self._add_attack(cell) for cell in audit_round.cells]
        done = np.logical_and.reduce([due, *(outcome.covered for outcome in outcomes)])
        if not audit_round.borrowed:
            self._note_gaps(audit_round, is_complete=np.array_equal(done, due))
        if audit_round.step == AuditStep.ATTACK:
            audit.attacked |= done
            return

        # Both other steps end with the cell of the longer runs.
        longer_runs = outcomes[-1]
        self._had_longer_runs |= done
        if longer_runs.findings.get("goes_on") and longer_runs.broken.any():
            audit.attacked_longer = self._had_longer_runs  # no copy, so that later rounds add to it
        # Of the finished tests, those on the most images stand.
        if audit_round.step == AuditStep.TEST and done.sum() == len(audit_round.images) >= audit.tested:
            audit.tests = _tests_from(longer_runs.findings)
            audit.tested = len(audit_round.images)
            audit.broken_when_tested = int(longer_runs.broken.sum())

    def _add_attack(self, cell: Cell) -> _CellOutcome:
        """Reads one adaptive attack's cell into the audit: the images that it broke, its errors, and its cost."""
        audit = self._result.audit
        outcome = self.mistakes.add_cell(cell)
        audit.broken_by[cell.title] = audit.broken_by.get(cell.title, outcome.broken) | outcome.broken
        audit.errors |= outcome.findings.get("errors", {})
        if "error" in outcome.findings:
            audit.errors[cell.title] = str(outcome.findings["error"])
        if outcome.findings.get("applied") is False:
            audit.inapplicable.add(cell.title)
        for block in outcome.blocks:
            self._add_cost(block)
        return outcome

    def _add_cost(self, block: Block) -> None:
        """Adds the seconds and the passes that one stored block took to the result's totals for the audit."""
        cost = self._result.cost
        cost.seconds[AUDIT] = cost.seconds.get(AUDIT, 0) + block.costs.get("seconds", 0)
        passes = cost.passes.setdefault(AUDIT, {"forward": 0, "backward": 0})
        for direction in passes:
            passes[direction] += round(block.costs.get(direction, 0))

    def _note_gaps(self, audit_round: AuditRound, is_complete: bool) -> None:
        """Marks the result's audit as failed if a cell of this round failed, or else as unfinished if it has gaps."""
        for cell in audit_round.cells:
            if cause := self._failures.get(cell.key):
                self._result.failed[AUDIT] = cause
        if not is_complete:
            self._result.mark_missing(AUDIT, self._result.failed.get(AUDIT) or self._failures.get(WHOLE_JOB))


def _tests_from(findings: dict[str, Any]) -> AuditTests:
    """The outcome of the audit's tests, from the findings that their cell stored."""
    outcomes = {
        name: AuditTestOutcome(test["passed"], test["result"]) for name, test in findings.get("tests", {}).items()
    }
    return AuditTests(findings.get("attack"), outcomes, ran_to_convergence=bool(findings.get("goes_on")))
