"""Reads one experiment's cells from the store into Results."""

import numpy as np

from bench.config import baselines
from bench.config.experiment import Experiment
from bench.results import accuracy, all_norms, certificates, corruptions, curve, pictures, poisoning, row_keys, timing
from bench.results.stored import Pair, StoredModel
from bench.store.cell_folder import Span
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store
from reports.analysis import summary
from reports.comparison import Comparison
from reports.result import Audit, Names, Result, Setup


def load(store: Store, manifest: Manifest) -> list[Result]:
    """The analysed results of one experiment by itself. `selection.load` also counts other seeds and other runs."""
    results = []
    for model_index, plan in enumerate(store.plans(manifest)):
        results += [result for _, result in of_model(store, manifest, model_index, plan)]
    summary.analyse(results)
    return results


def of_model(
    store: Store,
    manifest: Manifest,
    model_index: int,
    plan: ModelPlan | None,
    with_pictures: bool = False,
    span: Span | None = None,
) -> list[Pair]:
    """Each row of one model's plan with its result, not yet analysed. What is missing or damaged reads as unfinished.

    Args:
        store: The results folder.
        manifest: The experiment.
        model_index: Which of its models to read.
        plan: That model's plan, or None if it has none yet.
        with_pictures: Whether to read the examples and spectra for the HTML page too.
        span: The whole blocks of images that the results stand for. By default, all the images.
    """
    plan = plan or ModelPlan.blank(manifest.experiment)
    start, stop = span or (0, manifest.models[model_index].n)
    pairs = [(planned, _empty_result(manifest, model_index, plan, planned, stop - start)) for planned in plan.rows]
    applicable = [(planned, result) for planned, result in pairs if not planned.skipped]
    stored = StoredModel(store, manifest, model_index, plan, applicable, (start, stop))
    accuracy.add_accuracy(stored)
    # These build on the accuracy. Their order is that of their columns in a table.
    certificates.add_certificates(stored)
    curve.add_curves(stored)
    all_norms.add_all_norms(stored)
    corruptions.add_corruptions(stored)
    poisoning.add_poisoning(stored)
    timing.add_timing(stored)
    if with_pictures:
        pictures.add_pictures(stored)
    return pairs


def _empty_result(manifest: Manifest, model_index: int, plan: ModelPlan, planned: RowPlan, n: int) -> Result:
    """A row's result on `n` images with all that the manifest and the plan say, and nothing yet from its cells."""
    experiment = manifest.experiment
    spec = experiment.models[model_index]
    defense = experiment.defenses[planned.defense]
    traits = planned.traits
    result = Result(
        id=row_keys.id_of(manifest, model_index, plan, planned),
        key=row_keys.key_of_row(manifest, model_index, plan, planned)._replace(n=n),
        setup=_setup_of(manifest, model_index, plan, planned, n),
        names=Names(defense=defense.title or defense.label, model=spec.title or spec.label, classes=plan.class_names),
        audit=Audit(enabled=experiment.audit != "off", attacked=np.zeros(n, bool)),
        comparison=Comparison(baseline=experiment.baseline),
        skipped=planned.skipped,
        observed_flags=list(traits.flags),
    )
    if traits.starts_skewed and result.setup.planned_n:
        result.observed_flags.append("skewed-sample")
    detector_index = baselines.detector_of(defense)
    if detector_index is not None:
        result.comparison.control_for = experiment.defenses[detector_index].label
    if planned.classifier:  # it has been fitted and probed
        result.cost.seconds["fit"] = planned.fit_seconds
        result.cost.passes_per_prediction = {"forward": traits.forward_passes, "backward": traits.backward_passes}
    return result


def _setup_of(manifest: Manifest, model_index: int, plan: ModelPlan, planned: RowPlan, n: int) -> Setup:
    """What was run for one row, for a result that stands for `n` of its model's test images."""
    experiment = manifest.experiment
    facts = manifest.models[model_index]
    spec = experiment.models[model_index]
    searches_in_tf32 = any(cell.tf32_convolutions for cell in planned.cells())
    return Setup(
        dataset=spec.dataset,
        model=spec.label,
        defense=experiment.defenses[planned.defense].label,
        norm=planned.threat.norm,
        eps=planned.threat.eps,
        radius=planned.threat.radius,
        n=n,
        classes=facts.classes,
        attacks=_describe_attacks(experiment),
        planned_n=facts.n if n < facts.n else None,
        seed=experiment.seed,
        split=experiment.split,
        tries=experiment.attacker.get("tries"),
        poison=experiment.attacker.get("poison"),
        params=planned.params,
        fitted=planned.fitted,
        train_n=experiment.train_n,
        precision="tf32" if searches_in_tf32 else experiment.nominal_precision,
        standard_precision=experiment.precision == "auto",
        from_zoo=manifest.has_published_figures(model_index),
        versions=plan.versions,
    )


def _describe_attacks(experiment: Experiment) -> str:
    """An experiment's named attacks in words, with what else it measures, such as "fast+transfer and curve"."""
    text = "+".join(sorted(attack.label for attack in experiment.attacks)) or "none"
    if experiment.curve:
        text += " and curve"
    if experiment.corruptions:
        text += " and corruptions"
    return text
