"""Does a piece's gradient predict what small steps do to the real defence?

The steps go in random directions. Along the gradient itself, a blur of several true gradients would pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attacks import losses
from attacks.audit.ascent import Climber
from attacks.base import Context
from attacks.surrogates.routes import depends_on_image, probe_amplitude, signs_like

DIRECTIONS = 48
# docs/verdicts.md states these.
MIN_COSINE = 0.5
POOR_COSINE = 0.3
MAX_POOR_SHARE = 0.25
# For a random defence with a filter such as a median, where no exact way back checks on a rough one.
MIN_COSINE_UNCHECKED = 0.75
# Where less of a step's effect than this repeats, noise drowns it.
MIN_REPEATING = 0.05
# In medians. A step that changes the defence's branch has an effect far beyond the others.
LARGEST_EFFECT = 4.5
FEWEST_SOFT_VALUES = 100


class Fidelity(NamedTuple):
    passed: bool
    text: str


def measure(climber: Climber, images: Tensor, labels: Tensor, context: Context, real_scores: bool) -> Fidelity:
    """Each step is taken at two nearby points, so that rounding and noise in the defence aren't held against it."""
    watched = context.watched
    route = climber.route
    step = probe_amplitude(context, images)
    assert watched is not None
    centres = [(images + step * signs_like(images)).clamp(step, 1 - step) for _ in range(2)]
    first = centres[0]
    outputs = route(first)
    targets = route.scores(outputs).nan_to_num().scatter(1, labels[:, None], -torch.inf).argmax(1)
    is_soft = len(watched.look(first)[0].unique()) >= min(FEWEST_SOFT_VALUES, len(first) * climber.classes / 2)

    @torch.no_grad()
    def margin(points: Tensor, seed: int) -> Tensor:
        with watched.seeded(seed):
            scores = (
                watched.criterion.scores(watched.look(points)[0])
                if is_soft and not real_scores
                else route.scores(route._model(points))
            )
        return losses.targeted_margin(scores, labels, targets).nan_to_num()

    gradients = [route.gradient(each, route.on_scores(losses.targeted_margin), labels, targets)[2] for each in centres]
    effects = []
    predictions = []
    for index in range(DIRECTIONS):
        move = step * signs_like(images)
        effects.append(
            torch.stack(
                [
                    margin(each + move, 2 * index + side) - margin(each - move, 2 * index + side)
                    for side, each in enumerate(centres)
                ]
            )
        )
        predictions.append(torch.stack([(each * move).flatten(1).sum(1) for each in gradients]))
    real = _scaled(torch.stack(effects, 2))
    predicted = _scaled(torch.stack(predictions, 2))
    if (real[0] * real[1]).mean() < MIN_REPEATING:
        return _along_gradient(margin, first, step * gradients[0].sign(), gradients[0])
    # Across the two points, so that each side's noise cancels.
    shared = (real * predicted.flip(0)).mean((0, 2))
    repeating = (real[0] * real[1]).mean(1), (predicted[0] * predicted[1]).mean(1)
    cosine = min(1, float(shared.mean() / (repeating[0].mean() * repeating[1].mean()).clamp_min(1e-6).sqrt()))
    cosine *= bool(repeating[1].mean() >= MIN_REPEATING)
    each = shared / (repeating[0] * repeating[1]).clamp_min(1e-6).sqrt()
    poor = 0 if watched.randomized else int((each < POOR_COSINE).sum())
    text = f"its gradient has a cosine of {cosine:.2f} with the effect of small steps"
    text += f", and under {POOR_COSINE} on {poor} of {len(images)} images" * bool(poor)
    if (
        watched.randomized
        and MIN_COSINE <= cosine < MIN_COSINE_UNCHECKED
        and depends_on_image(watched, images, context)
    ):
        return Fidelity(False, f"{text}, where a random filter that adapts to the image needs {MIN_COSINE_UNCHECKED}")
    return Fidelity(cosine >= MIN_COSINE and poor <= MAX_POOR_SHARE * len(images), text)


def _scaled(values: Tensor) -> Tensor:
    """Of shape (points, images, directions). Each image weighs the same."""
    limit = LARGEST_EFFECT * values.abs().transpose(0, 1).flatten(1).median(1).values[:, None]
    values = values.clamp(-limit, limit)
    return values / values.square().mean((0, 2), keepdim=True).sqrt().clamp_min(1e-30)


def _along_gradient(
    margin: Callable[[Tensor, int], Tensor], points: Tensor, move: Tensor, gradient: Tensor
) -> Fidelity:
    real = sum(float((margin(points + move, seed) - margin(points - move, seed)).sum()) for seed in range(DIRECTIONS))
    share = real / DIRECTIONS / max(1e-30, float((2 * move * gradient).sum()))
    return Fidelity(
        MIN_COSINE <= share <= 1 / MIN_COSINE,
        f"a step along its gradient has {share:.0%} of the effect that it predicts",
    )
