"""What `fast` falls back on where gradients can't be trusted, and what an adaptive attack does where it can't run."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks.audit.adaptive import Ascent
from attacks.audit.ranking import BestPiece
from attacks.base import Attack, Context
from attacks.library import Square
from attacks.target import Target

# The queries for each image in each round of `GrowingSquare`.
QUERIES = (200, 1000, 5000)


@dataclass(frozen=True)
class GrowingSquare:
    """Square with ever more queries, for as long as each round breaks an image."""

    version: ClassVar = 1
    relies_on: ClassVar = "queries"
    stops_after_trial: ClassVar = True
    cost: ClassVar = (QUERIES[0], 0)

    def stages(self) -> dict[str, Attack]:
        """Has this Square attack, which raises its queries round by round, stored and reported as plain "square".

        An attack's results go under the names of its stages, and without this method under its own name.
        """
        return {"square": self}

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Runs the Square attack with ever more queries on the images that are left, until a round breaks too few.

        So the long rounds of `QUERIES` are paid for only where the short ones work. Returns each image's adversarial
        example, or else the image.
        """
        points = images.clone()
        rows = torch.arange(len(images), device=images.device)
        for queries in QUERIES:
            points[rows] = Square(queries).run(model, images[rows], labels[rows], context)
            robust = (points[rows] == images[rows]).flatten(1).all(1)  # Square returns such an image unchanged
            rows = rows[robust]
            if (~robust).float().mean() <= context.min_yield or not len(rows):
                break
        return points


@dataclass(frozen=True)
class Escalation:
    """The audit's adaptive attack that works best, which runs before `fast`, and Square, which runs after it."""

    def stages(self) -> dict[str, Attack]:
        """The two attacks, by name, that are added to our PGD attack `fast` if a defence may mask its gradients.

        `BestPiece`, the adaptive attack that does best in a trial, runs before it. Square, which needs no gradient,
        runs after it.
        """
        return {"best-piece": BestPiece(), "square": GrowingSquare()}


def run_stand_in(model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
    """Attacks in place of an adaptive attack that doesn't apply to this model, and returns the candidates.

    It runs PGD on the model's own gradients, or Square if there are none.
    """
    pgd = Ascent()
    if pgd.surrogate_for(images, context) is None:
        return GrowingSquare().run(model, images, labels, context)
    return pgd.run(model, images, labels, context)
