"""How long the attacks will take. Calls are timed as attacks make them, leaving out any wait for a busy core."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from attacks import losses
from attacks.base import Threat
from bench.machine import contention, devices
from bench.models.defended import Defended
from bench.models.judge import predicted_classes
from bench.store.manifest import BLOCK
from bench.store.notes import Timing

# A backward pass through a frozen network, in forward passes, where it can't be measured.
BACKWARD_COST = 1.5
# An attack's own arithmetic for one step, in projections of its batch on the eps ball.
QUERY_STEP, GRADIENT_STEP = 6, 25
MAX_TRIAL_SECONDS = 0.1


@dataclass(frozen=True)
class Pace:
    """The seconds that one step of an attack takes on a block, per image of the block, on one core or GPU."""

    query: float
    gradient: float

    def seconds(self, cost: tuple[float, float]) -> float:
        forward, backward = cost
        return max(0, forward - backward) * self.query + backward * self.gradient


def measure_pace(defended: Defended, threat: Threat, surviving: float) -> Pace:
    """`surviving` is the share of the images that resist, and so stay in the batch."""
    subject = defended.subject
    model = _on_one_core(defended).target("direct")
    block = min(subject.n, BLOCK)
    survivors = max(1, round(surviving * block))
    rows = torch.arange(min(survivors, defended.batch_size)) % len(subject.probe)
    images, labels = subject.probe[rows], subject.probe_labels[rows]
    projection = _typical_seconds(lambda: threat.project(images, images), subject.device)
    query = _typical_seconds(lambda: model(images.clone()), subject.device)
    gradient = _typical_seconds(lambda: model.gradient(images.clone(), losses.margin, labels), subject.device)
    scale = survivors / len(rows) / block
    return Pace(scale * (query + QUERY_STEP * projection), scale * (gradient + GRADIENT_STEP * projection))


def surviving_share(defended: Defended, threat: Threat) -> float:
    """A rough share of the images that will resist attack."""
    model, images, labels = defended.target("direct"), defended.subject.probe, defended.subject.probe_labels
    points = images
    for _ in range(3):
        gradient = model.gradient(points.clone(), losses.margin, labels)[2]
        points = threat.project(points + 0.6 * threat.eps * threat.steepest(gradient, points), images)
    return (int((predicted_classes(model(points)) == labels).sum()) + 0.5) / (len(images) + 1)


def from_latency(timing: Timing | None, cost: tuple[float, float], images: int) -> float:
    """Rough seconds for an audit's piece, which may find that it has nothing to do."""
    if timing is None:
        return 0
    step = timing.single.median_ms + images * timing.batched.median_ms
    return (cost[0] + BACKWARD_COST * cost[1]) * step / 1000


def makespan(jobs: Iterable[float], workers: int) -> float:
    """When the last worker ends, if each takes the next job as soon as it is free."""
    ends = [0.0] * workers
    for seconds in jobs:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def _on_one_core(defended: Defended) -> Defended:
    return replace(defended.anew(), runtime=replace(defended.runtime, cores=1, compile=False))


def _typical_seconds(call: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < MAX_TRIAL_SECONDS):
        devices.synchronize(device)
        started = contention.undisturbed_clock()
        call()
        devices.synchronize(device)
        times.append(max(0.0, contention.undisturbed_clock() - started))
    return sorted(times)[(len(times) - 1) // 2]
