"""Reads the clean predictions, and those under each named attack, into the results' columns."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from bench.results import further_attacks
from bench.results.further_attacks import FurtherMistakes
from bench.results.stored import StoredModel
from bench.store import upgrade
from bench.store.cell_folder import Block
from bench.store.plan import CLEAN, WHOLE_JOB, Cell, ModelPlan, RowPlan
from reports.analysis.counting import total
from reports.constants import AUDIT, REFUSED
from reports.further import FurtherFigure
from reports.result import Result
from reports.votes import strongest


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
        """Returns one attack's predictions at the next larger eps, counting the examples that it found at smaller ones.

        They are kept for the next call, and are None if one of the attack's stages isn't stored, at this eps or one
        that it builds on. `last_cells` gets its last stage's key at each, to look up the error behind such a None.

        Args:
            planned: The plan of the defended model at that eps.
            column: The attack's name.
            blocks: The stored results of each stage of that model's attacks, by key.
        """
        keys = [cell.key for cell in planned.columns[column]]
        # Each stage carries on the mistakes of those before it, so the last one holds the whole attack's.
        found = blocks[keys[-1]] if all(key in blocks for key in keys) else None
        if planned.inherited.get(column):  # the same attack ran at a smaller eps
            at_smaller_eps = self.found[column]
            found = _merge_mistakes(found, at_smaller_eps) if found and at_smaller_eps else None
            self.last_cells[column].append(keys[-1])
        else:
            self.last_cells[column] = [keys[-1]]
        self.found[column] = found
        return found


def add_accuracy(stored: StoredModel) -> None:
    """Fills in each of a model's results with its stored predictions, clean and under every attack, and their cost.

    That includes our adaptive attacks (the audit). An attack that lacks any result is marked as failed or unfinished.
    """
    is_audit_on = stored.manifest.experiment.audit != "off"
    # One for each defended model and norm. Results come by ascending eps, and each inherits the earlier examples.
    sweeps: dict[object, _Sweep] = defaultdict(_Sweep)
    for planned, result in stored.pairs:  # the plan of each defence at each eps, and its result to fill in
        sweep = sweeps[planned.sweep]
        failures = stored.failures(planned)
        blocks = _read_named_attacks(stored, planned)
        result.later_columns = planned.later_columns
        for column in planned.columns:  # "clean", then each attack that the user named or the run added
            if found := sweep.extend(planned, column, blocks):
                _add_finished_attack(result, planned, column, blocks, found)
            else:
                needed = [*sweep.last_cells[column], *_transfer_example_keys(planned, column)]
                result.mark_missing(
                    column, _error_behind_missing_attack(stored.plan, planned.columns[column], needed, failures)
                )
        if not planned.columns:  # fitting or first running the defence has failed, or is yet to happen
            for column in [CLEAN, *(attack.label for attack in stored.manifest.experiment.attacks)]:
                result.mark_missing(column, planned.error or failures.get(WHOLE_JOB))
        if planned.traits.rejects and CLEAN in result.accuracy.predictions:
            _count_refusals(result, blocks[planned.clean_cell.key])
        # The audit's attacks count too, as do any that other `run` commands stored for this same defended model.
        # `sweep.further` carries their mistakes on to the next larger eps.
        sweep.further = further_attacks.add_further_attacks(stored, planned, result, failures, sweep.further)

        seconds = result.cost.seconds
        # Summed over the stored stages, not the attacks, so that a stage that two attacks share counts once.
        attack_seconds = sum(block.costs.get("seconds", 0) for block in blocks.values())
        result.cost.seconds_in_all = attack_seconds + seconds.get("fit", 0) + seconds.get(AUDIT, 0)
        # Until the run ends, the audit may come back to any image that is still robust, so it counts as unfinished. At
        # eps 0 it has nothing to do.
        if is_audit_on and result.setup.radius and not stored.plan.finished and np.any(result.correct.get("worst")):
            result.mark_missing(AUDIT, result.failed.get(AUDIT))


def _read_named_attacks(stored: StoredModel, planned: RowPlan) -> dict[str, Block]:
    """Loads a defence's stored results on clean images and under each attack stage before the audit, by their keys.

    Those of any transfer examples come too, for their cost. A minimum-norm attack may have stored examples beyond this
    eps, so their images are set back to correct.
    """
    keys = {cell.key for cell in planned.column_cells()}
    if planned.transfer_examples:
        keys.add(planned.transfer_examples.key)
    blocks = {}
    for key in keys:
        if block := stored.read(key):
            blocks[key] = block.within(planned.threat.radius)
    return blocks


def _merge_mistakes(first: Block, second: Block) -> Block:
    """Combines two attacks' results on the same images, so that an image is wrong if either attack broke it.

    That is how examples from a smaller eps count at a larger one. A random defence's image gets the votes of the more
    harmful point.
    """
    votes = [block.votes for block in (first, second) if block.votes]
    predictions = np.where(first.predictions == first.labels, second.predictions, first.predictions)
    return Block(first.labels, predictions, votes=strongest(votes) if votes else None)


def _transfer_example_keys(planned: RowPlan, column: str) -> list[str]:
    """The store's key for the examples made on the undefended model, if the attack `column` starts from them.

    It does if any of its stages (cells) does. Their cost, and any failure to make them, then count as that attack's.
    The list has one key or none, for callers to add to the keys of the attack's own stages.
    """
    if planned.transfer_examples and any(cell.uses_transfer_examples for cell in planned.columns[column]):
        return [planned.transfer_examples.key]
    return []


def _total_costs(planned: RowPlan, column: str, blocks: dict[str, Block]) -> Counter[str]:
    """Sums the seconds, network passes, and valid and invalid examples over the stages of the attack named `column`.

    Any transfer examples that it starts from count too, so that a report shows the attack's whole cost.
    """
    keys = [*(cell.key for cell in planned.columns[column]), *_transfer_example_keys(planned, column)]
    costs = Counter[str]()
    for key in keys:
        if key in blocks:
            costs.update(blocks[key].costs)
    return costs


def _add_finished_attack(result: Result, planned: RowPlan, column: str, blocks: dict[str, Block], found: Block) -> None:
    """Copies one finished attack's predictions and cost into a result, with any warning flags that it calls for.

    Examples outside the threat model are counted. An attack that made only such examples gets no accuracy, which would
    pass for robustness.

    Args:
        result: The result to add to.
        planned: The plan of the result's defence at its eps.
        column: The attack's name, or "clean".
        blocks: The stored results of each stage of that defence's attacks, by key.
        found: The attack's predictions, with its mistakes at smaller eps.
    """
    accuracy = result.accuracy
    costs = _total_costs(planned, column, blocks)
    result.cost.seconds[column] = costs["seconds"]
    result.cost.passes[column] = {direction: round(costs[direction]) for direction in ("forward", "backward")}
    if costs["rejected"]:  # examples outside the threat model; those inside it are "admitted"
        result.observed_flags.append("invalid-examples")
        # The count is scaled down, and may be a fraction, if only some of the stored images are read.
        accuracy.ignored[column] = max(1, round(costs["rejected"]))
        if not costs["admitted"] and np.array_equal(found.predictions, accuracy.predictions.get(CLEAN, [])):
            accuracy.invalid[column] = accuracy.ignored[column]  # the attacks that made no other examples
            return  # it hasn't attacked at all, so it gets no accuracy

    cells = planned.columns[column]
    accuracy.labels = found.labels
    accuracy.predictions[column] = found.predictions
    if "tied" in found.values:  # the clean images whose top logits are equal
        accuracy.ties = int(found.values["tied"].sum())
    if found.votes:
        accuracy.votes[column] = found.votes
    # Each stage's surviving images, and what it relies on (such as gradients), can reveal masked gradients.
    accuracy.stages[column] = {cell.stage: blocks[cell.key].predictions == found.labels for cell in cells}
    if accuracy.is_expected:
        accuracy.stage_votes[column] = {cell.stage: votes for cell in cells if (votes := blocks[cell.key].votes)}
    accuracy.approaches[column] = {cell.stage: cell.approach for cell in cells}
    if any(result.setup.classes < cell.min_classes for cell in cells):
        result.observed_flags.append("few-classes")  # too few for the attack's usual loss, such as DLR
    findings = [blocks[cell.key].findings for cell in cells]
    if any(noted.get("replaced") for noted in findings):
        result.observed_flags.append("attack-replaced")
    # An attack that didn't apply, and had no stand-in, has left the clean accuracy in its column.
    if any(noted.get(upgrade.EARLIER_METHOD) or noted.get("applied") is False for noted in findings):
        result.observed_flags.append(upgrade.EARLIER_METHOD)


def _count_refusals(result: Result, clean: Block) -> None:
    """Records how many clean images a detector refused to classify, and gives tables a "Refused" column for that."""
    # Only a random defence has the share of each image's draws that were refusals.
    refused = total(clean.values.get("refused", clean.predictions == REFUSED))
    result.accuracy.refused = refused
    result.further.figures["refused"] = FurtherFigure("Refused", 100 * refused / result.setup.n)


def _error_behind_missing_attack(
    plan: ModelPlan, cells: list[Cell], needed: list[str], failures: dict[str, str]
) -> str | None:
    """The error message that explains why an attack has no results, for the report. None if it is merely unfinished.

    Work is stored in cells, one for each stage of an attack. The error may lie in the attack's own cells, or in any
    cell whose output those need, even at a smaller eps.

    Args:
        plan: The model's plan, which says which cells each cell reads.
        cells: The attack's own cells.
        needed: The keys of other cells that the attack needs: its own at smaller eps, and any transfer examples.
        failures: The defence's error messages, by the cell's key, or under `WHOLE_JOB` if a whole job failed.
    """
    if not failures:
        return None
    inputs = {cell.key: row.inputs_of(cell) for row in plan.rows for cell in row.cells()}
    suspects = [*(cell.key for cell in cells), *needed]
    for key in suspects:  # a breadth-first search: the list grows as it is walked
        suspects += [earlier for earlier in inputs.get(key, []) if earlier not in suspects]
    return next((failures[key] for key in (*suspects, WHOLE_JOB) if key in failures), None)
