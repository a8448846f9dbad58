"""A PGD step and its schedule, for callers that hold their own points and velocity. Prefer `attacks.pgd_loop`."""

import torch
from torch import Tensor

from attacks.pgd_loop import PgdRuns
from attacks.threats.threat import Threat


def climb(threat: Threat, images: Tensor, points: Tensor, velocity: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
    """The points after one PGD step with momentum, of `size` times eps. Updates `velocity` in place."""
    runs = PgdRuns(images, points)
    runs.velocity = velocity
    runs.step(threat, gradient, size)
    return runs.points


def cosine(progress: Tensor) -> Tensor:
    """Half a cosine wave, which falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + torch.cos(torch.pi * progress)) / 2
