"""Margin ascent over (image, target class) pairs, spending steps only where a verdict is in doubt.

Each pair climbs a ladder: a linear estimate, then ever longer contests among ever more starts. Its `need` is the margin
still to close, over the progress made so far. It climbs only while that need is within what the remaining rungs have
been seen to add for other pairs of the same batch. Both are ratios, so the logits' scale cancels.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, per_image
from attacks.search.runs import MOMENTUM, Runs, Track, climb, cosine, random_direction
from attacks.target import Target

__all__ = ["CAUTION", "LADDER", "MOMENTUM", "NEAR_MISS", "QUANTILE", "TARGETS", "Rung", "Search", "climb", "cosine"]


@dataclass(frozen=True)
class Rung:
    steps: int
    first_step: float
    """In units of eps. The step falls to zero along a cosine."""
    restart: bool
    """Whether random starts compete with the pair's best point."""
    scouts: int
    """Pairs that climb it whatever their need, to measure what it adds."""
    starts: int = 1
    noise: float = 0
    """The length of a random move in each step, as a share of the step's. It fades with the step."""
    cuts: tuple[tuple[int, int], ...] = ()
    """After this many steps, only this many of a pair's starts go on."""

    @property
    def cost(self) -> int:
        """Steps for one pair."""
        ends = [0, *(step for step, _ in self.cuts), self.steps]
        counts = [self.starts, *(count for _, count in self.cuts)]
        return sum(count * (stop - start) for count, start, stop in zip(counts, ends, ends[1:], strict=False))


LADDER = (
    Rung(steps=3, first_step=1.0, restart=False, scouts=32),
    Rung(steps=10, first_step=2.0, restart=True, scouts=12, starts=3, cuts=((4, 1),)),
    Rung(steps=30, first_step=2.0, restart=True, scouts=6, starts=6, noise=1.4, cuts=((10, 2),)),
    Rung(steps=70, first_step=2.0, restart=True, scouts=0, starts=12, noise=1.4, cuts=((12, 6), (24, 3), (32, 2))),
)
TOP = len(LADDER) - 1
TARGETS = 9
QUANTILE = 0.9
CAUTION = 3.0
# A pair this close always goes on, however little the others gained.
NEAR_MISS = 0.005
# With fewer measurements, a rung is taken to add at least a third of what the one below does.
WELL_MEASURED = 12
RUGGED_GAIN = 0.08
# The limit, in steps for each surviving image and unit of caution. Fewer images than FEW get the limit of that many.
STEPS_PER_SURVIVOR, FEW = 130, 16
FEW_IF_COSTLY = 2
# A heat has a run for this share of the surviving images, within these bounds, even if fewer are in doubt.
WIDTH_SHARE, MIN_WIDTH, MAX_WIDTH = 0.22, 6, 32
# It stays that full for this many steps. Only its leaders are worth more.
FULL_STEPS = 32
HEAT_PIXELS = 2**23


