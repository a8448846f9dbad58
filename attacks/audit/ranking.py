"""A short trial on a few images, which finds the adaptive attacks that work on a defence, so that only those run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from attacks.audit.adaptive import ADAPTIVE_ATTACKS, AdaptiveAttack, Inner
from attacks.audit.surrogate_pgd import SurrogatePgd, log_odds, spread_of
from attacks.base import Context, Threat
from attacks.pgd_loop import PgdRuns
from attacks.surrogates.diagnostics import is_device_trouble, mean_cosine
from attacks.target import Target

NEARLY_AS_GOOD = 1.12
"""An attack is as good as another if its mistakes are at most this many times as far from the images."""
FEW_IMAGES = 12
"""Attacking up to this many images costs less than ranking the attacks."""


class Ranking(NamedTuple):
    """The outcome of the trial. An attack that doesn't apply, or only repeats an earlier one, is in neither field."""

    radii: dict[AdaptiveAttack, float]
    """The attacks that ran, the best first, each with the geometric mean distance at which it finds a mistake."""
    raised: list[AdaptiveAttack]
    """The attacks that raised an error."""


def trial_results(
    model: Target, images: Tensor, context: Context, attacks: Sequence[AdaptiveAttack] = ADAPTIVE_ATTACKS
) -> Ranking:
    """Runs a short trial of adaptive `attacks`, so that only the best need run in full.

    Returns the attacks that ran, each with the mean radius at which it finds a mistake, the smallest (best) first, and
    a list of those that raised. This is cached for each defence and threat. `images` are used only if `context.watched`
    holds no fixed sample of images.
    """
    assert context.watched is not None
    key = ("ranking", context.threat, tuple(attacks))
    return context.watched.once(key, partial(_run_trials, attacks, model, context), images)


def worthwhile(context: Context, model: Target, images: Tensor, max_attacks: int = 3) -> list[str]:
    """The titles of the adaptive attacks worth a full run: the few that did about as well as the best in a short trial.

    The trial measures the radius at which each attack finds a mistake, and a smaller one is better. Attacks that raised
    in it are included, so that their error is reported. A defence that is too slow for the trial gets all.
    """
    if not model.effort.runs_trials:
        return [attack.title for attack in ADAPTIVE_ATTACKS]
    radius_by_attack, raised = trial_results(model, images, context)
    best_radius = min(radius_by_attack.values(), default=0)
    # The smallest radius comes first, so the cut at `max_attacks` keeps the best.
    best = [attack for attack, radius in radius_by_attack.items() if radius <= NEARLY_AS_GOOD * best_radius]
    return [attack.title for attack in best[:max_attacks] + raised]


def best_attack(model: Target, images: Tensor, context: Context) -> AdaptiveAttack | None:
    """The adaptive attack that found the nearest mistakes in a short trial, for a caller that can afford only one.

    None where each attack raised or didn't suit the defence, and for a defence that is too slow for the trial.
    """
    if not model.effort.runs_trials:
        return None
    # `radii` maps each attack that ran to the radius at which it finds a mistake, the smallest first.
    return next(iter(trial_results(model, images, context).radii), None)


