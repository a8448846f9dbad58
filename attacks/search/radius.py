"""Each image's smallest breaking perturbation.

Runs of margin ascent, one for each (image, target class) pair, stay inside the image's best radius so far. That
shrinks whenever one of them breaks it. After each phase only the pairs that came closest go on.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, per_image, unit
from attacks.search import line
from attacks.search.runs import MOMENTUM, SETTLE_FROM, best_of_each, cosine
from attacks.search.schedule import MAX_BATCH_PIXELS, SOFTNESS_BY_ROUND, TARGETS
from attacks.search.slopes import soft_slopes
from attacks.target import Target


@dataclass(frozen=True)
class Phase:
    targets: int
    reach: float
    """It takes this many of an image's targets, of those that seem to need at most this share more than its radius."""
    steps: int
    first_step: float
    """In units of the radius. The step falls to zero along a cosine."""
    softness: float = 0
    noise: float = 0


PHASES = (
    Phase(TARGETS, 4, 3, 1),
    Phase(4, 1, 8, 1),
    Phase(4, 0.5, 14, 2, softness=0.6),
    Phase(2, 0.25, 30, 2, softness=0.15, noise=0.7),
)
AGAIN = Phase(2, 0.1, 50, 2, softness=0.15, noise=0.7)
WIDE = Phase(TARGETS, math.inf, 20, 2, softness=0.6, noise=0.7)
POLISH = Phase(1, 0.02, 12, 0.3)
IF_COSTLY = (Phase(1, 4, 4, 1), Phase(1, 1, 8, 1))
# The last phase is repeated while it shortens the mean radius by this share, within this many steps an image.
WORTHWHILE = 5e-4
STEPS_PER_IMAGE = 265
# Where it shortens it by this share, it goes on past that limit, and with more targets.
RUGGED = 0.015
MAX_ROUNDS = 8
ROUGH_PRECISION = 0.01


