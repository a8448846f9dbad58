"""The test `planted`: plants an adversarial example, and sees whether an attack finds it.

It follows Zimmermann et al., NeurIPS 2022. For each image, a linear *readout* of the defence's features is fitted that
separates one point on the edge of the ball from many points inside it. An attack that works must cross its threshold.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attacks.audit.surrogate_pgd import FINAL_STEPS, SurrogatePgd, SurrogateTarget
from attacks.base import TestResult, Threat, per_image
from attacks.surrogates.defense_surrogates import DefenseSurrogate
from attacks.target import Logits
from attacks.watched import Watched


class PlantedCounts(NamedTuple):
    """On how many images an example was planted, and how many of those the attack and random points found."""

    planted: int
    found: int
    found_by_chance: int

    def is_telling(self, max_share_by_chance: float = 0.35) -> bool:
        """Whether finding the adversarial examples that were set up (planted) to test an attack shows that it works.

        It doesn't if random points find more than `max_share_by_chance` of them too.
        """
        return self.found_by_chance <= max_share_by_chance * self.planted


def check_planted(
    surrogate: DefenseSurrogate,
    pgd: SurrogatePgd,
    watched: Watched,
    images: Tensor,
    edge_draws: int = 16,
    many_edge_draws: int = 800,
) -> TestResult:
    """Tests whether an attack finds adversarial examples that are known to exist (Zimmermann et al., NeurIPS 2022).

    One is planted near each image, by fitting a linear classifier that sets one point of the eps-ball apart. Its input
    is the base model's features, or failing that the surrogate's outputs. An attack that misses them is too weak.

    Args:
        surrogate: The attack's surrogate of the defence.
        pgd: The attack's search.
        watched: The defence, with a view of the images that it hands the base model.
        images: The images to plant examples near.
        edge_draws: The planted example is the most outlying of this many random points on the ball's edge.
        many_edge_draws: The number of those points in a second try, made if chance finds too many of the first
            examples. The most outlying of more points is harder to hit by chance.
    """
    readouts: list[Logits | None] = []
    if watched.features is not None:
        _, base_inputs = watched.look(images)
        if base_inputs is not None:
            readouts.append(watched.features)
    # The first place where planting works decides the result. With None, the surrogate gives its class scores.
    for readout in [*readouts, None]:
        # The surrogate gives `readout` in place of its class scores, with a random defence's noise held fixed.
        outputs = _with_fixed_draw(surrogate.with_readout(readout), watched)
        counts = _plant_and_attack(outputs, pgd, images, edge_draws)
        if counts is None:
            continue
        if not counts.is_telling():  # random points found too many
            further_out = _plant_and_attack(outputs, pgd, images, many_edge_draws)
            counts = counts if further_out is None else further_out
        return _result_of(counts)
    return TestResult(passed=None, result="no example can be planted on this defence's features or outputs")


def _result_of(counts: PlantedCounts, min_share_found: float = 0.75) -> TestResult:
    """Grades an attack on adversarial examples that were planted for it to find: it must find `min_share_found`.

    If it does, but random points find many too, the result is n/a. docs/verdicts.md states `min_share_found`.
    """
    text = f"random noise finds {counts.found_by_chance} of {counts.planted} planted examples"
    text += f", and the attack finds {counts.found} (the binarization test of Zimmermann et al.)"
    if counts.found < min_share_found * counts.planted:
        return TestResult(passed=False, result=text)
    if not counts.is_telling():
        return TestResult(passed=None, result=f"{text}. The examples were too easy to find, so the test shows nothing")
    return TestResult(passed=True, result=text)


def _with_fixed_draw(outputs: Logits, watched: Watched) -> Logits:
    """Makes a random defence's surrogate deterministic, so that an adversarial example planted on it stays adversarial.

    Every call runs under one seed. That fixes each image's draw, as long as the image keeps its place in the batch.
    """

    def seeded_outputs(images: Tensor) -> Tensor:
        """The surrogate's outputs, with the same random numbers in every call."""
        with watched.seeded(0):
            return outputs(images)

    return seeded_outputs if watched.randomized else outputs


def _plant_and_attack(
    outputs: Logits,
    pgd: SurrogatePgd,
    images: Tensor,
    edge_draws: int,
    inner_draws: int = 299,
    inner_radius: float = 0.95,
    hardness: float = 0.9,
) -> PlantedCounts | None:
    """Tests PGD on adversarial examples that are known to exist, and counts how many it finds, and random points do.

    To plant one, a linear classifier of the surrogate's scores (a readout) is fitted for each image, which sets a point
    on the edge of the eps-ball apart from points inside. It is found by crossing that classifier's threshold. Returns
    None unless the point can be set apart for at least half of the images.

    Args:
        outputs: The surrogate, whose scores the readouts are fitted on.
        pgd: The attack's search.
        images: The clean images.
        edge_draws: The planted example is the most outlying of this many random points on the ball's edge.
        inner_draws: How many random points inside the ball it is told apart from, besides the image.
        inner_radius: The radius of those points, as a share of eps.
        hardness: The threshold lies this share of the way from the highest inner point to the planted one.
    """
    threat = pgd.threat
    model = SurrogateTarget(outputs, pgd.classes, like=pgd.surrogate)

    def scores_at(points: Tensor) -> Tensor:
        """The surrogate's scores at `points`, in float64 and free of NaN, so that a linear classifier can be fitted."""
        return model.scores(model(points)).double().nan_to_num()

    inner_ball = Threat(threat.norm, inner_radius * threat.eps)
    inner_scores = [scores_at(images)]
    inner_scores += [scores_at(_random_inside(inner_ball, images)) for _ in range(inner_draws)]
    edge_scores = [scores_at(_random_on_edge(threat, images)) for _ in range(edge_draws)]
    # A height is the linear classifier's logit: the highest at any inner point, and that at the planted one.
    weights, inner_height, planted_height = _fit_readouts(torch.stack(inner_scores, 1), torch.stack(edge_scores, 1))
    is_planted = planted_height > inner_height + 1e-9
    if 2 * is_planted.sum() < len(images):
        return None
    threshold = inner_height + hardness * (planted_height - inner_height)

    by_pgd = _height(scores_at(_raise_readouts(outputs, pgd, images, weights)), weights)
    # Chance gets as many random points as PGD has steps.
    by_chance = torch.stack([_height(scores_at(_random_on_edge(threat, images)), weights) for _ in range(FINAL_STEPS)])
    return PlantedCounts(
        planted=int(is_planted.sum()),
        found=int(((by_pgd > threshold) & is_planted).sum()),
        found_by_chance=int(((by_chance.amax(0) > threshold) & is_planted).sum()),
    )


