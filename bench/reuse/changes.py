"""Says in one line why rows that an earlier run stored are computed again."""

from collections import defaultdict

from bench.experiment.identity.ingredients import JUDGED_IN_PLACE, REMEMBERS
from bench.store.manifest import Manifest
from bench.store.plan import CLEAN, RowPlan
from bench.store.store import Store


def earlier_rows(store: Store, now: Manifest, label: str) -> list[tuple[str, RowPlan]]:
    """The planned rows of every model called `label`, newest first, each with its defence's label.

    Those of another split, or of this command's other seeds, aren't what a user would take these for.
    """
    found, other_seeds = [], set(now.experiment.seeds) - {now.experiment.seed}
    for manifest in reversed(store.whole_manifests()):
        if manifest.experiment.split != now.experiment.split or manifest.experiment.seed in other_seeds:
            continue
        for model, spec in enumerate(manifest.experiment.models):
            if spec.label == label and (plan := store.plan(manifest, model)):
                found += [(manifest.experiment.defenses[row.defense].label, row) for row in plan.rows if row.columns]
    return found


def rows_by_classifier(store: Store) -> dict[str, list[RowPlan]]:
    """Every planned row in the folder, newest first."""
    found = defaultdict(list)
    for manifest in reversed(store.whole_manifests()):
        for plan in filter(None, store.plans(manifest)):
            for row in plan.rows:
                if row.columns:
                    found[row.defended].append(row)
    return found


def describe(
    store: Store, manifest: Manifest, model: int, rows: list[RowPlan], earlier: list[tuple[str, RowPlan]]
) -> list[str]:
    """A line for each cause, naming its rows."""
    labels = [named.label for named in manifest.experiment.defenses]
    affected: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        label = labels[row.defense]
        before = _predecessor(row, label, labels, earlier)
        if before and (causes := _causes(store, row, before)):
            affected["; ".join(causes)].append(label)
    name = manifest.experiment.models[model].shown
    return [f"Computing {name} / {', '.join(dict.fromkeys(rows))} afresh: {cause}." for cause, rows in affected.items()]


def _predecessor(row: RowPlan, label: str, labels: list[str], earlier: list[tuple[str, RowPlan]]) -> RowPlan | None:
    """The row that a user would take this one for: the same defence, else the one whose place it took."""
    same = [other for name, other in earlier if name == label]
    kind = label.partition("@")[0]
    replaced = [other for name, other in earlier if name not in labels and name.partition("@")[0] == kind]
    candidates = same or replaced
    return next((other for other in candidates if other.threat == row.threat), candidates[0] if candidates else None)


def _causes(store: Store, row: RowPlan, before: RowPlan) -> list[str]:
    new = [
        name
        for name, cells in row.columns.items()
        if name in before.columns and cells[-1].key != before.columns[name][-1].key
        if not store.cell(cells[-1].key).spans()
    ]
    if not new or row.ingredients is None or row.conditions is None:
        return []
    if row.conditions.remembers and not (before.conditions and before.conditions.remembers):
        return [REMEMBERS]
    if before.ingredients is None or before.conditions is None:
        if row.conditions.replayable:
            return [JUDGED_IN_PLACE]
        if CLEAN not in new and before.threat == row.threat:
            return [f"{', '.join(new)} has changed since the release that stored it, or its settings have"]
        return ["the results that an earlier release stored can't be shown to hold for it today"]
    causes = row.conditions.changes_since(before.conditions) if row.defended == before.defended else []
    if row.defended != before.defended and row.conditions.seed != before.conditions.seed:
        causes.append("the seed changed")
    elif row.defended != before.defended:
        causes.append(
            row.ingredients.change_since(before.ingredients)
            or "its outputs on the probe images changed, so something that it reads or holds has"
        )
    for name in new:
        if [cell.identity for cell in row.columns[name]] != [cell.identity for cell in before.columns[name]]:
            causes.append(f"the attack {name} changed, or a file that it reads, or it was named in --redo")
    return causes or [f"the results that {', '.join(new)} builds on have changed"]
