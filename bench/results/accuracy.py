"""Reads the clean predictions, and those under each named attack, into the results' columns."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from bench.results import further_attacks
from bench.results.further_attacks import FurtherMistakes
from bench.results.stored import StoredModel
from bench.store.cell_folder import Block
from bench.store.plan import CLEAN, WHOLE_JOB, Cell, ModelPlan, RowPlan
from reports.constants import AUDIT, REFUSED
from reports.further import FurtherFigure
from reports.result import Result


@dataclass
class _Sweep:
    """What the attacks have found on one classifier, as its rows are read from the smallest eps upwards.

    An example that breaks an image at one eps also counts at every larger one.
    """

    last_cells: dict[str, list[str]] = field(default_factory=dict)
    """By attack, the key of its last cell at each eps so far."""
    found: dict[str, Block | None] = field(default_factory=dict)
    """By attack, its predictions with every mistake that it has caused so far. None once a cell is missing."""
    further: FurtherMistakes | None = None

    def extend(self, planned: RowPlan, column: str, blocks: dict[str, Block]) -> Block | None:
        """Adds one attack's cells at the next eps, and returns its predictions there. None if any cell is missing.

        Args:
            planned: The classifier's row at that eps.
            column: The attack's name.
            blocks: The row's stored cells, by key.
        """
        keys = [cell.key for cell in planned.columns[column]]
        found = blocks[keys[-1]] if all(key in blocks for key in keys) else None
        if planned.inherited.get(column):
            at_smaller_eps = self.found[column]
            found = _merge_mistakes(found, at_smaller_eps) if found and at_smaller_eps else None
            self.last_cells[column].append(keys[-1])
        else:
            self.last_cells[column] = [keys[-1]]
        self.found[column] = found
        return found


def add_accuracy(stored: StoredModel) -> None:
    """Fills in each result's predictions, when clean and under every attack, with the audit and what all that cost."""
    is_audit_on = stored.manifest.experiment.audit != "off"
    sweeps: dict[object, _Sweep] = defaultdict(_Sweep)
    for planned, result in stored.pairs:
        sweep = sweeps[planned.sweep]
        failures = stored.failures(planned)
        blocks = _read_named_attacks(stored, planned)
        for column in planned.columns:
            if found := sweep.extend(planned, column, blocks):
                _add_column(result, planned, column, blocks, found)
            else:
                needed = [*sweep.last_cells[column], *_transfer_example_keys(planned, column)]
                result.mark_missing(column, _cause_of_gap(stored.plan, planned.columns[column], needed, failures))
        if not planned.columns:  # the defence's fit has failed, or is yet to run
            for column in [CLEAN, *(attack.label for attack in stored.manifest.experiment.attacks)]:
                result.mark_missing(column, planned.error or failures.get(WHOLE_JOB))
        if planned.traits.rejects:
            _count_refusals(result)
        sweep.further = further_attacks.add_further_attacks(stored, planned, result, failures, sweep.further)

        seconds = result.cost.seconds
        attack_seconds = sum(block.costs.get("seconds", 0) for block in blocks.values())
        result.cost.seconds_in_all = attack_seconds + seconds.get("fit", 0) + seconds.get(AUDIT, 0)
        # Until the run ends, the audit may come back to any image that is still robust.
        if is_audit_on and result.setup.radius and not stored.plan.finished and np.any(result.correct.get("worst")):
            result.mark_missing(AUDIT, result.failed.get(AUDIT))


def _read_named_attacks(stored: StoredModel, planned: RowPlan) -> dict[str, Block]:
    """By key, the stored cells of a row's columns and transfer examples, with only the mistakes within its eps."""
    keys = {cell.key for cell in planned.column_cells()}
    if planned.transfer_examples:
        keys.add(planned.transfer_examples.key)
    blocks = {}
    for key in keys:
        if block := stored.read(key):
            blocks[key] = block.within(planned.threat.radius)
    return blocks


