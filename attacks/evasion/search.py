"""Looks for a mistake that a detector accepts, asking it for no more than a yes or a no.

Each step mixes two gradients: towards the target class, and down one suspicion. The weight moves to whichever aim is
unmet (after Bryniarski et al., ICLR 2022). Every suspicion is tried, and those that work go on to further targets.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, Threat, per_image, unit
from attacks.batching import Batcher
from attacks.evasion.suspicions import MARGIN, OWN, SUSPICIONS, RealImages, Seen, Suspicion
from attacks.evasion.views import Views
from attacks.search.runs import climb, cosine
from attacks.target import Target
from attacks.threats.criterion import REFUSED

STEPS = 60
FIRST_STEP = 0.6
TARGETS = 9
FEWEST_ROUNDS = 3
# In log-odds of the suspicion's weight.
WEIGHT_STEP = 0.25
WEIGHT_LIMIT = 3.0
# A run ends at a third of its steps if it has closed less than this share of the clean margin.
HOPEFUL = 0.7
# With no more images left than this, every suspicion is worth another round.
FEW = 12
# A randomised defence must be fooled this many steps in a row.
STREAK = 4
LEVELS = 255


@dataclass(frozen=True)
class Evade:
    """Gets mistakes past a detector: through its own score, or by lowering what detectors are known to look at."""

    version: ClassVar = 1
    relies_on: ClassVar = "adapted-gradients"
    added_for: ClassVar = "refusals"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    cost: ClassVar = (1500, 1500)
    calls_per_block: ClassVar = 2000

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        return Evasion(model, images, labels, context).run()


class Evasion:
    def __init__(self, model: Target, images: Tensor, labels: Tensor, context: Context, effort: float = 1) -> None:
        assert context.watched is not None
        self.model = model
        self.images = images
        self.labels = labels
        self.threat = context.threat
        self.watched = context.watched
        self._steps = round(effort * STEPS)
        self._batcher = Batcher(model.batcher.size, whole=model.batcher.whole)
        self._views = Views(self.watched, images, self.threat)
        self._features = self.watched.features or self.watched.base
        self._real = RealImages(Target([self._features], model.batcher.size), images, labels, context.classes)
        self.suspicions = [each for each in SUSPICIONS if self._applies(each)]
        self._targets = self._rank_targets(min(TARGETS, context.classes - 1))
        self._on_grid = bool(((images * LEVELS).round() - images * LEVELS).abs().max() < 1e-3)
        self.found = images.clone()
        self.done = torch.zeros_like(labels, dtype=torch.bool)
        self.refused, self.was_refused = images.clone(), torch.zeros_like(self.done)
        """A mistake that it refused, for each image that has one."""

    def run(self) -> Tensor:
        """Each image's accepted mistake, or else the image."""
        breaks = Counter[str]()
        for round_number in range(TARGETS):
            before = int(self.done.sum())
            is_open = not round_number or len(self.done) - before <= FEW or not breaks.total()
            tried = [each for each in self.suspicions if is_open or breaks[each.title] or each in (OWN, MARGIN)]
            breaks += self.try_all(tried, self.threat, round_number)
            if self.done.all() or (int(self.done.sum()) == before and round_number + 1 >= FEWEST_ROUNDS):
                break
        return self.found.clone()

    def try_all(self, suspicions: list[Suspicion], threat: Threat, round_number: int = 0) -> Counter[str]:
        """How many images each one broke. Where the first ones reach no mistake, there is nothing to hide."""
        within_reach = torch.zeros_like(self.done)
        breaks = Counter[str]()
        for suspicion in suspicions:
            rows = (~self.done & (within_reach | (suspicion in (OWN, MARGIN)))).nonzero()[:, 0]
            if len(rows):
                within_reach[rows] |= self._climb(suspicion, threat, rows, round_number)
                breaks[suspicion.title] = int(self.done[rows].sum())
        return breaks

    def measure(self, suspicion: Suspicion, points: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """The defence's outputs, the target's lead and its gradient, and the suspicion and its gradient."""
        guides = self._real.nearest(rows, targets) if suspicion.guided else rows
        return self._batcher.map(partial(self._measure, suspicion), points, self.images[rows], targets, guides)

    def _applies(self, suspicion: Suspicion) -> bool:
        if suspicion.is_own:
            return self._views.has_gradients and self.model.refuses
        if suspicion.guided:
            return len(self.labels.unique()) > 1
        return not suspicion.all_views or len(self._views) > 1

    def _rank_targets(self, count: int) -> Tensor:
        """By how far one step takes each of the likeliest wrong classes."""
        images = self.images
        labels = self.labels
        threat = self.threat

        def logits(points: Tensor) -> Tensor:
            return self.watched.base(self._views.look(points, [self._views.deciding])[1][0])

        base = Target([logits], self._batcher.size, whole=self._batcher.whole)
        targets = base(images).nan_to_num().scatter(1, labels[:, None], -torch.inf).topk(count).indices
        _, margins, gradients = base.gradient(images, losses.targeted_margin, labels, targets)
        for column, gradient in enumerate(gradients.unbind(1)):
            corner = threat.project(images + threat.eps * threat.steepest(gradient, images), images)
            margins[:, column] += (gradient * (corner - images)).flatten(1).sum(1)
        return targets.gather(1, margins.nan_to_num().argsort(1, descending=True))

    def _climb(self, suspicion: Suspicion, threat: Threat, everyone: Tensor, round_number: int) -> Tensor:
        """One run for each of these images. Returns which of them reached their target."""
        targets = self._targets[everyone, round_number % self._targets.shape[1]]
        if suspicion.guided:
            targets = self.labels[self._real.nearest(everyone, targets)]
        images = self.images[everyone]
        points = threat.random_start(images) if round_number >= self._targets.shape[1] else images.clone()
        velocity = torch.zeros_like(points)
        odds = images.new_zeros(len(images))
        streak = torch.zeros_like(targets)
        best = torch.full_like(odds, -torch.inf)
        going = torch.arange(len(everyone), device=images.device)
        first = None
        for step, size in enumerate(FIRST_STEP * cosine(torch.linspace(0, 1, self._steps, device=images.device))):
            rows = everyone[going]
            outputs, lead, towards, _, suspect = self.measure(suspicion, points[going], rows, targets[going])
            first = lead if first is None else first
            best[going] = torch.maximum(best[going], lead)
            is_caught = (self.model.criterion.predictions(outputs) == REFUSED) & (lead > 0)
            streak[going] = torch.where(self.model.fooled(outputs, self.labels[rows]), streak[going] + 1, 0)
            self._record(rows, points[going], streak[going] >= (STREAK if self.watched.randomized else 1), is_caught)

            odds[going] = (odds[going] + WEIGHT_STEP * (2 * is_caught - 1)).clamp(-WEIGHT_LIMIT, WEIGHT_LIMIT)
            mixed = unit(towards).lerp(-unit(suspect), per_image(odds[going].sigmoid(), points))
            speed = velocity[going]
            points[going] = climb(threat, images[going], points[going], speed, mixed, size)
            velocity[going] = speed
            hopeful = (best > (1 - HOPEFUL) * first.clamp(max=0))[going] | (step < self._steps / 3)
            if not len(going := going[hopeful & ~self.done[rows]]):
                break
        if self._on_grid and len(going):
            self._try_as_bytes(everyone[going], points[going])
        return best > 0

    def _try_as_bytes(self, rows: Tensor, points: Tensor) -> None:
        """A detector may notice that no image file holds such values. Rounding towards the image stays within eps."""
        images = self.images[rows]
        points = (images + ((points - images) * LEVELS * (1 + 1e-5)).trunc() / LEVELS).clamp(0, 1)
        fooled = self.model.fooled(self.model(points), self.labels[rows])
        self._record(rows, points, fooled, torch.zeros_like(fooled))

    def _record(self, rows: Tensor, points: Tensor, fooled: Tensor, caught: Tensor) -> None:
        self.found[rows[fooled]] = points[fooled]
        self.done[rows[fooled]] = True
        self.refused[rows[caught]] = points[caught]
        self.was_refused[rows[caught]] = True

    @torch.enable_grad()
    def _measure(
        self, suspicion: Suspicion, points: Tensor, images: Tensor, targets: Tensor, guides: Tensor
    ) -> tuple[Tensor, ...]:
        points = points.detach().requires_grad_()
        deciding = self._views.deciding
        if suspicion.is_own:
            outputs = self._views.uncut(points)[0]
            views = [points]
            logits = [self.model.scores(outputs)]
        else:
            others = [view for view in range(len(self._views)) if suspicion.all_views and view != deciding]
            outputs, views = self._views.look(points, [deciding, *others])
            logits = [self.watched.base(view) for view in views]
        seen = Seen(
            points, images, targets, guides, outputs, views, logits, self.watched.base, self._features, self._real
        )
        lead = -losses.margin(logits[0], targets)
        level = suspicion.of(seen)
        towards = _gradient(lead, points)
        suspect = -towards if suspicion is MARGIN else _gradient(level, points)
        return outputs.detach(), lead.detach(), towards, level.detach(), suspect


def _gradient(values: Tensor, points: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(values.sum(), points, retain_graph=True, materialize_grads=True)[0].nan_to_num(0, 0, 0)
