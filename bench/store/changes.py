"""Tells the user why rows that an earlier run stored are computed again."""

from collections import defaultdict
from typing import NamedTuple

from bench.store import upgrade
from bench.store.manifest import Manifest
from bench.store.plan import RowPlan
from bench.store.store import Store


class EarlierRow(NamedTuple):
    """A row that an earlier experiment planned, with its defence's label."""

    label: str
    plan: RowPlan


def earlier_rows(store: Store, manifest: Manifest, model_index: int) -> list[EarlierRow]:
    """The entries that earlier runs stored for what a user would call the same model, newest first.

    They are compared with today's to tell the user why something is computed again. They have the same model label and
    data split, and aren't from this command's other seeds.
    """
    experiment = manifest.experiment
    other_seeds = set(experiment.seeds) - {experiment.seed}
    found = []
    for earlier, index, row in store.planned_rows():
        settings = earlier.experiment
        is_same_model = settings.models[index].label == experiment.models[model_index].label
        if is_same_model and settings.split == experiment.split and settings.seed not in other_seeds:
            found.append(EarlierRow(settings.defenses[row.defense].label, row))
    return found


def why_recomputed(
    store: Store, manifest: Manifest, model_index: int, rows: list[RowPlan], earlier: list[EarlierRow]
) -> list[str]:
    """Lines that tell the user why some of a model's defences are computed again despite `earlier` results.

    Defences with the same cause share a line.
    """
    labels = [defense.label for defense in manifest.experiment.defenses]
    labels_by_cause: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        predecessor = _predecessor(row, labels, earlier)
        causes = _causes(store, row, predecessor) if predecessor else []
        if causes:
            labels_by_cause["; ".join(causes)].append(labels[row.defense])
    model = manifest.experiment.models[model_index].shown
    return [
        f"Computing {model} / {', '.join(dict.fromkeys(affected))} afresh: {cause}."
        for cause, affected in labels_by_cause.items()
    ]


def _predecessor(row: RowPlan, labels: list[str], earlier: list[EarlierRow]) -> RowPlan | None:
    """The earlier run's entry that a user would expect `row` to reuse, so that a miss can be explained.

    That is one with the same defence label, or else the same defence with parameters that are no longer among this
    experiment's `labels`. One at the same eps is preferred.
    """
    label = labels[row.defense]
    candidates = [other.plan for other in earlier if other.label == label]
    if not candidates:
        # A label is a name and its parameters, such as "name@steps=10".
        name = label.partition("@")[0]
        dropped = [other for other in earlier if other.label not in labels]
        candidates = [other.plan for other in dropped if other.label.partition("@")[0] == name]
    at_same_eps = [other for other in candidates if other.threat == row.threat]
    return next(iter(at_same_eps or candidates), None)


def _causes(store: Store, row: RowPlan, predecessor: RowPlan) -> list[str]:
    """Why attacks that an earlier run (`predecessor`) stored must run again for `row`, in words for the user.

    Empty if none must.
    """
    recomputed = []
    # An attack runs again if its last stage has a new key, under which nothing is stored.
    for name, cells in row.columns.items():
        has_new_key = name in predecessor.columns and cells[-1].key != predecessor.columns[name][-1].key
        if has_new_key and not store.cell(cells[-1].key).spans():
            recomputed.append(name)
    if not recomputed:
        return []
    if predecessor.superseded:  # stored in a format that can be read, but not resumed
        return [upgrade.WHY_AFRESH]
    causes = row.key.changes_since(predecessor.key)
    for name in recomputed:
        stages_now = [cell.identity for cell in row.columns[name]]
        stages_then = [cell.identity for cell in predecessor.columns[name]]
        if stages_now != stages_then:
            causes.append(f"the attack {name} changed, or a file that it reads, or it was named in --redo")
    return causes or [f"the results that {', '.join(recomputed)} builds on have changed"]
