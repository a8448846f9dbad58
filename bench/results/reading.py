"""Reads one experiment's cells from the store into Results."""

import numpy as np

from bench.config import baselines, secrets
from bench.config.experiment import Experiment
from bench.results import (
    accuracy,
    all_norms,
    breaks,
    certificates,
    corruptions,
    curve,
    pictures,
    poisoning,
    row_keys,
    timing,
)
from bench.results.stored import Pair, StoredModel
from bench.store import upgrade
from bench.store.cell_folder import Span
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store
from reports.analysis import summary
from reports.comparison import Margin
from reports.result import Audit, Names, Result, Setup


def load(store: Store, manifest: Manifest) -> list[Result]:
    """Reads one experiment's results from the store, with their counts, warning flags and verdicts filled in.

    An experiment (`manifest`) is one seed of one `run` command, and is analysed here by itself. For a report that pools
    the seeds and allows for other runs, use `selection.load`.
    """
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
    with_examples: bool = False,
    span: Span | None = None,
    baseline: str | None = None,
) -> list[Pair]:
    """Reads one model's stored results: for each defence at each eps, its entry in `plan` and its `Result`.

    They have no verdicts yet, which `summary.analyse` adds. What is missing or damaged reads as unfinished.

    Args:
        store: The results folder.
        manifest: The experiment.
        model_index: Which of the experiment's models to read.
        plan: Lists that model's defences and attacks, and where their results are stored. None if it isn't made yet.
        with_examples: Whether to read how each image was broken too, and what the HTML page draws.
        span: The range of image indices to read, in whole files of up to 500 images. By default, all the images.
        baseline: The defence to compare with. By default, the experiment's own.
    """
    plan = plan or ModelPlan.blank(manifest.experiment)
    start, stop = span or (0, manifest.models[model_index].n)
    pairs = [(planned, _empty_result(manifest, model_index, plan, planned, stop - start)) for planned in plan.rows]
    for _, result in pairs:
        result.setup.indices = manifest.models[model_index].indices[start:stop]
        result.comparison.baseline = baseline or manifest.experiment.baseline
    # A defence that doesn't apply to the model has nothing stored. Its empty result is returned for a footnote.
    applicable = [(planned, result) for planned, result in pairs if not planned.skipped]
    stored = StoredModel(store, manifest, model_index, plan, applicable, (start, stop))
    accuracy.add_accuracy(stored)
    # Each of these fills in the results of `pairs` in place. They build on the accuracy, and their order is that of
    # their columns in a table.
    certificates.add_certificates(stored)
    curve.add_curves(stored)
    all_norms.add_all_norms(stored)
    corruptions.add_corruptions(stored)
    poisoning.add_poisoning(stored)
    timing.add_timing(stored)
    if with_examples:
        breaks.add_breaks(stored)
        pictures.add_pictures(stored)
    for _, result in pairs:
        _mask_secrets(result)
    return pairs


def _mask_secrets(result: Result) -> None:
    """Masks the passwords and keys in a result's parameters and errors, as its plan may never have been stored so."""
    result.setup.params = secrets.masked(result.setup.params)
    result.skipped = secrets.masked(result.skipped)
    result.failed = secrets.masked(result.failed)
    result.audit.errors = secrets.masked(result.audit.errors)


def _empty_result(manifest: Manifest, model_index: int, plan: ModelPlan, planned: RowPlan, n: int) -> Result:
    """Starts the `Result` of one defence at one eps on `n` images, for the stored predictions to be read into.

    It has all that was known before any attack: names, settings, the time to fit the defence, and early warning flags.
    These come from the run's settings (`manifest`), the model's `plan`, and this defence's entry in that (`planned`).
    """
    experiment = manifest.experiment
    spec = experiment.models[model_index]
    defense = experiment.defenses[planned.defense]
    traits = planned.traits  # what a trial on a few images found out about the defended model
    result = Result(
        id=row_keys.id_of(manifest, model_index, plan, planned),
        key=row_keys.key_of_row(manifest, model_index, plan, planned)._replace(n=n),  # n may be below the run's
        setup=_setup_of(manifest, model_index, plan, planned, n),
        names=Names(defense=defense.title or defense.label, model=spec.title or spec.label, classes=plan.class_names),
        audit=Audit(enabled=experiment.audit != "off", attacked=np.zeros(n, bool)),
        skipped=planned.skipped,
        observed_flags=list(traits.flags),
    )
    if traits.randomized and not planned.key.tries:
        result.accuracy.is_expected = planned.key.draws is not None
        result.accuracy.draws = planned.key.draws or upgrade.MAJORITY_DRAWS
    detector_index = baselines.detector_of(defense)
    if detector_index is not None:  # this defence is the threshold on confidence that was added to test that detector
        result.comparison.control_for = experiment.defenses[detector_index].label
    if planned.classifier:  # the defended model's id, set once it has been fitted and tried on a few images
        result.cost.seconds["fit"] = planned.fit_seconds
        result.cost.passes_per_prediction = {"forward": traits.forward_passes, "backward": traits.backward_passes}
    return result


def _setup_of(manifest: Manifest, model_index: int, plan: ModelPlan, planned: RowPlan, n: int) -> Setup:
    """Gathers the settings that reports show for one result: its model, defence, threat, attacks, seed and so on.

    They come from the run's settings (`manifest`), the model's `plan`, and this defence's entry in that (`planned`).
    `n` is how many test images the result covers, which is fewer than `planned_n` in a report on part of a run.
    """
    experiment = manifest.experiment
    facts = manifest.models[model_index]  # what was found when the model and its data were loaded
    spec = experiment.models[model_index]
    # Under `--precision auto`, some attack stages (cells) use TF32 convolutions on a GPU, in an otherwise float32 run.
    searches_in_tf32 = any(cell.tf32_convolutions for cell in planned.cells())
    return Setup(
        dataset=spec.dataset,
        model=spec.label,
        defense=experiment.defenses[planned.defense].label,
        norm=planned.threat.norm,
        eps=planned.threat.eps,  # as text, such as "8/255"
        radius=planned.threat.radius,  # the same as a number
        n=n,
        classes=facts.classes,
        attacks=_describe_attacks(experiment),
        planned_n=facts.n if n < (planned.settled_at or facts.n) else None,
        margin=Margin(experiment.margin, facts.n) if experiment.margin else None,
        seed=experiment.seed,
        split=experiment.split,
        tries=experiment.attacker.get("tries"),  # how often the attacker may send each image
        poison=experiment.attacker.get("poison"),  # how many images of each batch the attacker chooses
        params=planned.params,
        fitted=planned.fitted,  # the scalars that fitting the defence gave
        train_n=experiment.train_n,
        precision="tf32" if searches_in_tf32 else experiment.nominal_precision,
        standard_precision=experiment.precision == "auto",  # as the AutoAttack library runs, so it needs no warning
        from_zoo=manifest.has_published_figures(model_index),  # whether it is RobustBench's own model
        versions=plan.versions,
    )


def _describe_attacks(experiment: Experiment) -> str:
    """The attacks that the user asked for, and any other measures, for a heading: "fast+transfer and curve"."""
    text = "+".join(sorted(attack.label for attack in experiment.attacks)) or "none"
    if experiment.curve:
        text += " and curve"
    if experiment.corruptions:
        text += " and corruptions"
    return text
