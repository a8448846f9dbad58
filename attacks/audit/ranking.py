"""Finds out on a few images which of the audit's pieces work on a defence, so that only those are paid for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from attacks.audit.ascent import Climber, log_odds, spread_of
from attacks.audit.pieces import PIECES, Piece
from attacks.base import Context, Threat
from attacks.batching import is_out_of_memory
from attacks.faults import spoils_process
from attacks.search.runs import climb
from attacks.surrogates.routes import likeness
from attacks.target import Target

# In units of eps: a trial's ball grows from the first to the second, a little at each step.
SMALLEST = 1 / 8
LARGEST = 16
STEPS = 16
TRIAL_DRAWS = 3
# A piece is worth running if its mistakes are at most this many times as far away as the best piece's.
NEARLY_AS_GOOD = 1.12
MAX_PIECES = 3
# The cosine from which two pieces' gradients count as the same.
SAME = 0.97


def radii(model: Target, images: Tensor, context: Context, pieces: Sequence[Piece] = PIECES) -> dict[str, float]:
    """By title, the best first: the geometric mean distance at which it finds a mistake. NaN, last, where it raised.

    One that doesn't apply, or that repeats an earlier one, is left out.
    """
    assert context.watched is not None

    def learn(sample: Tensor) -> dict[str, float]:
        found = dict[str, float]()
        gradients = list[Tensor]()
        for piece in pieces:
            try:
                if (routes := piece.routes(context.watched, sample, context)) is None:  # type: ignore[arg-type]
                    continue
                radius, gradient = _trial(piece.climber(routes(None), model, context), sample)
            except Exception as error:
                if is_out_of_memory(error) or spoils_process(error):
                    raise
                found[piece.title] = math.nan
                continue
            if (
                all(likeness(gradient, other) < SAME for other in gradients)
                or radius < min(found.values()) / NEARLY_AS_GOOD
            ):
                found[piece.title] = radius
                gradients.append(gradient)
        return dict(sorted(found.items(), key=lambda item: math.inf if math.isnan(item[1]) else item[1]))

    return context.watched.once(("radii", context.threat, tuple(each.title for each in pieces)), learn, images)


def worthwhile(context: Context, model: Target, images: Tensor) -> list[str]:
    """The best pieces, and those that raised, so that the audit reports their error. A slow defence gets no trial."""
    if not model.effort.runs_trials:
        return [piece.title for piece in PIECES]
    found = radii(model, images, context)
    best = [title for title, radius in found.items() if radius <= NEARLY_AS_GOOD * next(iter(found.values()))]
    return best[:MAX_PIECES] + [title for title, radius in found.items() if math.isnan(radius)]


def best_piece(model: Target, images: Tensor, context: Context) -> Piece | None:
    """None where none works. A slow defence gets no trial."""
    found = radii(model, images, context) if model.effort.runs_trials else {}
    working = [title for title, radius in found.items() if not math.isnan(radius)]
    return next(piece for piece in PIECES if piece.title == working[0]) if working else None


@dataclass(frozen=True)
class BestPiece:
    """The one piece of the audit that does best in a trial on a few images."""

    version: ClassVar = 2
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    uses_hints: ClassVar = "defended"
    cost: ClassVar = (80, 80)
    noisy_cost: ClassVar = (600, 600)
    calls_per_block: ClassVar = 300

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        points = images.clone()
        standing = torch.ones_like(labels, dtype=torch.bool)
        for hint in context.hints if context.watched and not context.watched.randomized else ():
            if len(rows := standing.nonzero()[:, 0]):
                fooled = rows[model.fooled(model(hint[rows]), labels[rows])]
                points[fooled] = hint[fooled]
                standing[fooled] = False
        if not standing.any() or (piece := best_piece(model, images, context)) is None:
            return points
        candidates = piece.run(model, images[standing], labels[standing], replace(context, findings={}))
        candidates = candidates.view(-1, *images[standing].shape)
        stack = points.expand(len(candidates), *points.shape).clone()
        stack[:, standing] = candidates
        return stack


def _trial(climber: Climber, images: Tensor) -> tuple[float, Tensor]:
    """With its first gradient. The labels are the defence's own answers."""
    route = (climber.ignoring_refusals() if climber.route.refuses else climber).route
    route.draws = min(route.draws, TRIAL_DRAWS)
    outputs = route(images)
    labels = route.criterion.scores(outputs[:, -(climber.classes + route.criterion.extra_columns) :]).argmax(1)
    spread = spread_of(route.scores(outputs))
    threat = climber.threat
    whole = threat.whole_range(images)
    sizes = (threat.eps * torch.logspace(math.log2(SMALLEST), math.log2(LARGEST), STEPS, 2)).clamp(max=whole).tolist()
    needed = images.new_full((len(images),), 2 * sizes[-1])
    rows = torch.arange(len(images), device=images.device)
    points = images
    velocity = torch.zeros_like(images)
    first = None
    for reached, size in zip([None, *sizes], [*sizes, sizes[-1]], strict=True):
        outputs, _, gradient = route.gradient(points, route.on_scores(log_odds), labels[rows], spread[rows])
        first = gradient if first is None else first
        if reached is not None:
            fooled = route.broken(outputs, labels[rows])
            needed[rows[fooled]] = reached
            rows, points, velocity, gradient = (each[~fooled] for each in (rows, points, velocity, gradient))
            if not len(rows):
                break
        points = climb(Threat(threat.norm, size), images[rows], points, velocity, gradient, images.new_full((1,), 0.6))
    assert first is not None
    return float(needed.log().mean().exp()), first