class RadiusSearch:
    def __init__(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> None:
        self.model = model
        self.images = images
        self.labels = labels
        self.geometry = context.threat.geometry
        self.found = images.clone()
        self.radii = images.new_full((len(images),), torch.inf)
        self._eps = context.threat.eps
        self._hints = context.hints
        self._steps = 0
        self._gains: list[float] = []
        """The share by which each phase shortened the mean radius."""
        rivals = model.class_logits(images).nan_to_num().scatter(1, labels[:, None], -torch.inf)
        self._targets = rivals.topk(min(model.effort.curve_targets, context.classes - 1)).indices
        _, self._clean_margins, gradients = model.gradient(images, self._margin, labels, self._targets)
        estimates = [
            self._linear(*each) for each in zip(gradients.unbind(1), self._clean_margins.unbind(1), strict=True)
        ]
        self._points, self._needs = (torch.stack(each, 1) for each in zip(*estimates, strict=True))
        """For each pair: its best point, and the radius at which its margin seems to close."""

    def run(self) -> Tensor:
        """For an image that resists, the point that came closest."""
        for hint in self._hints:
            self._shorten(hint, line.PRECISION)
        self._shorten(self._closest(), ROUGH_PRECISION)
        for phase in PHASES if self.model.effort.searches_further else IF_COSTLY:
            self._run_phase(phase)
            self._shorten(self._closest(), ROUGH_PRECISION)
        if self.model.effort.searches_further:
            self._go_on()
            self._run_phase(POLISH)
        self._shorten(self._closest(), line.PRECISION)
        return torch.where(per_image(self.radii.isinf(), self.images), self._closest(), self.found)

    @property
    def _limits(self) -> Tensor:
        return self.radii.clamp(max=self._eps)

    def _go_on(self) -> None:
        """On a rugged loss the short phases rank the targets badly, so there all get further rounds."""
        allowance = STEPS_PER_IMAGE * len(self.images)
        is_plain = self.model.draws == 1 and not self.model.misleading
        for number in range(MAX_ROUNDS):
            factor = SOFTNESS_BY_ROUND[(1 + number) % len(SOFTNESS_BY_ROUND)]
            if is_plain and self._gains[-1] > RUGGED:
                self._run_phase(replace(WIDE, softness=WIDE.softness * (1 + number % 2)))
            else:
                left = allowance / self.model.draws**0.5 - self._steps - POLISH.steps * len(self.images)
                self._run_phase(replace(AGAIN, softness=factor * AGAIN.softness), max(0, int(left // AGAIN.steps)))
            if self._gains[-1] < WORTHWHILE:
                return

    def _margin(self, outputs: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        return losses.targeted_margin(self.model.scores(outputs), labels, targets)

    def _linear(self, gradient: Tensor, margins: Tensor) -> tuple[Tensor, Tensor]:
        """The point and radius that are right for a linear model. The box makes its gain less than proportional."""
        images = self.images
        needs = torch.full_like(margins, self._eps)
        for _ in range(3):
            eps = per_image(needs.clamp(1e-9 * self._eps, self._eps), images)
            stride = eps * self.geometry.widening**3  # in L1, the longer it is, the fewer pixels are kept
            points = self.geometry.project(images + stride * self.geometry.steepest(gradient, images, eps), images, eps)
            needs = _need(eps.flatten(), margins + (gradient * (points - images)).flatten(1).sum(1), margins)
        return points, needs

    def _closest(self) -> Tensor:
        return self._points[torch.arange(len(self.images), device=self.images.device), self._needs.argmin(1)]

    def _shorten(self, points: Tensor, precision: float) -> None:
        def breaks(rows: Tensor, tried: Tensor) -> Tensor:
            return self.model.fooled(self.model(tried), self.labels[rows])

        found, radii = line.shortest(breaks, self.geometry, self.images, points, self._limits, precision)
        self._keep(torch.arange(len(points), device=points.device), found, radii)

    def _keep(self, rows: Tensor, points: Tensor, radii: Tensor) -> None:
        best = best_of_each(rows, -radii, len(self.images))
        shorter = radii[best] < self.radii[rows]
        self.found[rows] = torch.where(per_image(shorter, points), points[best], self.found[rows])
        self.radii[rows] = torch.minimum(radii[best], self.radii[rows])

    def _run_phase(self, phase: Phase, most: int | None = None) -> None:
        needs = self._needs
        limits = self._limits[:, None]
        ranks = needs.argsort(dim=1, stable=True).argsort(dim=1)
        # A flat start says nothing about the rest of the ball.
        chosen = (ranks < phase.targets) & ((needs <= (1 + phase.reach) * limits) | (needs.isinf() & (ranks == 0)))
        order = (needs / limits).masked_fill(~chosen, torch.nan).flatten().argsort(stable=True)
        pairs = order[: int(chosen.sum())][:most].sort().values
        for part in filter(len, pairs.split(max(1, MAX_BATCH_PIXELS // self.images[0].numel()))):
            self._ascend(phase, part // needs.shape[1], part % needs.shape[1])
        self._gains.append(1 - float(self._limits.sum() / limits.sum()))

    def _ascend(self, phase: Phase, rows: Tensor, columns: Tensor) -> None:
        images = self.images[rows]
        labels = self.labels[rows]
        geometry = self.geometry
        targets = self._targets[rows, columns]
        clean = self._clean_margins[rows, columns]
        eps = self._limits
        needs = torch.full_like(clean, torch.inf)
        points = best = line.resized(geometry, images, self._points[rows, columns], eps[rows])
        velocity = torch.zeros_like(points)
        for share in cosine(torch.arange(phase.steps) / phase.steps).tolist():
            exploring = max(0, share - SETTLE_FROM) / (1 - SETTLE_FROM)
            slopes = partial(soft_slopes, phase.softness * exploring) if phase.softness * exploring else nullcontext
            outputs, margins, gradient = self.model.gradient(points, self._margin, labels, targets, around=slopes)
            lengths = geometry.length(points - images)
            fooled = self.model.fooled(outputs, labels)
            self._keep(rows, points, lengths.masked_fill(~fooled, torch.inf))
            need = _need(lengths, margins, clean)
            best = torch.where(per_image(need < needs, points), points, best)
            needs = torch.minimum(need, needs)
            # Towards the boundary, by the steeper of two slopes, so as not to pass it.
            gain = torch.maximum(margins - clean, (gradient * (points - images)).flatten(1).sum(1))
            nearer = lengths * (1 - 0.7 * (margins / gain).nan_to_num().clamp(0, 0.5) * (not self.model.refuses))
            eps = eps.scatter_reduce(0, rows, nearer.masked_fill(~fooled, torch.inf), "amin")

            radius = per_image(eps[rows], images)
            direction = geometry.steepest(velocity.mul_(MOMENTUM).add_(unit(gradient)), points, radius)
            if phase.noise and geometry.widening > 1:
                radius = radius * (1 + (geometry.widening - 1) * exploring)
            elif phase.noise:
                direction += share * phase.noise * geometry.steepest(torch.rand_like(points) - 0.5, points, radius)
            points = geometry.project(points + share * phase.first_step * radius * direction, images, radius)
        self._steps += phase.steps * len(rows)
        # What the first phase measures replaces the estimate.
        better = (needs < self._needs[rows, columns]) | (phase in (PHASES[0], IF_COSTLY[0]))
        self._points[rows, columns] = torch.where(per_image(better, best), best, self._points[rows, columns])
        self._needs[rows, columns] = torch.where(better, needs, self._needs[rows, columns])


def _need(lengths: Tensor, margins: Tensor, clean: Tensor) -> Tensor:
    """The length at which the margin would be zero, if it were linear between the clean image and the point."""
    return torch.where(margins > clean, lengths * clean.abs() / (margins - clean), torch.inf).nan_to_num(
        torch.inf, torch.inf
    )
