"""How every gradient piece of the audit searches. Only the defence's own answer ends it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, Threat, per_image
from attacks.search.runs import climb, cosine
from attacks.search.schedule import CAUTION, Search
from attacks.surrogates.routes import Route
from attacks.target import Target
from attacks.threats.criterion import Misclassification

OPENING_STEPS = 30
FINAL_STEPS = 50
FINALISTS = 2
# Under a third of what `fast` may take: a step of the audit can cost many calls of the defence.
STEPS_PER_SURVIVOR = 40
# A randomised defence must be fooled, on the mean of its draws, this many steps in a row.
STREAK = 4


class RouteTarget(Target):
    """A route, batched and judged as `like` is. Its scores are climbed, and the defence's logits say what is broken."""

    def __init__(
        self, route: Route, classes: int, like: Target, draws: int = 1, criterion: Misclassification | None = None
    ) -> None:
        batcher = like.batcher
        criterion = criterion or like.criterion
        super().__init__([route], batcher.size, draws, like.tolerance, batcher.whole, like.effort, criterion)
        self._width = classes + criterion.extra_columns

    @classmethod
    def of(cls, target: Target, classes: int) -> "RouteTarget":
        """From any target whose model is a route."""
        return target if isinstance(target, cls) else cls(target._model, classes, target, target.draws)

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs[:, : -self._width]

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs[:, -self._width :]

    def broken(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().broken(self.logits(logits), labels)

    def fooled(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().fooled(self.logits(logits), labels)


@dataclass(frozen=True)
class Climber:
    """`route` wraps a `Route`. `effort` multiplies the steps."""

    route: Target
    threat: Threat
    classes: int
    randomized: bool
    effort: float = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "route", RouteTarget.of(self.route, self.classes))

    def ignoring_refusals(self) -> "Climber":
        """The same search, on the classifier behind a detector."""
        route = self.route
        criterion = Misclassification(self.route.criterion.extra_columns)
        return replace(self, route=RouteTarget(route._model, self.classes, route, route.draws, criterion))

    def is_fooled(self, points: Tensor, labels: Tensor) -> Tensor:
        """Beyond doubt: a random defence, several times in a row."""
        trials = [self.route.fooled(self.route(points), labels) for _ in range(STREAK if self.randomized else 1)]
        return torch.stack(trials).all(0)

    def attack(self, images: Tensor, labels: Tensor) -> Tensor:
        """A stack of candidates. One run on the cross-entropy, and then the targets."""
        chunks = zip(images.split(self.route.batcher.size), labels.split(self.route.batcher.size), strict=True)
        return torch.cat([self._attack(*chunk) for chunk in chunks], 1)

    def run(
        self, images: Tensor, start: Tensor, labels: Tensor, steps: int, loss: Callable[..., Tensor], *arguments: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The best points, their `loss(scores, *arguments)`, and which of them fool the defence."""
        steps = max(1, round(steps * self.effort))
        best = start.clone()
        highest = start.new_full((len(start),), -torch.inf)
        rows = torch.arange(len(start), device=start.device)
        streak = torch.zeros_like(labels)
        points = start
        velocity = torch.zeros_like(start)
        needed = STREAK if self.randomized else 1
        climbed = self.route.on_scores(loss)
        for size in (0.5 if self.randomized else 1.0) * cosine(torch.linspace(0, 1, steps + 1, device=start.device)):
            outputs, values, gradient = self.route.gradient(points, climbed, *(each[rows] for each in arguments))
            fooled = self.route.fooled(outputs, labels[rows])
            streak[rows] = torch.where(fooled, streak[rows] + 1, 0)
            # Among noisy losses the highest is only the luckiest, so there the last point is kept.
            keep = torch.ones_like(fooled) if self.randomized else fooled | (values > highest[rows])
            best[rows[keep]] = points[keep]
            highest[rows[keep]] = values[keep]
            going = streak[rows] < needed
            rows = rows[going]
            points = points[going]
            velocity = velocity[going]
            gradient = gradient[going]
            if not len(rows):
                break
            points = climb(self.threat, images[rows], points, velocity, gradient, size)
        return best, highest, streak >= needed

    def _attack(self, images: Tensor, labels: Tensor) -> Tensor:
        clean = self.route.scores(self.route(images))
        opening, _, done = self.run(images, images, labels, OPENING_STEPS, log_odds, labels, spread_of(clean))
        if not len(rows := (~done).nonzero()[:, 0]):
            return opening[None]
        context = Context(self.threat, 0, self.classes, (opening[rows],))
        allowance = STEPS_PER_SURVIVOR / self.route.draws**0.5
        search = Search(self.route, images[rows], labels[rows], context, CAUTION * self.effort, allowance)
        opening[rows] = search.run()
        return self._settle(search, opening, rows) if self.randomized else opening[None]

    def _settle(self, search: Search, found: Tensor, rows: Tensor) -> Tensor:
        """Under noise the search keeps its luckiest points. So the best targets get a run that keeps its last one."""
        # A target that the search took less than two thirds of the way is out of reach.
        candidates = [found]
        is_hopeful = (search.margins > search.clean_margins / 3) | search.done[:, None]
        is_open = torch.ones_like(rows, dtype=torch.bool)
        for columns in search.margins.argsort(1, descending=True)[:, :FINALISTS].unbind(1):
            final = found.clone()
            if len(going := (is_open & is_hopeful.gather(1, columns[:, None])[:, 0]).nonzero()[:, 0]):
                pairs = (going, columns[going])
                labels = search.labels[going]
                start = torch.where(per_image(search.done[going], found), search.closest[going], search.points[pairs])
                final[rows[going]], _, fooled = self.run(
                    search.images[going],
                    start,
                    labels,
                    FINAL_STEPS,
                    losses.targeted_margin,
                    labels,
                    search.targets[pairs],
                )
                is_open[going[fooled]] = False
            candidates.append(final)
        # Draws may yet fall in a near miss's favour, so the judge chooses among them.
        return torch.stack(candidates)


def spread_of(scores: Tensor) -> Tensor:
    return scores.nan_to_num().std(1, keepdim=True).clamp_min(1e-12)


def log_odds(scores: Tensor, labels: Tensor, spread: Tensor) -> Tensor:
    """The log-odds of a mistake, which never saturates, on scores of an ordinary size."""
    scaled = 3 * scores / spread
    return scaled.scatter(1, labels[:, None], -torch.inf).logsumexp(1) - scaled.gather(1, labels[:, None])[:, 0]
