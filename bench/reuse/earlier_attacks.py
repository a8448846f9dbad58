"""Gives a row the attacks that other runs have stored on its classifier. An example, once found, counts for good."""

from collections.abc import Iterable

from bench.experiment.plugins import Plugins
from bench.store.manifest import BLOCK
from bench.store.plan import CLEAN, AuditRound, ModelPlan, RowPlan
from bench.store.store import Store


def carry_over(
    store: Store, plan: ModelPlan, row: RowPlan, earlier: Iterable[RowPlan], plugins: Plugins, n: int, auditing: bool
) -> None:
    """`earlier` are rows of the same classifier, newest first."""
    if len(row.columns) < 2:
        return  # with no attack named, there is no worst case
    # What this plan has at a smaller eps reaches the row by itself.
    known = {cell.key for other in plan.rows if other.defense == row.defense for cell in other.cells()}
    known |= {cell.key for other in plan.rows if other.leads_up_to(row) for cell in other.borrowed_cells()}
    for other in earlier:
        # The same clean cell means the same judge, and the same batch size where that matters.
        if other.columns[CLEAN][0].key != row.columns[CLEAN][0].key or other.threat.norm != row.threat.norm:
            continue
        if other.threat.radius > row.threat.radius:
            continue
        # Each seed stands alone, or the order in which they ran would change their results.
        if other.conditions and row.conditions and other.conditions.seed != row.conditions.seed:
            continue
        cells = [*(cell for stages in other.columns.values() for cell in stages), *other.stored]
        for each in other.audit:
            is_current = _is_current(each, plugins)
            still_holds = is_current or (each.is_from_0_2 and not _may_be_better_in_error(other))
            if other.threat.radius < row.threat.radius or not still_holds:
                cells += each.cells
            elif each.cells[0].key not in known:
                known |= {cell.key for cell in each.cells}
                is_ours = each.n == n or (each.of_block and each.n < n and each.n % BLOCK == 0)
                row.audit.append(each.model_copy(update={"active": auditing and is_ours and is_current}))
        for cell in cells:
            if cell.key not in known and store.cell(cell.key).covering(0, n):
                known.add(cell.key)
                row.stored.append(cell)


def has_only_an_old_audit(row: RowPlan, earlier: Iterable[RowPlan]) -> bool:
    """After `carry_over`."""
    return not row.audit and any(
        each.conditions == row.conditions and _may_be_better_in_error(each) for each in earlier
    )


def _may_be_better_in_error(row: RowPlan) -> bool:
    """Release 0.2 learned one way back for all images, and tested no gradient."""
    return row.traits.hides_gradients and any(each.is_checks and each.is_from_0_2 for each in row.audit)


def _is_current(audit_round: AuditRound, plugins: Plugins) -> bool:
    """Another audit still counts as an attack, but vouches for nothing."""
    pieces = plugins.of_round(audit_round.is_checks, audit_round.is_longer)
    return [cell.identity for cell in audit_round.cells] == [piece.identity for piece in pieces]