@dataclass(frozen=True)
class BestPiece:
    """The one adaptive attack of the audit that does best in a trial on a few images."""

    version: ClassVar = 4
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    uses_hints: ClassVar = "defended"
    stops_after_trial: ClassVar = True
    cost: ClassVar = (80, 80)
    noisy_cost: ClassVar = (600, 600)
    calls_per_block: ClassVar = 300

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Tries adversarial examples from the undefended model, then one adaptive attack on the images that resist.

        That attack is the one that did best in a short trial on this defence. The trial may learn Jacobians, which
        costs more than attacking a few images, so those first get BPDA with the identity. Returns the candidates.
        """
        points, is_robust = _try_transfer_examples(model, images, labels, context)
        if 0 < is_robust.sum() <= FEW_IMAGES and not model.randomized:
            found = Inner().run(model, images[is_robust], labels[is_robust], replace(context, findings={}))
            points[is_robust] = found.view_as(images[is_robust])
            is_robust &= ~model.fooled(model(points), labels)
        attack = best_attack(model, images, context) if is_robust.any() and not context.is_trial else None
        if attack is None:
            return points[None]
        robust_images = images[is_robust]
        # `findings` are an attack's notes for the report. The inner attack's are dropped, not stored as this one's.
        found = attack.run(model, robust_images, labels[is_robust], replace(context, findings={}))
        # The attack returns one batch or a stack of them. In each, the images that were broken already keep their
        # example.
        found = found.view(-1, *robust_images.shape)
        candidates = points.expand(len(found), *points.shape).clone()
        candidates[:, is_robust] = found
        return candidates


def _try_transfer_examples(model: Target, images: Tensor, labels: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """Tries the undefended model's adversarial examples (`context.hints`), which is cheaper than a new attack.

    Returns each image's first one that fools the defence, or else the image, and which images are still robust. They
    aren't tried on a random defence, where one call proves nothing.
    """
    points = images.clone()
    is_robust = torch.ones_like(labels, dtype=torch.bool)
    # `watched` describes the defence. Without it, there is no telling whether that is random.
    if context.watched is None or context.watched.randomized:
        return points, is_robust
    for examples in context.hints:
        rows = is_robust.nonzero()[:, 0]
        if len(rows):
            broken = rows[model.fooled(model(examples[rows]), labels[rows])]
            points[broken] = examples[broken]
            is_robust[broken] = False
    return points, is_robust


def _run_trials(
    attacks: Sequence[AdaptiveAttack], model: Target, context: Context, images: Tensor, same_cosine: float = 0.97
) -> Ranking:
    """Runs each attack that suits the defence briefly on `images`, and ranks them by how near they find mistakes.

    The ranking decides which attacks get a full run. One whose first gradient has a cosine of `same_cosine` or more
    with an earlier one's would repeat its work. It is left out, unless its radius is under the best so far divided by
    `NEARLY_AS_GOOD`, the factor within which two radii count as a tie.
    """
    assert context.watched is not None  # the defence, with access to the base model inside it
    radii: dict[AdaptiveAttack, float] = {}
    raised = []
    earlier_gradients: list[Tensor] = []
    for attack in attacks:
        try:
            surrogate = attack.build_surrogate(context.watched, images, context)
            if surrogate is None:
                continue
            radius, gradient = _trial(attack.pgd_for(surrogate.outputs, model, context), images)
        except Exception as error:
            if is_device_trouble(error):
                raise
            raised.append(attack)
            continue
        is_new = all(mean_cosine(gradient, earlier) < same_cosine for earlier in earlier_gradients)
        if is_new or radius < min(radii.values()) / NEARLY_AS_GOOD:
            radii[attack] = radius
            earlier_gradients.append(gradient)
    best_first = sorted(radii, key=lambda attack: radii[attack])
    return Ranking({attack: radii[attack] for attack in best_first}, raised)


def _trial(pgd: SurrogatePgd, images: Tensor, max_draws: int = 3, step_size: float = 0.6) -> tuple[float, Tensor]:
    """Measures an attack's strength cheaply: PGD in a ball that grows each step, until each prediction changes.

    Returns the geometric mean of the radii that this took, and the first gradient, which shows if two attacks are
    alike. An image that never breaks counts with twice the largest radius.

    Args:
        pgd: The attack's search. Its surrogate is left averaging at most `max_draws` draws.
        images: The images to try it on.
        max_draws: The most draws that a gradient averages.
        step_size: Each step's length, as a share of the current radius.
    """
    # Any mistake counts, even one that a detector refuses: another attack deals with the detector.
    model = pgd.ignoring_refusals().surrogate
    model.draws = min(model.draws, max_draws)
    clean_outputs = model(images)
    # The outputs are the surrogate's `scores`, for the loss, and the real defence's `logits`. The best class of the
    # latter, leaving out a detector's "refuse" column, serves as the label, so that every image starts unbroken.
    labels = model.criterion.scores(model.logits(clean_outputs)).argmax(1)
    # The loss is the log-odds of a mistake, on scores that are rescaled by their clean standard deviation.
    spread = spread_of(model.scores(clean_outputs))
    loss = model.on_scores(log_odds)
    radii = _growing_radii(pgd.threat, images)
    radius_needed = images.new_full((len(images),), 2 * radii[-1])
    size = images.new_full((1,), step_size)
    runs = PgdRuns(images, images)
    _, _, first_gradient = model.gradient(images, loss, labels, spread)
    gradient = first_gradient
    for radius in runs.while_active(radii):
        runs.step(Threat(pgd.threat.norm, radius), gradient, size)
        outputs, _, gradient = model.gradient(runs.points, loss, labels[runs.rows], spread[runs.rows])
        broken = model.broken(outputs, labels[runs.rows])
        radius_needed[runs.rows[broken]] = radius
        runs.keep(~broken)
        gradient = gradient[~broken]
    return float(radius_needed.log().mean().exp()), first_gradient


def _growing_radii(
    threat: Threat, images: Tensor, smallest: float = 1 / 8, largest: float = 16, steps: int = 16
) -> list[float]:
    """The eps for each step of the short PGD run that ranks attacks by the radius at which they first succeed.

    They grow geometrically from `smallest` to `largest` times eps, but never past the whole pixel range.
    """
    factors = torch.logspace(math.log2(smallest), math.log2(largest), steps, base=2)
    return (threat.eps * factors).clamp(max=threat.whole_range(images)).tolist()
