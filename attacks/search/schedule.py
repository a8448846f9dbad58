"""Margin ascent over (image, target class) pairs, spending steps only where a verdict is in doubt.

Each pair gets a linear estimate, and then phases with ever more steps and restarts. Its `need` is the margin still to
close, over the progress made so far. It goes on only while that need is within what the remaining phases have been
seen to add for other pairs. Both are ratios, so the logits' scale cancels.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, per_image
from attacks.search.runs import MarginAscent, Runs, cosine, random_direction
from attacks.target import Target


@dataclass(frozen=True)
class Phase:
    steps: int
    first_step: float
    """In units of eps. The step falls to zero along a cosine."""
    restart: bool
    """Whether random starts compete with the pair's best point."""
    sample_size: int
    """Pairs that go through it whatever their need, to measure what it adds."""
    starts: int = 1
    noise: float = 0
    """The length of a random move in each step, as a share of the step's. It fades with the step."""
    cuts: tuple[tuple[int, int], ...] = ()
    """After this many steps, only this many of a pair's starts go on."""
    softness: float = 0
    """Of the rectifiers' slopes at the first step. It fades with the step."""

    @property
    def cost(self) -> int:
        """Steps for one pair."""
        ends = [0, *(step for step, _ in self.cuts), self.steps]
        counts = [self.starts, *(count for _, count in self.cuts)]
        return sum(count * (stop - start) for count, start, stop in zip(counts, ends, ends[1:], strict=False))


