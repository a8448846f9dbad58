"""Reads the cells of each named attack into a row's column. No torch."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bench.results import further_attacks
from bench.results.stored import Stored
from bench.store.cell_folder import RADIUS, Block
from bench.store.plan import CLEAN, WHOLE_JOB, Cell, ModelPlan, RowPlan
from reports.rows import AUDIT, REFUSED, Figure, Row


@dataclass
class _Sweep:
    """What has been found on one classifier, at each eps so far."""

    keys: dict[str, list[str]] = field(default_factory=dict)
    """For each attack, its last cell at each eps."""
    found: dict[str, Block | None] = field(default_factory=dict)
    """For each attack, each image's mistake at the smallest eps that has one. None once a cell is missing."""
    further: further_attacks.Found | None = None


def add_to(stored: Stored) -> None:
    experiment = stored.manifest.experiment
    sweeps = dict[object, _Sweep]()
    for planned, row in stored.pairs:
        failures = stored.failures(planned)
        sweep = sweeps.setdefault(planned.sweep, _Sweep())
        keys = {cell.key for stages in planned.columns.values() for cell in stages}
        keys |= {planned.transfer_examples.key} if planned.transfer_examples else set()
        blocks = {
            key: block.within(row.radius)
            for key in keys
            if (block := stored.store.cell(key).read_if_whole(*stored.span))
        }
        for name, cells in planned.columns.items():
            if found := _extend(sweep, planned, name, blocks):
                _add_column(row, name, found, cells, blocks, _hints_of(planned, name))
            else:
                row.lacks(name, _cause(stored.plan, [*sweep.keys[name], *_hints_of(planned, name)], cells, failures))
        if not planned.columns:
            for name in [CLEAN, *(named.label for named in experiment.attacks)]:
                row.lacks(name, planned.error or failures.get(WHOLE_JOB))
        if planned.traits.rejects and CLEAN in row.predictions:
            row.refused = int((row.predictions[CLEAN] == REFUSED).sum())
            row.figures["refused"] = Figure("Refused", ".2f", 100 * row.refused / row.n)
        auditing = experiment.audit != "off"
        sweep.further = further_attacks.add_to(
            row, stored.store, planned, failures, auditing, sweep.further, stored.span[0]
        )
        spent = sum(block.costs.get("seconds", 0) for block in blocks.values())
        row.details["seconds_in_all"] = spent + row.seconds.get("fit", 0) + row.seconds.get(AUDIT, 0)
        # Until the run ends, the audit may come back to any image that is kept.
        if auditing and row.radius and not stored.plan.finished and np.any(row.correct.get("worst")):
            row.lacks(AUDIT, row.failed.get(AUDIT))


def _extend(sweep: _Sweep, planned: RowPlan, name: str, blocks: dict[str, Block]) -> Block | None:
    """Adds this eps to an attack's sweep, and returns all that it has found."""
    keys = [cell.key for cell in planned.columns[name]]
    inherits = bool(planned.inherited.get(name))
    found = blocks[keys[-1]] if blocks.keys() >= set(keys) else None
    if found and inherits:
        smaller = sweep.found[name]
        found = _first_mistakes(found, smaller) if smaller else None
    sweep.keys[name] = [*(sweep.keys[name] if inherits else []), keys[-1]]
    sweep.found[name] = found
    return found


def _first_mistakes(first: Block, second: Block) -> Block:
    votes = [each.votes for each in (first, second) if each.votes is not None]
    predictions = np.where(first.predictions == first.labels, second.predictions, first.predictions)
    return Block(first.labels, predictions, votes=np.minimum.reduce(votes) if votes else None)


def _hints_of(planned: RowPlan, name: str) -> list[str]:
    return (
        [planned.transfer_examples.key]
        if planned.transfer_examples and any(cell.uses_transfer_examples for cell in planned.columns[name])
        else []
    )


def _add_column(
    row: Row, name: str, found: Block, cells: list[Cell], blocks: dict[str, Block], hints: list[str]
) -> None:
    own = [blocks[cell.key] for cell in cells]
    total = Counter[str]()
    for block in [*own, *(blocks[key] for key in hints if key in blocks)]:
        total.update(block.costs)
    row.seconds[name] = total["seconds"]
    row.passes[name] = {direction: round(total[direction]) for direction in ("forward", "backward")}
    if total["rejected"]:
        row.flags.append("invalid-examples")
        row.ignored[name] = max(1, round(total["rejected"]))
        if not total["admitted"] and np.array_equal(found.predictions, row.predictions.get(CLEAN, [])):
            row.invalid[name] = row.ignored[name]  # it hasn't attacked at all
            return
    row.labels = found.labels
    row.predictions[name] = found.predictions
    if "tied" in found.values:
        row.ties = int(found.values["tied"].sum())
    if found.votes is not None:
        row.votes[name] = found.votes
    row.stages[name] = {cell.stage: blocks[cell.key].predictions == row.labels for cell in cells}
    row.approaches = (row.approaches or {}) | {name: {cell.stage: cell.approach for cell in cells}}
    if any(row.classes < cell.min_classes for cell in cells):
        row.flags.append("few-classes")
    if any(block.findings.get("still_finding") for block in own):
        row.flags.append("still-finding")


def _cause(plan: ModelPlan, keys: list[str], cells: list[Cell], failures: dict[str, str]) -> str | None:
    """Why a column is missing. What it starts from may itself rest on a cell that failed, at a smaller eps."""
    inputs = {cell.key: row.inputs_of(cell) for row in plan.rows for cell in row.cells()} if failures else {}
    suspects = [*(cell.key for cell in cells), *keys]
    for key in suspects:
        suspects += [earlier for earlier in inputs.get(key, []) if earlier not in suspects]
    return next((failures[key] for key in (*suspects, WHOLE_JOB) if key in failures), None)


def smallest_radii(stored: Stored, planned: RowPlan) -> NDArray[np.float64]:
    """For each image, the length of the shortest example that any attack has found on this classifier, in this norm.

    It is 0 for one that is wrong when clean, and infinite for one that none has broken.
    """
    (start, stop) = stored.span
    sweep = stored.sweep(planned)
    radii = np.full(stop - start, np.inf)
    for key in {cell.key for other, _ in sweep for cell in other.attack_cells()}:
        folder = stored.store.cell(key)
        for first, last in folder.covering(start, stop):
            first = max(first, start)
            last = min(last, stop)
            if block := folder.read_if_whole(first, last):
                place = slice(first - start, last - start)
                radii[place] = np.fmin(radii[place], block.values.get(RADIUS, np.nan))
    # A block may hold no lengths. Its examples then count at their row's eps.
    for _, row in sweep:
        for name, correct in row.correct.items():
            radii[~correct] = np.minimum(radii[~correct], 0 if name == CLEAN else row.radius)
    return radii
