"""Margin ascent over (image, target class) pairs, spending steps only where a verdict is in doubt.

Each pair climbs a ladder: a linear estimate, then ever longer runs. Its `need` is the margin still to
close, over the progress made so far. It climbs only while that need is within what the remaining rungs
have been seen to add for other pairs of the same batch. Both are ratios, so the logits' scale cancels.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, Threat, per_image, unit
from attacks.target import Target


@dataclass(frozen=True)
class Rung:
    steps: int
    first_step: float
    """In units of eps. The step falls to zero along a cosine."""
    restart: bool
    """From a random point, rather than the pair's best one."""
    scouts: int
    """Pairs that climb it whatever their need, to measure what it adds."""


LADDER = (
    Rung(steps=3, first_step=1.0, restart=False, scouts=32),
    Rung(steps=10, first_step=2.0, restart=False, scouts=16),
    Rung(steps=30, first_step=2.0, restart=False, scouts=8),
    Rung(steps=100, first_step=2.0, restart=False, scouts=3),
    Rung(steps=100, first_step=2.0, restart=True, scouts=1),
)
TARGETS = 9
MOMENTUM = 0.6
QUANTILE = 0.9
CAUTION = 3.0
# A pair this close always goes on, however little the others gained.
NEAR_MISS = 0.01


