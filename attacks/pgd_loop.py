"""The loop of projected gradient descent (Madry et al., ICLR 2018) that our gradient attacks share.

An attack chooses the loss, the step sizes, what to remember and when a run is finished:

    runs = PgdRuns(images, start)
    for size in runs.while_active(cosine_schedule(steps, images.device)):
        logits, _, gradient = model.gradient(runs.points, loss, labels[runs.rows])
        fooled = model.fooled(logits, labels[runs.rows])
        examples[runs.rows[fooled]] = runs.points[fooled]
        runs.keep(~fooled)
        runs.step(threat, gradient[~fooled], size)
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from attacks.batching import RowsOfTensors
from attacks.threats.norms import Eps, Norm, unit
from attacks.threats.threat import Threat

Step = TypeVar("Step")


class PgdRuns(RowsOfTensors):
    """A batch of PGD runs, from which `keep` drops the finished ones.

    A subclass may add tensors with one row for each run, and `keep` drops their rows too. Neither argument is changed.

    Args:
        images: Each run's clean image, the centre of its ball.
        start: Each run's first point.
    """

    def __init__(self, images: Tensor, start: Tensor) -> None:
        """Starts one PGD run from each point of `start`, in the ball around its clean image, with no momentum yet."""
        self.images = images
        self.points = start
        # The running sum of gradients, for momentum.
        self.velocity = torch.zeros_like(start)
        self.rows = torch.arange(len(start), device=start.device)
        """Each run's place in the batch that started, for looking up its label and storing its result."""

    def __len__(self) -> int:
        """How many PGD runs are still going: finished ones have been dropped from the batch."""
        return len(self.rows)

    def while_active(self, schedule: Iterable[Step]) -> Iterator[Step]:
        """Drives a PGD loop: yields the entries of `schedule`, such as step sizes, and stops once every run is done."""
        for entry in schedule:
            if not len(self):
                return
            yield entry

    def step(self, threat: Threat, gradient: Tensor, size: float | Tensor, noise: float = 0) -> None:
        """Takes one projected step up the loss, with momentum.

        Args:
            threat: The ball that the points stay in.
            gradient: The loss's gradient at `points`.
            size: The step's length, in units of eps.
            noise: The length of a random move that is added, as a share of the step's.
        """
        if not len(self):
            return
        direction = threat.steepest(self.update_velocity(gradient), self.points)
        if noise:
            direction += noise * random_direction(threat.geometry, threat.eps, self.points)
        self.move(threat.geometry, threat.eps, direction, size)

    def update_velocity(self, gradient: Tensor, momentum: float = 0.6) -> Tensor:
        """PGD's momentum (Dong et al., 2018): adds the normalised gradient to the decayed velocity, and returns it."""
        return self.velocity.mul_(momentum).add_(unit(gradient))

    def move(self, geometry: Norm, eps: Eps, direction: Tensor, size: float | Tensor) -> None:
        """Moves the points by `size * eps` along `direction`, and projects them into [0, 1] and the ball of `eps`.

        `step` ends with this. An attack calls it directly for a step without momentum, or with an eps for each run.
        """
        self.points = geometry.project(self.points + size * eps * direction, self.images, eps)


def cosine_decay(progress: Tensor) -> Tensor:
    """The factor that anneals a PGD step's size: half a cosine wave, from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + torch.cos(torch.pi * progress)) / 2


def cosine_schedule(steps: int, device: torch.device) -> Tensor:
    """The step sizes of a PGD run of `steps` steps, in units of eps. They fall from 1 to 0 along a cosine."""
    return cosine_decay(torch.linspace(0, 1, steps, device=device))


def random_direction(geometry: Norm, eps: Eps, points: Tensor) -> Tensor:
    """A random direction shaped like a PGD step in this norm (random signs in Linf), for random starts and noise."""
    return geometry.steepest(torch.rand_like(points) - 0.5, points, eps)
