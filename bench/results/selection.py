"""The rows of one command or of many, with all that decides which may be compared. No torch."""

from collections import defaultdict
from collections.abc import Sequence

from bench.config import baselines, registry
from bench.config.experiment import Named
from bench.config.hashing.keys import key_of
from bench.results import reading
from bench.store import status
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan
from bench.store.store import Store
from reports.key import RowKey
from reports.rows import BASELINE, BLOCK, Row

Plans = Sequence[ModelPlan | None]
Tried = dict[object, set[str]]


def load(
    store: Store,
    commands: Sequence[Sequence[Manifest]],
    baseline: str | None = None,
    with_pictures: bool = False,
    plans: Sequence[Plans] | None = None,
    tried: Tried | None = None,
    everything: bool = False,
    so_far: bool = False,
) -> list[Row]:
    """`commands` are oldest first, each with its seeds. Of two versions of a row, the later one stands.

    `plans` are for the seeds of a single command, in place of the stored ones.
    With `everything`, a row whose fit has failed also shows the results that it had before.
    With `so_far`, a command's rows stand for the images that they have all finished, or else for the first block.
    """
    tried = values_tried(store) if tried is None else tried
    if baseline is not None:
        baseline = baselines.find(baseline, [named for seeds in commands for named in seeds[0].experiment.defenses])
    rows = []
    for seeds in commands:
        latest = plans or [store.plans(each) for each in seeds]
        limit = max(BLOCK, status.finished_images(store, seeds, latest)) if so_far else None
        if everything and any(plan and plan.last_results for own in latest for plan in own):
            earlier = [[plan and plan.before_failures() for plan in own] for own in latest]
            rows += _rows_of(store, seeds, with_pictures, earlier, tried, limit)
        rows += _rows_of(store, seeds, with_pictures, latest, tried, limit)
    if baseline is not None or len(commands) > 1:
        for row in rows:
            row.baseline = baseline or BASELINE
    _give_latest_names(rows, commands)
    return _latest_versions(rows)


def values_tried(store: Store) -> Tried:
    """By model, images, threat and kind of defence: each set of parameters that was attacked there."""
    tried: Tried = defaultdict(set)
    for manifest in store.whole_manifests():
        for model in range(len(manifest.models) if manifest.experiment.attacks else 0):
            for threat in manifest.experiment.threats:
                for named in (each for each in manifest.experiment.defenses if baselines.detector_of(each) is None):
                    tried[_trial(manifest, model, threat.norm, threat.radius, named)].add(named.label)
    return tried


def _trial(manifest: Manifest, model: int, norm: str, radius: float, named: Named) -> object:
    facts = manifest.models[model]
    split = manifest.experiment.split
    kind = tuple(registry.split(source)[0].rpartition("/")[2] for source in named.parts or [named.source])
    # Validation sets of different sizes begin with the same images.
    images = facts.data if split == "test" else manifest.experiment.models[model].dataset
    return facts.tensors or facts.weights, split, images, norm, radius, kind


def _rows_of(
    store: Store,
    seeds: Sequence[Manifest],
    with_pictures: bool,
    plans: Sequence[Plans],
    tried: Tried,
    limit: int | None,
) -> list[Row]:
    rows = []
    experiment = seeds[0].experiment
    attacks = "+".join(sorted(named.label for named in experiment.attacks)) or "none"
    attacks += "".join(f" and {name}" for name in ("curve", "corruptions") if getattr(experiment, name))
    for manifest, own in zip(seeds, plans, strict=True):
        for model, plan in enumerate(own):
            span = (0, min(limit, manifest.models[model].n)) if limit else None
            for planned, row in reading.of_model(store, manifest, model, plan, with_pictures, span):
                named = manifest.experiment.defenses[planned.defense]
                row.other_values = frozenset(tried.get(_trial(manifest, model, row.norm, row.radius, named), ()))
                rows.append(row)
    # A seed that has failed, or has yet to start, still belongs with the command's others.
    behaviours = {row.key.model: row.key.behaviour for row in rows if row.key.behaviour}
    recipes = {_unfitted(row.key): row.key.recipe for row in rows if row.key.recipe}
    for row in rows:
        key = row.key._replace(behaviour=behaviours.get(row.key.model, ""), recipe=recipes.get(_unfitted(row.key), ""))
        row.identity = key
        row.setting = (
            ("data", key.data[:6]),
            ("model", key_of(key.model, key.behaviour)[:6]),
            ("attacks", attacks),
            ("attack code", key.attacks[:6]),
            ("precision", key.precision),
        )
    return rows


def _unfitted(key: RowKey) -> RowKey:
    return key.line._replace(behaviour="", recipe="")


def _latest_versions(rows: list[Row]) -> list[Row]:
    """A defence that was changed, and run again under the same name and seed, replaces its earlier self.

    A row with no results hides nothing: one that failed stands beside the other, and one that never began is dropped.
    """
    shown: dict[tuple[RowKey, bool], Row] = {}
    measured = set()
    for row in rows:
        slot = row.key._replace(defense=row.defense, recipe=str(row.fitted_on))
        unprobed = slot._replace(behaviour="")
        for outdated in (slot, unprobed):
            shown.pop((outdated, False), None)
        if row.predictions or not row.pending or unprobed not in measured:
            shown[slot, bool(row.predictions)] = row
        if row.predictions:
            measured.add(unprobed)
    return list({row.key: row for row in shown.values()}.values())


def _give_latest_names(rows: list[Row], commands: Sequence[Sequence[Manifest]]) -> None:
    """A group goes by its latest names, and a label that any of the commands gave serves in all."""
    experiments = [seeds[0].experiment for seeds in commands]
    latest = {row.key.group: row for row in rows}
    defenses = {named.label: named.title for each in experiments for named in each.defenses if named.title}
    models = {(spec.dataset, spec.label): spec.title for each in experiments for spec in each.models if spec.title}
    for row in rows:
        for name in ("dataset", "model", "eps", "setting", "from_zoo"):
            setattr(row, name, getattr(latest[row.key.group], name))
        row.title, row.model_title = defenses.get(row.defense), models.get((row.dataset, row.model))
