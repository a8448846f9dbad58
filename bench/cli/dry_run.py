"""`run --dry-run`: what `run` would do. It downloads, trains, fits and writes nothing."""

from pathlib import Path
from typing import NamedTuple

import torch

from bench.config.experiment import Experiment, ModelSpec
from bench.config.plugins import Plugins
from bench.data import sources
from bench.evaluation.timing import stopwatch
from bench.execution import validation
from bench.execution.planning import forecast
from bench.execution.planning.planner import Planner
from bench.execution.run import Run
from bench.machine import devices
from bench.models import loading
from bench.store.plan import ModelPlan, RowPlan
from bench.store.redo import Redo
from bench.store.status import duration
from bench.store.store import Store

TEST_SET_SIZES = {"digits": sources.DIGITS_TEST_IMAGES, "imagenet": 5_000}
"""For a model whose weights or data aren't here yet. Any other test set is taken to be as large as CIFAR's."""
CIFAR_TEST_SET_SIZE = 10_000


class _Estimate(NamedTuple):
    """What is left to do for one row: in words, and as an expected time."""

    text: str
    seconds: float
    is_known: bool = True
    """False where `seconds` is only the undefended model's time, or 0."""


def plan_and_describe(run: Run, redo: Redo) -> str:
    """The text that `run --dry-run` prints: the plan, the downloads, the results already cached and the expected time.

    `run` comes unvalidated, as validation would download its models. Its settings (`manifest`) are changed here. A
    defence counts as not cached if the user wants it, the undefended model or any attack measured again (`redo`).
    """
    # A real run adds a plain confidence threshold to compare each detector with, so the estimate must too.
    run.manifest.experiment = run.plugins.add_controls()
    experiment = run.experiment
    forward, backward = _passes_per_robust_image(run.plugins)
    passes_per_image = forward + forecast.BACKWARD_COST * backward  # counted in forward passes
    attacks = ", ".join(named.label for named in experiment.attacks)
    lines = [
        f"Plan: {len(experiment.models)} model(s) x {len(run.plugins.defenses)} defence(s) x "
        f"{len(experiment.threats)} threat model(s)",
        f"Attacks: {attacks or 'none'}",
        f"An image that resists them all costs about {forward:,.0f} forward and {backward:,.0f} backward passes.",
    ]
    seconds = 0.0
    unknown_rows = 0
    with devices.arithmetic():  # the float32 settings of a real run, for timing the models
        for model_index, spec in enumerate(experiment.models):
            missing = _missing_files(experiment, spec)
            if missing:
                estimates = _estimate_missing_model(run, spec, passes_per_image)
            else:
                estimates = _estimate_available_model(run, model_index, passes_per_image, redo)
            lines += ["", f"{spec.shown} on {spec.dataset}"]
            lines += [f"  {line}" for line in missing]
            lines += [f"  {estimate.text}" for estimate in estimates]
            seconds += sum(estimate.seconds for estimate in estimates)
            unknown_rows += sum(not estimate.is_known for estimate in estimates)
    if experiment.seeds:  # only if several seeds were given
        lines += ["", f"That is for seed {experiment.seed}. The total takes {len(experiment.seeds)} times as much."]
        seconds *= len(experiment.seeds)
    # The seconds are those of one GPU, or of one core of a CPU.
    hardware = devices.describe(run.runtime.device, threads=1)
    total = f"about {duration(seconds)} on {hardware}"
    if unknown_rows:
        lines += [
            "",
            f"Expected cost: unknown, as {unknown_rows} row(s) can't be timed before a run loads and fits them.",
        ]
        lines.append(f"If no defence were slower than its model and every image resisted, it would be {total}.")
    else:
        lines += ["", f"Expected cost: {total}, and the audit of any gain."]
    return "\n".join(lines) + "\n"


def _passes_per_robust_image(plugins: Plugins) -> tuple[float, float]:
    """The forward and backward passes that an image costs if it resists every attack, so that none stops early.

    The figures are those that the attacks declare. A dry run estimates its time from them.
    """
    # An attack is a sequence of stages, as AutoAttack is. A stage that several attacks share runs once.
    costs = {stage.identity: stage.declared.cost for attack in plugins.attacks for stage in attack.stages}
    clean_pass = 1
    forward_passes = clean_pass + sum(forward for forward, _ in costs.values())
    backward_passes = sum(backward for _, backward in costs.values())
    return forward_passes, backward_passes


def _missing_files(experiment: Experiment, spec: ModelSpec) -> list[str]:
    """A dry run's lines on what must be downloaded before the model `spec` can be evaluated.

    With none, the model can be loaded at once.
    """
    zoo_entry = loading.zoo_entry(spec, experiment)  # None unless it is a RobustBench model
    weight_files = zoo_entry.files if zoo_entry else ()
    lines = [f"to download: {path}" for path in weight_files if not path.exists()]
    if data := sources.missing_download(spec.dataset, spec.data, Path(experiment.folder)):
        lines.append(f"to download: {data}")
    if zoo_entry and not zoo_entry.files:  # RobustBench gets this one's weights through timm
        lines.append("to download unless timm has it cached: its weights")
    return lines