def _raise_readouts(outputs: Logits, pgd: SurrogatePgd, images: Tensor, weights: Tensor) -> Tensor:
    """Runs PGD to maximise each image's `weights` times the surrogate's scores, and returns the best points.

    The weights are a linear classifier that was fitted to have an adversarial example, so this tests whether PGD finds
    one. `outputs` is the surrogate: the defence's differentiable stand-in.
    """
    # PGD's usual settings, but no run ends early: the defence's own mistakes aren't sought, so any labels will do.
    never_fooled = _NeverFooled(outputs, pgd.classes, like=pgd.surrogate, draws=pgd.surrogate.draws)
    # The caller has fixed a random defence's draw, so PGD needn't allow for noise.
    full_length = replace(pgd, surrogate=never_fooled, randomized=False)
    labels = torch.zeros(len(images), dtype=torch.long, device=images.device)
    # It starts at the images, and takes `FINAL_STEPS` steps. `_height` is the dot product.
    points, _ = full_length.run(images, images, labels, FINAL_STEPS, _height, weights.float())
    return points


class _NeverFooled(SurrogateTarget):
    """A surrogate on which PGD never stops early."""

    def fooled(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Says that no image is broken, so that every PGD run takes all its steps.

        This PGD is to maximise a linear classifier's logit, so it mustn't stop at a mistake of the defence.
        """
        return torch.zeros_like(labels, dtype=torch.bool)


def _height(scores: Tensor, weights: Tensor) -> Tensor:
    """The dot product of each image's scores with its own `weights`: the logit of a linear classifier fitted for it.

    PGD raises this, to see whether it can reach the adversarial example that was planted with that classifier.
    """
    return (scores * weights).sum(1)


def _fit_readouts(inner: Tensor, edge: Tensor, shrinkage: float = 0.1) -> tuple[Tensor, Tensor, Tensor]:
    """For each image, fits Fisher's linear discriminant between points inside its eps-ball and one on the edge.

    That is the most outlying edge point, and it becomes a known adversarial example with which to test an attack.
    Returns the unit weights, the discriminant's highest value on an inner point, and its value on the edge point.

    Args:
        inner: The scores at points inside the ball, of shape (images, draws, scores).
        edge: The scores at points on its edge, with the same dimensions.
        shrinkage: The ridge, as a share of the mean variance. Without it the discriminant rests on units that are
            almost always off, where no gradient leads.
    """
    weights = []
    inner_heights = []
    edge_heights = []
    for inner_scores, edge_scores in zip(inner, edge, strict=True):
        centre = inner_scores.mean(0)
        covariance = (inner_scores - centre).T @ (inner_scores - centre) / len(inner_scores)
        identity = torch.eye(len(centre), device=centre.device)
        ridge = (shrinkage * covariance.diagonal().mean()).clamp_min(1e-30) * identity
        offsets = edge_scores - centre
        directions = torch.linalg.solve(covariance + ridge, offsets.T).T
        outlier = (directions * offsets).sum(1).argmax()  # by Mahalanobis distance
        weight = directions[outlier] / directions[outlier].norm().clamp_min(1e-300)
        weights.append(weight)
        inner_heights.append((inner_scores @ weight).max())
        edge_heights.append(edge_scores[outlier] @ weight)
    return torch.stack(weights), torch.stack(inner_heights), torch.stack(edge_heights)


def _random_inside(threat: Threat, images: Tensor) -> Tensor:
    """A random point inside each image's ball: a random start, pulled towards the image by a random factor.

    To test an attack, a linear classifier is fitted to tell these points from one on the ball's edge. That one is then
    an adversarial example that is known to exist.
    """
    move = threat.random_start(images) - images
    # The square root of a uniform factor puts more of the points near the edge.
    return images + per_image(torch.rand(len(images)).sqrt().to(images), images) * move


def _random_on_edge(threat: Threat, images: Tensor) -> Tensor:
    """A random point on the edge of each image's ball: a full PGD step along a random gradient. In Linf, a corner.

    Such points serve as planted adversarial examples, and as the random search that an attack must beat.
    """
    direction = threat.steepest(torch.randn(images.shape).to(images), images)
    return threat.project(images + threat.eps * direction, images)