PHASES = (
    Phase(steps=3, first_step=1.0, restart=False, sample_size=32),
    Phase(steps=10, first_step=1.0, restart=False, sample_size=12),
    Phase(steps=12, first_step=2.0, restart=False, sample_size=12, softness=0.6),
    Phase(30, 2.0, restart=True, sample_size=6, starts=3, noise=0.7, cuts=((8, 2), (16, 1)), softness=0.15),
    Phase(50, 2.0, restart=True, sample_size=0, starts=6, noise=0.7, cuts=((10, 3), (20, 2), (36, 1)), softness=0.15),
)
LAST = len(PHASES) - 1
FIRST_RESTART = [phase.restart for phase in PHASES].index(True)
# No one softness suits every model, so each further round multiplies it by the next of these.
SOFTNESS_BY_ROUND = (1, 4, 0)
TARGETS = 9
QUANTILE = 0.9
CAUTION = 3.0
# A pair this close always goes on, however little the others gained.
NEAR_MISS = 0.005
# With fewer measurements, a phase is taken to add at least a third of what the one below does.
WELL_MEASURED = 12
RUGGED_GAIN = 0.03
# The limit, in steps for each surviving image and unit of caution.
STEPS_PER_SURVIVOR = 130
# A batch has a run for this share of the surviving images, within these bounds, even if fewer are in doubt.
WIDTH_SHARE = 0.22
MIN_WIDTH = 6
MAX_WIDTH = 36
# It stays that full for this many steps, or for half its width. Only the best runs of each pair are worth more.
FULL_STEPS = 16
MAX_BATCH_PIXELS = 2**23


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
        targets: int | None = None,
    ) -> None:
        self.model = model
        self.images = images
        self.labels = labels
        self.threat = context.threat
        self.caution = caution
        self.hints = context.hints
        self._allowance = caution * steps_per_survivor * context.threat.geometry.widening
        self._ascent = MarginAscent(model, images, labels, context.threat)
        scores = self._ascent.look_at(torch.arange(len(images), device=images.device), images)
        self._clean_scores = scores
        self._classes = context.classes
        self._targets_at_once = targets or TARGETS
        self.targets = self.phases_done = labels.new_empty(len(images), 0)
        """Both for each pair. The last phase can be repeated."""
        self.margins = self.clean_margins = scores.new_empty(len(images), 0)
        self.points = images.new_empty(len(images), 0, *images.shape[1:])
        self._add_targets()
        self.still_finding = False
        """Whether more starts would probably break more images."""
        self._gains = [images.new_empty(0) for _ in PHASES]
        self._largest_need_met = [images.new_zeros(()) for _ in PHASES]
        self._breaks = [0]
        """How many images each batch of runs broke, after a zero for the start."""
        self._limit_met_after: int | None = None
        """The batch after which the limit on steps first held a pair back."""
        self._round = 0
        self._round_limit = math.inf
        self._last_phase_broke = False

    @property
    def done(self) -> Tensor:
        return self._ascent.done

    @property
    def closest(self) -> Tensor:
        return self._ascent.closest

    @property
    def closest_margin(self) -> Tensor:
        return self._ascent.closest_margin

    @property
    def steps_taken(self) -> int:
        return self._ascent.steps_taken

    @property
    def limit(self) -> float:
        """On `steps_taken`."""
        few = self.model.effort.min_budget_images
        return self._round_limit if self._round else self._allowance * max(int((~self.done).sum()), few)

    def run(self, rank_all: bool = False) -> Tensor:
        """For each image, the first misclassified point, or else the one that came closest.

        `rank_all` estimates every target even of the images that fall at once.
        """
        for hint in self.hints:
            self.try_points(hint)
        if not rank_all:
            # One step towards the runner-up breaks most of what can be broken, and saves the other targets' gradients.
            self._estimate(slice(1))
            self.try_points(self.points[:, 0])
        self._estimate(slice(0 if rank_all else 1, None))
        rows = self._standing()
        self._run_phase(0, rows * self.targets.shape[1] + self._need()[rows].argmin(1))
        self._run_phases()
        self.still_finding = self._was_cut_short() or self._is_rugged()
        return self.closest

    def go_on(self, steps: float) -> None:
        """After `run`: a round of at most `steps` more, with twice the caution, more targets and another softness."""
        self._round, self._round_limit = self._round + 1, self.steps_taken + steps
        self.caution *= 2
        known = self.targets.shape[1]
        self._add_targets()
        self._estimate(slice(known, None))
        self._run_phases()

    def try_points(self, points: Tensor, rows: Tensor | None = None) -> None:
        """Takes up those that beat a pair's best. There is one for each image, and `rows` says which to look at."""
        if len(rows := self._standing() if rows is None else rows):
            scores = self._ascent.look_at(rows, points[rows])
            margins = losses.targeted_margin(scores, self.labels[rows], self.targets[rows])
            self._offer(rows, slice(None), points[rows, None], margins)

    def _add_targets(self) -> None:
        """The likeliest wrong classes that aren't targets yet."""
        taken = torch.cat([self.labels[:, None], self.targets], 1)
        rivals = self._clean_scores.nan_to_num().scatter(1, taken, -torch.inf)
        targets = rivals.topk(min(self._targets_at_once, self._classes - taken.shape[1])).indices
        if not targets.shape[1]:
            return
        margins = losses.targeted_margin(self._clean_scores, self.labels, targets)
        self.targets = torch.cat([self.targets, targets], 1)
        self.phases_done = torch.cat([self.phases_done, torch.zeros_like(targets)], 1)
        self.margins, self.clean_margins = (torch.cat([old, margins], 1) for old in (self.margins, self.clean_margins))
        self.points = torch.cat([self.points, self.images[:, None].expand(*targets.shape, *self.points.shape[2:])], 1)

    def _run_phases(self) -> None:
        going = True
        while going:
            going = False
            for index in range(len(PHASES)):
                going |= self._run_phase(index, self._next_pairs(index))

    def _was_cut_short(self) -> bool:
        """Whether images were still falling at the limit on steps, and more are within reach."""
        if self._limit_met_after is None or not any(self._breaks[self._limit_met_after :]):
            return False
        return bool((self._need() < self._reach()).any())

    def _is_rugged(self) -> bool:
        """Where new starts add this much to the typical pair, a few add enough to pairs that seemed out of reach."""
        gains = self._gains[FIRST_RESTART]
        return len(gains) >= WELL_MEASURED and float(gains.median()) > RUGGED_GAIN and not self.done.all()

    def _standing(self) -> Tensor:
        return (~self.done).nonzero()[:, 0]

    def _estimate(self, columns: slice) -> None:
        """Ranks the targets by gradient: one forward pass, then a backward pass for each."""
        rows = self._standing()
        images = self.images[rows]
        targets = self.targets[rows, columns]
        if not targets.numel():
            return
        _, margins, gradients = (self.model.rough or self.model).gradient(
            images, self._ascent.targeted_margin, self.labels[rows], targets
        )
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
        flat = NEAR_MISS * (0.5 + torch.arange(need.shape[1], device=need.device)) * (self.phases_done > FIRST_RESTART)
        need = torch.where(self.margins > self.clean_margins, need.clamp(max=1e30), flat)
        return need.masked_fill(self.done[:, None], torch.inf)

    def _reach(self) -> Tensor:
        """For each pair, the share by which the phases ahead might still multiply its progress."""
        gains = [self._likely_gain(index) for index in range(len(PHASES))]
        below = torch.stack(gains[1:FIRST_RESTART]).max()
        for index in range(FIRST_RESTART, len(PHASES)):
            if len(self._gains[index]) < WELL_MEASURED:
                gains[index] = torch.maximum(gains[index], below / 3)
            below = gains[index]
        ahead = (1 + torch.stack(gains)).flip(0).cumprod(0).flip(0) - 1
        repeats = (self.phases_done - LAST).clamp_min(0)
        # The last phase is repeated while it breaks images, and once a round for a near miss.
        again = ahead[LAST].clamp_min(NEAR_MISS) if self._last_phase_broke or self._round else NEAR_MISS
        again = (again / (1 + repeats) ** 2).masked_fill(
            (repeats > self._round + 1) & (not self._last_phase_broke), -torch.inf
        )
        return torch.where(repeats > 0, again, ahead[self.phases_done.clamp(max=LAST)].clamp_min(NEAR_MISS))

    def _likely_gain(self, index: int) -> Tensor:
        """The most that a phase is taken to add. What every pair gains needs less caution than what only some do."""
        gains = self._gains[index]
        need_met = self._largest_need_met[index]
        usual, high = (gains.quantile(share) if len(gains) else 0 * need_met for share in (0.5, QUANTILE))
        return torch.maximum(self.caution * (high - usual / 2), self.caution / 2 * need_met)

    def _width(self, survivors: int) -> int:
        return min(max(round(WIDTH_SHARE * survivors), MIN_WIDTH), MAX_WIDTH)

    def _next_pairs(self, index: int) -> Tensor:
        """The pairs for a phase's next batch: those within its reach, and then the most doubtful until it is full."""
        phase = PHASES[index]
        need = self._need().masked_fill(self.phases_done.clamp(max=LAST) != index, torch.inf)
        in_reach = need < self._reach()
        doubtful, waiting, survivors = torch.stack([in_reach.sum(), need.isfinite().sum(), (~self.done).sum()]).tolist()
        width = self._width(survivors)
        count = max(doubtful, math.ceil(phase.sample_size * width / MAX_WIDTH) - len(self._gains[index]))
        if count > 0:
            count = max(count, math.ceil(width / phase.starts))
        # A share of what is left. Near the limit, the long phases break the most for their cost.
        left = (self.limit - self.steps_taken) * (1 / 2 if index > 1 else 1 / 8)
        if left < doubtful * phase.cost and self._limit_met_after is None:
            self._limit_met_after = len(self._breaks) - 1
        fitting = max(1, MAX_BATCH_PIXELS // (phase.starts * self.images[0].numel()))
        count = max(0, min(count, waiting, int(left // phase.cost), fitting))
        order = need.flatten().argsort(stable=True)
        order = order[(~in_reach).flatten()[order].int().argsort(stable=True)]
        return order[:count]

    def _run_phase(self, index: int, pairs: Tensor) -> bool:
        """Takes `pairs` through a phase, and notes what it added. Returns whether there were any."""
        if not len(pairs):
            return False
        phase = PHASES[index]
        columns = self.targets.shape[1]
        survivors = int((~self.done).sum())
        margins = self.margins.view(-1)
        clean = self.clean_margins.view(-1)
        need = self._need().view(-1)[pairs]
        runs = self._starts(phase, pairs)
        step = 0
        width = self._width(survivors)
        softness = phase.softness * (SOFTNESS_BY_ROUND[self._round % len(SOFTNESS_BY_ROUND)] if phase.restart else 1)
        fading = cosine(torch.arange(phase.steps) / phase.steps).tolist()
        for stop, count in (*phase.cuts, (phase.steps, phase.starts)):
            runs = self._ascent.advance(runs, fading[step:stop], phase.first_step, phase.noise, softness)
            step = stop
            filling = math.ceil(width / len(pairs)) if step < max(FULL_STEPS, width // 2) else 0
            runs = runs.best_per_pair(max(count, filling))
        best_runs = self._ascent.finish(runs).best_per_pair(1)

        before = margins[best_runs.pairs]
        known = clean[best_runs.pairs]
        # What the first phase measures replaces the estimate, which can be as much too low as too high.
        after = best_runs.margins if index == 0 else torch.maximum(best_runs.margins, before)
        gains = ((after - before) / (before - known)).abs()
        self._gains[index] = torch.cat([self._gains[index], gains[gains.isfinite()]])
        points = self.points.flatten(0, 1)
        improved = per_image(best_runs.margins == after, points)
        points[best_runs.pairs] = torch.where(improved, best_runs.best, points[best_runs.pairs])
        margins[best_runs.pairs] = after
        self.phases_done.view(-1)[pairs] += 1

        # A break shows that the phase adds at least the smallest need among that image's pairs.
        smallest = need.new_full((len(self.images),), torch.inf).scatter_reduce(0, pairs // columns, need, "amin")
        broken = smallest.masked_fill(~self.done | (smallest == torch.inf), 0)
        self._largest_need_met[index] = torch.maximum(self._largest_need_met[index], broken.max())
        self._breaks.append(survivors - int((~self.done).sum()))
        if index == LAST:
            self._last_phase_broke = self._breaks[-1] > 0
        return True

    def _starts(self, phase: Phase, pairs: Tensor) -> Runs:
        """Each pair's best point, and then random ones: inside the ball and at its edge by turns."""
        pairs = pairs.repeat_interleave(phase.starts)
        rows = pairs // self.targets.shape[1]
        points = self.points.flatten(0, 1)[pairs]
        if phase.restart:
            images = self.images[rows]
            place = torch.arange(len(pairs), device=pairs.device) % phase.starts
            edge = self.threat.project(images + self.threat.eps * random_direction(self.threat, images), images)
            fresh = torch.where(per_image(place % 2 == 0, images), edge, self.threat.random_start(images))
            # In a repeat the best point is a known optimum, which would only win the cuts again.
            warm = (place == 0) & (self.phases_done.view(-1)[pairs] <= LAST)
            points = torch.where(per_image(warm, images), points, fresh)
        return Runs.starting(pairs, rows, self.targets.view(-1)[pairs], points)