def _estimate_missing_model(run: Run, spec: ModelSpec, passes_per_image: float) -> list[_Estimate]:
    """A dry run's time estimate for each defence and eps on a model whose weights or data aren't here yet.

    The model can't be loaded to look for cached results, so every image is taken to cost `passes_per_image` forward
    passes of the undefended model.
    """
    experiment = run.experiment
    n = experiment.n or TEST_SET_SIZES.get(spec.dataset, CIFAR_TEST_SET_SIZE)  # without --n, the whole test set
    seconds_per_pass = _time_zoo_architecture(run, spec)
    seconds = None if seconds_per_pass is None else n * seconds_per_pass * passes_per_image
    rows = ModelPlan.blank(experiment).rows  # one for each defence and eps
    return [_with_row_name(_untimed(row, seconds), experiment, row, n) for row in rows]


def _time_zoo_architecture(run: Run, spec: ModelSpec) -> float | None:
    """The seconds of one image's forward pass through a RobustBench model, for a dry run's time estimate.

    It is timed with random weights, which cost the same as the real ones and need no download. None for any model
    outside RobustBench's zoo, and for one whose weights come through timm.
    """
    zoo_entry = loading.zoo_entry(spec, run.experiment)
    if zoo_entry is None or not zoo_entry.files:
        return None
    device = run.runtime.device
    side = 224 if zoo_entry.dataset == "imagenet" else 32
    network = zoo_entry.architecture().eval().to(device)
    # The stopwatch repeats these two images to fill a large batch.
    return stopwatch.seconds_per_image(network, torch.rand(2, 3, side, side, device=device))


def _estimate_available_model(run: Run, model_index: int, passes_per_image: float, redo: Redo) -> list[_Estimate]:
    """A dry run's time estimate for each defence and eps (a row) on a model that can be loaded, less what is cached.

    Where the defence was never fitted, or `--redo` discards its results, every image is taken to cost
    `passes_per_image` forward passes of the undefended model.
    """
    experiment = run.experiment
    facts = validation.check_model(run, model_index)  # loads it, for its hashes and its image count, n
    # The other models may not be downloaded yet. This one's facts fill their places, which the planner doesn't read.
    run.manifest.models = [facts] * len(experiment.models)
    planner = Planner(run, model_index, dry=True)
    plan = planner.recall()  # the attacks to run, as far as that is known without fitting any defence

    # A row has no `columns` (its planned attacks) if its defence would have to be fitted first.
    uncached_seconds = None
    if redo or not all(row.columns for row in plan.rows):
        model_and_data = run.loader[model_index]
        seconds_per_pass = stopwatch.seconds_per_image(model_and_data.network, model_and_data.probe_images)
        uncached_seconds = facts.n * seconds_per_pass * passes_per_image

    estimates = []
    for row in plan.rows:
        if row.skipped:  # the reason why this defence can't run here
            estimate = _Estimate(f"left out, as {row.skipped}", 0)
        elif not row.columns or _is_redone(row, experiment, redo):
            estimate = _untimed(row, uncached_seconds)
        else:
            estimate = _estimate_from_store(run.store, row, facts.n)
            # A real run may fit the defence again, and reuses its results only if that gives the same model.
            if not planner.is_confirmed(row):
                estimate = estimate._replace(text=f"{estimate.text}, if its fit still comes out the same")
        estimates.append(_with_row_name(estimate, experiment, row, facts.n))
    return estimates


def _is_redone(row: RowPlan, experiment: Experiment, redo: Redo) -> bool:
    """Whether a dry run should count a row (one defence at one eps) as not cached, because `--redo` measures it again.

    It does if `--redo` names any attack, the row's defence, or the undefended model, whose results the row builds on.
    """
    own_label = experiment.defenses[row.defense].label
    undefended_label = experiment.defenses[0].label  # the first defence is always "none"
    return bool(redo.attacks) or own_label in redo.defenses or undefended_label in redo.defenses


def _untimed(row: RowPlan, undefended_seconds: float | None) -> _Estimate:
    """A dry run's estimate for a row that can't be run yet. Only its undefended model's time may be known."""
    if row.is_baseline and undefended_seconds is not None:
        return _nothing_cached(undefended_seconds)
    return _Estimate("nothing cached; cost unknown", undefended_seconds or 0, is_known=False)


def _nothing_cached(seconds: float) -> _Estimate:
    """A dry run's text and time for a defence with no stored results."""
    return _Estimate(f"nothing cached; about {duration(seconds)}", seconds)


def _estimate_from_store(store: Store, row: RowPlan, n: int) -> _Estimate:
    """A dry run's estimate for a fitted defence at one eps: the share cached, the attacks left to run, and their time.

    Each stage of an attack (a cell) costs its expected seconds for each of the first n images that it still lacks.
    """
    missing = store.missing_images(row, n)
    if not any(missing.values()):
        return _Estimate("all cached", 0)
    cached_share = 1 - sum(missing.values()) / (len(missing) * n)
    seconds = sum(cell.expected_seconds * missing[cell.key] for cell in row.cells())
    if not cached_share:
        return _nothing_cached(seconds)
    # Each of `columns` is an attack's name with its stages.
    columns_left = [name for name, cells in row.columns.items() if any(missing[cell.key] for cell in cells)]
    text = f"fit and {cached_share:.0%} of the results cached; to run: {', '.join(columns_left)}"
    return _Estimate(f"{text}; about {duration(seconds)}", seconds)


def _with_row_name(estimate: _Estimate, experiment: Experiment, row: RowPlan, n: int) -> _Estimate:
    """`estimate`, with its defence, threat model and number of images in front, as a line of the dry run's output."""
    name = f"{experiment.defenses[row.defense].shown}, {row.threat.norm} {row.threat.eps}, n = {n:,}"
    return estimate._replace(text=f"{name}: {estimate.text}")
