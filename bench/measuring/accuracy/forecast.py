"""How long the attacks will take. Calls are timed as attacks make them, leaving out any wait for a busy core."""

import heapq
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Threat
from attacks.search.schedule import FEW_IF_COSTLY
from bench.errors import PLUGIN_ERRORS
from bench.experiment.declarations import AttackDeclaration
from bench.machine import crashes, devices
from bench.measuring.judge import RANDOM_DRAWS
from bench.measuring.kind import Planning
from bench.models.defended import Defended
from bench.store.manifest import BLOCK
from bench.store.notes import Pace, Step, Timing, Traits
from bench.store.plan import CLEAN, RowPlan

# A backward pass through a frozen network, in forward passes, where it can't be measured.
BACKWARD_COST = 1.5
# An attack's own arithmetic for one step, in projections of its batch on the eps ball.
QUERY_STEP, GRADIENT_STEP = 6, 25
MAX_TRIAL_SECONDS = 0.1
TIMED_IMAGES = 64

# The audit's pieces, as they run on a typical row. Most find at once that they have nothing to add.
CLIMB = AttackDeclaration(cost=(80, 80), calls_per_block=200, fewest_images=5)
CLIMB_ON_NOISE = AttackDeclaration(cost=(600, 600))
RAYS = AttackDeclaration(cost=(700, 0), calls_per_block=2000)
# Of the images that a defence keeps, where it seems to gain nothing: those that it wins all the same.
WON_BY_CHANCE = 0.1
# A slow defence can't be tried out. This share of the correct images is within 2x of anything from an eighth to a half.
KEPT_IF_SLOW = 0.25


def add_to(planning: Planning) -> None:
    """Gives the cells of each unfinished row their expected seconds."""
    n = planning.manifest.models[planning.model].n
    for row in planning.plan.rows:
        if planning.cache.store.missing_images(row, n).total():
            step = crashes.step(f"forecasting {planning.manifest.row_name(planning.model, row.defense)}")
            with suppress(*PLUGIN_ERRORS), step, devices.seeded(0):  # the attacks will meet it too, and report it
                _add_to_row(planning, row, n)


def _add_to_row(planning: Planning, row: RowPlan, n: int) -> None:
    threat = Threat(row.threat.norm, row.threat.radius if len(row.columns) > 1 else 0)
    model, base = (planning.classifiers[each.defended] for each in (row, planning.plan.baseline))
    known = next((each.pace for each in planning.plan.rows if each.is_baseline and each.threat == row.threat), None)
    row.pace = pace = measure_pace(model, threat, base, known)
    row.columns[CLEAN][0].expected_seconds = clean_seconds(pace, row.traits)
    if not threat.eps:
        return
    for cell in (cell for stages in row.columns.values() for cell in stages if cell.attack != CLEAN):
        declared = planning.plugins.stage(cell.attack, cell.stage).declared
        cell.expected_seconds = attack_seconds(pace, row.traits, declared, n)
    if row.hints:
        every_image = (pace if row.is_baseline else known or measure_pace(base, threat, base)).model_copy(
            update={"surviving": 1}
        )
        row.hints.expected_seconds = attack_seconds(every_image, base.traits, planning.plugins.hints.declared, n)


def measure_pace(defended: Defended, threat: Threat, base: Defended, base_pace: Pace | None = None) -> Pace:
    subject, slow = defended.subject, defended.traits.slow
    model = _on_one_core(defended).target("direct") if threat.eps else _on_one_core(defended).deployed()
    rows = torch.arange(1 if slow else min(TIMED_IMAGES, subject.n, defended.batch_size)) % len(subject.probe)

    def step(call: Callable[[Tensor], object], projections: int) -> Step:
        def seconds(images: Tensor) -> float:
            own = _typical_seconds(lambda: threat.project(images, images), subject.device)
            return _typical_seconds(lambda: call(images), subject.device, 1 if slow else 2) + projections * own

        many = seconds(subject.probe[rows])
        return Step.between(seconds(subject.probe[:1]), many, len(rows)) if len(rows) > 1 else Step(per_image=many)

    query = step(model, QUERY_STEP)
    correct = base.traits.correct / max(1, base.traits.probed)
    if not threat.eps:
        return Pace(query=query, gradient=query, correct=correct, surviving=correct)
    gradient = step(lambda x: model.gradient(x, losses.margin, subject.probe_labels[rows[: len(x)]]), GRADIENT_STEP)
    if base_pace or base.traits.slow:
        base_surviving = base_pace.surviving if base_pace else KEPT_IF_SLOW * correct
    else:
        base_surviving = surviving_share(base, threat)
    if defended is base:
        return Pace(query=query, gradient=gradient, correct=correct, surviving=base_surviving)
    surviving = max(base_surviving, KEPT_IF_SLOW * correct) if slow else surviving_share(defended.anew(), threat, base)
    return Pace(query=query, gradient=gradient, correct=correct, surviving=surviving, gains=surviving > base_surviving)


