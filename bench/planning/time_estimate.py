"""Tells the user how long the work ahead will take, and what would be quicker."""

from collections.abc import Sequence

from bench.experiment.plugins import Plugins
from bench.machine import contention
from bench.measuring.accuracy import forecast
from bench.store.manifest import BLOCK, Job, Manifest
from bench.store.plan import ModelPlan, RowPlan
from bench.views.status import duration

OUT_OF_REACH_SECONDS, TRIAL_SECONDS = 4 * 3600, 3600
QUICKER = ("fast", "pgd@steps=10")
"""The strongest first."""
FEWEST_IMAGES = {"fast": 50, "pgd@steps=10": 1}


def audit_ahead(manifest: Manifest, plans: Sequence[ModelPlan | None]) -> list[float]:
    """For each row that is yet to be attacked, its audit's likely seconds."""
    experiment = manifest.experiment
    if experiment.audit == "off":
        return []
    return [
        forecast.likely_audit_seconds(row.pace, row.traits, manifest.models[model].n, experiment.audit == "all")
        for model, row in _attacked_rows(plans)
        if row.pace and not row.audit
    ]


def guessed_shares(manifest: Manifest, plans: Sequence[ModelPlan | None], jobs: Sequence[Job]) -> str:
    """What the forecast assumes of the slow defences among `jobs`."""
    ahead = {(job.model, job.defense) for job in jobs}
    guesses = {
        manifest.row_name(model, row.defense): row.pace.surviving
        for model, row in _attacked_rows(plans)
        if row.traits.slow and row.pace and not row.audit and (model, row.defense) in ahead
    }
    if len(guesses) > 1:
        share = max(guesses.values())
        return f" {len(guesses)} rows are too slow to try out: this assumes that each keeps up to {share:.0%}."
    return "".join(
        f" {name} is too slow to try out: this assumes that it keeps {share:.0%} of the images, and more take longer."
        for name, share in guesses.items()
    )


def caveats(plugins: Plugins) -> str:
    """Why the forecast may be too short."""
    text = " The machine is busy, which will make it longer." if contention.is_busy() else ""
    for attack in plugins.attacks:
        if any("cost" not in stage.declared.model_fields_set for stage in attack.stages):
            text += f" That leaves out {attack.label}, which declares no `cost`."
    return text


def quicker_command(manifest: Manifest, plans: Sequence[ModelPlan | None], plugins: Plugins, seconds: float) -> str:
    """Empty for a run that is within reach. `seconds` is its forecast."""
    rows = [(model, row) for model, row in _attacked_rows(plans) if row.pace]
    if seconds < OUT_OF_REACH_SECONDS or not rows:
        return ""
    most = min(facts.n for facts in manifest.models)
    if any(named.source == "autoattack" for named in manifest.experiment.attacks):
        n = min(most, BLOCK)
        if (first := sum(_fast_with_audit(row, plugins, n) for _, row in rows)) <= TRIAL_SECONDS:
            return (
                f"For a whole table with verdicts on {n} images in about {duration(first)}, which then sharpens, "
                "run the same command with: --attacks fast,transfer --budget 1h"
            )
    elif seconds * BLOCK / most <= TRIAL_SECONDS:
        return ""  # its first whole table is within reach
    model, costliest = max(rows, key=lambda pair: sum(cell.expected_seconds for cell in pair[1].cells()))
    for attack in QUICKER:
        # Where a row is random, `fast` begins with `eot`.
        costs = [(row, "eot" if attack == "fast" and row.traits.randomized else attack) for _, row in rows]
        for n in (size for size in (most, 5000, 2000, 1000, 500, 200, 100, 50, 20, 10, 5, 1) if size <= most):
            total = n * sum(_per_image(row, source, plugins, n) for row, source in costs)
            if n >= min(most, FEWEST_IMAGES[attack]) and (total <= TRIAL_SECONDS or (n, attack) == (1, QUICKER[-1])):
                return (
                    f"The costliest row is {manifest.row_name(model, costliest.defense)}. Cheap rows finish first, and "
                    f"`report` shows them meanwhile.\nFor a first, weaker answer in about {duration(total)}, run the "
                    f"same command with: --attacks {attack} --no-audit --n {n}"
                )
    return ""


def _attacked_rows(plans: Sequence[ModelPlan | None]) -> list[tuple[int, RowPlan]]:
    rows = [(model, row) for model, plan in enumerate(plans) if plan for row in plan.rows]
    return [(model, row) for model, row in rows if len(row.columns) > 1 and row.threat.radius]


def _fast_with_audit(row: RowPlan, plugins: Plugins, n: int) -> float:
    assert row.pace is not None
    attacking = _per_image(row, "eot" if row.traits.randomized else "fast", plugins, n)
    hints = row.hints.expected_seconds if row.hints and row.is_baseline else 0
    return n * (attacking + hints) + forecast.likely_audit_seconds(row.pace, row.traits, n, everything=False)


def _per_image(row: RowPlan, source: str, plugins: Plugins, n: int) -> float:
    assert row.pace is not None
    attacking = forecast.attack_seconds(row.pace, row.traits, plugins.first_stage(source).declared, n)
    return forecast.clean_seconds(row.pace, row.traits) + attacking
