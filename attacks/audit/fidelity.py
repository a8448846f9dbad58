"""The test `faithful`: whether an attack's surrogate behaves like the real defence, in its loss and in its gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from attacks import losses
from attacks.audit.surrogate_pgd import SurrogatePgd, SurrogateTarget
from attacks.base import Context, TestResult, per_image
from attacks.surrogates.diagnostics import is_nonlinear
from attacks.surrogates.jacobians.dense import is_small
from attacks.surrogates.jacobians.probes import probe_amplitude, random_signs
from attacks.watched import Watched

SeededMargin = Callable[[Tensor, int], Tensor]
"""Gives each image's targeted margin at some points, with a random defence drawing from the given seed."""

MIN_REPEATABILITY = 0.05
"""Where less than this share of a step's effect repeats at a nearby point, noise drowns it."""


def check_faithful(
    pgd: SurrogatePgd,
    images: Tensor,
    labels: Tensor,
    examples: Tensor,
    context: Context,
    has_real_scores: bool,
    max_gap: float = 0.35,
) -> TestResult:
    """Tests that an attack's surrogate behaves like the real defence, as a failed attack on a poor one proves nothing.

    The surrogate's margin must be near zero where the defence changes its answer, and its gradient must predict the
    effect of small steps. A slow defence gets fewer of those.

    Args:
        pgd: The attack's search.
        images: Images that the defence classifies correctly.
        labels: Their classes.
        examples: An adversarial example for each image, at any distance.
        context: The threat model, and the real defence as `watched`.
        has_real_scores: Whether the surrogate's scores are what a network inside the defence really gives.
        max_gap: The most that the surrogate's margin may be on the defence's decision boundary, as a share of its
            margin at the clean image. docs/audit-limits.md states it.
    """
    gap = _gap_at_boundary(pgd.surrogate, images, labels, examples)
    if gap > max_gap:
        text = f"where the real defence changes its answer, the surrogate still has {gap:.0%} of its clean logit margin"
        return TestResult(passed=False, result=f"{text} (the limit is {max_gap:.0%})")
    if pgd.surrogate.effort.probes_in_depth:
        return check_gradient(pgd, images, labels, context, has_real_scores)
    return check_gradient(pgd, images[:4], labels[:4], context, has_real_scores, directions=24)


