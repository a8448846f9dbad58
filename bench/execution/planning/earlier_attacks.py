"""Gives a row what other runs in the folder have found. An adversarial example, once found, counts for good."""

from collections import defaultdict

from bench.config.hashing.keys import key_of
from bench.execution.planning import audit
from bench.execution.run import Run
from bench.store.plan import AuditRound, AuditStep, Cell, ModelPlan, RowPlan
from reports.constants import BLOCK, STORED


def add_to(run: Run, model_index: int, plan: ModelPlan) -> None:
    """Adds to a model's `plan` the attacks that earlier runs in the results folder made on the same defences.

    So an adversarial example, once found, still counts in a later run that names weaker attacks.
    """
    by_classifier: dict[str, list[RowPlan]] = defaultdict(list)
    superseded_by_label: dict[str, list[RowPlan]] = defaultdict(list)
    for manifest, index, row in run.store.planned_rows():
        # A row is one defence at one eps, and its `classifier` is the defended model's id. A superseded row was stored
        # by code with known faults, so only its examples are reused. It is matched by the defence's label and the data.
        if not row.superseded:
            by_classifier[row.classifier].append(row)
        elif manifest.models[index].data == run.manifest.models[model_index].data:
            superseded_by_label[manifest.experiment.defenses[row.defense].label].append(row)
    for row in plan.rows:
        if row.has_attacks:
            _rejudge_examples(run, row, superseded_by_label[run.experiment.defenses[row.defense].label])
            _borrow(run, model_index, plan, row, by_classifier[row.classifier])


def _rejudge_examples(run: Run, row: RowPlan, superseded: list[RowPlan]) -> None:
    """Plans a step that tries old adversarial examples on the defended model of `row`, so that they still count.

    They come from `superseded` results on the same test images, which code with known faults stored, so that their
    accuracies can't be reused. Any image within eps is a fair attack, whichever model it was made on.
    """
    # A cell is a unit of work, such as one attack, whose results are stored under its key.
    same_norm = [other for other in superseded if other.threat.norm == row.threat.norm]
    keys = {cell.key for other in same_norm for cell in other.attack_cells()}
    sources = sorted(key for key in keys if run.store.cell(key).spans())
    if sources and row.threat.radius:
        # The step is for the images that are correct when clean. Reports list it as the attack `STORED`.
        after = row.clean_cell.key
        key = row.key.attack_cell(key_of("rejudged", sources), after)
        cell = Cell(key=key, attack=STORED, stage=STORED, kind="rejudged", after=after, needs=sources)
        # The first entry makes this run compute it, and the second makes its examples count in the worst case.
        row.other_cells[STORED] = cell
        row.borrowed.append(cell)


def _borrow(run: Run, model_index: int, plan: ModelPlan, row: RowPlan, earlier: list[RowPlan]) -> None:
    """Makes the attacks that earlier runs stored for this same defended model count against `row` too.

    A row is one defence at one eps, and a cell is one attack's stored results. `earlier` are those runs' rows, newest
    first. The audit runs adaptive attacks in rounds, each on some chosen images. Those images count as audited here
    only if their round had today's attacks at this eps.
    """
    n = run.manifest.models[model_index].n
    # Skip the results that already count: this run's own, and those taken over at a smaller eps (`leads_up_to`).
    known = {cell.key for other in plan.rows if other.defense == row.defense for cell in other.cells()}
    known |= {cell.key for other in plan.rows if other.leads_up_to(row) for cell in other.borrowed_cells()}
    for other in earlier:
        if not _counts_against(other, row):
            continue
        cells = [*other.column_cells(), *other.borrowed]
        for audit_round in other.audit:
            if other.threat.radius < row.threat.radius or not _ran_todays_attacks(run, audit_round):
                cells += audit_round.cells  # its examples count, but its images must be audited again
            elif audit_round.cells[0].key not in known:
                known |= {cell.key for cell in audit_round.cells}
                # This run finishes a round that it would have planned itself, from the same images' results. Any other
                # is `borrowed`: it counts as far as it is stored.
                is_ours = run.experiment.audit != "off" and _would_be_planned_at(audit_round, n)
                row.audit.append(audit_round.model_copy(update={"borrowed": not is_ours}))
        for cell in cells:
            if cell.key not in known and run.store.cell(cell.key).covering(0, n):
                known.add(cell.key)
                row.borrowed.append(cell)


def _counts_against(other: RowPlan, row: RowPlan) -> bool:
    """Whether the adversarial examples of `other`, an earlier run on the same defended model, hold for `row`."""
    return (
        # The same key of clean predictions means that examples are classified alike, at any batch size that matters.
        other.clean_cell.key == row.clean_cell.key
        and other.threat.norm == row.threat.norm
        and other.threat.radius <= row.threat.radius
        # Each seed stands alone, or the order in which they ran would change their results.
        and other.key.seed == row.key.seed
    )


def _ran_todays_attacks(run: Run, audit_round: AuditRound) -> bool:
    """Whether a stored round of adaptive attacks ran the same attacks, in the same versions, as it would today.

    If not, its examples still count, but an image that resisted it must be attacked again.
    """
    if audit_round.step == AuditStep.SHARE:
        return all(cell.kind == "rejudged" for cell in audit_round.cells)  # which run no attack
    # Longer runs name the adaptive attack that they extend.
    _, _, tested_attack = audit_round.cells[0].attack.partition("@attack=")
    stages = audit.stages_of(audit_round.step, run.plugins, tested_attack or None)
    # The sources count too, as this run may finish the round, and a stranger's bundle could name any code there.
    stored = [(cell.identity, cell.attack, cell.undefended) for cell in audit_round.cells]
    return stored == [(stage.identity, stage.source, None) for stage in stages]


def _would_be_planned_at(audit_round: AuditRound, n: int) -> bool:
    """Whether a run on n images would itself plan this stored round of adaptive attacks, and so should finish it.

    A round's images are picked by how other attacks fared on the images up to `audit_round.n`: on all of those, or with
    the scope "block" on their last block of up to 500. This run picks from the same images if they end at its own n, or
    are a whole block before that.
    """
    is_of_whole_block = audit_round.scope == "block" and audit_round.n % BLOCK == 0
    return audit_round.n == n or (is_of_whole_block and audit_round.n < n)
