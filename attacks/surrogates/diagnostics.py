"""Quick experiments on a few images, which tell the adaptive attacks whether a surrogate suits a defence."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Threat, unit
from attacks.batching import is_out_of_memory
from attacks.faults import is_fatal_cuda_error
from attacks.surrogates.defense_surrogates import DefenseSurrogate
from attacks.surrogates.jacobians.probes import peek_at_both, probe_amplitude, random_signs
from attacks.target import Target
from attacks.watched import Watched

Outcome = TypeVar("Outcome")

SAMPLE_SIZE = 8
"""How many images an experiment uses."""


def transforms_input(watched: Watched, images: Tensor, threat: Threat) -> bool:
    """Whether the defence changes images before the base model gets them, so that BPDA has a step to differentiate."""
    # With noise, as a transformation may leave a blank or symmetric image as it is.
    sample = threat.random_start(images[:SAMPLE_SIZE])
    # What the base model is handed, of shape (inputs per image, images, ...). If that can't be seen, BPDA can't use it.
    base_inputs = watched.peek(sample)
    if base_inputs is None:
        return False
    is_unchanged = base_inputs.shape[2:] == images.shape[1:] and (base_inputs == sample).all()
    return not is_unchanged


@torch.no_grad()
def is_long_purifier(watched: Watched, max_steps: int = 8) -> bool:
    """Whether the defence takes more than `max_steps` gradients of the base model for one prediction.

    Each probe for a Jacobian would cost as many, and the result of so many sign steps is far from linear.
    """
    with watched.seeded(0), watched.recording() as calls:
        watched.call_defense(torch.stack([watched.example] * 2))
    return sum(call.requires_grad for call in calls) > max_steps


@torch.no_grad()
def purification_path(
    watched: Watched, images: Tensor, threat: Threat, max_points: int = 6, min_slope: float = 0.5
) -> Tensor | None:
    """Which of the base model's inputs lie on a purifier's path, up to `max_points` from its start to its end.

    They are those that follow a random move of the image with a slope over `min_slope`, as a crop or a mirror image
    doesn't. None unless there are three or more, besides others that BPDA with the identity would mistake for them.
    """
    sample = images[:SAMPLE_SIZE]
    moved = threat.random_start(sample)
    views = []
    with watched.one_draw():
        for points in (sample, moved):
            with watched.recording() as calls:
                watched.call_defense(points)
            views.append(watched.views_in(calls, len(sample), max_inputs=None))
    before, after = views
    if before is None or after is None or before.shape != after.shape or before.shape[1:] != sample.shape:
        return None
    move = moved - sample
    slopes = ((after - before) * move).flatten(1).sum(1) / move.square().sum()
    path = (slopes > min_slope).nonzero()[:, 0]
    if not 3 <= len(path) < len(slopes):
        return None
    return path[torch.linspace(0, len(path) - 1, min(len(path), max_points)).round().long()]


def is_nonlinear(watched: Watched, images: Tensor, threat: Threat, min_difference: float = 0.25) -> bool:
    """Whether the Jacobian of the defence's preprocessing changes with the image, as a median filter's does.

    An attack then can't rely on one fixed Jacobian. The same small move is made at two random points of each image's
    ball. The answer is yes if its two effects on the base model's inputs differ by over `min_difference` of their size.
    """
    sample = images[:SAMPLE_SIZE]
    move = probe_amplitude(threat, images) * random_signs(sample.shape, like=sample)
    effects = []
    with watched.one_draw():  # a random defence gets the same noise in every call
        for _ in range(2):
            # The clamp leaves room for the move, either way, inside [0, 1].
            point = threat.random_start(sample).clamp(move.abs(), 1 - move.abs())
            both = peek_at_both(watched, point + move, point - move)  # the two batches, as preprocessed
            # If they can't be seen or compared, no Jacobian could be measured at all.
            if both is None:
                return False
            above, below = both
            effects.append(above - below)
    first, second = effects
    return first.shape == second.shape and bool((first - second).norm() > min_difference * first.norm())


def sample_gradients(watched: Watched, surrogate: DefenseSurrogate, images: Tensor, threat: Threat) -> Tensor:
    """The gradients of a differentiable stand-in for the defence near a few of the images, or zeros if it raises.

    The points, the defence's random numbers and the loss (class 1's score minus class 0's) are fixed, so that two
    stand-ins can be compared, to see whether attacks through them would step the same way.
    """
    with watched.seeded(0):
        points = threat.random_start(images[:SAMPLE_SIZE])
    class_zero = torch.zeros(len(points), dtype=torch.long, device=points.device)
    model = Target([surrogate.outputs], SAMPLE_SIZE)

    def seeded_gradients() -> Tensor:
        """The gradient of class 1's score minus class 0's, under a fixed seed so that surrogates can be compared."""
        with watched.seeded(0):
            _, _, gradients = model.gradient(points, losses.targeted_margin, class_zero, class_zero + 1)
        return gradients

    return unless_it_raises(seeded_gradients, otherwise=torch.zeros_like(points))


def mean_cosine(first: Tensor, second: Tensor) -> float:
    """The mean cosine between two batches of gradients, which shows whether two attacks would step the same way.

    A zero gradient has a cosine of 0.
    """
    return float((unit(first) * unit(second)).flatten(1).sum(1).mean())


def unless_it_raises(trial: Callable[[], Outcome], otherwise: Outcome) -> Outcome:
    """Returns `trial()`, or `otherwise` if that raises: for a way of calling a defence that it needn't support.

    A lack of memory or a GPU fault is still raised, as it says nothing about the defence.
    """
    try:
        return trial()
    except Exception as error:
        if is_device_trouble(error):
            raise
        return otherwise


def is_device_trouble(error: Exception) -> bool:
    """Whether an error is a lack of memory or a fault of the GPU, which must not be taken for an attack's failure."""
    return is_out_of_memory(error) or is_fatal_cuda_error(error)