def check_gradient(
    pgd: SurrogatePgd,
    images: Tensor,
    labels: Tensor,
    context: Context,
    has_real_scores: bool,
    directions: int = 48,
    min_cosine: float = 0.5,
    min_cosine_for_filter: float = 0.75,
    poor_cosine: float = 0.3,
    max_poor_share: float = 0.25,
) -> TestResult:
    """Tests whether the surrogate's gradient predicts what small steps do to the real defence's margin.

    The steps go in random directions: along the gradient itself, even a mean of the gradients of a defence's several
    transformations would pass. Each is taken at two nearby points, so that rounding and noise in the defence aren't
    held against the gradient. docs/audit-limits.md states the thresholds.

    Args:
        pgd: The attack's search.
        images: The images to step around.
        labels: Their classes.
        context: The threat model, and the real defence as `watched`.
        has_real_scores: Whether the surrogate's scores are what a network inside the defence really gives.
        directions: How many random steps are taken.
        min_cosine: The least cosine between the predicted and the real effects, over all images.
        min_cosine_for_filter: The least cosine behind a filter such as a median, where our BPDA with an exact
            Jacobian, which catches what a rough gradient misses, can't run: on a random or slow defence, or on large
            images.
        poor_cosine: An image with a lower cosine of its own is poorly predicted. A random defence isn't tested so.
        max_poor_share: The largest share of the images that may be poorly predicted.
    """
    watched = context.watched
    assert watched is not None
    model = pgd.surrogate
    step = probe_amplitude(context.threat, images)
    centres = [(images + step * random_signs(images.shape, like=images)).clamp(step, 1 - step) for _ in range(2)]
    # The margin is that of each image's likeliest wrong class.
    targets = model.scores(model(centres[0])).nan_to_num().scatter(1, labels[:, None], -torch.inf).argmax(1)
    # The real effects are measured on the surrogate's scores if those are a real network's. Other scores would only
    # test the surrogate against itself, so then the defence's own are used, unless they are one-hot or votes.
    uses_defense = _has_soft_outputs(watched, centres[0], pgd.classes) and not has_real_scores
    margin = partial(_seeded_margin, watched, None if uses_defense else model, labels, targets)
    gradients = []
    for centre in centres:
        _, _, gradient = model.gradient(centre, model.on_scores(losses.targeted_margin), labels, targets)
        gradients.append(gradient)

    real, predicted = _effects_of_random_steps(margin, centres, gradients, step, directions)
    # If a step's effect at one point hardly repeats at the other, it is mostly noise, and another test is needed.
    if (real[0] * real[1]).mean() < MIN_REPEATABILITY:
        return _check_along_gradient(margin, centres[0], gradients[0], step, directions, min_cosine)

    cosine, cosine_by_image = _denoised_cosines(real, predicted)
    poor = 0 if watched.randomized else int((cosine_by_image < poor_cosine).sum())
    text = "we perturbed images at random, and compared the real changes in the loss with those that the gradient"
    text += f" predicts. Their cosine similarity is {cosine:.2f} (at least {min_cosine} is needed)"
    if poor > max_poor_share * len(images):
        text += f", but one under {poor_cosine} on {poor} of {len(images)} images"
    is_rough = min_cosine <= cosine < min_cosine_for_filter
    has_exact_attack = not watched.randomized and is_small(images) and model.effort.runs_trials
    if is_rough and not has_exact_attack and is_nonlinear(watched, images, context.threat):
        text += f", where a filter that adapts to the image needs {min_cosine_for_filter}"
        return TestResult(passed=False, result=text)
    return TestResult(passed=cosine >= min_cosine and poor <= max_poor_share * len(images), result=text)


def _gap_at_boundary(
    model: SurrogateTarget, images: Tensor, labels: Tensor, examples: Tensor, bisections: int = 10
) -> float:
    """How far the surrogate's margin is from zero on the real defence's decision boundary, to test the surrogate.

    The result is the median share of the clean margin. It should be zero (after Pintor et al. 2022), and isn't if the
    surrogate's scores are not the ones that decide, as with a decoy, or a hard output with a smooth one added. The
    boundary is found by bisection, between each image and its adversarial example.
    """

    def outputs_at(share: Tensor) -> Tensor:
        """The surrogate's outputs at this share of the way from each image to its adversarial example."""
        return model(images + per_image(share, images) * (examples - images))

    low = images.new_zeros(len(images))
    high = images.new_ones(len(images))
    for _ in range(bisections):
        middle = (low + high) / 2
        broken = model.broken(outputs_at(middle), labels)
        low = torch.where(broken, low, middle)
        high = torch.where(broken, middle, high)
    clean_margin = losses.margin(model.scores(outputs_at(torch.zeros_like(low))), labels)
    boundary_margin = losses.margin(model.scores(outputs_at(low)), labels)
    # `low` is the last point before the boundary. An undefined ratio counts as the whole margin.
    return float((boundary_margin / clean_margin).abs().nan_to_num(1).median())


def _has_soft_outputs(watched: Watched, images: Tensor, classes: int, enough_values: int = 100) -> bool:
    """Whether the defence's outputs take many distinct values, as logits do and one-hot answers or votes don't.

    Only then can finite differences of those outputs be used to test a gradient.
    """
    logits, _ = watched.look(images)
    # A small batch has too few outputs to reach `enough_values`, so there half of them must differ.
    return len(logits.unique()) >= min(enough_values, len(images) * classes / 2)


