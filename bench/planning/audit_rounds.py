"""Decides, from the results so far, which images the audit attacks next."""

from collections.abc import Collection

import numpy as np

from bench.errors import say
from bench.experiment.identity.keys import key_of
from bench.experiment.plugins import Plugins
from bench.measuring.accuracy import cells, forecast
from bench.measuring.accuracy.further_attacks import sample_to_check
from bench.measuring.kind import Pair
from bench.store.cell_folder import Span
from bench.store.manifest import BLOCK, Manifest
from bench.store.plan import CLEAN, AuditRound, ModelPlan, RowPlan
from bench.store.store import Store
from bench.views import results
from reports.analysis import audit_verdict, statistics
from reports.rows import Mask, Row


def goes_by_blocks(manifest: Manifest, model: int) -> bool:
    """Whether each block is audited as it finishes, before the final audit of them all together."""
    return manifest.experiment.audit != "off" and manifest.models[model].n > BLOCK


def pursue_block(
    store: Store,
    manifest: Manifest,
    model: int,
    plan: ModelPlan,
    plugins: Plugins,
    block: Span,
    defenses: Collection[int],
) -> int:
    """Adds the next rounds for one finished block, as if it were the whole test set.

    No other block plays a part, so neither do the order in which blocks finish, nor where a run was stopped.
    """
    rows = [row for _, row in results.of_model(store, manifest, model, plan.without_final_audit(), span=block)]
    past_that = {row.defense for row in plan.rows if any(each.is_final for each in row.audit)}
    pairs, everything = list(zip(plan.rows, rows, strict=True)), manifest.experiment.audit == "all"
    return pursue_gains(pairs, plugins, everything, set(defenses) - past_that, block)


def pursue_gains(
    pairs: list[Pair], plugins: Plugins, everything: bool, defenses: Collection[int], block: Span | None = None
) -> int:
    """Adds the next rounds to one model's rows. Returns how many images they attack.

    Of the defended rows, only those of `defenses` get any. `block` is what the rows stand for, if not every image.
    """
    added = 0
    for base_plan, base in pairs:
        if not (base_plan.is_baseline and base.radius and _can_audit(base)):
            continue
        defended = [pair for pair in pairs if pair[1].key.group == base.key.group and not pair[0].is_baseline]
        base_images = base.unaudited if everything else np.zeros(base.n, bool)
        for planned, row in defended:
            if planned.defense not in defenses or not _can_audit(row):
                continue
            images, is_checks = _next_for(row, base, everything)
            if not (is_checks and block and block[0]):  # the tests need only one sample
                added += _add_round(planned, images, plugins, is_checks, block) or _add_longer(
                    planned, row, plugins, block
                )
            base_images = base_images | _for_fairness(row, base)
        if block is None or base_plan.defense in defenses:
            added += _add_round(base_plan, base_images, plugins, False, block)
    return added


def pursue_rows(pairs: list[Pair], plugins: Plugins, wanted: Collection[str]) -> int:
    """Likewise for the rows with the ids `wanted`: every image that they keep, and then the tests.

    They are those whose gain shows only over several seeds together, or over another baseline.
    """
    added = 0
    for planned, row in pairs:
        if row.id in wanted and row.radius and _can_audit(row):
            if row.unaudited.any():
                added += _add_round(planned, row.unaudited, plugins, is_checks=False)
            else:
                added += _add_round(planned, _sample_to_check(row), plugins, is_checks=True) or _add_longer(
                    planned, row, plugins
                )
    return added


def _add_longer(planned: RowPlan, row: Row, plugins: Plugins, block: Span | None = None) -> int:
    """Where the tests' longer runs broke images, every other that is kept faces them too."""
    if row.audit is None or audit_verdict.has_failed(row.audit):
        return 0
    return _add_round(planned, row.due_longer_runs, plugins, False, block, is_longer=True)


def _can_audit(row: Row) -> bool:
    return row.audit is not None and "worst" in row.correct and "audit" not in row.failed


def _next_for(row: Row, base: Row, everything: bool) -> tuple[Mask, bool]:
    """The images to attack, and whether that is to test the attacks. Its wins come first: most claims fall there."""
    kept, base_kept = row.correct["worst"], base.correct["worst"]
    wins = row.unaudited & ~base_kept
    if wins.any() and not everything:
        return wins, False
    if row.unaudited.any() and (everything or kept.sum() > base_kept.sum()):
        return row.unaudited, False
    won, lost = int((kept & ~base_kept).sum()), int((base_kept & ~kept).sum())
    might_be_better = won > lost and statistics.mcnemar(won, lost) <= statistics.ALPHA
    return _sample_to_check(row) if might_be_better else np.zeros(row.n, bool), True


def _sample_to_check(row: Row) -> Mask:
    return sample_to_check(row.correct["worst"] & bool(row.audit and row.audit.checks is None))


def _for_fairness(row: Row, base: Row) -> Mask:
    """The baseline's images that must face the audit, as this row has faced more than the named attacks."""
    kept, base_kept = row.correct["worst"], base.correct["worst"]
    if kept.sum() > base_kept.sum() and not (row.unaudited & ~base_kept).any():
        return base.unaudited
    return base.unaudited & row.kept_by_named_attacks & ~kept


def _add_round(
    row: RowPlan, images: Mask, plugins: Plugins, is_checks: bool, block: Span | None = None, is_longer: bool = False
) -> int:
    if not images.any():
        return 0
    assert row.conditions is not None
    pieces = plugins.of_round(is_checks, is_longer)
    start, stop = block or (0, len(images))
    indices, after, chain = (start + np.flatnonzero(images)).tolist(), row.columns[CLEAN][0].key, []
    blocks = len({index // BLOCK for index in indices})
    seconds = blocks * forecast.audit_seconds(
        row.pace or forecast.pace_from(row.timing), row.traits, len(indices) / blocks
    )
    for piece in pieces:
        key = row.conditions.attack_key(row.defended, key_of(piece.identity, indices), after, None)
        cell = cells.cell_of(piece, key, after, piece.identity)
        cell.expected_seconds = seconds / len(pieces) / min(len(images), blocks * BLOCK)
        chain.append(cell)
        after = key
    if is_checks and any(each.is_checks and len(each.images) < len(indices) for each in row.audit):
        say("The audit's tests run again, as there are now more images to try them on.")
    # A round that another run left unfinished is taken up again.
    row.audit = [each for each in row.audit if each.cells[0].key != chain[0].key]
    row.audit.append(
        AuditRound(
            images=indices,
            n=stop,
            cells=chain,
            is_checks=is_checks,
            is_longer=is_longer,
            is_from_0_2=False,
            of_block=bool(block),
        )
    )
    return len(indices)
