"""What tells one row from another."""

from collections.abc import Sequence

from bench.config.hashing.keys import key_of
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan, RowPlan
from reports.key import RowKey
from reports.rows import BASELINE


def key_of_row(manifest: Manifest, model: int, plan: ModelPlan, planned: RowPlan) -> RowKey:
    experiment = manifest.experiment
    facts = manifest.models[model]
    key = planned.key
    batches = key.batch_size, key.judged_in_place
    return RowKey(
        data=facts.data,
        split=experiment.split,
        n=facts.n,
        model=_numbered([key_of(each.weights, each.data) for each in manifest.models], model),
        behaviour=plan.baseline.key.across_seeds,
        norm=planned.threat.norm,
        radius=planned.threat.radius,
        attacks=key_of(sorted(manifest.attacks), *experiment.attacker.items(), *_further(manifest, model)),
        precision=experiment.nominal_precision,
        defense=_numbered(manifest.defenses, planned.defense),
        recipe=key.across_seeds and key_of(key.across_seeds, batches),
        seed=experiment.seed,
    )


def id_of(manifest: Manifest, model: int, plan: ModelPlan, planned: RowPlan) -> str:
    """JSON's `id`: the row as it was named, with the very cells that it shows. Programs keep it, so it can't change."""
    experiment = manifest.experiment
    spec = manifest.experiment.models[model]
    keys = {name: [cell.key for cell in cells] for name, cells in planned.columns.items()}
    smaller = [other.columns for other in plan.rows if other.leads_up_to(planned)]
    return key_of(
        spec.label,
        spec.dataset,
        experiment.defenses[planned.defense].label,
        planned.threat.eps,
        planned.threat.norm,
        manifest.models[model].n,
        keys,
        {name: [columns[name][-1].key for columns in smaller if name in columns] for name in planned.inherited},
        *([] if experiment.baseline == BASELINE else [experiment.baseline]),
        *([experiment.seed] if experiment.seed and len(keys) < 2 else []),  # no attack's key holds it
        *experiment.attacker.items(),
        *_further(manifest, model),
    )


def _further(manifest: Manifest, model: int) -> list[object]:
    """What else the run measured."""
    return list(filter(None, [manifest.experiment.curve, manifest.models[model].inputs]))


def _numbered(identities: Sequence[str], place: int) -> str:
    """A command that names the same thing in two ways gets a row for each."""
    earlier = identities[:place].count(identities[place])
    return f"{identities[place]}-{earlier}" if earlier else identities[place]