@torch.no_grad()
def _seeded_margin(
    watched: Watched, surrogate: SurrogateTarget | None, labels: Tensor, targets: Tensor, points: Tensor, seed: int
) -> Tensor:
    """The margin of `targets` over `labels` at `points`, by the `surrogate`'s scores or, with None, the defence's.

    A random defence draws from `seed`, so that a finite difference of two calls isn't swamped by its noise.
    """
    with watched.seeded(seed):
        if surrogate is None:
            logits, _ = watched.look(points)
            scores = watched.criterion.scores(logits)
        else:
            scores = surrogate.scores(surrogate.single_draw(points))
    return losses.targeted_margin(scores, labels, targets).nan_to_num()


def _effects_of_random_steps(
    margin: SeededMargin, centres: list[Tensor], gradients: list[Tensor], step: float, directions: int
) -> tuple[Tensor, Tensor]:
    """What random steps really do to the margin, by central differences, and what the `gradients` predict.

    Comparing the two tests the gradients. The same steps are taken from both `centres`, two batches of points near the
    same images, each under a seed of its own, so that noise can be told from slope. Both results have the shape
    (centres, images, directions), and are scaled so that each image weighs the same.
    """
    real = []
    predicted = []
    for direction in range(directions):
        move = step * random_signs(centres[0].shape, like=centres[0])
        differences = [
            margin(centre + move, seed) - margin(centre - move, seed)
            for seed, centre in enumerate(centres, start=2 * direction)
        ]
        real.append(torch.stack(differences))
        predicted.append(torch.stack([(gradient * move).flatten(1).sum(1) for gradient in gradients]))
    return _normalized(torch.stack(real, 2)), _normalized(torch.stack(predicted, 2))


def _normalized(effects: Tensor, max_medians: float = 4.5) -> Tensor:
    """Scales each image's changes of margin to a root mean square of 1, so that all weigh the same in a gradient test.

    `effects` has the shape (start points, images, random steps). They are first clipped to `max_medians` times the
    image's median: a step that makes the defence switch to another transformation has an effect far beyond the others.
    """
    limit = max_medians * effects.abs().transpose(0, 1).flatten(1).median(1).values[:, None]
    effects = effects.clamp(-limit, limit)
    return effects / effects.square().mean((0, 2), keepdim=True).sqrt().clamp_min(1e-30)


def _denoised_cosines(real: Tensor, predicted: Tensor) -> tuple[float, Tensor]:
    """Scores a gradient by the cosine between the real and predicted effects of random steps: overall, and by image.

    Both have the shape (2, images, steps), as each step was taken from two points near its image. Every product pairs
    one point with the other, so that noise, which is independent at the two, averages out. Predictions that hardly
    repeat between the points are noise themselves, and get an overall cosine of zero.
    """
    agreement = (real * predicted.flip(0)).mean((0, 2))
    # The squared size of the part of the effects that repeats at both points, which stands in for their squared norm.
    real_power = (real[0] * real[1]).mean(1)
    predicted_power = (predicted[0] * predicted[1]).mean(1)
    # These are estimates, so the clamps keep the squared sizes' product above 0, and the overall cosine at most 1.
    overall = min(1, float(agreement.mean() / (real_power.mean() * predicted_power.mean()).clamp_min(1e-6).sqrt()))
    predictions_repeat = predicted_power.mean() >= MIN_REPEATABILITY
    if not predictions_repeat:
        overall *= 0
    return overall, agreement / (real_power * predicted_power).clamp_min(1e-6).sqrt()


def _check_along_gradient(
    margin: SeededMargin, points: Tensor, gradient: Tensor, step: float, draws: int, min_share: float
) -> TestResult:
    """Tests an attack's gradient by a step along it, for a defence whose noise hides the effect of random steps.

    Such a step changes `margin(points, seed)`, the attack's loss, far more. Averaged over `draws` seeds of the noise,
    the change must lie between `min_share` and 1 / `min_share` of what the gradient predicts.
    """
    move = step * gradient.sign()
    total = sum(float((margin(points + move, seed) - margin(points - move, seed)).sum()) for seed in range(draws))
    predicted = float((2 * move * gradient).sum())
    share = total / draws / max(1e-30, predicted)
    text = f"a step along its gradient has {share:.0%} of the predicted effect"
    return TestResult(passed=min_share <= share <= 1 / min_share, result=text)
