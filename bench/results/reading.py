"""Reads an experiment from the store into the rows that reports are made from. No torch."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.config import baselines
from bench.machine.files import write_atomically
from bench.results import accuracy, all_norms, certificates, corruptions, curve, pictures, poisoning, row_keys, timing
from bench.results.stored import Pair, Stored
from bench.store.cell_folder import Span
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store
from reports.rows import Row


def load(
    store: Store, manifest: Manifest, with_pictures: bool = False, plans: Sequence[ModelPlan | None] | None = None
) -> list[Row]:
    """Every model's rows. `plans` are the stored ones by default."""
    numbered = enumerate(store.plans(manifest) if plans is None else plans)
    return [row for model, plan in numbered for _, row in of_model(store, manifest, model, plan, with_pictures)]


def of_model(
    store: Store,
    manifest: Manifest,
    model: int,
    plan: ModelPlan | None,
    with_pictures: bool = False,
    span: Span | None = None,
) -> list[Pair]:
    """What is missing or damaged reads as unfinished. `span` is some whole blocks, in place of all the images."""
    plan = plan or ModelPlan.blank(manifest.experiment)
    span = span or (0, manifest.models[model].n)
    pairs = [(planned, _empty_row(manifest, model, plan, planned, span[1] - span[0])) for planned in plan.rows]
    stored = Stored(store, manifest, model, plan, [pair for pair in pairs if not pair[0].skipped], span)
    for kind in (accuracy, certificates, curve, all_norms, corruptions, poisoning, timing):
        kind.add_to(stored)
    if with_pictures:
        pictures.add_to(stored)
    return pairs


def report_files(
    store: Store, manifest: Manifest | None, rows: list[Row], columns: Sequence[str] | None = None
) -> dict[str, bytes]:
    """The page, its plots and the tables, by file name. With no manifest, the rows are those of the whole folder."""
    from reports.render import page  # Matplotlib takes a second to import

    if manifest:
        return page.bundle(rows, _provenance(store, manifest), columns)
    lines = {seeds[0].command_id: _provenance(store, seeds[0]) for seeds in store.commands()}
    return page.bundle(
        rows, {name: "; ".join(f"{k}: {v}" for k, v in each.items()) for name, each in lines.items()}, columns
    )


def save_report(files: dict[str, bytes], folder: Path) -> Path:
    """Returns the page's path."""
    from reports.render import page

    for name in page.OPTIONAL_FILES - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return folder / page.PAGE


def _provenance(store: Store, manifest: Manifest) -> dict[str, object]:
    experiment = manifest.experiment
    versions = next((plan.versions for plan in store.plans(manifest) if plan), {})
    return {
        "experiment": manifest.command_id,
        **({"command": shlex.join(manifest.command)} if manifest.command else {}),
        "started": str(np.datetime64(int(manifest.started), "s")) + " UTC",
        "attacks": ", ".join(named.label for named in experiment.attacks) or "none",
        "training images for fits": experiment.train_n or "all",
        "seed": ", ".join(map(str, experiment.seeds or [experiment.seed])),
        "search precision": experiment.precision,
        **versions,
        **{
            f"{spec.dataset} / {spec.label}": f"weights {facts.weights[:12]}, {experiment.split} data {facts.data[:12]}"
            for spec, facts in zip(experiment.models, manifest.models, strict=True)
        },
    }


def _empty_row(manifest: Manifest, model: int, plan: ModelPlan, planned: RowPlan, n: int) -> Row:
    experiment = manifest.experiment
    facts = manifest.models[model]
    traits = planned.traits
    spec = experiment.models[model]
    defense = experiment.defenses[planned.defense]
    row = Row(
        id=row_keys.id_of(manifest, model, plan, planned),
        identity=row_keys.key_of_row(manifest, model, plan, planned)._replace(n=n),
        dataset=spec.dataset,
        model=spec.label,
        model_title=spec.title,
        defense=defense.label,
        title=defense.title,
        norm=planned.threat.norm,
        eps=planned.threat.eps,
        radius=planned.threat.radius,
        n=n,
        planned_n=facts.n if n < facts.n else None,
        classes=facts.classes,
        seed=experiment.seed,
        split=experiment.split,
        baseline=experiment.baseline,
        fitted_on=experiment.train_n,
        precision="tf32" if any(cell.tf32_convolutions for cell in planned.cells()) else experiment.nominal_precision,
        standard_precision=experiment.precision == "auto",
        from_zoo=manifest.has_published_figures(model),
        params=planned.params,
        fitted=planned.fitted,
        flags=[*traits.flags, "skewed-sample"] if traits.starts_skewed and n < facts.n else list(traits.flags),
        versions=plan.versions,
        skipped=planned.skipped,
        attacker=experiment.attacker,
        class_names=plan.class_names,
    )
    if (place := baselines.detector_of(defense)) is not None:
        row.control_for = experiment.defenses[place].label
    if planned.classifier:
        row.seconds["fit"] = planned.fit_seconds
        row.passes_per_prediction = {"forward": traits.forward_passes, "backward": traits.backward_passes}
    return row