def _merge_mistakes(first: Block, second: Block) -> Block:
    """The predictions of `first`, and those of `second` where `first` is correct, with the fewer votes of the two."""
    votes = [block.votes for block in (first, second) if block.votes is not None]
    predictions = np.where(first.predictions == first.labels, second.predictions, first.predictions)
    return Block(first.labels, predictions, votes=np.minimum.reduce(votes) if votes else None)


def _transfer_example_keys(planned: RowPlan, column: str) -> list[str]:
    """The key of the cell that makes a row's transfer examples, if the attack `column` starts from them. Else none."""
    if planned.transfer_examples and any(cell.uses_transfer_examples for cell in planned.columns[column]):
        return [planned.transfer_examples.key]
    return []


def _total_costs(planned: RowPlan, column: str, blocks: dict[str, Block]) -> Counter[str]:
    """The sum of the `Block.costs` of one attack's stages, and of any transfer examples that it starts from."""
    keys = [*(cell.key for cell in planned.columns[column]), *_transfer_example_keys(planned, column)]
    total = Counter[str]()
    for key in keys:
        if key in blocks:
            total.update(blocks[key].costs)
    return total


def _add_column(result: Result, planned: RowPlan, column: str, blocks: dict[str, Block], found: Block) -> None:
    """Adds a finished attack to a result: its cost, any examples outside the threat model, and its predictions.

    Args:
        result: The result to add to.
        planned: Its row's plan.
        column: The attack's name, or "clean".
        blocks: The row's stored cells, by key.
        found: The attack's predictions, with its mistakes at smaller eps.
    """
    accuracy = result.accuracy
    costs = _total_costs(planned, column, blocks)
    result.cost.seconds[column] = costs["seconds"]
    result.cost.passes[column] = {direction: round(costs[direction]) for direction in ("forward", "backward")}
    if costs["rejected"]:
        result.observed_flags.append("invalid-examples")
        accuracy.ignored[column] = max(1, round(costs["rejected"]))
        if not costs["admitted"] and np.array_equal(found.predictions, accuracy.predictions.get(CLEAN, [])):
            accuracy.invalid[column] = accuracy.ignored[column]
            return  # it hasn't attacked at all, so it gets no accuracy

    cells = planned.columns[column]
    accuracy.labels = found.labels
    accuracy.predictions[column] = found.predictions
    if "tied" in found.values:
        accuracy.ties = int(found.values["tied"].sum())
    if found.votes is not None:
        accuracy.votes[column] = found.votes
    accuracy.stages[column] = {cell.stage: blocks[cell.key].predictions == found.labels for cell in cells}
    accuracy.approaches[column] = {cell.stage: cell.approach for cell in cells}
    if any(result.setup.classes < cell.min_classes for cell in cells):
        result.observed_flags.append("few-classes")
    if any(blocks[cell.key].findings.get("still_finding") for cell in cells):
        result.observed_flags.append("still-finding")


def _count_refusals(result: Result) -> None:
    """Notes how many clean images a detector refused, also as a column, once its clean predictions are there."""
    clean = result.accuracy.predictions.get(CLEAN)
    if clean is not None:
        refused = int((clean == REFUSED).sum())
        result.accuracy.refused = refused
        result.further.figures["refused"] = FurtherFigure("Refused", 100 * refused / result.setup.n)


def _cause_of_gap(plan: ModelPlan, cells: list[Cell], needed: list[str], failures: dict[str, str]) -> str | None:
    """The failure that explains why an attack's column is missing. None if it is merely unfinished.

    The cause may lie in the attack's own cells, or in any cell that those rest on, even at a smaller eps.

    Args:
        plan: The model's plan, which says what each cell rests on.
        cells: The attack's own cells.
        needed: The keys of the other cells that its column needs.
        failures: The row's failures, by the cell's key or under `WHOLE_JOB`.
    """
    if not failures:
        return None
    inputs = {cell.key: row.inputs_of(cell) for row in plan.rows for cell in row.cells()}
    suspects = [*(cell.key for cell in cells), *needed]
    for key in suspects:  # a breadth-first search: the list grows as it is walked
        suspects += [earlier for earlier in inputs.get(key, []) if earlier not in suspects]
    return next((failures[key] for key in (*suspects, WHOLE_JOB) if key in failures), None)