def pace_from(timing: Timing | None) -> Pace:
    """For a row whose named attacks were all stored, and so weren't timed."""
    query = Step()
    if timing:
        batch = timing.batched.batch
        query = Step.between(timing.single.median_ms / 1000, batch * timing.batched.median_ms / 1000, batch)
    gradient = Step(per_call=(1 + BACKWARD_COST) * query.per_call, per_image=(1 + BACKWARD_COST) * query.per_image)
    return Pace(query=query, gradient=gradient, correct=1, surviving=1)


def surviving_share(defended: Defended, threat: Threat, base: Defended | None = None) -> float:
    """A rough share of the images that will resist attack. With `base`, also the points made on that model."""
    model, images, labels = defended.target("direct"), defended.subject.probe, defended.subject.probe_labels
    standing = torch.ones_like(labels, dtype=torch.bool)
    for source in [model, base.target("direct")] if base else [model]:
        points = images
        for _ in range(3):
            gradient = source.gradient(points, source.on_scores(losses.margin), labels)[2]
            points = threat.project(points + 0.6 * threat.eps * threat.steepest(gradient, points), images)
        standing &= ~model.broken(model(points), labels)
    return (int(standing.sum()) + 0.5) / (len(images) + 1)


def clean_seconds(pace: Pace, traits: Traits) -> float:
    """For one image."""
    return (RANDOM_DRAWS if traits.randomized else 1) * pace.query.per_image


def attack_seconds(pace: Pace, traits: Traits, declared: AttackDeclaration, n: int) -> float:
    """For one image of the test set, with the judging."""
    block = min(n, BLOCK)
    if traits.randomized and declared.noisy_cost:
        declared = declared.model_copy(update={"cost": declared.noisy_cost})
    if traits.slow:
        declared = declared.model_copy(update={"fewest_images": min(declared.fewest_images, FEW_IF_COSTLY)})
    searching = _seconds(pace, declared, pace.surviving * block) / block
    # For a random defence, the judge first tries each transferred point on draws of its own.
    choosing = declared.cost[0] if traits.randomized and declared.uses_hints == "always" else 0
    return searching + (1 + choosing) * pace.correct * clean_seconds(pace, traits)


def audit_seconds(pace: Pace, traits: Traits, images: float) -> float:
    """For that many images of one block. A defence that does more than call the model once has more ways through it."""
    routes = 2 if traits.hides_gradients or traits.forward_passes > 1 else 1
    if traits.randomized:
        return _seconds(pace, CLIMB_ON_NOISE, images) + 4 * images * clean_seconds(pace, traits)
    return routes * _seconds(pace, CLIMB, images) + _seconds(pace, RAYS, images)


def likely_audit_seconds(pace: Pace, traits: Traits, n: int, everything: bool) -> float:
    """Before it is known which images the row wins."""
    block = min(n, BLOCK)
    images = pace.surviving * block * (1 if everything or pace.gains else WON_BY_CHANCE)
    return min(1, images) * audit_seconds(pace, traits, max(1, images)) * n / block


def makespan(jobs: Iterable[float], workers: int) -> float:
    """When the last worker ends, if each takes the next job as soon as it is free."""
    ends = [0.0] * workers
    for seconds in jobs:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def _seconds(pace: Pace, declared: AttackDeclaration, survivors: float) -> float:
    """For one block."""
    forward, backward = declared.cost
    steps, images = max(forward, backward), max(survivors, declared.fewest_images)
    if not steps:
        return 0
    calls = (declared.calls_per_block or steps) / steps
    kinds = (pace.query, max(0, forward - backward)), (pace.gradient, backward)
    return sum(count * (calls * step.per_call + images * step.per_image) for step, count in kinds)


def _on_one_core(defended: Defended) -> Defended:
    return replace(defended.anew(), runtime=replace(defended.runtime, cores=1, compile=False, mixed=False))


def _typical_seconds(call: Callable[[], object], device: torch.device, fewest: int = 2) -> float:
    times: list[float] = []
    while len(times) < fewest or (len(times) < 5 and sum(times) < MAX_TRIAL_SECONDS):
        times.append(devices.undisturbed_seconds(call, device))
    return sorted(times)[(len(times) - 1) // 2]
