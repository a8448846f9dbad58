"""Gives a row what other runs in the folder have found. An adversarial example, once found, counts for good."""

from collections import defaultdict

from bench.config.hashing.keys import key_of
from bench.execution.planning import audit
from bench.execution.run import Run
from bench.store.plan import AuditRound, Cell, ModelPlan, RowPlan
from reports.constants import BLOCK, STORED


def add_to(run: Run, model_index: int, plan: ModelPlan) -> None:
    """Adds to each attacked row of `plan` the attacks and audits that the store holds for it."""
    by_classifier: dict[str, list[RowPlan]] = defaultdict(list)
    superseded_by_label: dict[str, list[RowPlan]] = defaultdict(list)
    for manifest, index, row in run.store.planned_rows():
        if not row.superseded:
            by_classifier[row.classifier].append(row)
        elif manifest.models[index].data == run.manifest.models[model_index].data:
            superseded_by_label[manifest.experiment.defenses[row.defense].label].append(row)
    for row in plan.rows:
        if row.has_attacks:
            _rejudge_examples(run, row, superseded_by_label[run.experiment.defenses[row.defense].label])
            _borrow(run, model_index, plan, row, by_classifier[row.classifier])


def _rejudge_examples(run: Run, row: RowPlan, superseded: list[RowPlan]) -> None:
    """Gives `row` a cell that shows today's judge the examples of `superseded` rows on the same test images.

    Any point within eps is a fair attack, so it doesn't matter whether those rows had the very same classifier.
    """
    same_norm = [other for other in superseded if other.threat.norm == row.threat.norm]
    keys = {cell.key for other in same_norm for cell in other.attack_cells()}
    sources = sorted(key for key in keys if run.store.cell(key).spans())
    if sources and row.threat.radius:
        after = row.clean_cell.key
        key = row.key.attack_cell(key_of("rejudged", sources), after)
        cell = Cell(key=key, attack=STORED, stage=STORED, kind="rejudged", after=after, needs=sources)
        row.other_cells[STORED] = cell
        row.borrowed.append(cell)


def _borrow(run: Run, model_index: int, plan: ModelPlan, row: RowPlan, earlier: list[RowPlan]) -> None:
    """Adds to `row` the stored cells and audit rounds of `earlier`, which are its classifier's rows, newest first."""
    n = run.manifest.models[model_index].n
    # What this plan has at a smaller eps reaches the row by itself.
    known = {cell.key for other in plan.rows if other.defense == row.defense for cell in other.cells()}
    known |= {cell.key for other in plan.rows if other.leads_up_to(row) for cell in other.borrowed_cells()}
    for other in earlier:
        if not _counts_against(other, row):
            continue
        cells = [*other.column_cells(), *other.borrowed]
        for audit_round in other.audit:
            if other.threat.radius < row.threat.radius or not _ran_todays_attacks(run, audit_round):
                cells += audit_round.cells  # it still counts as an attack, but vouches for nothing
            elif audit_round.cells[0].key not in known:
                known |= {cell.key for cell in audit_round.cells}
                is_ours = run.experiment.audit != "off" and _would_be_planned_at(audit_round, n)
                row.audit.append(audit_round.model_copy(update={"borrowed": not is_ours}))
        for cell in cells:
            if cell.key not in known and run.store.cell(cell.key).covering(0, n):
                known.add(cell.key)
                row.borrowed.append(cell)


def _counts_against(other: RowPlan, row: RowPlan) -> bool:
    """Whether the examples of `other`, a row of the same classifier, are valid ones for `row` too."""
    return (
        # The same clean cell means the same judge, and the same batch size where that matters.
        other.clean_cell.key == row.clean_cell.key
        and other.threat.norm == row.threat.norm
        and other.threat.radius <= row.threat.radius
        # Each seed stands alone, or the order in which they ran would change their results.
        and other.key.seed == row.key.seed
    )


def _ran_todays_attacks(run: Run, audit_round: AuditRound) -> bool:
    """Whether a stored round consists of the very attacks that its step runs today."""
    stages = audit.stages_of(audit_round.step, run.plugins)
    return [cell.identity for cell in audit_round.cells] == [stage.identity for stage in stages]


def _would_be_planned_at(audit_round: AuditRound, n: int) -> bool:
    """Whether a run on n images plans from the same images as this round did: all n, or a whole block of them."""
    is_of_whole_block = audit_round.scope == "block" and audit_round.n % BLOCK == 0
    return audit_round.n == n or (is_of_whole_block and audit_round.n < n)