class Search:
    """After `run`, `points[i, t]` is image i's best point for class `targets[i, t]`, with margin `margins[i, t]`."""

    def __init__(
        self,
        model: Target,
        images: Tensor,
        labels: Tensor,
        context: Context,
        caution: float = CAUTION,
        steps_per_survivor: float = STEPS_PER_SURVIVOR,
    ) -> None:
        self.model, self.images, self.labels, self.threat, self.caution = model, images, labels, context.threat, caution
        self.hints, self._allowance = context.hints, caution * steps_per_survivor * context.threat.geometry.widening
        self._track = Track(model, images, labels, context.threat)
        scores = self._track.look_at(torch.arange(len(images), device=images.device), images)
        rivals = scores.nan_to_num().scatter(1, labels[:, None], -torch.inf)
        self.targets = rivals.topk(min(TARGETS, context.classes - 1)).indices
        self.clean_margins = losses.targeted_margin(scores, labels, self.targets)
        self.margins = self.clean_margins.clone()
        self.points = images[:, None].repeat_interleave(self.targets.shape[1], 1)
        self.rungs = torch.zeros_like(self.targets)
        """How many each pair has climbed. The top one can be climbed again."""
        self.still_finding = False
        """Whether more starts would probably break more images."""
        self._gains = [images.new_empty(0) for _ in LADDER]
        self._boldest_break = [images.new_zeros(()) for _ in LADDER]
        self._last_heat_broke = self._at_limit = self._broke_at_limit = False

    @property
    def done(self) -> Tensor:
        return self._track.done

    @property
    def closest(self) -> Tensor:
        return self._track.closest

    @property
    def closest_margin(self) -> Tensor:
        return self._track.closest_margin

    def run(self, rank_all: bool = False) -> Tensor:
        """For each image, the first misclassified point, or else the one that came closest.

        `rank_all` estimates every target even of the images that fall at once.
        """
        for hint in self.hints:
            self._try_hint(hint)
        if not rank_all:
            # One step towards the runner-up breaks most of what can be broken, and saves the other targets' gradients.
            self._estimate(slice(1))
            self._try_hint(self.points[:, 0].clone())
        self._estimate(slice(0 if rank_all else 1, None))
        rows = self._standing()
        self._heat(0, rows * self.targets.shape[1] + self._need()[rows].argmin(1))
        climbing = True
        while climbing:
            climbing = False
            for index in range(len(LADDER)):
                climbing |= self._heat(index, self._entrants(index))
        cut_short = self._broke_at_limit and bool((self._need() < self._reach()).any())
        self.still_finding = cut_short or self._is_rugged()
        return self.closest

    def _is_rugged(self) -> bool:
        """Where new starts add this much to the typical pair, a few add enough to pairs that seemed out of reach."""
        gains = self._gains[TOP - 1]
        return len(gains) >= WELL_MEASURED and float(gains.median()) > RUGGED_GAIN and not self.done.all()

    def _standing(self) -> Tensor:
        return (~self.done).nonzero()[:, 0]

    def _try_hint(self, hint: Tensor) -> None:
        if len(rows := self._standing()):
            scores = self._track.look_at(rows, hint[rows])
            margins = losses.targeted_margin(scores, self.labels[rows], self.targets[rows])
            self._offer(rows, slice(None), hint[rows, None], margins)

    def _estimate(self, columns: slice) -> None:
        """Ranks the targets by gradient: one forward pass, then a backward pass for each."""
        rows = self._standing()
        images, targets = self.images[rows], self.targets[rows, columns]
        if not targets.numel():
            return
        _, margins, gradients = self.model.gradient(images, self._track.targeted_margin, self.labels[rows], targets)
        for column, gradient in enumerate(gradients.unbind(1)):
            corner = self.threat.project(images + self.threat.eps * self.threat.steepest(gradient, images), images)
            margins[:, column] += (gradient * (corner - images)).flatten(1).sum(1)
            gradient.copy_(corner)
        self._offer(rows, columns, gradients, margins)

    def _offer(self, rows: Tensor, columns: slice, points: Tensor, margins: Tensor) -> None:
        better = margins > self.margins[rows, columns]
        self.margins[rows, columns] = torch.where(better, margins, self.margins[rows, columns])
        better = better.view(*better.shape, *[1] * (points.dim() - 2))
        self.points[rows, columns] = torch.where(better, points, self.points[rows, columns])

    def _need(self) -> Tensor:
        need = -self.margins / (self.margins - self.clean_margins).clamp_min(1e-30)
        # A flat start says nothing about the rest of the ball. Once random starts are flat too, the runner-up goes on.
        flat = NEAR_MISS * (0.5 + torch.arange(need.shape[1], device=need.device)) * (self.rungs > 1)
        need = torch.where(self.margins > self.clean_margins, need.clamp(max=1e30), flat)
        return need.masked_fill(self.done[:, None], torch.inf)

    def _reach(self) -> Tensor:
        """For each pair, the share by which the rungs ahead might still multiply its progress."""
        gains = [self._likely_gain(index) for index in range(len(LADDER))]
        for index in range(2, len(LADDER)):
            if len(self._gains[index]) < WELL_MEASURED:
                gains[index] = torch.maximum(gains[index], gains[index - 1] / 3)
        ahead = (1 + torch.stack(gains)).flip(0).cumprod(0).flip(0) - 1
        repeats = (self.rungs - TOP).clamp_min(0)
        again = ahead[TOP] / (1 + repeats) ** 2
        if not self._last_heat_broke:
            again = again.masked_fill(repeats > 1, -torch.inf)
        return torch.where(repeats > 0, again, ahead[self.rungs.clamp(max=TOP)].clamp_min(NEAR_MISS))

    def _likely_gain(self, index: int) -> Tensor:
        """The most that a rung is taken to add. What every pair gains needs less caution than what only some do."""
        gains, boldest = self._gains[index], self._boldest_break[index]
        usual, high = (gains.quantile(share) if len(gains) else 0 * boldest for share in (0.5, QUANTILE))
        return torch.maximum(self.caution * (high - usual / 2), self.caution / 2 * boldest)

    def _width(self, survivors: int) -> int:
        return min(max(round(WIDTH_SHARE * survivors), MIN_WIDTH), MAX_WIDTH)

    def _entrants(self, index: int) -> Tensor:
        """The pairs for a rung's next heat: those within its reach, and then the most doubtful until it is full."""
        rung, need = LADDER[index], self._need().masked_fill(self.rungs.clamp(max=TOP) != index, torch.inf)
        in_reach = need < self._reach()
        doubtful, waiting, survivors = torch.stack([in_reach.sum(), need.isfinite().sum(), (~self.done).sum()]).tolist()
        width = self._width(survivors)
        count = max(doubtful, math.ceil(rung.scouts * width / MAX_WIDTH) - len(self._gains[index]))
        if count > 0:
            count = max(count, math.ceil(width / rung.starts))
        # A share of what is left. Near the limit, the long rungs break the most for their cost.
        few = FEW_IF_COSTLY if self.model.costly else FEW
        left = (self._allowance * max(survivors, few) - self._track.steps_taken) * (1 / 2 if index > 1 else 1 / 8)
        if left < doubtful * rung.cost:
            self._at_limit = True
            self._broke_at_limit |= self._last_heat_broke
        fitting = max(1, HEAT_PIXELS // (rung.starts * self.images[0].numel()))
        count = max(0, min(count, waiting, int(left // rung.cost), fitting))
        order = need.flatten().argsort(stable=True)
        order = order[(~in_reach).flatten()[order].int().argsort(stable=True)]
        return order[:count]

    def _heat(self, index: int, pairs: Tensor) -> bool:
        """Takes `pairs` up a rung, and notes what it added. Returns whether there were any."""
        if not len(pairs):
            return False
        rung, columns, survivors = LADDER[index], self.targets.shape[1], int((~self.done).sum())
        margins, clean, need = self.margins.view(-1), self.clean_margins.view(-1), self._need().view(-1)[pairs]
        runs, step = self._starts(rung, pairs), 0
        fading = cosine(torch.arange(rung.steps) / rung.steps).tolist()
        for stop, count in (*rung.cuts, (rung.steps, rung.starts)):
            runs, step = self._track.advance(runs, fading[step:stop], rung.first_step, rung.noise), stop
            filling = math.ceil(self._width(survivors) / len(pairs)) if step < FULL_STEPS else 0
            runs = runs.leaders(max(count, filling))
        winners = self._track.finish(runs).leaders(1)

        before, known = margins[winners.pairs], clean[winners.pairs]
        # What the first rung measures replaces the estimate, which can be as much too low as too high.
        after = winners.margins if index == 0 else torch.maximum(winners.margins, before)
        gains = ((after - before) / (before - known)).abs()
        self._gains[index] = torch.cat([self._gains[index], gains[gains.isfinite()]])
        points = self.points.flatten(0, 1)
        improved = per_image(winners.margins == after, points)
        points[winners.pairs], margins[winners.pairs] = (
            torch.where(improved, winners.best, points[winners.pairs]),
            after,
        )
        self.rungs.view(-1)[pairs] += 1

        # A break shows that the rung adds at least the smallest need among that image's pairs.
        smallest = need.new_full((len(self.images),), torch.inf).scatter_reduce(0, pairs // columns, need, "amin")
        broken = smallest.masked_fill(~self.done | (smallest == torch.inf), 0)
        self._boldest_break[index] = torch.maximum(self._boldest_break[index], broken.max())
        self._last_heat_broke = int((~self.done).sum()) < survivors
        self._broke_at_limit |= self._at_limit and self._last_heat_broke
        return True

    def _starts(self, rung: Rung, pairs: Tensor) -> Runs:
        """Each pair's best point, and then random ones: inside the ball and at its edge by turns."""
        pairs = pairs.repeat_interleave(rung.starts)
        rows, points = pairs // self.targets.shape[1], self.points.flatten(0, 1)[pairs]
        if rung.restart:
            images, place = self.images[rows], torch.arange(len(pairs), device=pairs.device) % rung.starts
            edge = self.threat.project(images + self.threat.eps * random_direction(self.threat, images), images)
            fresh = torch.where(per_image(place % 2 == 0, images), edge, self.threat.random_start(images))
            points = torch.where(per_image(place == 0, images), points, fresh)
        return Runs.starting(pairs, rows, self.targets.view(-1)[pairs], points)