def climb(threat: Threat, images: Tensor, points: Tensor, velocity: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
    """One step with momentum, of `size` times eps. Updates `velocity` in place."""
    velocity.mul_(MOMENTUM).add_(unit(gradient))
    return threat.project(points + per_image(size * threat.eps, points) * threat.steepest(velocity, points), images)


def cosine(progress: Tensor) -> Tensor:
    return (1 + torch.cos(torch.pi * progress)) / 2


class Search:
    """After `run`, `points[i, t]` is image i's best point for class `targets[i, t]`, with margin `margins[i, t]`."""

    def __init__(
        self, model: Target, images: Tensor, labels: Tensor, context: Context, caution: float = CAUTION
    ) -> None:
        self.model, self.images, self.labels, self.threat, self.caution = model, images, labels, context.threat, caution
        logits = model(images)
        rivals = logits.nan_to_num().scatter(1, labels[:, None], -torch.inf)
        self.targets = rivals.topk(min(TARGETS, context.classes - 1)).indices
        self.done = model.fooled(logits, labels)
        self.closest, self.closest_margin = images.clone(), losses.margin(logits, labels)
        self.clean_margins = losses.targeted_margin(logits, labels, self.targets)
        self.margins = self.clean_margins.clone()
        self.points = images[:, None].repeat_interleave(self.targets.shape[1], 1)
        self.rungs = torch.zeros_like(self.targets)
        self.hints = context.hints

        self._ladder = torch.tensor([(r.steps, r.first_step, r.restart) for r in LADDER], device=images.device)
        self._gains = [images.new_empty(0) for _ in LADDER]
        # An image has one run at a time, so the others' work is saved if that one breaks it.
        self._busy, self._pair, self._step = (
            torch.zeros_like(self.done),
            torch.zeros_like(labels),
            torch.zeros_like(labels),
        )
        self._position, self._velocity = images.clone(), torch.zeros_like(images)
        self._margin_before = torch.zeros_like(self.closest_margin)

    def run(self) -> Tensor:
        """For each image, the first misclassified point, or else the one that came closest."""
        for hint in self.hints:
            self._try_hint(hint)
        self._estimate()
        while True:
            self._refill(self._need() < self._reach())
            if not self._busy.any() and not self._scout():
                return self.closest
            self._advance()

    def _try_hint(self, hint: Tensor) -> None:
        rows = (~self.done).nonzero()[:, 0]
        if len(rows):
            logits = self.model(hint[rows])
            self._record(rows, hint[rows], logits)
            self._offer(rows, hint[rows, None], losses.targeted_margin(logits, self.labels[rows], self.targets[rows]))

    def _estimate(self) -> None:
        """Ranks the targets by gradient: one forward pass, then a backward pass for each."""
        rows = (~self.done).nonzero()[:, 0]
        if not len(rows):
            return
        images = self.images[rows]
        _, margins, gradients = self.model.gradient(
            images, losses.targeted_margin, self.labels[rows], self.targets[rows]
        )
        for column, gradient in enumerate(gradients.unbind(1)):
            corner = self.threat.project(images + self.threat.eps * self.threat.steepest(gradient, images), images)
            margins[:, column] += (gradient * (corner - images)).flatten(1).sum(1)
            gradient.copy_(corner)
        self._offer(rows, gradients, margins)

    def _offer(self, rows: Tensor, points: Tensor, margins: Tensor) -> None:
        better = margins > self.margins[rows]
        self.margins[rows] = torch.where(better, margins, self.margins[rows])
        self.points[rows] = torch.where(
            better.view(*better.shape, *[1] * (points.dim() - 2)), points, self.points[rows]
        )

    def _record(self, rows: Tensor, points: Tensor, logits: Tensor) -> None:
        margin, fooled = losses.margin(logits, self.labels[rows]), self.model.fooled(logits, self.labels[rows])
        closer = (margin > self.closest_margin[rows]) | fooled
        self.closest[rows[closer]], self.closest_margin[rows[closer]] = points[closer], margin[closer]
        self.done[rows] = fooled

    def _need(self) -> Tensor:
        need = -self.margins / (self.margins - self.clean_margins).clamp_min(1e-30)
        # A flat start says nothing about the rest of the ball, so it is no reason to stop.
        need = torch.where(self.margins > self.clean_margins, need.clamp(max=1e30), 0)
        return need.masked_fill((self.done | self._busy)[:, None] | (self.rungs == len(LADDER)), torch.inf)

    def _reach(self) -> Tensor:
        """For each pair, the share by which the rungs ahead might still multiply its progress."""
        zero = self.images.new_zeros(())
        typical = torch.stack([gains.quantile(QUANTILE) if len(gains) else zero for gains in self._gains] + [zero])
        ahead = (1 + self.caution * typical).flip(0).cumprod(0).flip(0) - 1
        return ahead[self.rungs].clamp_min(NEAR_MISS)

    def _scout(self) -> bool:
        """Sends the most doubtful pairs up the lowest rung that is not yet measured."""
        need = self._need()
        for index, (rung, gains) in enumerate(zip(LADDER, self._gains, strict=True)):
            waiting = need.masked_fill(self.rungs != index, torch.inf)
            count = min(rung.scouts - len(gains), int(waiting.isfinite().sum()))
            if count > 0:
                self._refill(waiting <= waiting.flatten().kthvalue(count).values)
                return True
        return False

    def _refill(self, eligible: Tensor) -> None:
        """Starts each idle image on its most doubtful eligible pair, the lowest rung first."""
        order = self.rungs + torch.sigmoid(self._need()) / 2
        rows = eligible.any(1).nonzero()[:, 0]
        if not len(rows):
            return
        pairs = order.masked_fill(~eligible, torch.inf)[rows].argmin(1)
        rungs = self.rungs[rows, pairs]
        restart = per_image(self._ladder[rungs, 2] > 0, self.images)
        self._position[rows] = torch.where(
            restart, self.threat.random_start(self.images[rows]), self.points[rows, pairs]
        )
        self._busy[rows], self._pair[rows], self._step[rows], self._velocity[rows] = True, pairs, 0, 0
        self._margin_before[rows] = self.margins[rows, pairs]
        # What the first rung measures replaces the estimate.
        self.margins[rows, pairs] = torch.where(rungs == 0, self.clean_margins[rows, pairs], self.margins[rows, pairs])

    def _advance(self) -> None:
        rows = self._busy.nonzero()[:, 0]
        pairs, points, velocity = self._pair[rows], self._position[rows], self._velocity[rows]
        logits, margins, gradient = self.model.gradient(
            points, losses.targeted_margin, self.labels[rows], self.targets[rows, pairs]
        )
        self._record(rows, points, logits)
        better = margins > self.margins[rows, pairs]
        self.margins[rows[better], pairs[better]], self.points[rows[better], pairs[better]] = (
            margins[better],
            points[better],
        )

        steps, first_step, _ = self._ladder[self.rungs[rows, pairs]].unbind(1)
        size = first_step * cosine(self._step[rows] / steps)
        self._position[rows] = climb(self.threat, self.images[rows], points, velocity, gradient, size)
        self._velocity[rows] = velocity
        self._step[rows] += 1
        self._retire(rows[self.done[rows] | (self._step[rows] > steps)])

    def _retire(self, rows: Tensor) -> None:
        if not len(rows):
            return
        pairs, before = self._pair[rows], self._margin_before[rows]
        rungs = self.rungs[rows, pairs]
        # Absolute: an estimate that can be this much too high can also be this much too low.
        gains = ((self.margins[rows, pairs] - before) / (before - self.clean_margins[rows, pairs])).abs()
        for index in range(len(LADDER)):
            # A run that ends in a break was cut short, so it understates what its rung adds.
            measured = gains[(rungs == index) & ~self.done[rows] & gains.isfinite()]
            self._gains[index] = torch.cat([self._gains[index], measured])
        self.rungs[rows, pairs] += 1
        self._busy[rows] = False
