"""The rows of one command or of many, with all that decides which may be compared. No torch."""

from collections import defaultdict
from collections.abc import Sequence

from bench.experiment import baselines, registry
from bench.experiment.config import Named
from bench.experiment.identity.keys import key_of
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan
from bench.store.store import Store
from bench.views import results
from reports.rows import BASELINE, Row

Plans = Sequence[ModelPlan | None]
Tried = dict[object, set[str]]


def load(
    store: Store,
    commands: Sequence[Sequence[Manifest]],
    baseline: str | None = None,
    with_pictures: bool = False,
    plans: Sequence[Plans] | None = None,
    tried: Tried | None = None,
) -> list[Row]:
    """`commands` are oldest first, each with its seeds. Of two versions of a row, the later one stands.

    `plans` are for the seeds of a single command, in place of the stored ones.
    """
    tried = values_tried(store) if tried is None else tried
    if baseline is not None:
        baseline = baselines.find(baseline, [named for seeds in commands for named in seeds[0].experiment.defenses])
    rows: dict[object, Row] = {}
    for seeds in commands:
        for row in _rows_of(store, seeds, with_pictures, plans or [store.plans(each) for each in seeds], tried):
            if baseline is not None or len(commands) > 1:
                row.baseline = baseline or BASELINE
            key = row.comparable, row.defense, row.seed
            if row.pending and key in rows and not rows[key].pending and not row.predictions:
                continue  # a run that was stopped before it began hides nothing
            rows[key] = row
    return _with_latest_titles(list(rows.values()), commands)


def values_tried(store: Store) -> Tried:
    """By model, images, threat and kind of defence: each set of parameters that was attacked there."""
    tried: Tried = defaultdict(set)
    for manifest in store.whole_manifests():
        for model in range(len(manifest.models) if manifest.experiment.attacks else 0):
            for threat in manifest.experiment.threats:
                for named in manifest.experiment.defenses:
                    tried[_trial(manifest, model, threat.norm, threat.radius, named)].add(named.label)
    return tried


def _trial(manifest: Manifest, model: int, norm: str, radius: float, named: Named) -> object:
    facts, split = manifest.models[model], manifest.experiment.split
    kind = tuple(registry.split(source)[0].rpartition("/")[2] for source in named.parts or [named.source])
    # Validation sets of different sizes begin with the same images.
    images = facts.data if split == "test" else manifest.experiment.models[model].dataset
    return facts.tensors or facts.weights, split, images, norm, radius, kind


def _rows_of(
    store: Store, seeds: Sequence[Manifest], with_pictures: bool, plans: Sequence[Plans], tried: Tried
) -> list[Row]:
    found = []
    settings = [_setting(seeds[0], model, [each[model] for each in plans]) for model in range(len(seeds[0].models))]
    for manifest, own in zip(seeds, plans, strict=True):
        rows, defenses = results.load(store, manifest, with_pictures, own), manifest.experiment.defenses
        for place, row in enumerate(rows):
            model, named = place // (len(rows) // len(settings)), defenses[place % len(defenses)]
            row.setting = settings[model]
            if manifest.format > 1:  # a released report stays as it was
                row.other_values = frozenset(tried.get(_trial(manifest, model, row.norm, row.radius, named), ()))
        found += rows
    return found


def _setting(manifest: Manifest, model: int, plans: Plans) -> tuple[tuple[str, str], ...]:
    facts, experiment = manifest.models[model], manifest.experiment
    # What the model does too, as no hash sees everything. Format 1 has no record of that.
    behaviour = next((plan.baseline.defended for plan in plans if plan and plan.baseline.defended), "")
    return (
        ("data", facts.data[:6]),
        ("model", key_of(facts.weights, behaviour if manifest.format > 1 else "", facts.data)[:6]),
        ("attacks", "+".join(sorted(named.label for named in experiment.attacks)) or "none"),
        ("attack code", key_of(sorted(manifest.attacks))[:6]),
        ("precision", experiment.nominal_precision),
    )


def _with_latest_titles(rows: list[Row], commands: Sequence[Sequence[Manifest]]) -> list[Row]:
    """A label that any of the commands gave serves in all."""
    experiments = [seeds[0].experiment for seeds in commands]
    defenses = {named.label: named.title for each in experiments for named in each.defenses if named.title}
    models = {(spec.dataset, spec.label): spec.title for each in experiments for spec in each.models if spec.title}
    for row in rows:
        row.title, row.model_title = defenses.get(row.defense), models.get((row.dataset, row.model))
    return rows
