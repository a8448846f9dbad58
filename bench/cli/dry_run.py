"""What `run` would do. Downloads, trains, fits and writes nothing."""

from pathlib import Path
from typing import NamedTuple

import torch

from bench.config.experiment import DEMO_MODEL, Experiment, ModelSpec
from bench.config.plugins import Plugins
from bench.data import sources
from bench.evaluation.timing import stopwatch
from bench.execution import validation
from bench.execution.planning import forecast
from bench.execution.planning.planner import Planner
from bench.execution.run import Run
from bench.machine import devices
from bench.models import loading
from bench.models.loaders import demo
from bench.store import status
from bench.store.plan import ModelPlan, RowPlan
from bench.store.redo import Redo
from bench.store.store import Store

CIFAR_TEST_IMAGES = 10_000
TEST_IMAGES = {"digits": sources.DIGITS_TEST_IMAGES, "imagenet": 5_000}


class _Estimate(NamedTuple):
    text: str
    seconds: float


def describe(run: Run, redo: Redo = Redo()) -> str:
    run.manifest.experiment = run.plugins.add_controls()
    experiment = run.experiment
    runtime = run.runtime
    forward, backward = _passes_per_survivor(run.plugins)
    sizes = len(experiment.models), len(run.plugins.defenses), len(experiment.threats)
    lines = [
        "Plan: {} model(s) x {} defence(s) x {} threat model(s)".format(*sizes),
        "Attacks: " + (", ".join(named.label for named in experiment.attacks) or "none"),
        f"An image that resists them all costs about {forward:,.0f} forward and {backward:,.0f} backward passes.",
    ]
    seconds = 0.0
    with devices.arithmetic():
        for model, spec in enumerate(experiment.models):
            missing = _missing(experiment, spec)
            lines += ["", f"{spec.shown} on {spec.dataset}", *(f"  {line}" for line in missing)]
            passes = forward + forecast.BACKWARD_COST * backward
            for estimate in _estimate_rows(run, model, bool(missing), passes, redo):
                lines.append(f"  {estimate.text}")
                seconds += estimate.seconds
    if experiment.seeds:
        lines += ["", f"That is for seed {experiment.seed}. The total takes {len(experiment.seeds)} times as much."]
        seconds *= len(experiment.seeds)
    hardware = devices.describe(runtime.device, 1)
    lines += ["", f"Expected cost: about {status.duration(seconds)} on {hardware}, and the time to fit."]
    lines.append("A row that is not yet fitted is costed as the undefended model, with every image resisting.")
    return "\n".join(lines) + "\n"


def _passes_per_survivor(plugins: Plugins) -> tuple[float, float]:
    costs = {stage.identity: stage.declared.cost for attack in plugins.attacks for stage in attack.stages}.values()
    return 1 + sum(forward for forward, _ in costs), sum(backward for _, backward in costs)


def _estimate_rows(run: Run, model: int, missing: bool, passes: float, redo: Redo) -> list[_Estimate]:
    experiment = run.experiment
    planner = None
    if missing:
        default = TEST_IMAGES.get(experiment.models[model].dataset, CIFAR_TEST_IMAGES)
        n = experiment.n or default
        plan = ModelPlan.blank(experiment)
    else:
        facts = validation.check_model(run, model)
        # Enough to plan this model by. The others may not be downloaded yet.
        run.manifest.models = [facts] * len(experiment.models)
        planner = Planner(run, model, dry=True)
        n = facts.n
        plan = planner.recall()
    per_pass = None if all(row.columns for row in plan.rows) and not redo else _seconds_per_pass(run, model, missing)
    guess = None if per_pass is None else n * per_pass * passes
    estimates = []
    for row in plan.rows:
        named = experiment.defenses[row.defense]
        if redo.attacks or redo.defenses & {named.label, experiment.defenses[0].label}:
            row.columns = {}
        text, seconds = _estimate_row(run.store, row, n, guess)
        if row.columns and planner and not planner.is_confirmed(row):
            text += ", if its fit still comes out the same"
        estimates.append(_Estimate(f"{named.shown}, {row.threat.norm} {row.threat.eps}, n = {n:,}: {text}", seconds))
    return estimates


def _missing(experiment: Experiment, spec: ModelSpec) -> list[str]:
    entry = loading.zoo_entry(spec, experiment)
    files = [path for path in (entry.files if entry else ()) if not path.exists()]
    data = sources.missing_download(spec.dataset, spec.data, Path(experiment.folder))
    lines = [f"to download: {path}" for path in [*files, *filter(None, [data])]]
    if entry and not entry.files:
        lines.append("to download unless timm has it cached: its weights")
    if spec.source == DEMO_MODEL and not demo.checkpoint().exists():
        lines.append(f"to train: {demo.checkpoint()}")
    return lines


def _estimate_row(store: Store, row: RowPlan, n: int, guess: float | None) -> _Estimate:
    if row.skipped:
        return _Estimate(f"left out, as {row.skipped}", 0)
    if not row.columns:
        return _Estimate(
            "nothing cached; " + ("cost unknown" if guess is None else f"about {status.duration(guess)}"), guess or 0
        )
    missing = store.missing_images(row, n)
    if not any(missing.values()):
        return _Estimate("all cached", 0)
    cached = 1 - sum(missing.values()) / (len(missing) * n)
    seconds = sum(cell.expected_seconds * missing[cell.key] for cell in row.cells())
    if not cached:
        return _Estimate(f"nothing cached; about {status.duration(seconds)}", seconds)
    left = ", ".join(name for name, stages in row.columns.items() if any(missing[cell.key] for cell in stages))
    return _Estimate(
        f"fit and {cached:.0%} of the results cached; to run: {left}; about {status.duration(seconds)}", seconds
    )


def _seconds_per_pass(run: Run, model: int, missing: bool) -> float | None:
    """A zoo architecture costs the same with random weights."""
    if not missing:
        return stopwatch.seconds_per_image(run.loader[model].network, run.loader[model].probe)
    entry = loading.zoo_entry(run.experiment.models[model], run.experiment)
    if entry is None or not entry.files:
        return None
    device = run.runtime.device
    side = 224 if entry.dataset == "imagenet" else 32
    return stopwatch.seconds_per_image(
        entry.architecture().eval().to(device), torch.rand(2, 3, side, side, device=device)
    )
